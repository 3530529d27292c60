//! A receiver's receives, and the messages that dropped ones leave behind.
//!
//! A message belongs to its tag, not to the buffer that it lands in: it goes to the oldest receive
//! that lacks one with that tag. Until a request is dropped, that is the buffer's own receive.
//!
//! A drop [recalls](raw::Receiver::recall) all that is posted. Nothing more is posted until that has
//! ended, so that the receives whose buffers are returned go out again in their first order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::config::Protocol;
use crate::queue::Operations;
use crate::raw::{self, RequestId, Sizes};
use crate::{Buffer, Endpoint, Error, MAX_GROUP, TransferError};

/// One that failed keeps its place, so that no later one is taken for it.
type Message = Result<Buffer, TransferError>;

/// A receive's want of one message.
struct Part {
    tag: i32,
    capacity: usize,
    /// The buffer that it was given, unless that is posted or holds a message.
    spare: Option<Buffer>,
    message: Option<Message>,
}

impl Part {
    /// Its message, in a buffer of at least the capacity that it gave.
    fn finish(self, endpoint: &Endpoint) -> Option<Message> {
        Some(self.message?.map(|message| {
            let is_short = message.capacity() < self.capacity;
            // Without memory for another, a short buffer is better than a lost message.
            let spare =
                (self.spare).or_else(|| is_short.then(|| endpoint.buffer(self.capacity).ok())?);
            match spare.filter(|spare| message.len() <= spare.capacity()) {
                Some(mut spare) => {
                    spare.set_len(message.len());
                    spare.copy_from_slice(&message);
                    spare
                }
                None => message,
            }
        }))
    }
}

/// A receive of the layer below.
struct Posted {
    id: RequestId,
    owner: usize,
    /// Each with its tag, and the index of its part.
    buffers: Vec<(Buffer, i32, usize)>,
}

pub(crate) struct Receives {
    /// Declared first: the connection closes, and then the buffers can go.
    pub(crate) receiver: raw::Receiver,
    posted: VecDeque<Posted>,
    is_recalling: bool,
    /// Those that have a request, by keys that count up.
    receives: BTreeMap<usize, Vec<Part>>,
    next_key: usize,
    /// Those of them that lack a message. They are not posted from `next_to_post` on.
    open: BTreeSet<usize>,
    next_to_post: usize,
    /// Those that could not be posted.
    refused: BTreeMap<usize, Error>,
    /// Messages for which there is no receive yet, oldest first, with their tags.
    unclaimed: VecDeque<(i32, Message)>,
    endpoint: Endpoint,
}

impl Receives {
    pub(crate) fn new(endpoint: &Endpoint, receiver: raw::Receiver) -> Self {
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
            endpoint: endpoint.clone(),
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

    /// Takes in the posted receives that have ended. It stops at one that has not, to keep the order.
    fn harvest(&mut self) {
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
                    Err(error) => self.deliver(tag, Err(error)),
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
                    self.abandon(key);
                    self.refused.insert(key, error);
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
                None => self.endpoint.buffer(part.capacity)?,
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
            (self.refused).insert(key, TransferError::BadGroup(group.len()).into());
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

    fn pump(&mut self) {
        self.harvest();
        self.post_all();
    }

    fn collect(&mut self, key: usize) -> Option<Result<Vec<Buffer>, Error>> {
        if let Some(error) = self.refused.remove(&key) {
            return Some(Err(error));
        }
        if self.open.contains(&key) {
            return None;
        }
        let parts = self.receives.remove(&key)?.into_iter();
        let messages = parts.filter_map(|part| part.finish(&self.endpoint));
        Some(messages.map(|message| Ok(message?)).collect())
    }

    /// Its messages, and those of the receives after it, are delivered anew.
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

    fn needs_help(&self) -> bool {
        self.oldest_unposted().is_some()
    }
}
