//! A simulated [`Rail`], with its regions and its address vector.
#![allow(unsafe_code)]

use super::network::Network;
use super::posting::Posted;
use super::world::{Action, Buffer, Event, Operation, Receive, address_of};
use crate::rail::{
    Address, Capabilities, Completion, Confirm, Directory, Failure, Limits, Liveness, Local, Rail,
    RailError, Region, Remote, Token,
};

/// Memory registered with a [`Nic`](super::Nic).
#[derive(Debug)]
pub struct SimRegion {
    pub(super) network: Network,
    pub(super) key: u64,
}

impl Region for SimRegion {
    fn remote(&self, address: usize) -> Remote {
        Remote {
            address: address as u64,
            key: self.key,
        }
    }
}

impl Drop for SimRegion {
    fn drop(&mut self) {
        self.network.0.lock().regions.remove(&self.key);
    }
}

type Bytes<'a> = Local<'a, SimRegion>;

fn buffer_of(local: &Bytes<'_>) -> Buffer {
    Buffer {
        address: local.address,
        len: local.len,
        key: local.region.key,
    }
}

/// A [`SimRail`]'s address vector.
#[derive(Debug)]
pub struct SimDirectory {
    network: Network,
    rail: usize,
}

impl Directory for SimDirectory {
    type Peer = SimPeer;

    fn resolve(&self, address: &Address) -> Result<SimPeer, RailError> {
        const GARBAGE: RailError = RailError::new("resolve", 22, "not an address");
        let mut world = self.network.0.lock();
        world.request_resource("resolve")?;
        let endpoint = world.endpoint_at(address).ok_or(GARBAGE)?;
        let resolved = &mut world.rails[self.rail].address_vector;
        *resolved.entry(endpoint).or_default() += 1;
        Ok(SimPeer {
            network: self.network.clone(),
            rail: self.rail,
            endpoint,
        })
    }
}

/// An entry of a [`SimDirectory`].
#[derive(Debug)]
pub struct SimPeer {
    network: Network,
    rail: usize,
    endpoint: usize,
}

impl Drop for SimPeer {
    fn drop(&mut self) {
        let resolved = &mut self.network.0.lock().rails[self.rail].address_vector;
        *resolved.entry(self.endpoint).or_default() -= 1;
    }
}

/// A rail through a [`Nic`](super::Nic).
#[derive(Debug)]
pub struct SimRail {
    pub(super) network: Network,
    pub(super) rail: usize,
}

impl SimRail {
    fn receive(&self, buffer: Bytes<'_>, tag: Option<u64>, token: Token) -> Posted {
        let (buffer, is_tagged) = (buffer_of(&buffer), tag.is_some());
        let mut world = self.network.0.lock();
        world.receive(
            self.rail,
            Receive {
                buffer,
                token,
                is_tagged,
            },
            tag,
        )
    }

    fn operation(
        &self,
        action: Action,
        to: &SimPeer,
        local: &Bytes<'_>,
        token: Token,
    ) -> Operation {
        assert_eq!(to.rail, self.rail, "a peer from another rail's directory");
        Operation {
            action,
            rail: self.rail,
            to: to.endpoint,
            local: buffer_of(local),
            more: [None; _],
            token,
            loses_reply: false,
        }
    }

    fn transmit(&self, action: Action, to: &SimPeer, local: Bytes<'_>, token: Token) -> Posted {
        let operation = self.operation(action, to, &local, token);
        self.network.0.lock().transmit(operation)
    }
}

// SAFETY: bytes move only for open rails and endpoints, a write is reported after its last part,
// and each operation ends once.
unsafe impl Rail for SimRail {
    type Region = SimRegion;
    type Directory = SimDirectory;

    fn limits(&self) -> Limits {
        self.network.0.lock().conditions.limits
    }

    fn capabilities(&self) -> Capabilities {
        let conditions = &self.network.0.lock().conditions;
        Capabilities {
            can_fence: conditions.fences,
            is_offloaded: conditions.offloaded,
            has_control_writes: conditions.offloaded,
            confirms_in_order: !conditions.offloaded,
            has_slow_posts: !conditions.offloaded,
            write_segments: conditions.write_segments,
            tagged: Some(conditions.tagged),
            ..Capabilities::default()
        }
    }

    fn directory(&self) -> SimDirectory {
        SimDirectory {
            network: self.network.clone(),
            rail: self.rail,
        }
    }

    fn address(&self) -> Address {
        address_of(self.network.0.lock().rails[self.rail].message_endpoint)
    }

    fn landing_address(&self) -> Address {
        address_of(self.network.0.lock().rails[self.rail].rma_target)
    }

    fn initiator_address(&self) -> Option<Address> {
        self.network.0.lock().rails[self.rail]
            .initiator
            .map(address_of)
    }

    unsafe fn post_receive(&mut self, buffer: Bytes<'_>, token: Token) -> Posted {
        self.receive(buffer, None, token)
    }

    unsafe fn post_send(
        &mut self,
        to: &SimPeer,
        message: Bytes<'_>,
        confirm: Confirm,
        token: Token,
    ) -> Posted {
        let action = match confirm {
            Confirm::Sent if !self.capabilities().is_offloaded => Action::UnconfirmedSend,
            _ => Action::Send,
        };
        self.transmit(action, to, message, token)
    }

