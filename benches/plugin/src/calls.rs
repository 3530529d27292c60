//! The calls that are timed. They bypass the safe client, whose locks and reference counts would be
//! counted as the plugin's cost.
//!
//! # Invariants
//!
//! 1. A process loads one plugin, which the user vouches for by naming it.
//! 2. Nothing is closed, unmapped or unloaded, so whatever the plugin was given stays valid.
//! 3. As in NCCL, one thread at a time makes a context's data calls, and one its other calls.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use multirail_nccl_abi::client::{
    Buffer, Comm, Context, Plugin, Receiving, RecvComm, SendComm, Sending, Table, rma,
};
use multirail_nccl_abi::{GROUP_MAX, PtrKind};

use crate::gpu::Allocation;

/// The most requests that NCCL keeps in flight on a connection.
pub(crate) const WINDOW_MAX: usize = 8;
pub(crate) const DEVICE: c_int = 0;

/// Leaks `value`, for invariant 2.
pub(crate) fn leak<T>(value: T) -> &'static mut T {
    Box::leak(Box::new(value))
}

/// Ends the process without the libraries' destructors, which do not expect open connections.
pub(crate) fn exit(status: u8) -> ! {
    // SAFETY: it may be called at any time.
    unsafe { libc::_exit(status.into()) }
}

/// The loaded plugin.
#[derive(Clone, Copy)]
pub(crate) struct LoadedPlugin(&'static Plugin);

/// Both ends of a connection.
pub(crate) type Connection = &'static (SendComm, RecvComm);

/// The contexts at the two ends of a connection, which may be the same one.
#[derive(Clone, Copy)]
pub(crate) struct Ranks {
    pub(crate) sender: &'static Context,
    pub(crate) receiver: &'static Context,
}

impl LoadedPlugin {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        // SAFETY: invariant 1.
        Ok(Self(leak(unsafe { Plugin::load(path, None) }?)))
    }

    /// Makes a context, and queries its devices as NCCL does before it connects.
    pub(crate) fn rank(self) -> Result<&'static Context> {
        let context = leak(self.0.init(1)?);
        ensure!(context.devices()? > DEVICE, "the plugin has no device");
        context.properties(DEVICE)?;
        Ok(context)
    }

    /// Makes a context for one-sided operations with the newest table, after one for messages.
    pub(crate) fn rma_rank(self) -> Result<&'static rma::Instance> {
        self.rank()?;
        let instance = leak(self.0.rma(None)?.init(1)?);
        ensure!(instance.devices()? > DEVICE, "the plugin has no device");
        instance.properties(DEVICE)?;
        Ok(instance)
    }

    pub(crate) fn ranks(self) -> Result<Ranks> {
        Ok(Ranks {
            sender: self.rank()?,
            receiver: self.rank()?,
        })
    }
}

impl Ranks {
    /// Connects with no deadline, since the parent process kills a worker that hangs.
    pub(crate) fn connect(self) -> Result<Connection> {
        let link = (self.sender).connect_to(self.receiver, DEVICE, Duration::MAX)?;
        Ok(leak(link))
    }
}

/// One end of a connection, with a window of messages of one size.
pub(crate) struct ConnectionEnd<Direction> {
    table: &'static Table,
    comm: *mut c_void,
    data: *mut u8,
    mhandle: *mut c_void,
    /// The length that each request offers, and the one that it must report.
    bytes: usize,
    message_bytes: usize,
    window: usize,
    posted: usize,
    done: usize,
    requests: [*mut c_void; WINDOW_MAX],
    buffer: &'static Buffer,
    direction: PhantomData<Direction>,
}

// SAFETY: NCCL too hands these pointers to the thread that makes the data calls.
unsafe impl<Direction> Send for ConnectionEnd<Direction> {}

impl<Direction> ConnectionEnd<Direction> {
    /// Registers a buffer for the window, and fills it with `filler`.
    pub(crate) fn new(
        plugin: LoadedPlugin,
        comm: &'static Comm<Direction>,
        (bytes, window): (usize, usize),
        filler: u8,
    ) -> Result<Self> {
        let mut buffer = comm.register(bytes * window)?;
        buffer.bytes_mut().fill(filler);
        Ok(Self::over(plugin, comm, buffer, (bytes, window)))
    }

    /// Registers a full window of GPU memory, whose requests offer `bytes` and carry `message_bytes`.
    pub(crate) fn on_gpu(
        plugin: LoadedPlugin,
        comm: &'static Comm<Direction>,
        bytes: usize,
        message_bytes: usize,
    ) -> Result<Self> {
        let buffer = comm.register_gpu(Allocation::new(bytes * WINDOW_MAX)?)?;
        Ok(Self {
            message_bytes,
            ..Self::over(plugin, comm, buffer, (bytes, WINDOW_MAX))
        })
    }

    fn over(
        plugin: LoadedPlugin,
        comm: &'static Comm<Direction>,
        buffer: Buffer,
        (bytes, window): (usize, usize),
    ) -> Self {
        assert!(window.is_power_of_two() && window <= WINDOW_MAX);
        let buffer = leak(buffer);
        Self {
            table: plugin.0.table(),
            comm: comm.as_ptr(),
            data: buffer.as_ptr(),
            mhandle: buffer.mhandle(),
            bytes,
            message_bytes: bytes,
            window,
            posted: 0,
            done: 0,
            requests: [null_mut(); WINDOW_MAX],
            buffer,
            direction: PhantomData,
        }
    }

