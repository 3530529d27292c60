//! Keeps writes and reads from the `efa` fabric until it has shaken hands with their target.
//!
//! It would queue them on a list of the domain's, from which libfabric 1.22 frees them without its
//! lock as their endpoint closes. An injected write is refused instead, and sets the handshake going
//! all the same. So one of no bytes goes first.
#![allow(unsafe_code)]

use multirail_core::rail::Remote;

use crate::ofi::{Endpoint, SLOTS, Slot, Status};

/// By slot, whether the handshake has ended. Pages that are never written cost nothing.
#[derive(Debug)]
pub(crate) struct Handshakes(Vec<bool>);

impl Handshakes {
    pub(crate) fn new() -> Self {
        Self(vec![false; SLOTS])
    }

    /// Returns [`Status::ACCEPTED`] once `from` may post an operation on `target`.
    ///
    /// # Safety
    ///
    /// The slot is taken in the address vector of `from`.
    pub(crate) unsafe fn ensure(&mut self, with: Slot, from: &Endpoint, target: Remote) -> Status {
        let Some(has_ended @ false) = self.0.get_mut(with.index()) else {
            return Status::ACCEPTED;
        };
        // SAFETY: the caller's promise, and a fabric that shakes hands never forgets an address.
        let status = unsafe { from.write_nothing(with, target) };
        *has_ended = status == Status::ACCEPTED;
        status
    }
}
