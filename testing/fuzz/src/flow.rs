//! A connection that always has a message under way.

use std::ops::Range;

use multirail_core::rdma::{Error, RequestId};

use crate::world::{Engine, GuardedBuffer, Receiver, Sender, World};

/// Eager, written whole, empty and striped.
const SIZES: [usize; 5] = [64, 9000, 0, 1000, CAPACITY];
const CAPACITY: usize = 20_000;

#[derive(Clone, Copy)]
enum Stage {
    Unposted,
    Posted(RequestId),
    Done(usize),
}

pub(crate) struct Flow {
    sender: Sender,
    receiver: Receiver,
    from: GuardedBuffer,
    pub(crate) into: GuardedBuffer,
    send: Stage,
    receive: Stage,
    /// The messages that both ends have reported done.
    pub(crate) finished: usize,
    /// Whether each of those had the right size and bytes.
    pub(crate) is_intact: bool,
}

impl Flow {
    /// Enough messages to cover each of `SIZES`.
    pub(crate) const ROUND: usize = SIZES.len();

    pub(crate) fn new(world: &World, from: &Engine, to: &Engine) -> Self {
        Self::over(world.connect(from, to))
    }

    pub(crate) fn over((sender, receiver): (Sender, Receiver)) -> Self {
        let mut from = GuardedBuffer::new(sender.engine(), CAPACITY);
        fastrand::Rng::with_seed(0).fill(from.bytes());
        Self {
            from,
            into: GuardedBuffer::new(receiver.engine(), CAPACITY),
            sender,
            receiver,
            send: Stage::Unposted,
            receive: Stage::Unposted,
            finished: 0,
            is_intact: true,
        }
    }

    /// Where its source and its destination lie.
    pub(crate) fn addresses(&self) -> [Range<u64>; 2] {
        [self.from.addresses(), self.into.addresses()]
    }

    /// Steps both ends, even after one has failed.
    pub(crate) fn step(&mut self) -> Result<(), Error> {
        let len = SIZES[self.finished % SIZES.len()];
        self.step_send(len).and(self.step_receive(len))?;
        if let (Stage::Done(sent), Stage::Done(received)) = (self.send, self.receive) {
            assert!(sent <= len && received <= len, "{sent}, {received}");
            self.is_intact &= (sent, received) == (len, len)
                && self.from.bytes()[CAPACITY - len..] == self.into.bytes()[CAPACITY - len..];
            self.into.bytes().fill(0);
            self.from.bytes().rotate_left(1);
            self.finished += 1;
            (self.send, self.receive) = (Stage::Unposted, Stage::Unposted);
        }
        Ok(())
    }

    fn step_send(&mut self, len: usize) -> Result<(), Error> {
        let next = match self.send {
            Stage::Unposted => self
                .sender
                .send(self.from.slice(len), 0)?
                .map(Stage::Posted),
            Stage::Posted(request) => self.sender.test(request)?.map(Stage::Done),
            Stage::Done(_) => None,
        };
        self.send = next.unwrap_or(self.send);
        Ok(())
    }

    fn step_receive(&mut self, len: usize) -> Result<(), Error> {
        let next = match self.receive {
            Stage::Unposted => {
                (self.receiver.receive(&[(self.into.slice(len), 0)])?).map(Stage::Posted)
            }
            Stage::Posted(request) => {
                (self.receiver.test(request)?).map(|sizes| Stage::Done(sizes[0] as usize))
            }
            Stage::Done(_) => None,
        };
        self.receive = next.unwrap_or(self.receive);
        Ok(())
    }

    /// Panics unless it moves a round of messages, and has never got one wrong.
    #[track_caller]
    pub(crate) fn assert_works(&mut self, world: &World) {
        let goal = self.finished + Self::ROUND;
        world.until(|| {
            self.step().expect("a bystander failed");
            (self.finished >= goal).then_some(())
        });
        assert!(self.is_intact, "a bystander's message was wrong");
    }
}
