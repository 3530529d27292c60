//! Random traffic on one connection, with every byte checked.
//!
//! Each tag's sends go in order, but the tags run ahead of each other and of the receives at
//! random. A buffer is poisoned as soon as it is reported done, so a late write or read shows.
//! It is also guarded, so that the network panics at the very step at which one happens.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, MAX_GROUP, MAX_RECEIVES, Protocol, RequestId};

use multirail_core::sim::Network;

use crate::rig::{Arena, Receiver, Rig, Sender, pattern};

const TAGS: usize = 3;
const POISON: u8 = 0xa5;

/// Room for a misaligned start, and for a receive that is longer than its send.
const SLACK: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) receives: usize,
    pub(crate) window: usize,
    pub(crate) bytes_max: usize,
}

#[derive(Clone, Copy)]
struct Message {
    tag: usize,
    sent: usize,
    room: usize,
    /// Where it lies in both arenas.
    offset: usize,
    salt: u64,
}

impl Message {
    fn size(&self) -> usize {
        self.sent.min(self.room)
    }
}

pub(crate) struct Traffic {
    pub(crate) from: Arena,
    pub(crate) into: Arena,
    pub(crate) sender: Sender,
    pub(crate) receiver: Receiver,
    network: Network,
    shape: Shape,
    random: Rng,
    groups: Vec<Vec<Message>>,
    /// For each tag, the (group, buffer) of the sends to come.
    unsent: [VecDeque<(usize, usize)>; TAGS],
    sends: Vec<(RequestId, usize, usize)>,
    /// For each group, how many of its sends are not done.
    sends_left: Vec<usize>,
    oldest_sending: usize,
    receives: VecDeque<Option<RequestId>>,
    oldest_receiving: usize,
    /// The chance, in percent, that the sender and the receiver each start another request.
    start_percent: [u8; 2],
}

impl Traffic {
    pub(crate) fn new(
        rig: &Rig,
        (sender, receiver): (Sender, Receiver),
        shape: Shape,
        seed: u64,
    ) -> Self {
        assert!(shape.window <= MAX_RECEIVES);
        let mut random = Rng::with_seed(seed);
        let groups: Vec<_> = (0..shape.receives)
            .map(|number| plan(&mut random, shape, number, sender.engine().protocol()))
            .collect();
        let mut unsent: [VecDeque<_>; TAGS] = Default::default();
        for (number, group) in groups.iter().enumerate() {
            group
                .iter()
                .enumerate()
                .for_each(|(index, message)| unsent[message.tag].push_back((number, index)));
        }
        let len = shape.window * MAX_GROUP * (shape.bytes_max + SLACK);
        let kind = [MemoryKind::Host, MemoryKind::Cuda(0)][usize::from(random.u8(..3) == 0)];
        let into = Arena::of_kind(receiver.engine(), len, kind);
        into.write(0, &vec![POISON; len]);
        Self {
            from: Arena::new(sender.engine(), len),
            into,
            sender,
            receiver,
            network: rig.network.clone(),
            shape,
            random,
            sends_left: groups.iter().map(Vec::len).collect(),
            groups,
            unsent,
            sends: Vec::new(),
            oldest_sending: 0,
            receives: VecDeque::new(),
            oldest_receiving: 0,
            start_percent: [50; 2],
        }
    }

    /// How many receives, and groups of sends, are done.
    pub(crate) fn progress(&self) -> usize {
        self.oldest_sending + self.oldest_receiving
    }

    pub(crate) fn is_done(&self) -> bool {
        self.progress() == 2 * self.groups.len()
    }

    pub(crate) fn step(&mut self) -> Result<(), Error> {
        if self.random.u8(..) == 0 {
            self.start_percent = [self.random.u8(5..100), self.random.u8(5..100)];
        }
        self.step_sender().and(self.step_receiver()).map(drop)
    }

    /// Steps the sender, and returns whether it has more to do.
    pub(crate) fn step_sender(&mut self) -> Result<bool, Error> {
        while self.random.u8(..100) < self.start_percent[0] && self.try_send()? {}
        self.reap_sends()?;
        Ok(self.oldest_sending < self.groups.len())
    }

    /// Steps the receiver, and returns whether it has more to do.
    pub(crate) fn step_receiver(&mut self) -> Result<bool, Error> {
        while self.random.u8(..100) < self.start_percent[1] && self.try_receive()? {}
        self.reap_receives()?;
        Ok(self.oldest_receiving < self.groups.len())
    }

    /// Checks, once the traffic is done, that no byte has landed since.
    pub(crate) fn assert_untouched(&self) {
        let len = self.into.registration().memory().len;
        assert!(
            self.into.read(0..len).iter().all(|&byte| byte == POISON),
            "a write landed late"
        );
    }

    /// The addresses in `arena` that only `message` uses for now.
    fn slot(&self, arena: &Arena, message: &Message) -> Range<usize> {
        let stride = self.shape.bytes_max + SLACK;
        let start = arena.address(message.offset / stride * stride);
        start..start + stride
    }

