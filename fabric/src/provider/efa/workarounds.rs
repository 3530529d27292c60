//! What posts and polls must do on the `efa` fabric, which runs a protocol of its own in software.
//!
//! Posting passes on the caller's promise, and adds only the empty writes of [`Handshakes`].
//!
//! # Evidence
//!
//! The tests that [`Handshakes`] and [`SendOrder`] name.
#![allow(unsafe_code)]

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, Post, Token};
use multirail_core::rdma::Protocol;

use super::errors::is_rejected_by_peer;
use super::handshakes::Handshakes;
use super::send_order::{EARLIER_MESSAGE_LOST, SendOrder};
use crate::error::{RailError, Result, concerns_peer};
use crate::ofi::{Endpoint, ErrorEntry, FiAddr, Op, Request};
use crate::provider::profile::Profile;

/// The provider's part in one rail's posts and polls. Except on the `efa` fabric, it passes
/// everything through.
#[derive(Debug)]
pub(crate) struct Workarounds(Option<EfaFabric>);

#[derive(Debug)]
struct EfaFabric {
    order: SendOrder,
    /// False under SENDRECV, where a message may follow a tagged one, which waits for as long as the
    /// peer's user likes.
    orders_messages: bool,
    handshakes: Handshakes,
}

impl Workarounds {
    /// For a rail with that many `tokens`.
    pub(crate) fn new(profile: &Profile, tokens: usize) -> Self {
        Self(profile.is_efa_fabric.then(|| EfaFabric {
            order: SendOrder::new(tokens),
            orders_messages: profile.nic.protocol != Protocol::SendRecv,
            handshakes: Handshakes::new(profile.awaits_handshakes),
        }))
    }

    /// Posts `request`, which has `token`. `is_loopback` says that its peer is `from` itself.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::post`].
    #[inline(always)]
    pub(crate) unsafe fn post(
        &mut self,
        from: &Endpoint,
        request: Request,
        token: Token,
        is_loopback: bool,
    ) -> Result<Post> {
        if let Some(efa) = &mut self.0 {
            let is_send = matches!(request.op, Op::Send(_) | Op::TaggedSend(_));
            let destination = if is_send { request.peer } else { FiAddr::NONE };
            if !efa.order.admit(token, destination) {
                return Err(EARLIER_MESSAGE_LOST);
            }
            // SAFETY: the caller's promise.
            if !is_loopback && !unsafe { efa.handshakes.allow(from, request) }? {
                return Ok(Post::Refused);
            }
        }
        // SAFETY: the caller's promise.
        let post = unsafe { from.post(request) }?;
        if let (Op::Send(_), Post::Accepted, Some(efa)) = (request.op, post, &mut self.0)
            && efa.orders_messages
        {
            efa.order.keep_in_order(token);
        }
        Ok(post)
    }

    /// Whether [`is_filtering`](Self::is_filtering) can ever be true.
    pub(crate) fn may_filter(&self) -> bool {
        self.0.as_ref().is_some_and(|efa| efa.orders_messages)
    }

    /// Whether polls must now go through [`withhold`](Self::withhold) and [`release`](Self::release).
    pub(crate) fn is_filtering(&self) -> bool {
        self.0.as_ref().is_some_and(|efa| efa.order.has_messages())
    }

    /// Takes out of `completions` those that may not be reported yet. Returns how many are left.
    pub(crate) fn withhold(&mut self, completions: &mut [Completion]) -> usize {
        (self.0.as_mut()).map_or(completions.len(), |efa| efa.order.withhold(completions))
    }

    /// As [`Rail::poll`](multirail_core::rail::Rail::poll), for the completions that were withheld.
    pub(crate) fn release(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        (self.0.as_mut()).map_or(Ok(0), |efa| efa.order.release(completions))
    }

    /// What `entry` means on this provider, given that libfabric's manual makes it `failure`.
    pub(crate) fn completion_failure(&mut self, entry: &ErrorEntry, failure: Failure) -> Failure {
        let Some(efa) = &mut self.0 else {
            return failure;
        };
        if let Failure::Operation(token, _) | Failure::Overflowed(token) = failure
            && !efa.order.note_failure(token)
        {
            return Failure::Fatal(entry.error);
        }
        let is_cancelled = entry.has(sys::FI_RECV) && entry.error.code == libc::ECANCELED;
        match failure {
            // The provider keeps a long message that has failed, and acts on any packet that still comes.
            Failure::Operation(token, error) if entry.has(sys::FI_TAGGED) && !is_cancelled => {
                Failure::Unfinished(token, error)
            }
            // A write without a token is the provider's request for a handshake, or our empty write.
            Failure::Stray(error) if entry.has(sys::FI_WRITE) => efa.handshakes.failure(error),
            _ => failure,
        }
    }

    /// What an error in the event queue means. The `efa` fabric reports a lost handshake there.
    pub(crate) fn event_failure(&self, event: RailError) -> Failure {
        match &self.0 {
            Some(efa) if concerns_peer(&event) || is_rejected_by_peer(&event) => {
                efa.handshakes.failure(event)
            }
            _ => Failure::Fatal(event),
        }
    }
}
