//! The owner's side of a connection's receiving end.

use core::ops::Deref;

use super::end::{End, Peer};
use super::engine::Engine;
use crate::base::{Error, FLUSH_BYTES, HostName, MAX_GROUP, MAX_RECEIVES, RequestId, rarely};
use crate::conn::{FlushQueue, flush_status_index};
use crate::engine::Driver;
use crate::mr::Slice;
use crate::platform::Platform;
use crate::sync::FallibleArc;
use crate::wire::{Filled, RemoteBuffer};

/// How many bytes each buffer of a receive got, in the order of the buffers. A flush has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    count: usize,
    sizes: [u32; MAX_GROUP],
}

impl Sizes {
    /// In place of a size: the buffer was [recalled](Receiver::recall), and has had no message.
    pub const RETURNED: u32 = Filled::RETURNED;
}

impl Deref for Sizes {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.sizes[..self.count]
    }
}

/// The end of a connection that receives. Dropping it closes the connection, and aborts any
/// receives that are still in flight: once the drop returns, nothing more lands in them.
#[derive(derive_more::Debug)]
#[debug("Receiver({end:?})")]
pub struct Receiver<P: Platform> {
    pub(super) end: End<P>,
    /// By id. Receives have the first [`MAX_RECEIVES`] ids, and flushes as many more.
    group_lens: [u8; MAX_RECEIVES],
    /// The tag that was last noted as the peer's rank.
    last_tag: i32,
    flushes: FallibleArc<FlushQueue<P>>,
}

