//! Puts from one rank to another, called as NCCL's GIN proxy calls them.
//!
//! In each round a rank goes through its contexts, and on each tests all that is in flight and starts
//! at most one put. Then it calls `rmaProgress`. The target's rounds consist of that call alone.

use anyhow::{Result, ensure};

use crate::calls::LoadedPlugin;
use crate::rma::{Rank, Request};

/// The most requests that NCCL keeps in flight for a context and a peer, when `maxRecvs` is 1.
const QUEUE_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) bytes: usize,
    has_signal: bool,
    contexts: usize,
}

impl Pattern {
    pub(crate) const SIGNAL_SMALL: Self = Self {
        bytes: 8,
        has_signal: true,
        contexts: 1,
    };
    pub(crate) const SIGNAL_MEDIUM: Self = Self {
        bytes: 16 << 10,
        ..Self::SIGNAL_SMALL
    };
    pub(crate) const SIGNAL_CONTEXTS: Self = Self {
        contexts: 16,
        ..Self::SIGNAL_SMALL
    };
    pub(crate) const PLAIN: Self = Self {
        has_signal: false,
        ..Self::SIGNAL_SMALL
    };
    pub(crate) const LARGE: Self = Self {
        bytes: 256 << 10,
        ..Self::PLAIN
    };
}

/// One context's requests.
#[derive(Default)]
struct Queue {
    requests: [Option<Request>; QUEUE_DEPTH],
    posted: usize,
    /// All before this one are done.
    done: usize,
}

pub(crate) struct Puts {
    initiator: Rank,
    target: Rank,
    pattern: Pattern,
    queues: Vec<Queue>,
    /// How many puts each context has been asked for.
    goal: usize,
}

impl Puts {
    pub(crate) fn new(plugin: LoadedPlugin, pattern: Pattern) -> Result<Self> {
        let Pattern {
            bytes, contexts, ..
        } = pattern;
        let [initiator, target] = Rank::pair(plugin, contexts, contexts * QUEUE_DEPTH * bytes)?;
        Ok(Self {
            initiator,
            target,
            pattern,
            queues: (0..contexts).map(|_| Queue::default()).collect(),
            goal: 0,
        })
    }

    /// Makes at least `puts` more, over all contexts, and waits for their requests and signals.
    pub(crate) fn run(&mut self, puts: usize) -> Result<()> {
        self.goal += puts.div_ceil(self.queues.len());
        while !(self.round()? && self.signals_show()?) {}
        Ok(())
    }

    /// Makes one more on each context, and waits only for the signals.
    pub(crate) fn signal(&mut self) -> Result<()> {
        self.goal += 1;
        while !self.signals_show()? {
            self.round()?;
        }
        Ok(())
    }

    /// Returns whether every request up to the goal is done.
    fn round(&mut self) -> Result<bool> {
        let (
            Pattern {
                bytes, has_signal, ..
            },
            mut is_over,
        ) = (self.pattern, true);
        for (context, queue) in self.queues.iter_mut().enumerate() {
            for number in queue.done..queue.posted {
                let request = &mut queue.requests[number % QUEUE_DEPTH];
                self.initiator.test(request)?;
                queue.done += usize::from(request.is_none() && number == queue.done);
            }
            if queue.posted < self.goal.min(queue.done + QUEUE_DEPTH) {
                let slot = queue.posted % QUEUE_DEPTH;
                let offset = (context * QUEUE_DEPTH + slot) * bytes;
                queue.requests[slot] =
                    Some(self.initiator.put(context, offset, bytes, has_signal)?);
                queue.posted += 1;
            }
            is_over &= queue.done == self.goal;
        }
        self.initiator.progress()?;
        self.target.progress()?;
        Ok(is_over)
    }

    fn signals_show(&self) -> Result<bool> {
        let expected = u64::from(self.pattern.has_signal) * self.goal as u64;
        (0..self.queues.len()).try_fold(true, |all_show, context| {
            let counter = self.target.counter(context)?;
            ensure!(counter <= expected, "{expected} signals added {counter}");
            Ok(all_show && counter == expected)
        })
    }
}
