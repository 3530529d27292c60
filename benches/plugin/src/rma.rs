//! The one-sided calls that are timed. They keep the invariants of [`crate::calls`].
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::thread;

use anyhow::{Result, ensure};
use multirail_nccl_abi::client::Handle;
use multirail_nccl_abi::client::rma::{
    Context, Listener, RawSignal, RawSpan, RawTarget, Table, Window,
};
use multirail_nccl_abi::rma::{MrFlags, OptFlags, SignalOp};

use crate::calls::{DEVICE, LoadedPlugin, leak};
use crate::gpu::{self, Allocation, Words};

const COUNTER_BYTES: usize = size_of::<u64>();

/// A put that is not yet done.
pub(crate) struct Request(*mut c_void);

/// One of two ranks, with a window and a counter for each context, all in GPU memory.
pub(crate) struct Rank {
    table: Table,
    comm: *mut c_void,
    contexts: *mut c_void,
    peer: u32,
    window: *mut c_void,
    signals: *mut c_void,
    counters: Words,
}

// SAFETY: NCCL too hands these pointers to the thread that makes the data calls.
unsafe impl Send for Rank {}

impl Rank {
    pub(crate) fn pair(
        plugin: LoadedPlugin,
        contexts: usize,
        window_bytes: usize,
    ) -> Result<[Self; 2]> {
        let prepare = || {
            let memory = [
                Allocation::new(window_bytes)?,
                Allocation::new(contexts * COUNTER_BYTES)?,
            ];
            anyhow::Ok((&*leak(plugin.rma_rank()?.listen(DEVICE)?), memory))
        };
        let [first, second] = [prepare()?, prepare()?];
        let handles = [first.0.handle(), second.0.handle()];
        // Connecting and registering return only once both ranks have called them.
        let other = thread::spawn(move || Self::join(second.0, &handles, 1, contexts, second.1));
        let first = Self::join(first.0, &handles, 0, contexts, first.1)?;
        Ok([first, other.join().expect("a rank has panicked")?])
    }

    fn join(
        listener: &Listener,
        handles: &[Handle],
        rank: usize,
        contexts: usize,
        [window, counters]: [Allocation; 2],
    ) -> Result<Self> {
        gpu::enter()?;
        let (comm, _) = leak(listener.connect(handles, rank)?);
        let contexts: &Context = leak(comm.create_context(contexts as c_int)?);
        let register =
            |memory, flags| anyhow::Ok(Window::mhandle(leak(comm.register_gpu(memory, flags)?)));
        Ok(Self {
            table: *comm.table(),
            comm: comm.as_ptr(),
            contexts: contexts.as_ptr(),
            peer: 1 - rank as u32,
            window: register(window, MrFlags::empty())?,
            counters: counters.words()?,
            // These are the flags of NCCL's own signals.
            signals: register(counters, MrFlags::FORCE_SO | MrFlags::SIGNAL_NEVER_RESET)?,
        })
    }

    /// Puts bytes at the same offset of the peer's window. A signal adds one to the context's counter.
    #[inline(always)]
    pub(crate) fn put(
        &self,
        context: usize,
        offset: usize,
        len: usize,
        has_signal: bool,
    ) -> Result<Request> {
        let to = RawTarget {
            rma_context: self.contexts,
            context: context as c_int,
            rank: self.peer,
            flags: OptFlags::empty(),
        };
        let (place, mut request) = ((offset as u64, self.window), null_mut());
        let span = RawSpan {
            local: place,
            remote: place,
            len,
        };
        let signal = RawSignal {
            counter: ((context * COUNTER_BYTES) as u64, self.signals),
            value: 1,
            op: SignalOp::INC,
            is_strong: true,
        };
        // SAFETY: the invariants. The CPU never follows an address of GPU memory.
        unsafe {
            match has_signal {
                true => self.table.iput_signal(to, span, signal, &raw mut request),
                false => self.table.iput(to, span, &raw mut request),
            }
        }?;
        ensure!(!request.is_null(), "a put gave no request");
        Ok(Request(request))
    }

    /// Tests the request, if there is one, and takes it if it is done.
    #[inline(always)]
    pub(crate) fn test(&self, request: &mut Option<Request>) -> Result<()> {
        if let Some(Request(raw)) = *request {
            let mut is_done = 0;
            // SAFETY: the invariants. The request is not yet done.
            unsafe { self.table.test(self.comm, raw, &raw mut is_done) }?;
            request.take_if(|_| is_done != 0);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn progress(&self) -> Result<()> {
        // SAFETY: the invariants.
        Ok(unsafe { self.table.progress(self.contexts) }?)
    }

    /// A context's counter, as the GPU sees it.
    pub(crate) fn counter(&self, context: usize) -> Result<u64> {
        self.counters.read(context)
    }
}
