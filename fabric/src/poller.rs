//! Turns what a rail's queues report into completions and failures.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, RailError, Token};

use crate::contexts::Contexts;
use crate::endpoints::Bindings;
use crate::error::{self, refusal};
use crate::gaps::Gaps;
use crate::immediates::ImmediateReceives;
use crate::nic::Nic;
use crate::ofi::{Entry, ErrorEntry, Read};

/// The most completions that one poll reports.
const BATCH: usize = 64;
/// Reading the event queue takes locks, and there is almost never anything in it.
const POLLS_PER_EVENT_READ: u32 = 1024;
/// How often one poll asks for an error that the provider has announced but does not hand over.
const ERROR_READ_TRIES: usize = 8;

/// What a rail needs to read its queues.
#[derive(Debug)]
pub(crate) struct Poller {
    /// Indexed by token.
    pub(crate) contexts: Contexts,
    pub(crate) immediate_receives: Option<ImmediateReceives>,
    /// Set on the `efa` fabric.
    pub(crate) gaps: Option<Gaps>,
    /// Has room for every token and one more, so it never grows.
    deferred: VecDeque<Failure>,
    polls_until_chores: u32,
    shakes_hands: bool,
    /// Whether it carries writes, which wait for a handshake.
    needs_handshakes: bool,
}

impl Poller {
    pub(crate) fn new(
        nic: &Nic,
        tokens: usize,
        immediate_receives: Option<ImmediateReceives>,
    ) -> Self {
        Self {
            contexts: Contexts::new(tokens),
            immediate_receives,
            gaps: nic.profile.shakes_hands.then(|| Gaps::new(tokens)),
            deferred: VecDeque::with_capacity(tokens + 1),
            polls_until_chores: 0,
            shakes_hands: nic.profile.shakes_hands,
            needs_handshakes: nic.profile.waits_for_handshakes,
        }
    }

    /// Has the next poll report `failure`.
    #[cold]
    pub(crate) fn defer(&mut self, failure: Failure) {
        self.deferred.push_back(failure);
        self.polls_until_chores = 0;
    }

    /// Reads the queue, if that is all there is to do. `None` leaves it to [`poll`](Self::poll).
    #[inline(always)]
    pub(crate) fn poll_quickly(
        &mut self,
        queues: &Bindings,
        completions: &mut [Completion],
    ) -> Option<usize> {
        if self.immediate_receives.is_some() || self.gaps.as_ref().is_some_and(Gaps::has_messages) {
            return None;
        }
        self.polls_until_chores = self.polls_until_chores.checked_sub(1)?;
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        match (queues.completions).read(&mut room[..completions.len().min(BATCH)]) {
            Read::Empty => Some(0),
            Read::Entries(entries) => {
                Some(self.translate(entries, completions)).filter(|&filled| filled > 0)
            }
            Read::ErrorAvailable => None,
            Read::Broken(error) => {
                self.defer(Failure::Fatal(error));
                None
            }
        }
    }

    pub(crate) fn poll(
        &mut self,
        queues: &Bindings,
        completions: &mut [Completion],
    ) -> Result<usize, Failure> {
        loop {
            if let Some(gaps) = &mut self.gaps
                && let released @ 1.. = gaps.release(completions)?
            {
                return Ok(released);
            }
            let read = self.read(queues, completions)?;
            let gaps = self.gaps.as_mut();
            let left = gaps.map_or(read, |gaps| gaps.withhold(&mut completions[..read]));
            if left > 0 || read == 0 {
                return Ok(left);
            }
        }
    }

    #[inline(always)]
    fn read(
        &mut self,
        queues: &Bindings,
        completions: &mut [Completion],
    ) -> Result<usize, Failure> {
        let queue = &queues.completions;
        match self.polls_until_chores.checked_sub(1) {
            Some(polls) => self.polls_until_chores = polls,
            None => self.do_chores(queues)?,
        }
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let room = &mut room[..completions.len().min(BATCH)];
        let mut error_tries_left = ERROR_READ_TRIES;
        loop {
            match queue.read(room) {
                Read::Empty => {
                    if let Some(receives) = &mut self.immediate_receives
                        && !completions.is_empty()
                    {
                        receives.queue_drained();
                    }
                    return Ok(0);
                }
                Read::Entries(entries) => match self.translate(entries, completions) {
                    0 => self.do_chores(queues)?,
                    filled => return Ok(filled),
                },
                Read::ErrorAvailable => match queue.read_error() {
                    Ok(Some(entry)) => self.report(entry)?,
                    // Not "empty": completions may be waiting behind that error.
                    Ok(None) if error_tries_left == 0 => {
                        let reason = "the provider announced an error, and withholds it";
                        return Err(Failure::Stray(refusal(
                            "fi_cq_readerr",
                            sys::FI_EAGAIN,
                            reason,
                        )));
                    }
                    Ok(None) => error_tries_left -= 1,
                    Err(error) => return Err(Failure::Fatal(error)),
                },
                Read::Broken(error) => return Err(Failure::Fatal(error)),
            }
        }
    }

