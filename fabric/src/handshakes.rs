//! Keeps writes and reads from the `efa` fabric until it has shaken hands with their target.
//!
//! It would queue them, with the user's memory, and never end them if the handshake were lost. An
//! injected write is refused instead, and sets the handshake going all the same. So one of no bytes
//! goes first.
#![allow(unsafe_code)]

use multirail_core::rail::Remote;

use crate::ofi::{Endpoint, SLOTS, Slot, Status};

const NOT_BEGUN: u8 = 0;
const AWAITED: u8 = 1;
const DONE: u8 = 2;

/// By slot. Pages that are never written cost nothing.
#[derive(Debug)]
pub(crate) struct Handshakes(Vec<u8>);

impl Handshakes {
    pub(crate) fn new() -> Self {
        Self(vec![NOT_BEGUN; SLOTS])
    }

    pub(crate) fn is_awaited(&self, with: Slot) -> bool {
        self.0.get(with.index()) == Some(&AWAITED)
    }

    /// Returns [`Status::ACCEPTED`] once `from` may post an operation on `target`.
    ///
    /// # Safety
    ///
    /// The slot is taken in the address vector of `from`.
    pub(crate) unsafe fn ensure(&mut self, with: Slot, from: &Endpoint, target: Remote) -> Status {
        let Some(state @ (NOT_BEGUN | AWAITED)) = self.0.get(with.index()).copied() else {
            return Status::ACCEPTED;
        };
        // SAFETY: the caller's promise, and a fabric that shakes hands never forgets an address.
        let status = unsafe { from.write_nothing(with, target) };
        self.0[with.index()] = match status {
            Status::ACCEPTED => DONE,
            Status::AGAIN => AWAITED,
            _ => state,
        };
        status
    }
}
