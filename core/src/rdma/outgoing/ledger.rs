//! What a sender remembers of its finished writes.
//!
//! A fence can lose the immediates of writes that succeeded, after the user has been told so and
//! has reused the memory. The sender can then still say that they landed. A receiver has at most
//! [`MAX_RECEIVES`] open, so an advertisement proves that the row it replaces is no longer needed.

use super::send::Target;
use crate::rdma::wire::{Landed, Receipt};
use crate::rdma::{MAX_GROUP, MAX_RECEIVES, bits, rarely};

#[derive(Clone, Copy, Default)]
struct Row {
    receive: u64,
    /// The buffers that were written in full.
    placed: u8,
    /// The buffers whose immediates may have been lost, or that get none.
    doubted: u8,
    sizes: [u32; MAX_GROUP],
}

impl Row {
    fn landed(&self, buffer: usize) -> Landed {
        Landed {
            number: self.receive.into(),
            buffer: buffer as u8,
            size: self.sizes[buffer].into(),
        }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    rows: [Row; MAX_RECEIVES],
    /// How many receives have had a row.
    opened: u64,
    /// Whether any row may have a doubt.
    has_doubts: bool,
}

impl Ledger {
    /// Starts a row for the next receive.
    #[inline]
    pub(super) fn open(&mut self, receive: u64) {
        let row = &mut self.rows[receive as usize % MAX_RECEIVES];
        (row.receive, row.placed, row.doubted) = (receive, 0, 0);
        self.opened = receive + 1;
    }

    /// Records a finished write, and returns whether the receiver must be told of it.
    #[inline]
    pub(super) fn record(&mut self, target: Target, size: u32) -> bool {
        let row = &mut self.rows[target.receive as usize % MAX_RECEIVES];
        if row.receive != target.receive || self.opened == 0 {
            return rarely(false);
        }
        row.placed |= 1 << target.buffer;
        row.sizes[target.buffer] = size;
        row.doubted >> target.buffer & 1 == 1
    }

    /// Notes that a buffer of the newest receive gets no immediates.
    pub(super) fn doubt_one(&mut self, target: Target) {
        self.rows[target.receive as usize % MAX_RECEIVES].doubted |= 1 << target.buffer;
        self.has_doubts = true;
    }

    /// Doubts every buffer that was not complete at a fence.
    pub(super) fn doubt(&mut self, receipt: &Receipt) {
        self.has_doubts = true;
        for row in self
            .rows
            .iter_mut()
            .take(self.opened.try_into().unwrap_or(usize::MAX))
        {
            for buffer in 0..MAX_GROUP {
                row.doubted |=
                    u8::from(receipt.arrived(row.receive, buffer) != Receipt::ALL) << buffer;
            }
        }
    }

    /// Offers each notice that is due to `post` until it declines one. Returns whether all went.
    pub(super) fn notify<E>(
        &mut self,
        mut post: impl FnMut(&Landed) -> Result<bool, E>,
    ) -> Result<bool, E> {
        if !self.has_doubts {
            return Ok(true);
        }
        for row in &mut self.rows {
            for buffer in bits(row.placed & row.doubted) {
                if !post(&row.landed(buffer))? {
                    return Ok(false);
                }
                row.doubted &= !(1 << buffer);
            }
        }
        self.has_doubts = self.rows.iter().any(|row| row.doubted != 0);
        Ok(true)
    }

    /// A notice for every write that it remembers.
    pub(super) fn all(&self) -> impl Iterator<Item = Landed> {
        self.rows
            .iter()
            .flat_map(|row| bits(row.placed).map(|buffer| row.landed(buffer)))
    }
}
