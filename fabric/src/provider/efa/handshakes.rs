//! Holds writes and reads back until the `efa` fabric has shaken hands with their peer.
//!
//! The provider would queue them on a list of the domain's, from which libfabric 1.22 frees them
//! without its lock as their endpoint closes. It refuses an injected write instead, and starts the
//! handshake all the same. So an injected write of no bytes goes first. From libfabric 2.2 an
//! [option](crate::provider::options) removes the wait, and none of this is needed.
//!
//! # Evidence
//!
//! The plugin's `a_lost_handshake_fails_both_ends`, and
//! `ofi::tests::a_handshake_that_is_lost_in_answer_to_a_writer_breaks_the_rail`.
#![allow(unsafe_code)]

use multirail_core::rail::{Failure, Post};

use super::errors::is_rejected_by_peer;
use crate::error::{RailError, Result};
use crate::ofi::{Endpoint, FiAddr, Op, Request};

/// By `FiAddr`, whether the handshake has ended. It is empty where writes wait for none. Pages that
/// are never written cost nothing.
#[derive(Debug)]
pub(super) struct Handshakes(Vec<bool>);

impl Handshakes {
    pub(super) fn new(are_awaited: bool) -> Self {
        Self(vec![false; if are_awaited { FiAddr::TABLE_LEN } else { 0 }])
    }

    /// Whether `from` may post `request` now. If not, the handshake is under way.
    ///
    /// # Safety
    ///
    /// `from` is enabled, and the request's peer is in its address vector.
    #[inline(always)]
    pub(super) unsafe fn allow(&mut self, from: &Endpoint, request: Request) -> Result<bool> {
        if let Op::Write(target, _) | Op::Read(target) = request.op
            && let Some(has_ended @ false) = self.0.get_mut(request.peer.index())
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
    pub(super) fn failure(&self, mut error: RailError) -> Failure {
        if self.0.is_empty() || is_rejected_by_peer(&error) {
            return Failure::Stray(error);
        }
        error.call = "handshake with a new peer";
        Failure::Fatal(error)
    }
}
