//! One thread's one-sided transfers.

use alloc::vec::Vec;
use core::ops::Range;

use super::agent::Link;
use super::engine::Engine;
use crate::base::{ConnectionId, Error, MAX_NOTIFICATION_BYTES, heap, rarely};
use crate::engine::Driver;
use crate::platform::Platform;
use crate::protocol::rma::{QueueId, Segment, Table, Transfer};

/// While transfers keep starting, [`Queue::end_round`] polls once for this many.
const SUBMITS_PER_POLL: u32 = 4;

/// Names a transfer of one queue until it is reported done or failed. Like a file descriptor, it is small,
/// and may then be given to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub u32);

#[derive(Default)]
#[repr(u8)]
enum State {
    #[default]
    Free,
    /// With the queue's count of polls when the transfer was submitted or last tested.
    Pending(u32),
    Done,
    Failed(Error),
}

/// A transfer that was submitted while another thread had the engine's lock.
struct Deferred {
    id: u32,
    link: ConnectionId,
    stream: u16,
    /// Without its segments and its notification, which are these parts of the backlog's.
    transfer: Transfer<'static>,
    segments: Range<usize>,
    bytes: Option<Range<usize>>,
}

/// It holds no reference to any memory, so the engine need not know of it.
#[derive(Default)]
struct Backlog {
    transfers: Vec<Deferred>,
    segments: Vec<Segment>,
    bytes: Vec<u8>,
}

/// Submits transfers and tests them. Its calls never wait for another thread, and allocate only while it or
/// its engine has more transfers than ever before. There is no limit on those.
///
/// Dropping it leaves its transfers to end by themselves.
#[derive(derive_more::Debug)]
#[debug("Queue({engine:?})")]
pub struct Queue<P: Platform> {
    engine: Engine<P>,
    transfers: Transfers,
}

struct Transfers {
    queue: QueueId,
    states: Table<State>,
    backlog: Backlog,
    polls: u32,
    /// How many transfers have been submitted since the last poll, and how many of those before this round.
    submits: u32,
    earlier_submits: u32,
}

impl<P: Platform> Engine<P> {
    /// Opens a queue. Give each thread that submits transfers its own.
    pub fn open_queue(&self) -> Result<Queue<P>, Error> {
        let transfers = Transfers {
            queue: self.0.lock().rma().completions.open_queue()?,
            states: Table::default(),
            backlog: Backlog::default(),
            polls: 0,
            submits: 0,
            earlier_submits: 0,
        };
        let engine = self.clone();
        Ok(Queue { engine, transfers })
    }
}

impl<P: Platform> Queue<P> {
    /// Starts `transfer` on `link`, or queues it. There is no "not yet". While another thread drives the
    /// engine it waits for this queue's next call, so go on to test it.
    ///
    /// Its signal and its notification are applied once. By then its segments are in place, and every earlier
    /// transfer of this queue on that link and `stream` is in place and applied, or has failed. The target may
    /// reuse those bytes at once. Nothing else is in order.
    ///
    /// No stream waits for another's data, but all wait for a target that stops applying signals or taking
    /// notifications. Number the streams from 0, as a link keeps 52 bytes for each up to the highest.
    #[inline]
    pub fn submit(
        &mut self,
        link: &Link<P>,
        stream: u16,
        transfer: Transfer<'_>,
    ) -> Result<TransferId, Error> {
        let (len, limit) = (
            transfer.notification.map_or(0, <[u8]>::len),
            MAX_NOTIFICATION_BYTES,
        );
        if len > limit {
            return rarely(Err(Error::MessageTooLong { len, limit }));
        } else if link.engine.id() != self.engine.id() {
            return rarely(Err(Error::ForeignLink));
        }
        let own = &mut self.transfers;
        let id = own.states.take()?;
        own.submits = own.submits.wrapping_add(1);
        let outcome = match self.engine.enter() {
            Some(mut driver) => {
                own.submit_backlog(&mut driver);
                driver.submit(link.id, (own.queue, id), stream, &transfer)
            }
            None => own.backlog.push(id, link.id, stream, transfer),
        };
        match outcome {
            Ok(()) => own.states[id] = State::Pending(own.polls),
            Err(_) => rarely(&mut own.states).free(id),
        }
        outcome.map(|()| TransferId(id))
    }

    /// Returns true once the transfer is done: its segments are in place, and visible to a GPU that got them,
    /// and its signal and its notification have reached the peer. Then, or with an error, its id is free.
    ///
    /// It makes progress, unless this queue has since the transfer was last tested.
    ///
    /// A transfer that fails may have been done in part or in whole, though its signal and its notification
    /// are never applied without all its data. Nothing touches our memory for it any more.
    /// What it has already sent may land until the peer has heard of the failure, but not after a later link's signal.
    #[inline]
    pub fn test(&mut self, id: TransferId) -> Result<bool, Error> {
        let own = &mut self.transfers;
        let Some(state) = own.states.get_mut(id.0) else {
            return rarely(Err(Error::UnknownRequest));
        };
        match state {
            State::Done => own.free(id),
            State::Pending(seen) if *seen != own.polls => {
                *seen = own.polls;
                Ok(false)
            }
            _ => self.test_slowly(id),
        }
    }

