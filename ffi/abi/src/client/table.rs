//! One set of raw calls over every version's table.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use arrayvec::ArrayVec;

use super::{Error, Result, log};
use crate::{
    CommConfig, GROUP_MAX, NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, PluginName, PtrKind,
    ResultCode, Version,
};

/// A plugin's table, for calls that the safe types cannot make, such as with null pointers.
///
/// Each method passes its arguments on unchecked, and drops or fills in those that its version
/// lacks or adds. To choose those too, match on the variant.
///
/// # Safety
///
/// Every unsafe method has the same contract: the library is still loaded, and the plugin can cope
/// with the arguments, at this time and on this thread.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "one variant per version")]
pub enum Table {
    V6(NetV6),
    V7(NetV7),
    V8(NetV8),
    V9(NetV9),
    V10(NetV10),
    V11(NetV11),
    V12(NetV12),
}

/// Calls `$function` with the arguments listed for the table's version, or with the only list.
macro_rules! call {
    ($table:expr, $function:ident as $name:literal, $arguments:tt) => {
        call!($table, $function as $name, V6 | V7 | V8 | V9 | V10 | V11 | V12 => $arguments)
    };
    ($table:expr, $function:ident as $name:literal, $($($version:ident)|+ => $arguments:tt),+) => {
        match $table {
            $($(Table::$version(table) => call!(@one table.$function, $name, $arguments),)+)+
        }
    };
    (@one $function:expr, $name:literal, ($($argument:expr),*)) => {
        match $function {
            // SAFETY: the contract of `Table`, which each method passes on to its caller.
            Some(function) => check($name, unsafe { function($($argument),*) }),
            None => Err(Error::Missing { call: $name }),
        }
    };
}

pub(super) use call;

type Ptr = *mut c_void;

#[allow(
    clippy::missing_safety_doc,
    reason = "the type states the contract once"
)]
#[allow(clippy::too_many_arguments, reason = "the ABI chose them")]
impl Table {
    /// The version of this table.
    pub fn version(&self) -> Version {
        match self {
            Self::V6(_) => Version::V6,
            Self::V7(_) => Version::V7,
            Self::V8(_) => Version::V8,
            Self::V9(_) => Version::V9,
            Self::V10(_) => Version::V10,
            Self::V11(_) => Version::V11,
            Self::V12(_) => Version::V12,
        }
    }

    pub(super) fn name(&self) -> PluginName {
        match self {
            Self::V6(NetV6 { name, .. })
            | Self::V7(NetV7 { name, .. })
            | Self::V8(NetV8 { name, .. })
            | Self::V9(NetV9 { name, .. })
            | Self::V10(NetV10 { name, .. })
            | Self::V11(NetV11 { name, .. })
            | Self::V12(NetV12 { name, .. }) => *name,
        }
    }

    /// Calls `init`, with [`log::logger`] and no profiler.
    pub unsafe fn init(&self, context: *mut Ptr, comm_id: u64) -> Result<()> {
        let logger = Some(log::logger());
        let mut config = CommConfig::UNSET;
        call!(self, init as "init",
            V6 | V7 | V8 | V9 => (logger),
            V10 => (logger, None),
            V11 | V12 => (context, comm_id, &mut config, logger, None))
    }

    /// Calls `finalize`, in the versions that have it.
    pub unsafe fn finalize(&self, context: Ptr) -> Result<()> {
        match self {
            Self::V11(NetV11 { finalize, .. }) | Self::V12(NetV12 { finalize, .. }) => {
                call!(@one finalize, "finalize", (context))
            }
            _ => Ok(()),
        }
    }

    /// Calls `devices`.
    pub unsafe fn devices(&self, count: *mut c_int) -> Result<()> {
        call!(self, devices as "devices", (count))
    }

    /// Calls `getProperties`, which writes this version's layout.
    pub unsafe fn get_properties(&self, device: c_int, properties: Ptr) -> Result<()> {
        call!(self, get_properties as "getProperties", (device, properties.cast()))
    }

    /// Calls `listen`.
    pub unsafe fn listen(
        &self,
        context: Ptr,
        device: c_int,
        handle: Ptr,
        listener: *mut Ptr,
    ) -> Result<()> {
        call!(self, listen as "listen",
            V6 | V7 | V8 | V9 | V10 => (device, handle, listener),
            V11 | V12 => (context, device, handle, listener))
    }

    /// Calls `connect`, asking for no offload.
    pub unsafe fn connect(
        &self,
        context: Ptr,
        device: c_int,
        handle: Ptr,
        comm: *mut Ptr,
    ) -> Result<()> {
        let (mut config, mut offload) = (CommConfig::UNSET, null_mut());
        call!(self, connect as "connect",
            V6 => (device, handle, comm),
            V7 | V8 | V9 => (device, handle, comm, &mut offload),
            V10 => (device, &mut config, handle, comm, &mut offload),
            V11 | V12 => (context, device, handle, comm, &mut offload))
    }

    /// Calls `accept`, asking for no offload.
    pub unsafe fn accept(&self, listener: Ptr, comm: *mut Ptr) -> Result<()> {
        let mut offload = null_mut();
        call!(self, accept as "accept",
            V6 => (listener, comm),
            V7 | V8 | V9 | V10 | V11 | V12 => (listener, comm, &mut offload))
    }

