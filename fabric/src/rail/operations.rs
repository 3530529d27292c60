//! A rail's operations in flight: posts them, and turns what the queues report into completions
//! and failures.
//!
//! Posting passes on the caller's promise, and keeps [invariant 1](super#invariants) of the rail.
//!
//! # Evidence
//!
//! `traffic::*`, and `ofi::tests` for failures that `tcp` never has.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, Local, Post, Remote, Token};

use super::endpoints::Endpoints;
use super::immediates::ImmediateReceives;
use crate::av::Peer;
use crate::error::{RailError, Result, concerns_nic, concerns_peer};
use crate::mr::Region;
use crate::ofi::{Contexts, Entry, FiAddr, Op, Read, Request};
use crate::provider::{self, Workarounds};

/// The most completions that one poll reports.
const BATCH: usize = 64;
/// Reading the event queue takes locks, and there is almost never anything in it.
const POLLS_PER_EVENT_READ: u32 = 1024;
/// How often one poll asks for an error that the provider has announced but does not hand over.
const ERROR_READ_TRIES: usize = 8;

/// The operations of an open rail.
#[derive(Debug)]
pub(super) struct Operations {
    /// These come first, so that they close before the contexts and buffers that they use are freed.
    pub(super) endpoints: Endpoints,
    /// Indexed by token.
    contexts: Contexts,
    /// Set under `FI_RX_CQ_DATA`.
    immediate_receives: Option<ImmediateReceives>,
    workarounds: Workarounds,
    /// Neither `immediate_receives` nor `workarounds` ever has a part in a poll, so a poll skips both.
    is_plain: bool,
    /// Failures for later polls to report. It has room for every token and one more, so it never grows.
    deferred: VecDeque<Failure>,
    /// At 0, a poll looks at `deferred` and the event queue first.
    polls_until_failure_check: u32,
}

impl Operations {
    pub(super) fn new(
        endpoints: Endpoints,
        tokens: usize,
        immediate_receives: Option<ImmediateReceives>,
    ) -> Self {
        let workarounds = Workarounds::new(&endpoints.profile, &endpoints.message.raw, tokens);
        Self {
            is_plain: immediate_receives.is_none() && !workarounds.may_filter(),
            endpoints,
            contexts: Contexts::new(tokens),
            immediate_receives,
            workarounds,
            deferred: VecDeque::with_capacity(tokens + 1),
            polls_until_failure_check: 0,
        }
    }

