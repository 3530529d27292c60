//! The data calls, which one of NCCL's proxy threads makes for each collComm.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::{CollComm, Context, Listener, Place, RawSignal, RawSpan, RawTarget, Table, Window};
use crate::client::{Error, GARBAGE_PTR, Handle, Opaque, Result};
use crate::rma::{OptFlags, SignalOp};

impl Listener {
    /// Calls `connect`, which returns once every rank has called it. `handles` are in rank order.
    pub fn connect(&self, handles: &[Handle], rank: usize) -> Result<(CollComm, Proxy)> {
        let comm = self.connect_comm(handles, rank)?;
        Ok((comm.clone(), Proxy(comm)))
    }
}

/// The right to make a collComm's data calls, which take no lock and allocate nothing.
///
/// Its methods panic if they are given another collComm's context, window or request.
#[derive(Debug)]
pub struct Proxy(CollComm);

/// A peer, and one of the contexts of a set.
#[derive(Clone, Copy, Debug)]
pub struct Target<'c> {
    set: &'c Context,
    context: c_int,
    rank: u32,
    flags: OptFlags,
}

impl Context {
    /// The way to `rank` in this set's context number `context`.
    #[inline]
    pub fn to(&self, context: usize, rank: usize) -> Target<'_> {
        Target {
            set: self,
            context: context as c_int,
            rank: rank as u32,
            flags: OptFlags::empty(),
        }
    }
}

impl Target<'_> {
    /// Says, from v15, that another request for this target follows at once.
    pub fn with_more_to_follow(mut self) -> Self {
        self.flags |= OptFlags::AGGREGATE_REQUESTS;
        self
    }
}

/// The bytes of a put or a get.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// This rank's end.
    pub local: Place<'a>,
    /// The peer's end.
    pub remote: Place<'a>,
    /// How many bytes.
    pub len: usize,
}

/// An add to a counter at the peer.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    /// The counter.
    pub counter: Place<'a>,
    /// The operation.
    pub op: SignalOp,
    /// Its operand.
    pub value: u64,
    /// Whether it vouches for the earlier puts of its context too.
    pub is_strong: bool,
}

impl<'a> Signal<'a> {
    /// A strong signal that adds one.
    pub fn increment(counter: Place<'a>) -> Self {
        Self {
            op: SignalOp::INC,
            ..Self::add(counter, 0)
        }
    }

    /// A strong signal that adds `value`.
    pub fn add(counter: Place<'a>, value: u64) -> Self {
        Self {
            counter,
            op: SignalOp::ADD,
            value,
            is_strong: true,
        }
    }
}

/// A put, get or flush.
#[derive(Debug)]
#[must_use = "a request is freed only by testing it until it is done"]
pub struct Request<'c> {
    /// Null once it is done or has failed.
    raw: Opaque,
    set: &'c Context,
}

impl Request<'_> {
    /// The plugin's pointer, for calls through [`Table`]. Null once the request has ended.
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.0
    }
}

impl Proxy {
    /// Calls `iput`. With no `span` it passes no bytes and null handles.
    #[inline]
    pub fn iput<'c>(&mut self, to: Target<'c>, span: Option<Span<'_>>) -> Result<Request<'c>> {
        let span = self.span(span);
        // SAFETY: rules 1 to 3 hold.
        self.start("iput", to, |table, to, out| unsafe {
            table.iput(to, span, out)
        })
    }

    /// Calls `iputSignal`. With no `span` it passes no bytes and null handles.
    #[inline]
    pub fn iput_signal<'c>(
        &mut self,
        to: Target<'c>,
        span: Option<Span<'_>>,
        signal: Signal<'_>,
    ) -> Result<Request<'c>> {
        let span = self.span(span);
        let signal = RawSignal {
            counter: signal.counter.for_use_by(&self.0),
            value: signal.value,
            op: signal.op,
            is_strong: signal.is_strong,
        };
        // SAFETY: rules 1 to 3 hold.
        self.start("iputSignal", to, |table, to, out| unsafe {
            table.iput_signal(to, span, signal, out)
        })
    }

    /// Calls `iget`.
    #[inline]
    pub fn iget<'c>(&mut self, from: Target<'c>, span: Span<'_>) -> Result<Request<'c>> {
        let span = self.span(Some(span));
        // SAFETY: rules 1 to 3 hold.
        self.start("iget", from, |table, from, out| unsafe {
            table.iget(from, span, out)
        })
    }

    /// Calls `iflush`. The request may be done from the start.
    pub fn iflush<'c>(&mut self, from: Target<'c>, window: Option<&Window>) -> Result<Request<'c>> {
        let mhandle = window.map_or(null_mut(), |it| it.at(0).for_use_by(&self.0).1);
        // SAFETY: rules 1 to 3 hold.
        self.start("iflush", from, |table, from, out| unsafe {
            table.iflush(from, mhandle, out)
        })
    }

    /// Calls `test` once, and tells whether the request is done. Once it has ended, nothing is called.
    #[inline]
    pub fn test(&mut self, request: &mut Request<'_>) -> Result<bool> {
        if request.raw.0.is_null() {
            return Ok(true);
        }
        self.0.assert_is(&request.set.0.parent);
        // NCCL passes 0, which a plugin may leave there.
        let mut done = 0;
        // SAFETY: rules 1, 2 and 4 hold, and the other pointer is to a local.
        let outcome = unsafe { (self.0.table()).test(self.0.as_ptr(), request.raw.0, &mut done) };
        if outcome.is_ok() && done == 0 {
            return Ok(false);
        }
        request.raw.0 = null_mut();
        outcome.map(|()| true)
    }

    /// Calls `rmaProgress`, if the plugin has it.
    #[inline]
    pub fn progress(&mut self, set: &Context) -> Result<()> {
        self.0.assert_is(&set.0.parent);
        // SAFETY: rules 1 and 2 hold.
        unsafe { self.0.table().progress(set.as_ptr()) }
    }

    #[inline(always)]
    fn span(&self, span: Option<Span<'_>>) -> RawSpan {
        span.map_or_else(RawSpan::default, |span| RawSpan {
            local: span.local.for_use_by(&self.0),
            remote: span.remote.for_use_by(&self.0),
            len: span.len,
        })
    }

    #[inline(always)]
    fn start<'c>(
        &mut self,
        call: &'static str,
        target: Target<'c>,
        start: impl FnOnce(&Table, RawTarget, *mut *mut c_void) -> Result<()>,
    ) -> Result<Request<'c>> {
        let (set, mut raw) = (target.set, GARBAGE_PTR);
        self.0.assert_is(&set.0.parent);
        let target = RawTarget {
            rma_context: set.as_ptr(),
            context: target.context,
            rank: target.rank,
            flags: target.flags,
        };
        start(self.0.table(), target, &raw mut raw)?;
        // There is no "try again": only a flush may make no request.
        if raw == GARBAGE_PTR || (raw.is_null() && call != "iflush") {
            let output = "request";
            return Err(Error::BadOutput { call, output });
        }
        let raw = Opaque(raw);
        Ok(Request { raw, set })
    }
}
