//! A stream: the steps that have yet to start, in order, and what the next notice must wait for.

use alloc::vec::Vec;

use crate::protocol::rma::table::{Fifo, Links};
use crate::protocol::rma::window::{SendWindow, rebased};

/// Packed, as a link may have hundreds.
#[derive(Default)]
#[repr(Rust, packed(4))]
pub(super) struct Stream {
    /// The numbers that it has used, from `base` on.
    numbers: u128,
    base: u64,
    pub(super) queued: Fifo,
    /// The notices that wait for stripes without a number, while later steps go on.
    pub(super) held: Fifo,
    /// How many notices it has held, and how many such stripes have started since the last and have not ended.
    pub(super) batch: u32,
    pub(super) unnumbered: u32,
    /// The stream behind it in the list that it waits in.
    next: u32,
}

impl Stream {
    /// The numbers that it has used and that may not have arrived, from the base of `window` on.
    pub(super) fn numbers(&self, window: &SendWindow) -> u128 {
        rebased(self.numbers, window.base().wrapping_sub(self.base))
    }

    #[inline(always)]
    pub(super) fn take_number(&mut self, window: &mut SendWindow) -> u64 {
        if self.base != window.base() {
            (self.numbers, self.base) = (self.numbers(window), window.base());
        }
        let number = window.take_number();
        self.numbers |= window.only(number);
        number
    }
}

impl Links for Vec<Stream> {
    fn next(&mut self, index: u32) -> &mut u32 {
        &mut self[index as usize].next
    }
}
