//! One set of raw calls over every table of one-sided operations.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::client::table::{call, check};
use crate::client::{Error, Result, log};
use crate::rma::{
    ConfigV13, ConfigV14, GinV13, MrFlags, OptFlags, RmaPropertiesV16, RmaV14, RmaV15, RmaV16,
    SignalOp, Version,
};
use crate::{PluginName, PropertiesV12, PtrKind};

type Ptr = *mut c_void;

/// A plugin's table, for calls that the safe types cannot make.
///
/// # Safety
///
/// As for the [net tables](crate::client::Table#safety).
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "one variant per version")]
pub enum Table {
    Gin13(GinV13),
    V14(RmaV14),
    V15(RmaV15),
    V16(RmaV16),
}

/// Where a request goes.
#[derive(Clone, Copy, Debug)]
pub struct RawTarget {
    /// What `createContext` made.
    pub rma_context: Ptr,
    /// Which of its contexts.
    pub context: c_int,
    /// The peer.
    pub rank: u32,
    /// Dropped before v15.
    pub flags: OptFlags,
}

/// The bytes of a put or a get. Each end is an offset and a memory handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct RawSpan {
    /// This rank's end.
    pub local: (u64, Ptr),
    /// The peer's end.
    pub remote: (u64, Ptr),
    /// How many bytes.
    pub len: usize,
}

/// What follows a put.
#[derive(Clone, Copy, Debug)]
pub struct RawSignal {
    /// The offset and memory handle of the peer's counter.
    pub counter: (u64, Ptr),
    /// The operand.
    pub value: u64,
    /// The operation.
    pub op: SignalOp,
    /// Dropped before v14.
    pub is_strong: bool,
}

/// [`call`], for a function that is the same in every version.
macro_rules! call_any {
    ($table:expr, $function:ident as $name:literal, $arguments:tt) => {
        call!($table, $function as $name, Gin13 | V14 | V15 | V16 => $arguments)
    };
}

#[allow(
    clippy::missing_safety_doc,
    reason = "the type states the contract once"
)]
impl Table {
    /// The version of this table.
    pub fn version(&self) -> Version {
        match self {
            Self::Gin13(_) => Version::Gin13,
            Self::V14(_) => Version::V14,
            Self::V15(_) => Version::V15,
            Self::V16(_) => Version::V16,
        }
    }

    pub(super) fn name(&self) -> PluginName {
        match self {
            Self::Gin13(GinV13 { name, .. })
            | Self::V14(RmaV14 { name, .. })
            | Self::V15(RmaV15 { name, .. })
            | Self::V16(RmaV16 { name, .. }) => *name,
        }
    }

    /// Calls `init`, with [`log::logger`].
    pub unsafe fn init(&self, instance: *mut Ptr, comm_id: u64) -> Result<()> {
        call_any!(self, init as "init", (instance, comm_id, Some(log::logger())))
    }

    /// Calls `finalize`.
    pub unsafe fn finalize(&self, instance: Ptr) -> Result<()> {
        call_any!(self, finalize as "finalize", (instance))
    }

    /// Calls `devices`.
    pub unsafe fn devices(&self, count: *mut c_int) -> Result<()> {
        call_any!(self, devices as "devices", (count))
    }

    /// Calls `getProperties`.
    pub unsafe fn get_properties(&self, device: c_int, out: *mut PropertiesV12) -> Result<()> {
        call_any!(self, get_properties as "getProperties", (device, out))
    }

    /// Calls `getRmaProperties`, which is missing before v16.
    pub unsafe fn get_rma_properties(&self, comm: Ptr, out: *mut RmaPropertiesV16) -> Result<()> {
        let function = match self {
            Self::V16(table) => table.get_rma_properties,
            _ => None,
        };
        call!(@one function, "getRmaProperties", (comm, out))
    }

    /// Calls `listen`.
    pub unsafe fn listen(
        &self,
        instance: Ptr,
        device: c_int,
        handle: Ptr,
        out: *mut Ptr,
    ) -> Result<()> {
        call_any!(self, listen as "listen", (instance, device, handle, out))
    }

    /// Calls `connect`.
    pub unsafe fn connect(
        &self,
        instance: Ptr,
        handles: *mut Ptr,
        ranks: c_int,
        rank: c_int,
        listener: Ptr,
        out: *mut Ptr,
    ) -> Result<()> {
        call_any!(self, connect as "connect", (instance, handles, ranks, rank, listener, out))
    }

    /// Calls `createContext`, for all ranks and with no traffic class.
    pub unsafe fn create_context(&self, comm: Ptr, contexts: c_int, out: *mut Ptr) -> Result<()> {
        let mut old = ConfigV13 {
            signals: 0,
            counters: 0,
            contexts,
            queue_depth: 0,
            traffic_class: -1,
        };
        let mut new = ConfigV14 {
            contexts,
            traffic_class: -1,
            rank_stride: 1,
        };
        call!(self, create_context as "createContext",
            Gin13 => (comm, &mut old, out, &mut null_mut()),
            V14 | V15 | V16 => (comm, &mut new, out))
    }

