//! Pairs an endpoint's messages with its receives.

use std::collections::VecDeque;

use libfabric_sys::bindgen as sys;

use super::{HostBuffers, PackedName, Queue};
use crate::device::{Entry, Failure, Filter, Id};
use crate::rules::Status;

/// A message without its bytes, or an immediate that takes a receive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Envelope {
    pub(super) from: PackedName,
    /// The receive's completion, but for its context.
    pub(super) entry: Entry,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    pub(super) buffers: HostBuffers,
    pub(super) context: usize,
    pub(super) filter: Option<Filter>,
    pub(super) from: Option<PackedName>,
}

impl Receive {
    #[inline]
    fn takes(&self, message: &Envelope) -> bool {
        self.filter.is_none_or(|it| it.takes(message.entry.tag))
            && self.from.is_none_or(|from| from == message.from)
    }

    #[inline(always)]
    fn complete(&self, endpoint: Id, queue: &Queue, message: &Envelope) {
        let entry = Entry {
            context: self.context,
            ..message.entry
        };
        match entry.len.saturating_sub(self.buffers.len()) {
            overflow @ 1.. if entry.flags & sys::FI_RECV != 0 => {
                let failure = Failure::of(entry, Status::Truncated);
                queue.fail(
                    endpoint,
                    Failure {
                        overflow,
                        ..failure
                    },
                );
            }
            _ => queue.push(endpoint, message.from, entry),
        }
    }
}

#[derive(Debug, Default)]
struct MatchLists {
    receives: VecDeque<Receive>,
    unexpected: VecDeque<(Envelope, Vec<u8>)>,
}

/// Untagged, then tagged, so that neither kind is searched for the other.
#[derive(Debug, Default)]
pub(super) struct Inbox([MatchLists; 2]);

#[inline(always)]
fn take_first<T>(items: &mut VecDeque<T>, is_meant: impl Fn(&T) -> bool) -> Option<T> {
    match is_meant(items.front()?) {
        true => items.pop_front(),
        false => items.remove(items.iter().position(is_meant)?),
    }
}

impl Inbox {
    #[inline(always)]
    pub(super) fn arrive(
        &mut self,
        id: Id,
        queue: &Queue,
        message: Envelope,
        bytes: Option<HostBuffers>,
    ) {
        let lists = &mut self.0[usize::from(message.entry.flags & sys::FI_TAGGED != 0)];
        let Some(receive) = take_first(&mut lists.receives, |it| it.takes(&message)) else {
            let kept = bytes.map(HostBuffers::to_vec).unwrap_or_default();
            return lists.unexpected.push_back((message, kept));
        };
        if let Some(bytes) = bytes {
            bytes.copy_into(receive.buffers);
        }
        receive.complete(id, queue, &message);
    }

    #[inline(always)]
    pub(super) fn post(&mut self, id: Id, queue: &Queue, receive: Receive) {
        let lists = &mut self.0[usize::from(receive.filter.is_some())];
        match take_first(&mut lists.unexpected, |(it, _)| receive.takes(it)) {
            Some((message, bytes)) => {
                receive.buffers.fill(&bytes);
                receive.complete(id, queue, &message);
            }
            None => lists.receives.push_back(receive),
        }
    }

    pub(super) fn cancel(&mut self, id: Id, queue: &Queue, context: usize) {
        for (lists, class) in self.0.iter_mut().zip([sys::FI_MSG, sys::FI_TAGGED]) {
            if let Some(receive) = take_first(&mut lists.receives, |it| it.context == context) {
                let entry = Entry {
                    context,
                    flags: class | sys::FI_RECV,
                    tag: receive.filter.map_or(0, |filter| filter.tag),
                    ..Entry::default()
                };
                return queue.fail(id, Failure::of(entry, Status::Cancelled));
            }
        }
    }
}