    pub(crate) fn posted(&self) -> usize {
        self.posted
    }

    /// The bytes of the window's first slot, unless a request is in flight.
    pub(crate) fn first_message(&self) -> Option<&[u8]> {
        (self.done == self.posted).then(|| &self.buffer.bytes()[..self.bytes])
    }

    /// Starts requests until the window is full, `goal` is reached, or the plugin says "not yet".
    #[inline(always)]
    fn fill(
        &mut self,
        goal: usize,
        start: impl Fn(&Self, *mut c_void, *mut *mut c_void) -> Result<()>,
    ) -> Result<()> {
        let end = goal.min(self.done + self.window);
        while self.posted < end {
            let (slot, mut request) = (self.posted & (self.window - 1), null_mut());
            let data = self.data.wrapping_add(slot * self.bytes);
            start(self, data.cast(), &raw mut request)?;
            if request.is_null() {
                break;
            }
            self.requests[self.posted % WINDOW_MAX] = request;
            self.posted += 1;
        }
        Ok(())
    }

    /// Tests requests in order, up to the first that waits. Returns how many are done in all.
    #[inline(always)]
    pub(crate) fn reap(&mut self) -> Result<usize> {
        self.reap_until(self.posted)
    }

    /// As [`reap`](Self::reap), for the oldest request alone.
    #[inline(always)]
    pub(crate) fn reap_one(&mut self) -> Result<usize> {
        self.reap_until(self.posted.min(self.done + 1))
    }

    #[inline(always)]
    fn reap_until(&mut self, end: usize) -> Result<usize> {
        while self.done < end {
            let request = self.requests[self.done % WINDOW_MAX];
            let (mut is_done, mut sizes) = (0, [0; GROUP_MAX]);
            // SAFETY: the invariants. The request is not yet done, and `sizes` holds any group.
            unsafe { self.table.test(request, &mut is_done, sizes.as_mut_ptr()) }?;
            if is_done == 0 {
                break;
            }
            ensure!(
                sizes[0] as usize == self.message_bytes,
                "test gave a wrong size"
            );
            self.done += 1;
        }
        Ok(self.done)
    }
}

impl ConnectionEnd<Sending> {
    #[inline(always)]
    pub(crate) fn post(&mut self, goal: usize) -> Result<()> {
        self.fill(
            goal,
            #[inline(always)]
            |it, data, request| {
                // SAFETY: the invariants. The slot is registered, and in no other request.
                Ok(unsafe { (it.table).isend(it.comm, data, it.bytes, 0, it.mhandle, request) }?)
            },
        )
    }
}

impl ConnectionEnd<Receiving> {
    #[inline(always)]
    pub(crate) fn post(&mut self, goal: usize) -> Result<()> {
        self.fill(
            goal,
            #[inline(always)]
            |it, mut data, request| {
                let (mut sizes, mut tag, mut mhandle) = ([it.bytes], 0, it.mhandle);
                let (data, sizes, mhandles) =
                    (&raw mut data, Some(&mut sizes[..]), &raw mut mhandle);
                // SAFETY: as for a send. Each array has one entry, which the plugin may overwrite.
                Ok(unsafe {
                    (it.table).irecv(it.comm, 1, data, sizes, &mut tag, mhandles, request)
                }?)
            },
        )
    }
}

/// Separate ranges of host memory to register.
pub(crate) struct Regions {
    table: &'static Table,
    comm: &'static SendComm,
    pages: &'static MmapRaw,
    /// The distance between regions: a page to register, and a page of gap.
    stride: usize,
}

impl Regions {
    pub(crate) fn new(plugin: LoadedPlugin, comm: &'static SendComm, count: usize) -> Result<Self> {
        let stride = 2 * rustix::param::page_size();
        let pages = MmapOptions::new().len(count * stride).map_anon()?;
        Ok(Self {
            table: plugin.0.table(),
            comm,
            pages: leak(pages.into()),
            stride,
        })
    }

    /// Registers region `index`, and never deregisters it.
    pub(crate) fn register_and_keep(&self, index: usize) -> Result<()> {
        self.register(index, self.stride / 2).map(drop)
    }

    /// Registers a part of region `index`, and deregisters it.
    #[inline(always)]
    pub(crate) fn register_and_deregister(&self, index: usize) -> Result<()> {
        let mhandle = self.register(index, self.stride / 4)?;
        // SAFETY: the invariants. The handle is new, and is not used again.
        Ok(unsafe { self.table.dereg_mr(self.comm.as_ptr(), mhandle) }?)
    }

    #[inline(always)]
    fn register(&self, index: usize, bytes: usize) -> Result<*mut c_void> {
        assert!(index * self.stride < self.pages.len());
        let data = self.pages.as_mut_ptr().wrapping_add(index * self.stride);
        let (comm, mut mhandle) = (self.comm.as_ptr(), null_mut());
        // SAFETY: the invariants. The range is mapped.
        unsafe { (self.table).reg_mr(comm, data.cast(), bytes, PtrKind::HOST, &mut mhandle) }?;
        Ok(mhandle)
    }
}
