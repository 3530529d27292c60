//! The safe API's receives. Dropping one loses no message.
//!
//! A message goes to the oldest receive that still needs one with its tag, whichever buffer it
//! landed in. Until a request is dropped, that is always the receive that owns the buffer.
//!
//! Dropping a request [recalls](raw::Receiver::recall) every posted buffer. Nothing is posted until
//! the recall has ended, so that the returned buffers are posted again in their original order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use multirail_core::rdma::MAX_GROUP;

use crate::buffer::Buffer;
use crate::config::Protocol;
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::queue::{Operations, Outcome};
use crate::raw::{self, RequestId, Sizes};

/// A failed message is delivered too, so that the next one does not go to its receive. It has the
/// buffer that was posted for it, which a NIC may not be done with.
type Message = Result<Buffer, (TransferError, Buffer)>;

/// One of the messages that a receive is waiting for.
struct Part {
    tag: i32,
    capacity: usize,
    /// The buffer that the user gave for it, unless that is posted or holds a message.
    spare: Option<Buffer>,
    message: Option<Message>,
}

impl Part {
    fn error(&self) -> Option<TransferError> {
        Some(self.message.as_ref()?.as_ref().err()?.0)
    }

    /// A buffer at least as large as the one that the user gave, for a receive that has failed.
    fn give_back(self, lease: &Arc<EngineLease>) -> Option<Buffer> {
        let landed = self
            .message
            .map(|it| it.unwrap_or_else(|(_, buffer)| buffer));
        let own = (self.spare).or(landed.filter(|it| it.capacity() >= self.capacity));
        own.or_else(|| Buffer::new(lease, self.capacity).ok())
    }

    /// The message, in a buffer at least as large as the one that the user gave.
    fn finish(self, lease: &Arc<EngineLease>) -> Option<Buffer> {
        self.message?.ok().map(|message| {
            let is_short = message.capacity() < self.capacity;
            // Without memory for another, a short buffer is better than a lost message.
            let spare = (self.spare)
                .or_else(|| is_short.then(|| Buffer::new(lease, self.capacity).ok())?);
            match spare.filter(|spare| message.len() <= spare.capacity()) {
                Some(mut spare) => {
                    spare.set_len(message.len());
                    spare.copy_from_slice(&message);
                    spare
                }
                None => message,
            }
        })
    }
}

/// A receive that is posted through the raw API.
struct Posted {
    id: RequestId,
    owner: usize,
    /// Each buffer with its tag, and the index of its [`Part`].
    buffers: Vec<(Buffer, i32, usize)>,
}

pub(crate) struct Receives {
    /// Declared first, so that the connection closes before the buffers are freed.
    pub(crate) receiver: raw::Receiver,
    posted: VecDeque<Posted>,
    is_recalling: bool,
    /// The receives that have a request, by keys that count up.
    receives: BTreeMap<usize, Vec<Part>>,
    next_key: usize,
    /// The keys of the receives that lack a message. Those from `next_to_post` on are not posted.
    open: BTreeSet<usize>,
    next_to_post: usize,
    /// The receives that could not be posted, with the error and the buffers of each.
    refused: BTreeMap<usize, (Error, Vec<Buffer>)>,
    /// Messages for which there is no receive yet, oldest first, with their tags.
    unclaimed: VecDeque<(i32, Message)>,
    lease: Arc<EngineLease>,
}

impl Receives {
    pub(crate) fn new(lease: &Arc<EngineLease>, mut receiver: raw::Receiver) -> Self {
        receiver.allow_idle_receives();
        Self {
            receiver,
            posted: VecDeque::new(),
            is_recalling: false,
            receives: BTreeMap::new(),
            next_key: 0,
            open: BTreeSet::new(),
            next_to_post: 0,
            refused: BTreeMap::new(),
            unclaimed: VecDeque::new(),
            lease: Arc::clone(lease),
        }
    }

    /// Gives `message` to the oldest receive that lacks one with `tag`, or else keeps it.
    fn deliver(&mut self, tag: i32, message: Message) {
        for &key in &self.open {
            let parts = self.receives.get_mut(&key).expect("it is open");
            let mut lacking = parts.iter_mut().filter(|part| part.message.is_none());
            if let Some(part) = lacking.find(|part| part.tag == tag) {
                part.message = Some(message);
                if parts.iter().all(|part| part.message.is_some()) {
                    self.open.remove(&key);
                }
                return;
            }
        }
        self.unclaimed.push_back((tag, message));
    }

    /// Delivers the messages of posted receives that have ended. To keep their order, it stops at
    /// the first that has not.
    fn reap(&mut self) {
        while let Some(oldest) = self.posted.front()
            && let Some(sizes) = self.receiver.test(oldest.id).transpose()
            && let Some(Posted { owner, buffers, .. }) = self.posted.pop_front()
        {
            for (nth, (mut buffer, tag, part)) in buffers.into_iter().enumerate() {
                match sizes.map(|sizes| sizes[nth]) {
                    Ok(Sizes::RETURNED) => {
                        if let Some(parts) = self.receives.get_mut(&owner) {
                            parts[part].spare = Some(buffer);
                        }
                    }
                    Ok(size) => {
                        buffer.set_len(size as usize);
                        self.deliver(tag, Ok(buffer));
                    }
                    Err(error) => self.deliver(tag, Err((error, buffer))),
                }
            }
        }
        self.is_recalling &= !self.posted.is_empty();
    }