impl<P: Platform> Receiver<P> {
    pub(super) fn new(end: End<P>, flushes: FallibleArc<FlushQueue<P>>) -> Self {
        Self {
            end,
            group_lens: [0; _],
            last_tag: -1,
            flushes,
        }
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine<P> {
        &self.end.engine
    }

    /// The host of the other end.
    pub fn peer_host(&self) -> HostName {
        self.end.peer.host()
    }

    /// The engine of the other end.
    pub fn peer(&self) -> &Peer {
        &self.end.peer
    }

    /// The private data that the other end gave, in [`ConnectOptions`](super::ConnectOptions).
    pub fn peer_private_data(&self) -> u64 {
        self.end.private_data
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.end.rails
    }

    /// Starts to receive one message into each buffer of `group`, chosen by the tag beside it.
    ///
    /// `None` means "not yet: call again". That is the answer while the oldest unfinished receive
    /// is [`MAX_RECEIVES`] behind, or the engine has all the buffers open that it can.
    ///
    /// Where [posts are slow](crate::rail::Capabilities::has_slow_posts), the sender may hear later of receives
    /// that are started in a row, and of the next after those: when a request is next tested and not done, or else when upkeep finds the engine idle.
    #[inline(always)]
    pub fn receive(&mut self, group: &[(Slice<'_, P>, i32)]) -> Result<Option<RequestId>, Error> {
        if !(1..=MAX_GROUP).contains(&group.len()) {
            return rarely(Err(Error::BadGroup(group.len())));
        }
        let (end, tag) = (&self.end, group[0].1);
        if tag != self.last_tag && end.engine.0.device.options.tags_are_ranks {
            self.last_tag = rarely(tag);
            end.peer.state.note_rank(tag);
        }
        if group.len() > 1 {
            end.engine.need_rma("a receive of several buffers")?;
        }
        for (slice, _) in group {
            slice.check_for(end.engine.id(), end.id)?;
        }
        let (id, is_one_of_many, mut started) = (end.id, end.is_batching, None);
        if let Some((mut driver, request, waiter)) = self.end.begin(MAX_GROUP) {
            self.group_lens[request.index()] = group.len() as u8;
            match driver.receive(id, request, group, is_one_of_many) {
                Some(true) => started = Some(request),
                _ => driver.progress_if_due(waiter),
            }
        }
        self.end.answer(started)
    }

    /// Asks the sender not to let the receives that are in flight cut a send or hold it up.
    ///
    /// This is no cancel: each stays in flight until it meets a send, is in the way of one, or its
    /// sender closes. One message then ends a whole group. Buffers that have had none have the size
    /// [`Sizes::RETURNED`], so compare with that before using a size.
    ///
    /// Later receives are not affected. Under SENDRECV this does nothing. Unlike the data calls, it
    /// may wait for another thread.
    pub fn recall(&mut self) {
        if self.end.engine.0.limits.has_rma {
            self.end.engine.0.lock().recall(self.end.id);
        }
    }

    /// Has no [`Stall`](super::Stall) reported of a receive for which the peer has sent nothing, as suits an
    /// owner that posts receives ahead of need. Unlike the data calls, it may wait for another thread.
    pub fn allow_idle_receives(&mut self) {
        self.end.engine.0.lock().allow_idle_receives(self.end.id);
    }

    /// If the connection has failed, does now what dropping this would. Nothing then lands in the buffers
    /// of its receives, and its calls go on giving that error.
    pub fn abort_if_failed(&mut self) {
        self.end.abort_if_failed();
    }

    /// Starts to make what was received into `data` visible to the device that owns the memory.
    ///
    /// Unlike the other calls it is never put off: `None` means that there is nothing to flush.
    pub fn flush(&mut self, data: Slice<'_, P>) -> Result<Option<RequestId>, Error> {
        data.check_for(self.end.engine.id(), self.end.id)?;
        self.end.status.check()?;
        let by_read = self.end.engine.0.device.options.flush_by_read;
        let Some(span) = by_read.then(|| data.queued_span(FLUSH_BYTES)).flatten() else {
            return Ok(None);
        };
        let free = (self.end.in_use[0] >> MAX_RECEIVES).trailing_ones() as usize;
        if free == MAX_RECEIVES {
            return rarely(Err(Error::TooManyFlushes));
        }
        self.end.status.begin(flush_status_index(free));
        self.flushes.push(free, span);
        if let Some(mut driver) = self.end.engine.enter() {
            driver.post_now(self.end.id);
        }
        self.end
            .answer(Some(RequestId((MAX_RECEIVES + free) as u8)))
    }

    /// Lets the sender [write](super::Sender::write) and [read](super::Sender::read) `buffer`, for
    /// as long as this connection lasts. The result must reach it somehow, such as in a message.
    ///
    /// Nothing tells this end of those operations. Dropping the buffer's registration first aborts
    /// the connection, and closing before the sender does costs the engine a fence. Unlike the data
    /// calls, this one may wait for another thread and allocate.
    pub fn export(&mut self, buffer: Slice<'_, P>) -> Result<RemoteBuffer, Error> {
        let end = &mut self.end;
        buffer.check_for(end.engine.id(), end.id)?;
        end.engine.need_rma("exporting a buffer")?;
        end.has_exported = true;
        let remote = end.engine.0.lock().export(end.id, buffer);
        end.status.check()?;
        remote.ok_or(Error::EngineClosed)
    }

    /// Returns the sizes received once `request` is done. Its id is then free.
    ///
    /// Once the connection has failed, every request that was not done gives that error. Bytes may
    /// still land in its buffers, until their registration or this receiver is dropped, or it is
    /// [aborted](Self::abort_if_failed).
    pub fn test(&mut self, request: RequestId) -> Result<Option<Sizes>, Error> {
        let (first_index, count) = match self.group_lens.get(request.index()) {
            Some(&len) => (request.index() * MAX_GROUP, len.into()),
            None => (flush_status_index(request.index() - MAX_RECEIVES), 0),
        };
        let (id, has_flushes) = (self.end.id, count == 0 && !self.flushes.is_empty());
        let prepare = has_flushes.then_some(|driver: &mut Driver<P>| driver.post_now(id));
        let first = self.end.test(request, first_index, prepare)?;
        let Some(first) = first else { return Ok(None) };
        let mut sizes = [0; MAX_GROUP];
        sizes[0] = first;
        if count > 1 {
            for (index, size) in (1..count).zip(&mut sizes[1..]) {
                *size = self.end.status.size(first_index, index);
            }
        }
        Ok(Some(Sizes { count, sizes }))
    }
}