    /// Calls `regMr`.
    #[inline(always)]
    pub unsafe fn reg_mr(
        &self,
        comm: Ptr,
        data: Ptr,
        size: usize,
        kind: PtrKind,
        mhandle: *mut Ptr,
    ) -> Result<()> {
        call!(self, reg_mr as "regMr",
            V6 | V7 => (comm, data, narrow("regMr", size)?, kind, mhandle),
            V8 | V9 | V10 | V11 | V12 => (comm, data, size, kind, mhandle))
    }

    /// Calls `regMrDmaBuf`.
    pub unsafe fn reg_mr_dma_buf(
        &self,
        comm: Ptr,
        data: Ptr,
        size: usize,
        kind: PtrKind,
        offset: u64,
        fd: c_int,
        mhandle: *mut Ptr,
    ) -> Result<()> {
        call!(self, reg_mr_dma_buf as "regMrDmaBuf", (comm, data, size, kind, offset, fd, mhandle))
    }

    /// Calls `deregMr`.
    #[inline(always)]
    pub unsafe fn dereg_mr(&self, comm: Ptr, mhandle: Ptr) -> Result<()> {
        call!(self, dereg_mr as "deregMr", (comm, mhandle))
    }

    /// Calls `isend`.
    #[inline(always)]
    pub unsafe fn isend(
        &self,
        comm: Ptr,
        data: Ptr,
        size: usize,
        tag: c_int,
        mhandle: Ptr,
        request: *mut Ptr,
    ) -> Result<()> {
        call!(self, isend as "isend",
            V6 | V7 | V8 => (comm, data, narrow("isend", size)?, tag, mhandle, request),
            V9 => (comm, data, size, tag, mhandle, request),
            V10 | V11 | V12 => (comm, data, size, tag, mhandle, null_mut(), request))
    }

    /// Calls `irecv`. `sizes` is a slice because old versions need it narrowed; `None` is null.
    ///
    /// # Panics
    ///
    /// If there are more than [`GROUP_MAX`] sizes to narrow.
    #[inline(always)]
    pub unsafe fn irecv(
        &self,
        comm: Ptr,
        count: c_int,
        data: *mut Ptr,
        sizes: Option<&mut [usize]>,
        tags: *mut c_int,
        mhandles: *mut Ptr,
        request: *mut Ptr,
    ) -> Result<()> {
        let mut narrowed = match &sizes {
            Some(sizes) if self.version() < Version::V9 => Some(narrow_all("irecv", sizes)?),
            _ => None,
        };
        let narrowed = narrowed.as_mut().map_or(null_mut(), ArrayVec::as_mut_ptr);
        let sizes = sizes.map_or(null_mut(), <[_]>::as_mut_ptr);
        let mut phandles = [null_mut(); GROUP_MAX];
        let phandles = phandles.as_mut_ptr();
        call!(self, irecv as "irecv",
            V6 | V7 | V8 => (comm, count, data, narrowed, tags, mhandles, request),
            V9 => (comm, count, data, sizes, tags, mhandles, request),
            V10 | V11 | V12 => (comm, count, data, sizes, tags, mhandles, phandles, request))
    }

    /// Calls `iflush`.
    pub unsafe fn iflush(
        &self,
        comm: Ptr,
        count: c_int,
        data: *mut Ptr,
        sizes: *mut c_int,
        mhandles: *mut Ptr,
        request: *mut Ptr,
    ) -> Result<()> {
        call!(self, iflush as "iflush", (comm, count, data, sizes, mhandles, request))
    }

    /// Calls `test`.
    #[inline(always)]
    pub unsafe fn test(&self, request: Ptr, done: *mut c_int, sizes: *mut c_int) -> Result<()> {
        call!(self, test as "test", (request, done, sizes))
    }

    /// Calls `closeSend`.
    pub unsafe fn close_send(&self, comm: Ptr) -> Result<()> {
        call!(self, close_send as "closeSend", (comm))
    }

    /// Calls `closeRecv`.
    pub unsafe fn close_recv(&self, comm: Ptr) -> Result<()> {
        call!(self, close_recv as "closeRecv", (comm))
    }

    /// Calls `closeListen`.
    pub unsafe fn close_listen(&self, listener: Ptr) -> Result<()> {
        call!(self, close_listen as "closeListen", (listener))
    }
}

#[inline]
pub(super) fn check(call: &'static str, code: ResultCode) -> Result<()> {
    if code == ResultCode::SUCCESS {
        return Ok(());
    }
    std::hint::cold_path();
    Err(Error::Call {
        call,
        code,
        warning: log::take_last_warning(),
    })
}

fn narrow(call: &'static str, bytes: usize) -> Result<c_int> {
    bytes
        .try_into()
        .map_err(|_| Error::TooLarge { call, bytes })
}

pub(super) fn narrow_all(
    call: &'static str,
    sizes: &[usize],
) -> Result<ArrayVec<c_int, GROUP_MAX>> {
    sizes.iter().map(|&bytes| narrow(call, bytes)).collect()
}