    fn oldest_unposted(&self) -> Option<usize> {
        self.open.range(self.next_to_post..).next().copied()
    }

    fn post_all(&mut self) {
        while let Some(key) = self.oldest_unposted().filter(|_| !self.is_recalling) {
            match self.post(key) {
                Ok(true) => self.next_to_post = key + 1,
                Ok(false) => break,
                Err(error) => {
                    // Its messages go to later receives, in the buffers that hold them.
                    let parts = self.receives.get_mut(&key).expect("it is open");
                    let spare = |part: &mut Part| {
                        let new = || Buffer::new(&self.lease, part.capacity).ok();
                        part.spare.take().or_else(new)
                    };
                    let buffers = parts.iter_mut().filter_map(spare).collect();
                    self.abandon(key);
                    self.refused.insert(key, (error, buffers));
                }
            }
        }
    }

    /// Posts a buffer for each message that a receive lacks. Returns false if it must be tried again.
    fn post(&mut self, owner: usize) -> Result<bool, Error> {
        let parts = self.receives.get_mut(&owner).expect("it is open");
        let mut group = Vec::with_capacity(parts.len());
        for part in parts.iter_mut().filter(|part| part.message.is_none()) {
            let spare = match part.spare.take() {
                Some(spare) => spare,
                None => Buffer::new(&self.lease, part.capacity)?,
            };
            let spare = part.spare.insert(spare);
            spare.set_len(part.capacity);
            group.push((spare.contents()?, part.tag));
        }
        let Some(id) = self.receiver.receive(&group)? else {
            return Ok(false);
        };
        let buffers = (parts.iter_mut().enumerate())
            .filter(|(_, part)| part.message.is_none())
            .filter_map(|(index, part)| Some((part.spare.take()?, part.tag, index)))
            .collect();
        self.posted.push_back(Posted { id, owner, buffers });
        Ok(true)
    }
}

impl Operations for Receives {
    type Work = Vec<(Buffer, i32)>;
    type Output = Vec<Buffer>;

    fn start(&mut self, group: Self::Work) -> usize {
        let key = self.next_key;
        self.next_key += 1;
        if !(1..=MAX_GROUP).contains(&group.len()) {
            let error = TransferError::BadGroup(group.len()).into();
            let buffers = group.into_iter().map(|(buffer, _)| buffer).collect();
            self.refused.insert(key, (error, buffers));
            return key;
        }
        let has_tags = self.receiver.engine().protocol() == Protocol::Rdma;
        let part = |(buffer, tag): (Buffer, i32)| {
            let tag = if has_tags { tag } else { 0 };
            let found = self.unclaimed.iter().position(|&(own, _)| own == tag);
            Part {
                tag,
                capacity: buffer.capacity(),
                spare: Some(buffer),
                message: found.and_then(|found| Some(self.unclaimed.remove(found)?.1)),
            }
        };
        let parts: Vec<_> = group.into_iter().map(part).collect();
        if parts.iter().any(|part| part.message.is_none()) {
            self.open.insert(key);
        }
        self.receives.insert(key, parts);
        if self.oldest_unposted() == Some(key) {
            self.post_all();
        }
        key
    }

    /// A receive ends by a completion, which is activity.
    fn progress(&mut self) -> bool {
        self.reap();
        self.post_all();
        false
    }

    fn collect(&mut self, key: usize) -> Option<Outcome<Vec<Buffer>>> {
        if let Some(refusal) = self.refused.remove(&key) {
            return Some(Err(refusal));
        }
        if self.open.contains(&key) {
            return None;
        }
        let (parts, lease) = (self.receives.remove(&key)?, &self.lease);
        let (error, parts) = (parts.iter().find_map(Part::error), parts.into_iter());
        Some(match error {
            None => Ok(parts.filter_map(|part| part.finish(lease)).collect()),
            Some(error) => {
                let buffers = parts.filter_map(|part| part.give_back(lease));
                Err((error.into(), buffers.collect()))
            }
        })
    }

    fn abort_if_failed(&mut self) {
        self.receiver.abort_if_failed();
    }

    /// Delivers again the messages of this receive and of all later ones, so that each moves up.
    fn abandon(&mut self, key: usize) {
        self.refused.remove(&key);
        let Some(mut parts) = self.receives.remove(&key) else {
            return;
        };
        let was_posted = self.open.remove(&key) && key < self.next_to_post;
        if !was_posted && parts.iter().all(|part| part.message.is_none()) {
            return;
        }
        (self.next_to_post, self.is_recalling) = (0, !self.posted.is_empty());
        if self.is_recalling {
            self.receiver.recall();
        }
        (self.open).extend(self.receives.range(key..).map(|(key, _)| key));
        let later = self.receives.range_mut(key..).flat_map(|(_, parts)| parts);
        let messages: Vec<_> = (parts.iter_mut().chain(later))
            .filter_map(|part| Some((part.tag, part.message.take()?)))
            .chain(self.unclaimed.drain(..))
            .collect();
        for (tag, message) in messages {
            self.deliver(tag, message);
        }
    }

    fn needs_upkeep(&self) -> bool {
        self.oldest_unposted().is_some()
    }
}