    fn try_send(&mut self) -> Result<bool, Error> {
        let tag = self.random.usize(..TAGS);
        let in_window =
            |&&(number, _): &&(usize, usize)| number < self.oldest_sending + self.shape.window;
        let Some(&(number, index)) = self.unsent[tag].front().filter(in_window) else {
            return Ok(false);
        };
        let message = self.groups[number][index];
        self.network.unguard(self.slot(&self.from, &message));
        self.from
            .write(message.offset, &pattern(message.salt, message.sent));
        let request = self
            .sender
            .send(self.from.slice(message.offset, message.sent), tag as i32)?;
        if let Some(request) = request {
            self.unsent[tag].pop_front();
            self.sends.push((request, number, index));
        }
        Ok(request.is_some())
    }

    fn try_receive(&mut self) -> Result<bool, Error> {
        let number = self.oldest_receiving + self.receives.len();
        let Some(group) = self
            .groups
            .get(number)
            .filter(|_| self.receives.len() < self.shape.window)
        else {
            return Ok(false);
        };
        for message in group {
            self.network.unguard(self.slot(&self.into, message));
            let before = self
                .into
                .read(message.offset..message.offset + message.room);
            assert!(
                before.iter().all(|&byte| byte == POISON),
                "a write landed after its receive was done"
            );
        }
        let buffers: Vec<_> = group
            .iter()
            .map(|message| {
                (
                    self.into.slice(message.offset, message.room),
                    message.tag as i32,
                )
            })
            .collect();
        let request = self.receiver.receive(&buffers)?;
        self.receives.extend(request.map(Some));
        Ok(request.is_some())
    }

    fn reap_sends(&mut self) -> Result<(), Error> {
        while !self.sends.is_empty() {
            let position = if self.random.bool() {
                0
            } else {
                self.random.usize(..self.sends.len())
            };
            let (request, number, index) = self.sends[position];
            let Some(size) = self.sender.test(request)? else {
                break;
            };
            let message = self.groups[number][index];
            assert_eq!(size, message.size(), "the size of send {number}.{index}");
            self.from
                .write(message.offset, &vec![!POISON; message.sent]);
            self.network.guard(self.slot(&self.from, &message));
            self.sends.remove(position);
            self.sends_left[number] -= 1;
            while self.sends_left.get(self.oldest_sending) == Some(&0) {
                self.oldest_sending += 1;
            }
        }
        Ok(())
    }

    fn reap_receives(&mut self) -> Result<(), Error> {
        while !self.receives.is_empty() {
            let position = if self.random.bool() {
                0
            } else {
                self.random.usize(..self.receives.len())
            };
            let Some(request) = self.receives[position] else {
                break;
            };
            let Some(sizes) = self.receiver.test(request)? else {
                break;
            };
            let number = self.oldest_receiving + position;
            assert_eq!(sizes.len(), self.groups[number].len());
            for (index, (message, &size)) in self.groups[number].iter().zip(&*sizes).enumerate() {
                assert_eq!(
                    size as usize,
                    message.size(),
                    "the size of receive {number}.{index}"
                );
                let mut expected = pattern(message.salt, message.sent);
                expected.truncate(message.size());
                expected.resize(message.room + 8, POISON);
                let got = self
                    .into
                    .read(message.offset..message.offset + expected.len());
                assert!(got == expected, "the bytes of receive {number}.{index}");
                self.into
                    .write(message.offset, &vec![POISON; message.size()]);
                self.network.guard(self.slot(&self.into, message));
            }
            self.receives[position] = None;
            while self.receives.front() == Some(&None) {
                self.receives.pop_front();
                self.oldest_receiving += 1;
            }
        }
        Ok(())
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        let len = self.shape.window * MAX_GROUP * (self.shape.bytes_max + SLACK);
        for arena in [&self.from, &self.into] {
            self.network.unguard(arena.address(0)..arena.address(len));
        }
    }
}

fn plan(random: &mut Rng, shape: Shape, number: usize, protocol: Protocol) -> Vec<Message> {
    // SENDRECV has no groups, tags or cut messages.
    let rdma = protocol == Protocol::Rdma;
    let buffers = if rdma && random.u8(..3) == 0 {
        random.usize(1..=MAX_GROUP)
    } else {
        1
    };
    let plan_one = |index| {
        let ceiling = if random.u8(..6) == 0 {
            shape.bytes_max
        } else {
            shape.bytes_max.min(1 << random.u8(..15))
        };
        let sent = if random.u8(..16) == 0 {
            0
        } else {
            random.usize(..=ceiling)
        };
        let room = match random.u8(..8) {
            0 if rdma => random.usize(..=sent),
            1..4 => sent + random.usize(..64),
            _ => sent,
        };
        let place = number % shape.window * MAX_GROUP + index;
        let offset = place * (shape.bytes_max + SLACK) + random.usize(..128);
        Message {
            tag: if rdma { random.usize(..TAGS) } else { 0 },
            sent,
            room,
            offset,
            salt: random.u64(..),
        }
    };
    (0..buffers).map(plan_one).collect()
}
