//! The two ends of a connection.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::request::Call;
use super::table::narrow_all;
use super::{Buffer, Context, GARBAGE_PTR, GpuMemory, Opaque, Request, Result, Slot, Table};
use crate::GROUP_MAX;

/// One end of a connection: a [`SendComm`] or a [`RecvComm`].
#[derive(Debug)]
pub struct Comm<Direction> {
    shared: Arc<SharedComm>,
    direction: PhantomData<Direction>,
}

/// Marks the end that connected.
#[derive(Debug)]
pub enum Sending {}
/// Marks the end that accepted.
#[derive(Debug)]
pub enum Receiving {}

/// The sending end of a connection.
pub type SendComm = Comm<Sending>;
/// The receiving end of a connection.
pub type RecvComm = Comm<Receiving>;

type Close = unsafe fn(&Table, *mut c_void) -> Result<()>;

#[derive(Debug)]
pub(super) struct SharedComm {
    pub(super) context: Context,
    pub(super) raw: Opaque,
    /// `None` once closed.
    close: Option<Close>,
}

impl<Direction> Comm<Direction> {
    fn closed_by(close: Close, context: &Context, raw: *mut c_void) -> Self {
        let shared = SharedComm {
            context: context.clone(),
            raw: Opaque(raw),
            close: Some(close),
        };
        Self {
            shared: Arc::new(shared),
            direction: PhantomData,
        }
    }

    /// Maps `len` bytes of zeroes on pages of their own, and calls `regMr`.
    pub fn register(&self, len: usize) -> Result<Buffer> {
        Buffer::anonymous(&self.shared, len)
    }

    /// Calls `regMr` for GPU memory.
    pub fn register_gpu(&self, memory: impl GpuMemory) -> Result<Buffer> {
        Buffer::on_gpu(&self.shared, Box::new(memory), None)
    }

    /// Calls `regMrDmaBuf` for GPU memory, and then closes `fd` as NCCL does.
    ///
    /// # Safety
    ///
    /// `fd` is a dmabuf of exactly that memory.
    pub unsafe fn register_dma_buf(&self, memory: impl GpuMemory, fd: OwnedFd) -> Result<Buffer> {
        Buffer::on_gpu(&self.shared, Box::new(memory), Some(fd.as_fd()))
    }

    /// Calls `closeSend` or `closeRecv`. To close with work in flight, first drop its requests.
    ///
    /// # Panics
    ///
    /// If a buffer or an unfinished request of this connection is still alive.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.shared)
            .expect("the connection is still in use")
            .close()
    }

    /// The plugin's pointer, for calls through [`Table`].
    pub fn as_ptr(&self) -> *mut c_void {
        self.shared.raw.0
    }

    /// Lets `start` make a request, under the progress lock and with `buffers` on loan.
    fn post<'a>(
        &self,
        call: Call,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        start: impl FnOnce(&Table, *mut *mut c_void) -> Result<()>,
    ) -> Result<Option<Request>> {
        let loans = buffers
            .into_iter()
            .map(|buffer| buffer.lend_to(&self.shared))
            .collect();
        let (context, mut request) = (&self.shared.context, GARBAGE_PTR);
        let _progress = context.lock_progress();
        let outcome = start(context.table(), &raw mut request).map(|()| request);
        Request::posted(call, outcome, loans)
    }
}

impl SendComm {
    pub(super) fn new(context: &Context, raw: *mut c_void) -> Self {
        Self::closed_by(Table::close_send, context, raw)
    }

    /// Calls `isend` once, for `range` of `buffer`. `None` means "try again".
    ///
    /// # Panics
    ///
    /// If the buffer belongs to another connection, or the range lies outside it.
    pub fn isend(
        &self,
        buffer: &Buffer,
        range: impl RangeBounds<usize>,
        tag: c_int,
    ) -> Result<Option<Request>> {
        let (data, size) = buffer.locate(range);
        self.post(Call::Isend, [buffer], |table, request| {
            // SAFETY: `post` keeps the rules, and the range lies in the registration.
            unsafe { table.isend(self.as_ptr(), data, size, tag, buffer.mhandle(), request) }
        })
    }
}

impl RecvComm {
    pub(super) fn new(context: &Context, raw: *mut c_void) -> Self {
        Self::closed_by(Table::close_recv, context, raw)
    }

    /// Calls `irecv` once, for a group of [`Buffer::slot`]s. `None` means "try again".
    ///
    /// # Panics
    ///
    /// Unless there are 1 to [`GROUP_MAX`] slots, all in buffers of this connection.
    pub fn irecv(&self, slots: &mut [Slot<'_>]) -> Result<Option<Request>> {
        let mut group = Group::new(slots);
        let (data, mhandles) = (group.data.as_mut_ptr(), group.mhandles.as_mut_ptr());
        let (sizes, tags) = (Some(&mut group.sizes[..]), group.tags.as_mut_ptr());
        self.post(
            Call::Irecv,
            slots.iter().map(|slot| &*slot.buffer),
            |table, request| {
                // SAFETY: `post` keeps the rules, and each array has `count` entries.
                unsafe {
                    table.irecv(
                        self.as_ptr(),
                        group.count,
                        data,
                        sizes,
                        tags,
                        mhandles,
                        request,
                    )
                }
            },
        )
    }

    /// Calls `iflush`, which ignores the slots' tags. `None` means "already flushed".
    ///
    /// # Panics
    ///
    /// As [`Self::irecv`].
    pub fn iflush(&self, slots: &mut [Slot<'_>]) -> Result<Option<Request>> {
        let mut group = Group::new(slots);
        let mut sizes = narrow_all("iflush", &group.sizes)?;
        let (data, mhandles) = (group.data.as_mut_ptr(), group.mhandles.as_mut_ptr());
        self.post(
            Call::Iflush,
            slots.iter().map(|slot| &*slot.buffer),
            |table, request| {
                // SAFETY: as in `irecv`.
                unsafe {
                    table.iflush(
                        self.as_ptr(),
                        group.count,
                        data,
                        sizes.as_mut_ptr(),
                        mhandles,
                        request,
                    )
                }
            },
        )
    }
}

/// Slots as the ABI's parallel arrays, which the plugin may overwrite.
struct Group {
    count: c_int,
    data: ArrayVec<*mut c_void, GROUP_MAX>,
    sizes: ArrayVec<usize, GROUP_MAX>,
    tags: ArrayVec<c_int, GROUP_MAX>,
    mhandles: ArrayVec<*mut c_void, GROUP_MAX>,
}

impl Group {
    fn new(slots: &[Slot<'_>]) -> Self {
        assert!(
            (1..=GROUP_MAX).contains(&slots.len()),
            "a group has 1 to {GROUP_MAX} slots"
        );
        Self {
            count: slots.len() as c_int,
            data: slots.iter().map(|slot| slot.data).collect(),
            sizes: slots.iter().map(|slot| slot.size).collect(),
            tags: slots.iter().map(|slot| slot.tag).collect(),
            mhandles: slots.iter().map(|slot| slot.buffer.mhandle()).collect(),
        }
    }
}

impl SharedComm {
    fn close(&mut self) -> Result<()> {
        let Some(close) = self.close.take() else {
            return Ok(());
        };
        // NCCL stops its progress thread before it closes anything.
        let _locks = (self.context.lock_service(), self.context.lock_progress());
        // SAFETY: rule 2 holds, and by rule 1 no buffer or request is left.
        unsafe { close(self.context.table(), self.raw.0) }
    }
}

impl Drop for SharedComm {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
