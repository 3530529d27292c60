//! Messages over some connections, posted and tested in turns as NCCL's progress thread does.

use anyhow::{Result, ensure};
use multirail_nccl_abi::client::{Receiving, RecvComm, SendComm, Sending};

use crate::calls::{Connection, ConnectionEnd, LoadedPlugin, WINDOW_MAX};

const FILLER: u8 = 0x5a;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) bytes: usize,
    window: usize,
    sends_first: bool,
}

impl Shape {
    pub(crate) const SMALL: Self = Self {
        bytes: 8,
        window: 1,
        sends_first: false,
    };
    pub(crate) const SEND_FIRST: Self = Self {
        sends_first: true,
        ..Self::SMALL
    };
    pub(crate) const WINDOW: Self = Self {
        window: WINDOW_MAX,
        ..Self::SMALL
    };
    pub(crate) const LARGE: Self = Self {
        bytes: 512 << 10,
        ..Self::WINDOW
    };

    pub(crate) fn sender(
        self,
        plugin: LoadedPlugin,
        comm: &'static SendComm,
    ) -> Result<ConnectionEnd<Sending>> {
        ConnectionEnd::new(plugin, comm, (self.bytes, self.window), FILLER)
    }

    pub(crate) fn receiver(
        self,
        plugin: LoadedPlugin,
        comm: &'static RecvComm,
    ) -> Result<ConnectionEnd<Receiving>> {
        ConnectionEnd::new(plugin, comm, (self.bytes, self.window), 0)
    }
}

/// Traffic over some connections. Either list is empty if those ends are in another process.
pub(crate) struct Stream {
    senders: Vec<ConnectionEnd<Sending>>,
    receivers: Vec<ConnectionEnd<Receiving>>,
    shape: Shape,
    /// How many messages each connection has been asked for.
    goal: usize,
}

impl Stream {
    pub(crate) fn over(plugin: LoadedPlugin, links: &[Connection], shape: Shape) -> Result<Self> {
        let (senders, receivers) = (links.iter().map(|it| &it.0), links.iter().map(|it| &it.1));
        Self::between(plugin, senders, receivers, shape)
    }

    pub(crate) fn between(
        plugin: LoadedPlugin,
        senders: impl IntoIterator<Item = &'static SendComm>,
        receivers: impl IntoIterator<Item = &'static RecvComm>,
        shape: Shape,
    ) -> Result<Self> {
        let senders = senders.into_iter().map(|it| shape.sender(plugin, it));
        let receivers = receivers.into_iter().map(|it| shape.receiver(plugin, it));
        Ok(Self {
            senders: senders.collect::<Result<_>>()?,
            receivers: receivers.collect::<Result<_>>()?,
            shape,
            goal: 0,
        })
    }

    /// Carries `count` more messages over each connection.
    pub(crate) fn run(&mut self, count: usize) -> Result<()> {
        self.goal += count;
        while !self.poll()? {}
        // The instant simulator does not copy long messages.
        if self.shape.bytes == Shape::SMALL.bytes {
            let is_intact = |end: &ConnectionEnd<_>| end.first_message() == Some(&[FILLER; 8]);
            let are_intact = self.receivers.iter().all(is_intact);
            ensure!(are_intact, "a message was reported, but did not arrive");
        }
        Ok(())
    }

    /// Returns whether the goal is reached.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let (goal, mut is_over) = (self.goal, true);
        if self.shape.sends_first {
            self.senders.iter_mut().try_for_each(|it| it.post(goal))?;
        }
        self.receivers.iter_mut().try_for_each(|it| it.post(goal))?;
        self.senders.iter_mut().try_for_each(|it| it.post(goal))?;
        for sender in &mut self.senders {
            is_over &= sender.reap()? == goal;
        }
        for receiver in &mut self.receivers {
            is_over &= receiver.reap()? == goal;
        }
        Ok(is_over)
    }
}
