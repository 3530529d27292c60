//! The sender's ring, into which its receiver writes advertisements.
//!
//! Reading one there takes no completion and no receive. A sender offers a ring once its connection has
//! carried a few messages, so one that is idle or brief has none.

use zerocopy::FromZeros;

use crate::base::Result;
use crate::mr::RingId;
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::wire::{self, Advert, BufferDesc, RingEntry};

/// From this receive on, an advertisement that could have been written makes the sender offer a ring.
const RING_FROM: u64 = 8;

pub(super) struct Ring {
    id: Option<RingId>,
    /// Whether the receiver has yet to be told of it.
    is_owed: bool,
    /// A copy, since the NIC may be writing the entry again.
    last: RingEntry,
}

impl Ring {
    pub(super) fn new() -> Self {
        Self {
            id: None,
            is_owed: false,
            last: RingEntry::new_zeroed(),
        }
    }

    pub(super) fn is_offered(&self) -> bool {
        self.id.is_some()
    }

    /// The buffer of the last entry that was read.
    pub(super) fn last_buffer(&self) -> &BufferDesc {
        &self.last.buffer
    }

    /// The advertisement of receive `number` has come as a message of `len` bytes.
    pub(super) fn note_message<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        number: u64,
        len: usize,
    ) {
        let would_serve = number >= RING_FROM && wire::advert_buffer_count(len) == 1;
        if self.id.is_none() && would_serve && cx.transport.limits().has_rings {
            self.id = cx.transport.rings().and_then(|it| it.take());
            self.is_owed = self.id.is_some();
            if self.is_owed {
                cx.mark_pending();
            }
        }
    }

    /// Tells the receiver of a new ring, and returns whether nothing is left.
    pub(super) fn offer<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if let (true, Some(id), Some(rings)) = (self.is_owed, self.id, cx.transport.rings()) {
            let location = rings.location(id);
            self.is_owed = !cx.notify(&wire::Ring { location })?;
        }
        Ok(!self.is_owed)
    }

    /// The advertisement of receive `number`, if the whole of it is here.
    #[inline(always)]
    pub(super) fn read<P: Platform>(&mut self, cx: &mut Cx<'_, P>, number: u64) -> Option<Advert> {
        let (id, rings) = (self.id?, cx.transport.rings()?);
        let is_whole = rings.read(id, cx.conn.id().0, number, &mut self.last);
        is_whole.then_some(self.last.advert)
    }
}
