//! What a sender remembers of its finished writes.
//!
//! A fence can lose the immediates of writes that succeeded, after the user has been told so and has
//! reused the memory. The sender can then still send a `Filled` for each. A receiver has at most
//! [`MAX_RECEIVES`] open, so an advertisement proves that the row it replaces is no longer needed.

use super::request::Target;
use crate::base::{MAX_GROUP, MAX_RECEIVES, Result, bits, rarely};
use crate::wire::{Filled, Receipt};

/// One receive. The sets have a bit for each buffer.
#[derive(Clone, Copy, Default)]
struct Row {
    receive: u64,
    /// The buffers that were written in full.
    written: u8,
    /// The buffers whose immediates may have been lost, or that get none.
    unconfirmed: u8,
    sizes: [u32; MAX_GROUP],
}

impl Row {
    fn filled(&self, buffer: usize) -> Filled {
        Filled::new(self.receive, buffer, self.sizes[buffer])
    }
}

#[derive(Default)]
pub(super) struct WriteHistory {
    rows: [Row; MAX_RECEIVES],
    /// How many receives have had a row.
    opened: u64,
    /// Whether any row may have an unconfirmed buffer.
    has_unconfirmed: bool,
}

impl WriteHistory {
    fn row(&mut self, receive: u64) -> &mut Row {
        &mut self.rows[receive as usize % MAX_RECEIVES]
    }

    /// Starts a row for the next receive.
    pub(super) fn open(&mut self, receive: u64) {
        debug_assert_eq!(receive, self.opened, "receives are matched in order");
        let row = self.row(receive);
        (row.receive, row.written, row.unconfirmed) = (receive, 0, 0);
        self.opened = receive + 1;
    }

    /// Records a finished write, and returns whether the receiver must be told of it.
    #[inline(always)]
    pub(super) fn record(&mut self, target: Target, size: u32) -> bool {
        let row = self.row(target.receive);
        if row.receive != target.receive {
            return rarely(false);
        }
        row.written |= 1 << target.buffer;
        row.sizes[target.buffer] = size;
        row.unconfirmed >> target.buffer & 1 == 1
    }

    /// Notes that a buffer of the newest receive gets no immediates.
    pub(super) fn mark_unconfirmed(&mut self, target: Target) {
        self.row(target.receive).unconfirmed |= 1 << target.buffer;
        self.has_unconfirmed = true;
    }

    /// Marks every buffer that was not complete at a fence.
    pub(super) fn on_receipt(&mut self, receipt: &Receipt) {
        self.has_unconfirmed = true;
        for (_, row) in (0..self.opened).zip(&mut self.rows) {
            for buffer in 0..MAX_GROUP {
                row.unconfirmed |=
                    u8::from(receipt.arrived(row.receive, buffer) != Receipt::ALL) << buffer;
            }
        }
    }

    /// Offers each `Filled` that is due to `send`, until it declines one. Returns whether all went.
    pub(super) fn confirm(
        &mut self,
        mut send: impl FnMut(&Filled) -> Result<bool>,
    ) -> Result<bool> {
        if !self.has_unconfirmed {
            return Ok(true);
        }
        for row in &mut self.rows {
            for buffer in bits(row.written & row.unconfirmed) {
                if !send(&row.filled(buffer))? {
                    return Ok(false);
                }
                row.unconfirmed &= !(1 << buffer);
            }
        }
        self.has_unconfirmed = self.rows.iter().any(|row| row.unconfirmed != 0);
        Ok(true)
    }

    /// A `Filled` for every write that it remembers.
    pub(super) fn all(&self) -> impl Iterator<Item = Filled> {
        let rows = self.rows.iter();
        rows.flat_map(|row| bits(row.written).map(|buffer| row.filled(buffer)))
    }
}
