//! The notifications that wait for each of an engine's agents.

use alloc::vec::Vec;
use core::{iter, mem};

use zerocopy::native_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::base::{Result, heap};

/// Once this much is unread, further notifications wait, and in the end so do their senders.
const UNREAD_BYTES_MAX: usize = 1 << 20;

/// The sender's name and the length, which come before a notification's bytes.
type Header = [U32; 2];

/// By each agent's token.
#[derive(Default)]
pub(crate) struct Inboxes(Vec<(u64, Vec<u8>)>);

impl Inboxes {
    pub(crate) fn open(&mut self, agent: u64) -> Result {
        heap::push(&mut self.0, (agent, Vec::new()))
    }

    pub(crate) fn close(&mut self, agent: u64) {
        self.0.retain(|it| it.0 != agent);
    }

    fn find(&mut self, agent: u64) -> Option<&mut Vec<u8>> {
        Some(&mut self.0.iter_mut().find(|it| it.0 == agent)?.1)
    }

    pub(super) fn is_open(&mut self, agent: u64) -> bool {
        self.find(agent).is_some()
    }

    /// Whether [`push`](Self::push) can take `len` bytes. The last of a link pass the limit, or they
    /// would be lost with it.
    pub(super) fn reserve(&mut self, agent: u64, len: usize, is_last: bool) -> bool {
        self.find(agent).is_some_and(|unread| {
            (is_last || unread.len() < UNREAD_BYTES_MAX)
                && unread.try_reserve(size_of::<Header>() + len).is_ok()
        })
    }

    pub(super) fn push(&mut self, agent: u64, from: u32, bytes: &[u8]) {
        let unread = self.find(agent).expect("room has been reserved");
        let header: Header = [from.into(), (bytes.len() as u32).into()];
        unread.extend_from_slice(header.as_bytes());
        unread.extend_from_slice(bytes);
    }

    /// Exchanges what is unread for the empty `batch`.
    pub(crate) fn take(&mut self, agent: u64, batch: &mut Vec<u8>) {
        if let Some(unread) = self.find(agent).filter(|it| !it.is_empty()) {
            mem::swap(unread, batch);
        }
    }
}

/// The sender's name and the bytes of each notification in `batch`.
pub(crate) fn notifications(mut batch: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    iter::from_fn(move || {
        let ([from, len], rest) = Header::read_from_prefix(batch).ok()?;
        let bytes;
        (bytes, batch) = rest.split_at(len.get() as usize);
        Some((from.get(), bytes))
    })
}