    /// Posts `op` on the endpoint that it belongs to. A receive has no `peer`.
    ///
    /// # Safety
    ///
    /// See [posting](multirail_core::rail::Rail#posting).
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        op: Op,
        peer: Option<&Peer>,
        local: Local<'_, Region>,
        token: Token,
    ) -> Result<Post> {
        let Some(from) = self.endpoints.source_of(op) else {
            return self.post_failed(token, no_initiator(op.call()));
        };
        let request = Request {
            op,
            peer: peer.map_or(FiAddr::NONE, |peer| peer.addr),
            address: local.address,
            len: local.len,
            descriptor: local.region.descriptor,
            context: self.contexts.get(token.0),
        };
        let is_own = peer.is_some_and(|peer| peer.is_own);
        // SAFETY: the caller's promise, by which nothing else has this token, and so its context.
        match unsafe { self.workarounds.post(&from.raw, request, token, is_own) } {
            Ok(post) => Ok(post),
            Err(error) => self.post_failed(token, error),
        }
    }

    /// Posts one write of `segments`. Only `tcp` takes several, and none of the work-arounds is for that.
    ///
    /// # Safety
    ///
    /// See [`post_gathered_write`](multirail_core::rail::Rail::post_gathered_write).
    pub(super) unsafe fn post_gathered_write(
        &mut self,
        peer: &Peer,
        segments: &[(Local<'_, Region>, Remote)],
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let Some(from) = &self.endpoints.initiator else {
            return self.post_failed(token, no_initiator("fi_write"));
        };
        let segments =
            (segments.iter()).map(|(it, to)| (it.address, it.len, it.region.descriptor, *to));
        let context = self.contexts.get(token.0);
        // SAFETY: the caller's promise, by which nothing else has this token, and so its context.
        let post = unsafe {
            from.raw
                .write_segments(peer.addr, segments, immediate, context)
        };
        post.or_else(|error| self.post_failed(token, error))
    }

    /// A provider may find at once that a peer or our NIC is gone. That fails the operation, at the
    /// next poll, and not the rail.
    #[cold]
    fn post_failed(&mut self, token: Token, error: RailError) -> Result<Post> {
        if !concerns_peer(&error) && !concerns_nic(&error) {
            return Err(error);
        }
        self.defer(Failure::Operation(token, error));
        Ok(Post::Accepted)
    }

    pub(super) fn cancel_receive(&mut self, token: Token) {
        let context = self.contexts.get(token.0);
        self.endpoints.message.raw.cancel(context);
    }

    /// Gives the RMA target the receives that immediates have consumed, if they consume any.
    pub(super) fn replenish(&mut self) -> Result<()> {
        match (&mut self.immediate_receives, &self.endpoints.target) {
            (Some(receives), Some(target)) => receives.replenish(&target.raw),
            _ => Ok(()),
        }
    }

    /// Notes that the RMA target is about to close, with the receives that were posted on it.
    pub(super) fn forget_immediate_receives(&mut self) {
        if let Some(receives) = &mut self.immediate_receives {
            receives.target_closed();
        }
    }

    /// Takes any error that the last read stopped at, for the next poll to report.
    ///
    /// A provider may keep the device's queue locked until that error is taken, as `efa-direct` does
    /// from libfabric 2.3.1. Opening or closing an endpoint needs the same lock, and would spin for ever.
    pub(super) fn unlock_queue(&mut self) {
        if let Err(failure) = self.take_error() {
            self.defer(failure);
        }
    }

    /// Reads the queue, if that is all there is to do. `None` leaves the work to [`poll`](Self::poll).
    #[inline(always)]
    pub(super) fn poll_quickly(&mut self, completions: &mut [Completion]) -> Option<usize> {
        let has_more_work = || self.immediate_receives.is_some() || self.workarounds.is_filtering();
        if !self.is_plain && has_more_work() {
            return None;
        }
        self.polls_until_failure_check = self.polls_until_failure_check.checked_sub(1)?;
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let room = &mut room[..completions.len().min(BATCH)];
        match self.endpoints.queues.read(room) {
            Read::Empty => Some(0),
            Read::Entries(entries) => Some(self.translate(entries, completions)).filter(|&n| n > 0),
            Read::ErrorAvailable => None,
            Read::Broken(error) => {
                self.defer(Failure::Fatal(error));
                None
            }
        }
    }

    /// As [`Rail::poll`](multirail_core::rail::Rail::poll).
    #[inline(never)]
    pub(super) fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        // This comes before reading, so that its error loses no completion. A NIC that has died may
        // take the receives later.
        if let Err(error) = self.replenish()
            && !concerns_nic(&error)
        {
            return Err(Failure::Fatal(error));
        }
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let room = &mut room[..completions.len().min(BATCH)];
        let mut error_tries_left = ERROR_READ_TRIES;
        loop {
            if let released @ 1.. = self.workarounds.release(completions)? {
                return Ok(released);
            }
            match self.polls_until_failure_check.checked_sub(1) {
                Some(polls) => self.polls_until_failure_check = polls,
                None => self.check_for_failure()?,
            }
            match self.endpoints.queues.read(room) {
                Read::Empty => {
                    if let Some(receives) = &mut self.immediate_receives
                        && !completions.is_empty()
                    {
                        receives.queue_drained();
                    }
                    return Ok(0);
                }
                Read::Entries(entries) => {
                    let filled = self.translate(entries, completions);
                    if let left @ 1.. = self.workarounds.withhold(&mut completions[..filled]) {
                        return Ok(left);
                    }
                }
                Read::ErrorAvailable if self.take_error()? => {}
                Read::ErrorAvailable if error_tries_left > 0 => error_tries_left -= 1,
                // The queue must not be reported empty, as completions may wait behind that error.
                Read::ErrorAvailable => {
                    let reason = "the provider announced an error, and withholds it";
                    let error = RailError::new("fi_cq_readerr", libc::EAGAIN, reason);
                    return Err(Failure::Stray(error));
                }
                Read::Broken(error) => return Err(Failure::Fatal(error)),
            }
        }
    }

    /// Fills `completions` from `entries`, and returns how many it filled.
    #[inline(always)]
    fn translate(&mut self, entries: &[Entry], completions: &mut [Completion]) -> usize {
        let mut filled = 0;
        for entry in entries {
            let len = entry.len();
            completions[filled] = if let Some(immediate) = entry.immediate() {
                self.reclaim_receive(entry.context());
                Completion::Landed { immediate, len }
            } else if let Some(token) = self.contexts.index_of(entry.context()).map(Token) {
                Completion::Done { token, len }
            } else {
                self.note_stray(entry.context());
                continue;
            };
            filled += 1;
        }
        filled
    }

    /// Takes back the immediate's receive that has `context`, and returns whether there is one.
    fn reclaim_receive(&mut self, context: *mut c_void) -> bool {
        let receives = self.immediate_receives.as_mut();
        receives.is_some_and(|receives| receives.reclaim(context))
    }

    #[cold]
    fn note_stray(&mut self, context: *mut c_void) {
        let reason = match self.reclaim_receive(context) {
            true => "a message came to the RMA target",
            false => "a completion for nothing that was posted",
        };
        if self.deferred.is_empty() {
            let error = RailError::new("fi_cq_read", libc::EINVAL, reason);
            self.defer(Failure::Stray(error));
        }
    }

    /// Has the next poll report `failure`.
    #[cold]
    fn defer(&mut self, failure: Failure) {
        self.deferred.push_back(failure);
        self.polls_until_failure_check = 0;
    }

    /// Returns a failure that was deferred, or else one from the event queue.
    #[cold]
    fn check_for_failure(&mut self) -> Result<(), Failure> {
        if let Some(failure) = self.deferred.pop_front() {
            return Err(failure);
        }
        let Some(event) = self.endpoints.queues.read_error_event() else {
            self.polls_until_failure_check = POLLS_PER_EVENT_READ;
            return Ok(());
        };
        self.polls_until_failure_check = 0;
        Err(self.workarounds.event_failure(provider::normalize(event)))
    }

    /// Takes an error entry from the completion queue, and returns the failure that it stands for.
    /// `Ok(true)` is an entry that the protocol need not know of, and `Ok(false)` is no entry.
    #[cold]
    fn take_error(&mut self) -> Result<bool, Failure> {
        let entry = self.endpoints.queues.read_error();
        let Some(mut entry) = entry.map_err(Failure::Fatal)? else {
            return Ok(false);
        };
        entry.error = provider::normalize(entry.error);
        let is = |code: u32| entry.error.code == code as i32;
        let is_tagged_receive = entry.has(sys::FI_TAGGED | sys::FI_RECV);
        let failure = match self.contexts.index_of(entry.context).map(Token) {
            _ if is(sys::FI_EOVERRUN) => Failure::Fatal(entry.error),
            Some(token) if is_tagged_receive && is(sys::FI_ETRUNC) => Failure::Overflowed(token),
            Some(token) => Failure::Operation(token, entry.error),
            None if self.reclaim_receive(entry.context) && is(sys::FI_ECANCELED) => {
                return Ok(true);
            }
            None => Failure::Stray(entry.error),
        };
        Err(self.workarounds.completion_failure(&entry, failure))
    }
}

#[cold]
fn no_initiator(call: &'static str) -> RailError {
    let reason = "the NIC has opened no endpoint in place of one that was closed";
    RailError::new(call, libc::ENODEV, reason)
}