    unsafe fn post_write(
        &mut self,
        to: &SimPeer,
        source: Bytes<'_>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Posted {
        self.transmit(Action::Write(target, immediate), to, source, token)
    }

    unsafe fn post_gathered_write(
        &mut self,
        to: &SimPeer,
        segments: &[(Bytes<'_>, Remote)],
        immediate: Option<u32>,
        token: Token,
    ) -> Posted {
        assert!(segments.len() <= self.capabilities().write_segments);
        assert!(segments.iter().all(|it| it.0.len > 0), "an empty segment");
        let (source, target) = &segments[0];
        let mut operation = self.operation(Action::Write(*target, immediate), to, source, token);
        for (place, (source, target)) in operation.more.iter_mut().zip(&segments[1..]) {
            *place = Some((buffer_of(source), *target));
        }
        self.network.0.lock().transmit(operation)
    }

    unsafe fn post_control_write(
        &mut self,
        to: &SimPeer,
        source: Bytes<'_>,
        target: Remote,
        token: Token,
    ) -> Posted {
        self.transmit(Action::ControlWrite(target), to, source, token)
    }

    unsafe fn post_read(
        &mut self,
        from: &SimPeer,
        buffer: Bytes<'_>,
        source: Remote,
        token: Token,
    ) -> Posted {
        self.transmit(Action::Read(source), from, buffer, token)
    }

    unsafe fn post_tagged_receive(&mut self, buffer: Bytes<'_>, tag: u64, token: Token) -> Posted {
        self.receive(buffer, Some(tag), token)
    }

    unsafe fn post_tagged_send(
        &mut self,
        to: &SimPeer,
        message: Bytes<'_>,
        tag: u64,
        token: Token,
    ) -> Posted {
        self.transmit(Action::TaggedSend(tag), to, message, token)
    }

    fn cancel_tagged_receive(&mut self, token: Token) {
        let mut world = self.network.0.lock();
        let posted = &mut world.rails[self.rail].queues.tagged_receives;
        if posted.extract_if(.., |_, it| it.token == token).count() > 0 {
            let cause = RailError::new("receive", 125, "cancelled");
            world.report(self.rail, Err(Failure::Operation(token, cause)));
        }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        let mut world = self.network.0.lock();
        world.polls += 1;
        let wanted = world.random.usize(1..=completions.len());
        for (filled, completion) in completions[..wanted].iter_mut().enumerate() {
            // A failure is returned alone, so one that follows a success waits for the next poll.
            let queue = &mut world.rails[self.rail].queues.completions;
            let Some(outcome) = queue.pop_front_if(|it| it.is_ok() || filled == 0) else {
                return Ok(filled);
            };
            if let Ok(Completion::Done { token, .. })
            | Err(Failure::Operation(token, _) | Failure::Overflowed(token)) = outcome
            {
                world.free_token(self.rail, token);
            }
            *completion = outcome?;
        }
        Ok(wanted)
    }

    fn fence(&mut self) -> Result<(), RailError> {
        let world = &mut *self.network.0.lock();
        if !world.conditions.fences {
            return Err(RailError::new("fence", 95, "the rail cannot fence"));
        }
        world.request_resource("open")?;
        world.check_open(self.rail)?;
        // Opening an endpoint takes a while, and writes go on landing.
        world.advance(4 * world.conditions.jitter);
        let new = world.open_endpoint(self.rail);
        let state = &mut world.rails[self.rail];
        let old = core::mem::replace(&mut state.rma_target, new);
        if world.conditions.fences_work {
            world.endpoints[old].is_open = false;
        }
        (state.queues.completions)
            .retain(|it| !matches!(it, Ok(Completion::Landed { .. })) || world.random.bool());
        Ok(())
    }

    fn close_rma_target(&mut self) -> bool {
        let world = &mut *self.network.0.lock();
        let can_close = world.conditions.fences && world.conditions.seals;
        if can_close {
            world.endpoints[world.rails[self.rail].rma_target].is_open = false;
        }
        can_close
    }

    fn cancel_rma(&mut self) -> Result<(), RailError> {
        let mut world = self.network.0.lock();
        if !world.conditions.fences {
            return Err(RailError::new("cancel", 95, "the rail cannot fence"));
        }
        world.blocking_calls += 1;
        world.cancel_rma(self.rail);
        world.rails[self.rail].initiator = None;
        Ok(())
    }

    /// Fails all that is on its way to `to`, as shutting down their socket would.
    fn abort_path(&mut self, to: &SimPeer) {
        let mut world = self.network.0.lock();
        world.blocking_calls += 1;
        if !world.conditions.offloaded {
            let events = world.withdraw(|it| (it.rail, it.to) == (self.rail, to.endpoint));
            for operation in events.iter().filter_map(Event::operation) {
                world.schedule(Event::TimeOut(operation));
            }
        }
    }

    fn probe_host(&mut self, to: &SimPeer) -> Liveness {
        let mut world = self.network.0.lock();
        world.blocking_calls += 1;
        match world.outage(self.rail, to.endpoint) {
            _ if world.conditions.offloaded => Liveness::Unknown,
            Some(_) => Liveness::Silent,
            None if world.endpoints[to.endpoint].is_open => Liveness::Answers,
            None => Liveness::Gone,
        }
    }

    fn close(&mut self) {
        self.network.0.lock().close(self.rail);
    }
}

impl Drop for SimRail {
    fn drop(&mut self) {
        self.close();
    }
}
