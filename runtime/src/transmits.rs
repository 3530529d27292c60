//! The safe API's sends, writes and reads.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use multirail_core::rdma::RemoteBuffer;
use slab::Slab;

use crate::buffer::Buffer;
use crate::config::Protocol;
use crate::error::TransferError;
use crate::queue::{Operations, Outcome};
use crate::raw::{self, RequestId};

pub(crate) enum Transmit {
    Send(Buffer, i32),
    Write(Buffer, RemoteBuffer, u64),
    Inline(Vec<u8>, RemoteBuffer, u64),
    Read(Buffer, RemoteBuffer, u64),
}

impl Transmit {
    pub(crate) fn into_buffer(self) -> Buffer {
        self.buffer().expect("an inline write gives nothing back")
    }

    fn buffer(self) -> Option<Buffer> {
        match self {
            Self::Send(buffer, _) | Self::Write(buffer, ..) | Self::Read(buffer, ..) => {
                Some(buffer)
            }
            Self::Inline(..) => None,
        }
    }

    /// Operations with the same key are posted in order, and one that must wait delays only those.
    /// Under RDMA a send's key is its tag. All other operations share the key `None`.
    fn order_key(&self, sender: &raw::Sender) -> Option<i32> {
        match (self, sender.engine().protocol()) {
            (Self::Send(_, tag), Protocol::Rdma) => Some(*tag),
            _ => None,
        }
    }

    fn post(&self, sender: &mut raw::Sender) -> Result<Option<RequestId>, TransferError> {
        match self {
            Self::Send(buffer, tag) => sender.send(buffer.contents()?, *tag),
            Self::Write(buffer, remote, offset) => {
                sender.write(buffer.contents()?, remote, *offset)
            }
            Self::Inline(bytes, remote, offset) => sender.write_inline(bytes, remote, *offset),
            Self::Read(buffer, remote, offset) => sender.read(buffer.contents()?, remote, *offset),
        }
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Unposted,
    Posted(RequestId),
    Ended(Result<(), TransferError>),
}

struct Operation {
    work: Transmit,
    stage: Stage,
    /// Whether its request has been dropped.
    abandoned: bool,
}

pub(crate) struct Transmits {
    /// Declared first, so that the connection closes before the buffers are freed.
    pub(crate) sender: raw::Sender,
    operations: Slab<Operation>,
    /// By [order key](Transmit::order_key). No queue in here is empty.
    unposted: BTreeMap<Option<i32>, VecDeque<usize>>,
    posted: VecDeque<usize>,
}

impl Transmits {
    pub(crate) fn new(mut sender: raw::Sender) -> Self {
        // The operations own their buffers, so dropping the sender need not wait for them, nor
        // close a rail that cannot fence.
        sender.detach_on_drop();
        Self {
            sender,
            operations: Slab::new(),
            unposted: BTreeMap::new(),
            posted: VecDeque::new(),
        }
    }

    /// Returns false if the operation must be offered again later.
    fn post(&mut self, key: usize) -> bool {
        let Operation { work, stage, .. } = &mut self.operations[key];
        match work.post(&mut self.sender) {
            Ok(None) => return false,
            Ok(Some(id)) => {
                *stage = Stage::Posted(id);
                self.posted.push_back(key);
            }
            Err(error) => *stage = Stage::Ended(Err(error)),
        }
        true
    }

    /// Returns whether a posted operation has ended.
    fn test(&mut self, key: usize) -> bool {
        let operation = &mut self.operations[key];
        if let Stage::Posted(id) = operation.stage {
            let Some(outcome) = self.sender.test(id).transpose() else {
                return false;
            };
            if let (Transmit::Send(buffer, _), Ok(size)) = (&mut operation.work, outcome) {
                buffer.set_len(size);
            }
            operation.stage = Stage::Ended(outcome.map(drop));
        }
        if operation.abandoned {
            self.operations.remove(key);
        }
        true
    }
}

impl Operations for Transmits {
    type Work = Transmit;
    type Output = Transmit;

    fn start(&mut self, work: Transmit) -> usize {
        let order_key = work.order_key(&self.sender);
        let key = self.operations.insert(Operation {
            work,
            stage: Stage::Unposted,
            abandoned: false,
        });
        if self.unposted.contains_key(&order_key) || !self.post(key) {
            self.unposted.entry(order_key).or_default().push_back(key);
        }
        key
    }

    /// Tests posted operations in turn until one is not done. That one goes to the back, so that
    /// every request id is freed in the end, even if its request is never tested.
    ///
    /// An eager send ends by an advertisement in a ring, which shows no activity.
    fn progress(&mut self) -> bool {
        let mut has_ended = false;
        while let Some(key) = self.posted.pop_front() {
            if !self.test(key) {
                self.posted.push_back(key);
                break;
            }
            has_ended = true;
        }
        let mut unposted = mem::take(&mut self.unposted);
        unposted.retain(|_, waiting| {
            while waiting.front().is_some_and(|&key| self.post(key)) {
                waiting.pop_front();
            }
            !waiting.is_empty()
        });
        self.unposted = unposted;
        has_ended
    }

    fn collect(&mut self, key: usize) -> Option<Outcome<Transmit>> {
        let is_posted = matches!(self.operations[key].stage, Stage::Posted(_));
        if is_posted && self.posted.len() > 1 && self.test(key) {
            self.posted.retain(|&posted| posted != key);
        }
        let Stage::Ended(outcome) = self.operations[key].stage else {
            return None;
        };
        let work = self.operations.remove(key).work;
        Some(match outcome {
            Ok(()) => Ok(work),
            Err(error) => Err((error.into(), Vec::from_iter(work.buffer()))),
        })
    }

    fn abort_if_failed(&mut self) {
        self.sender.abort_if_failed();
    }

    fn abandon(&mut self, key: usize) {
        if let Stage::Posted(_) = self.operations[key].stage {
            self.operations[key].abandoned = true;
            return;
        }
        let order_key = self.operations.remove(key).work.order_key(&self.sender);
        if let Some(waiting) = self.unposted.get_mut(&order_key) {
            waiting.retain(|&unposted| unposted != key);
            if waiting.is_empty() {
                self.unposted.remove(&order_key);
            }
        }
    }

    /// A posted send may wait for an advertisement in a ring, which shows no activity.
    fn needs_upkeep(&self) -> bool {
        !self.unposted.is_empty() || !self.posted.is_empty()
    }
}