    /// Calls `regMrSym`, or with a file descriptor `regMrSymDmaBuf`.
    pub unsafe fn reg_mr_sym(
        &self,
        comm: Ptr,
        (data, size): (Ptr, usize),
        kind: PtrKind,
        dma_buf: Option<c_int>,
        flags: MrFlags,
        out: *mut Ptr,
    ) -> Result<()> {
        match dma_buf {
            None => call!(self, reg_mr_sym as "regMrSym",
                Gin13 => (comm, data, size, kind, flags, out, &mut null_mut()),
                V14 | V15 | V16 => (comm, data, size, kind, flags, out)),
            Some(fd) => call!(self, reg_mr_sym_dma_buf as "regMrSymDmaBuf",
                Gin13 => (comm, data, size, kind, 0, fd, flags, out, &mut null_mut()),
                V14 | V15 | V16 => (comm, data, size, kind, 0, fd, flags, out)),
        }
    }

    /// Calls `deregMrSym`.
    pub unsafe fn dereg_mr_sym(&self, comm: Ptr, mhandle: Ptr) -> Result<()> {
        call_any!(self, dereg_mr_sym as "deregMrSym", (comm, mhandle))
    }

    /// Calls `destroyContext`.
    pub unsafe fn destroy_context(&self, rma_context: Ptr) -> Result<()> {
        call_any!(self, destroy_context as "destroyContext", (rma_context))
    }

    /// Calls `closeColl`.
    pub unsafe fn close_coll(&self, comm: Ptr) -> Result<()> {
        call_any!(self, close_coll as "closeColl", (comm))
    }

    /// Calls `closeListen`.
    pub unsafe fn close_listen(&self, listener: Ptr) -> Result<()> {
        call_any!(self, close_listen as "closeListen", (listener))
    }

    /// Calls `iput`.
    #[inline(always)]
    pub unsafe fn iput(&self, to: RawTarget, span: RawSpan, out: *mut Ptr) -> Result<()> {
        let (set, RawSpan { local, remote, len }) = (to.rma_context, span);
        call!(self, iput as "iput",
        Gin13 | V14 => (set, to.context, local.0, local.1, len, remote.0, remote.1, to.rank, out),
        V15 | V16 => (
            set, to.context, local.0, local.1, len, remote.0, remote.1, to.rank, to.flags, out
        ))
    }

    /// Calls `iputSignal`.
    #[inline(always)]
    pub unsafe fn iput_signal(
        &self,
        to: RawTarget,
        span: RawSpan,
        signal: RawSignal,
        out: *mut Ptr,
    ) -> Result<()> {
        let (set, RawSpan { local, remote, len }) = (to.rma_context, span);
        let (counter, value, op) = (signal.counter, signal.value, signal.op);
        call!(self, iput_signal as "iputSignal",
        Gin13 => (
            set, to.context, local.0, local.1, len, remote.0, remote.1, to.rank,
            counter.0, counter.1, value, op, out
        ),
        V14 => (
            set, to.context, local.0, local.1, len, remote.0, remote.1, to.rank,
            counter.0, counter.1, value, op, signal.is_strong, out
        ),
        V15 | V16 => (
            set, to.context, local.0, local.1, len, remote.0, remote.1, to.rank,
            counter.0, counter.1, value, op, signal.is_strong, to.flags, out
        ))
    }

    /// Calls `iget`.
    #[inline(always)]
    pub unsafe fn iget(&self, from: RawTarget, span: RawSpan, out: *mut Ptr) -> Result<()> {
        let (set, context, rank) = (from.rma_context, from.context, from.rank);
        let RawSpan { local, remote, len } = span;
        call!(self, iget as "iget",
        Gin13 | V14 => (set, context, remote.0, remote.1, len, local.0, local.1, rank, out),
        V15 | V16 => (
            set, context, remote.0, remote.1, len, local.0, local.1, rank, from.flags, out
        ))
    }

    /// Calls `iflush`.
    pub unsafe fn iflush(&self, from: RawTarget, mhandle: Ptr, out: *mut Ptr) -> Result<()> {
        call_any!(self, iflush as "iflush", (from.rma_context, from.context, mhandle, from.rank, out))
    }

    /// Calls `test`.
    #[inline(always)]
    pub unsafe fn test(&self, comm: Ptr, request: Ptr, done: *mut c_int) -> Result<()> {
        call_any!(self, test as "test", (comm, request, done))
    }

    /// Calls `rmaProgress`, if the plugin has it.
    #[inline(always)]
    pub unsafe fn progress(&self, rma_context: Ptr) -> Result<()> {
        match call_any!(self, progress as "rmaProgress", (rma_context)) {
            Err(Error::Missing { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Calls `queryLastError`.
    pub unsafe fn query_last_error(&self, rma_context: Ptr, has_error: *mut bool) -> Result<()> {
        call_any!(self, query_last_error as "queryLastError", (rma_context, has_error))
    }
}