    /// Takes any error that the last read stopped at, for the next poll to report.
    ///
    /// From libfabric 2.3.1, `efa-direct` keeps the device's queue locked until that error is
    /// taken. Opening or closing an endpoint needs the same lock, and would spin for ever.
    pub(crate) fn release_queue(&mut self, queues: &Bindings) {
        let outcome = match queues.completions.read_error() {
            Ok(Some(entry)) => self.report(entry),
            Ok(None) => Ok(()),
            Err(error) => Err(Failure::Fatal(error)),
        };
        if let Err(failure) = outcome {
            self.defer(failure);
        }
    }

    /// The landing endpoint is about to close, with the receives that were posted on it.
    pub(crate) fn forget_immediate_receives(&mut self) {
        if let Some(receives) = &mut self.immediate_receives {
            receives.endpoint_replaced();
        }
    }

    /// Apart, so that a poll that finds nothing saves no registers for it.
    #[inline(never)]
    fn translate(&mut self, entries: &[Entry], completions: &mut [Completion]) -> usize {
        let mut filled = 0;
        for entry in entries {
            let len = entry.len();
            completions[filled] = if let Some(immediate) = entry.immediate() {
                self.take_back_hidden(entry.context());
                Completion::Landed { immediate, len }
            } else if let Some(index) = self.contexts.index_of(entry.context()) {
                Completion::Done {
                    token: Token(index),
                    len,
                }
            } else {
                self.note_stray(entry.context());
                continue;
            };
            filled += 1;
        }
        filled
    }

    /// Takes back the hidden receive that has `context`, and returns whether there is one.
    #[inline]
    fn take_back_hidden(&mut self, context: *mut c_void) -> bool {
        let receives = self.immediate_receives.as_mut();
        receives.is_some_and(|receives| receives.consume(context))
    }

    #[cold]
    fn note_stray(&mut self, context: *mut c_void) {
        let reason = if self.take_back_hidden(context) {
            "a message came to the landing endpoint"
        } else {
            "a completion for nothing that was posted"
        };
        if self.deferred.is_empty() {
            self.defer(Failure::Stray(refusal(
                "fi_cq_read",
                sys::FI_EINVAL,
                reason,
            )));
        }
    }

    #[cold]
    fn do_chores(&mut self, queues: &Bindings) -> Result<(), Failure> {
        if let Some(failure) = self.deferred.pop_front() {
            return Err(failure);
        }
        self.polls_until_chores = POLLS_PER_EVENT_READ;
        let Some(event) = queues.events.read_error() else {
            return Ok(());
        };
        self.polls_until_chores = 0;
        let is_about_peer = error::concerns_peer(&event) || error::is_turned_down(&event);
        Err(match self.shakes_hands && is_about_peer {
            true => self.lost_handshake(event),
            false => Failure::Fatal(event),
        })
    }

    /// The provider never repeats a handshake, and does not say whose it was. So writes, ours or a
    /// peer's, would wait for ever, unless the peer has closed its endpoint.
    fn lost_handshake(&self, error: RailError) -> Failure {
        match self.needs_handshakes && !error::is_turned_down(&error) {
            true => Failure::Fatal(
                RailError::new("handshake with a new peer", error.code, error.reason)
                    .with_provider_code(error.provider_code),
            ),
            false => Failure::Stray(error),
        }
    }

    /// Returns the failure that an error entry stands for, unless the protocol need not know.
    #[cold]
    fn report(&mut self, entry: ErrorEntry) -> Result<(), Failure> {
        let ErrorEntry {
            context,
            is_write,
            is_tagged,
            is_receive,
            error,
        } = entry;
        if error::is(&error, sys::FI_EOVERRUN) {
            Err(Failure::Fatal(error))
        } else if let Some(index) = self.contexts.index_of(context) {
            if self
                .gaps
                .as_mut()
                .is_some_and(|gaps| !gaps.note_failure(Token(index)))
            {
                return Err(Failure::Fatal(error));
            }
            let is_receive_with = |code| is_receive && error::is(&error, code);
            Err(match Token(index) {
                token if is_tagged && is_receive_with(sys::FI_ETRUNC) => Failure::Overflowed(token),
                // `efa` keeps a long message that has failed, and acts on any packet that still comes.
                token if is_tagged && self.shakes_hands && !is_receive_with(sys::FI_ECANCELED) => {
                    Failure::Unfinished(token, error)
                }
                token => Failure::Operation(token, error),
            })
        } else if self.shakes_hands && is_write {
            // The provider's request for a handshake, or the write by which we tested for one.
            Err(self.lost_handshake(error))
        } else if self.take_back_hidden(context) && error::is(&error, sys::FI_ECANCELED) {
            Ok(())
        } else {
            Err(Failure::Stray(error))
        }
    }
}
