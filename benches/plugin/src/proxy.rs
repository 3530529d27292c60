//! Collectives in GPU memory, called as NCCL's proxy thread calls them.
//!
//! The proxy goes round its channels. On each it offers at most one receive and one send, and tests the
//! oldest of each. So most calls are answered "not yet".

use anyhow::Result;
use multirail_nccl_abi::client::{Receiving, Sending};

use crate::calls::{ConnectionEnd, LoadedPlugin};

/// A receive offers its whole slot, however short the send.
const SLOT_BYTES: usize = 1 << 20;

/// The steps of an all-reduce on a ring of 8.
const STEPS: usize = 14;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective {
    channels: usize,
    bytes: usize,
    /// How many steps a send may be ahead of what its channel has received, as a ring passes on what it got.
    lead: usize,
}

impl Collective {
    pub(crate) const SMALL: Self = Self {
        channels: 2,
        bytes: 256,
        lead: 1,
    };
    pub(crate) const MEDIUM: Self = Self {
        channels: 16,
        bytes: 32 << 10,
        lead: 2,
    };
    pub(crate) const LARGE: Self = Self {
        channels: 16,
        bytes: SLOT_BYTES,
        lead: 4,
    };
}

pub(crate) struct Proxy {
    channels: Vec<(ConnectionEnd<Sending>, ConnectionEnd<Receiving>)>,
    lead: usize,
    /// How many steps each channel has been asked for.
    goal: usize,
}

impl Proxy {
    pub(crate) fn new(plugin: LoadedPlugin, collective: Collective) -> Result<Self> {
        let (ranks, bytes) = (plugin.ranks()?, collective.bytes);
        let channel = |_| {
            let (sender, receiver) = ranks.connect()?;
            Ok((
                ConnectionEnd::on_gpu(plugin, sender, bytes, bytes)?,
                ConnectionEnd::on_gpu(plugin, receiver, SLOT_BYTES, bytes)?,
            ))
        };
        Ok(Self {
            channels: (0..collective.channels)
                .map(channel)
                .collect::<Result<_>>()?,
            lead: collective.lead,
            goal: 0,
        })
    }

    /// Carries at least `messages` more, over all channels. Each collective ends before the next starts.
    pub(crate) fn run(&mut self, messages: usize) -> Result<()> {
        let last = self.goal + messages.div_ceil(self.channels.len());
        while self.goal < last {
            self.goal = last.min(self.goal + STEPS);
            while !self.round()? {}
        }
        Ok(())
    }

    /// Returns whether the goal is reached.
    fn round(&mut self) -> Result<bool> {
        let (goal, mut is_over) = (self.goal, true);
        for (sender, receiver) in &mut self.channels {
            receiver.post(goal.min(receiver.posted() + 1))?;
            let received = receiver.reap_one()?;
            sender.post(goal.min(sender.posted() + 1).min(received + self.lead))?;
            is_over &= sender.reap_one()?.min(received) == goal;
        }
        Ok(is_over)
    }
}
