//! What posts and polls must do on the `efa` fabric, which runs a protocol of its own in software, and
//! what EFA's errors mean on either fabric.
//!
//! Posting passes on the caller's promise, and adds only the empty writes below.
//!
//! # Handshakes
//!
//! Writes and reads are held back until the provider has shaken hands with their peer.
//!
//! The provider would queue them on a list of the domain's, from which libfabric 1.22 frees them
//! without its lock as their endpoint closes. It refuses an injected write instead, and starts the
//! handshake all the same. So an injected write of no bytes goes first. From libfabric 2.2 an
//! [option](crate::provider::endpoint) removes the wait, and none of this is needed.
//!
//! # Evidence
//!
//! The tests that [`SendOrder`] names. For handshakes, the plugin's `a_lost_handshake_fails_both_ends`,
//! and `ofi::tests::a_handshake_that_is_lost_in_answer_to_a_writer_breaks_the_rail`.
#![allow(unsafe_code)]

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, Post, Token};
use multirail_core::rdma::Protocol;

use super::send_order::{EARLIER_MESSAGE_LOST, SendOrder};
use crate::error::{RailError, Result, concerns_peer, from_code};
use crate::ofi::{Endpoint, ErrorEntry, FiAddr, Op, Request};
use crate::provider::profile::Profile;

// The error numbers of EFA devices, which libfabric passes on as `prov_errno`.
const BAD_KEY_OR_RANGE: i32 = 7;
const RESET_BY_PEER: i32 = 8;
const NO_SUCH_QUEUE_PAIR: i32 = 9;
const NEVER_ANSWERED: i32 = 15;
/// The provider's own number for a peer's emulated write or read that names no registered memory.
const BAD_EMULATED_TARGET: i32 = 4111;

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
    may_emulate_writes: bool,
    emulates_reads: bool,
    /// By `FiAddr`, whether the handshake has ended. It is empty where writes wait for none. Pages that
    /// are never written cost nothing.
    has_shaken_hands: Vec<bool>,
}

impl EfaFabric {
    /// Whether `from` may post `request` now. If not, the handshake is under way.
    ///
    /// # Safety
    ///
    /// `from` is enabled, and the request's peer is in its address vector.
    #[inline(always)]
    unsafe fn may_post(&mut self, from: &Endpoint, request: Request) -> Result<bool> {
        if let Op::Write(target, _) | Op::Read(target) = request.op
            && let Some(has_ended @ false) = self.has_shaken_hands.get_mut(request.peer.index())
        {
            // SAFETY: the caller's promise, and no address is ever removed on this fabric.
            let post = unsafe { from.inject_empty_write(request, target) }?;
            *has_ended = post == Post::Accepted;
            return Ok(*has_ended);
        }
        Ok(true)
    }

    /// What a handshake that failed with `error` means for the rail.
    ///
    /// The provider never repeats a handshake, and does not say whose it was. So writes, ours or a
    /// peer's, would wait for ever, unless the peer has closed its endpoint.
    fn handshake_failure(&self, mut error: RailError) -> Failure {
        if self.has_shaken_hands.is_empty() || is_rejected_by_peer(&error) {
            return Failure::Stray(error);
        }
        error.call = "handshake with a new peer";
        Failure::Fatal(error)
    }
}

impl Workarounds {
    /// For a rail with that `endpoint`, and that many `tokens`.
    pub(crate) fn new(profile: &Profile, endpoint: &Endpoint, tokens: usize) -> Self {
        let awaited_peers = usize::from(profile.awaits_handshakes) * FiAddr::TABLE_LEN;
        Self(profile.is_efa_fabric.then(|| EfaFabric {
            order: SendOrder::new(tokens),
            orders_messages: profile.nic.protocol != Protocol::SendRecv,
            may_emulate_writes: profile.may_emulate_writes,
            emulates_reads: profile.may_emulate_writes
                && endpoint.option::<u8>(sys::FI_OPT_EFA_EMULATED_READ) != Some(0),
            has_shaken_hands: vec![false; awaited_peers],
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
            if !is_loopback && !unsafe { efa.may_post(from, request) }? {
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
        let may_be_long = entry.has(sys::FI_TAGGED)
            || (efa.may_emulate_writes && entry.has(sys::FI_RMA | sys::FI_WRITE))
            || (efa.emulates_reads && entry.has(sys::FI_RMA | sys::FI_READ));
        match failure {
            // The provider keeps a long message that has failed, and acts on any packet that still comes.
            Failure::Operation(token, error) if may_be_long && !is_cancelled => {
                Failure::Unfinished(token, error)
            }
            // A write without a token is the provider's request for a handshake, or our empty write.
            Failure::Stray(error) if entry.has(sys::FI_WRITE) => efa.handshake_failure(error),
            _ => failure,
        }
    }

    /// What an error in the event queue means. The `efa` fabric reports a lost handshake there.
    pub(crate) fn event_failure(&self, event: RailError) -> Failure {
        match &self.0 {
            // The provider has dropped that operation, and touched no memory.
            Some(_) if event.provider_code == BAD_EMULATED_TARGET => Failure::Stray(event),
            Some(efa) if concerns_peer(&event) || is_rejected_by_peer(&event) => {
                efa.handshake_failure(event)
            }
            _ => Failure::Fatal(event),
        }
    }
}

/// libfabric 1.22 reports a peer that never answered as `FI_EOTHER`. This turns that into the
/// `FI_EHOSTUNREACH` of later releases.
pub(crate) fn normalize(error: RailError) -> RailError {
    match error.code == sys::FI_EOTHER as i32 && error.provider_code == NEVER_ANSWERED {
        true => from_code(error.call, libc::EHOSTUNREACH).with_provider_code(NEVER_ANSWERED),
        false => error,
    }
}

/// Whether the peer's NIC answered that the endpoint is closed, or has no such key. Either way the
/// path works.
fn is_rejected_by_peer(error: &RailError) -> bool {
    [RESET_BY_PEER, NO_SUCH_QUEUE_PAIR, BAD_KEY_OR_RANGE].contains(&error.provider_code)
}