    #[inline(never)]
    fn test_slowly(&mut self, id: TransferId) -> Result<bool, Error> {
        if matches!(self.transfers.states[id.0], State::Pending(_)) {
            self.progress();
        }
        let own = &mut self.transfers;
        match &mut own.states[id.0] {
            State::Free => Err(Error::UnknownRequest),
            State::Pending(seen) => {
                *seen = own.polls;
                Ok(false)
            }
            State::Done => own.free(id),
            &mut State::Failed(error) => own.free(id).and(Err(error)),
        }
    }

    /// Has the transfer end soon with [`Error::Cancelled`], unless it has ended. Go on testing it until then.
    /// Unlike the other calls, this one may wait for another thread.
    ///
    /// A signal or a notification that has left may still be applied, if all its data lands.
    /// Posted stripes get 250 ms to land, and after that error none does. If the peer hangs,
    /// the rails then stop it, and what had left may still land there. Other transfers carry on, but rails that
    /// [cannot fence](crate::rail::Capabilities::can_fence) stop it by closing the engine, after 2 seconds.
    pub fn cancel(&mut self, id: TransferId) {
        let mut driver = self.engine.0.lock();
        self.transfers.submit_backlog(&mut driver);
        driver.cancel(self.transfers.queue, id.0);
    }

    /// As [`progress`](Self::progress), for a caller that never stops testing and submitting in rounds. A poll
    /// costs as much as a submit, so a few rounds in a row that each submit a transfer share one.
    #[inline]
    pub fn end_round(&mut self) {
        let own = &mut self.transfers;
        if own.earlier_submits < own.submits && own.submits < SUBMITS_PER_POLL {
            (own.earlier_submits, own.polls) = (own.submits, own.polls.wrapping_add(1));
        } else {
            self.progress();
        }
    }

    /// Polls the engine once, unless another thread is doing so. That also applies peers' signals.
    #[inline(never)]
    pub fn progress(&mut self) {
        let own = &mut self.transfers;
        if let Some(mut driver) = self.engine.enter() {
            own.submit_backlog(&mut driver);
            driver.progress_for_queue();
            (own.polls, own.submits, own.earlier_submits) = (own.polls.wrapping_add(1), 0, 0);
            driver
                .rma()
                .completions
                .collect(own.queue, |id, error| match error {
                    None => own.states[id] = State::Done,
                    Some(error) => own.states[id] = State::Failed(*rarely(error)),
                });
        }
    }
}

impl Transfers {
    #[inline(always)]
    fn free(&mut self, id: TransferId) -> Result<bool, Error> {
        self.states[id.0] = State::Free;
        self.states.free(id.0);
        Ok(true)
    }

    #[inline(always)]
    fn submit_backlog<P: Platform>(&mut self, driver: &mut Driver<P>) {
        if !self.backlog.transfers.is_empty() {
            self.submit_deferred(driver);
        }
    }

    #[cold]
    fn submit_deferred<P: Platform>(&mut self, driver: &mut Driver<P>) {
        let backlog = &mut self.backlog;
        for it in backlog.transfers.drain(..) {
            let transfer = Transfer {
                segments: &backlog.segments[it.segments],
                notification: it.bytes.map(|range| &backlog.bytes[range]),
                ..it.transfer
            };
            if let Err(error) = driver.submit(it.link, (self.queue, it.id), it.stream, &transfer) {
                self.states[it.id] = State::Failed(error);
            }
        }
        backlog.segments.clear();
        backlog.bytes.clear();
    }
}

impl Backlog {
    #[cold]
    fn push(
        &mut self,
        id: u32,
        link: ConnectionId,
        stream: u16,
        transfer: Transfer<'_>,
    ) -> Result<(), Error> {
        let (first_segment, first_byte) = (self.segments.len(), self.bytes.len());
        heap::extend(&mut self.segments, transfer.segments)?;
        heap::extend(&mut self.bytes, transfer.notification.unwrap_or_default())?;
        let deferred = Deferred {
            id,
            link,
            stream,
            transfer: Transfer {
                is_get: transfer.is_get,
                signal: transfer.signal,
                ..Transfer::put(&[])
            },
            segments: first_segment..self.segments.len(),
            bytes: transfer.notification.map(|_| first_byte..self.bytes.len()),
        };
        heap::push(&mut self.transfers, deferred)
    }
}

impl<P: Platform> Drop for Queue<P> {
    fn drop(&mut self) {
        let mut driver = self.engine.0.lock();
        self.transfers.submit_backlog(&mut driver);
        driver.rma().completions.close_queue(self.transfers.queue);
    }
}
