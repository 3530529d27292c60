//! The simulated network, behind the traits of [`rail`](crate::rail).
#![allow(unsafe_code)]

use alloc::collections::{BTreeMap, VecDeque};
use core::ptr::NonNull;

use super::mailroom::Mailroom;
use super::outage::UNCONFIRMED;
use super::world::{self, Bytes, Operation, Port, World, address_of};
use super::{Conditions, Kind, Network};
use crate::memory::{HeapPages, Memory, Pages};
use crate::rail::{
    Access, Address, Capabilities, Completion, Confirm, Directory, Domain, Failure, Limits,
    Liveness, Local, Post, Rail, RailError, Region, Remote, Token,
};

const CLOSED: RailError = RailError::new("post", 9, "the rail is closed");

impl World {
    fn pages(&self) -> HeapPages {
        HeapPages::new(self.conditions.page_bytes)
    }
}

// SAFETY: `HeapPages` keeps the contract, and this only counts.
unsafe impl Pages for Network {
    fn page_size(&self) -> usize {
        self.0.lock().conditions.page_bytes
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        let mut world = self.0.lock();
        world.provide("map").ok()?;
        world
            .pages()
            .map(len)
            .inspect(|_| world.usage.page_bytes += len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        let mut world = self.0.lock();
        world.usage.page_bytes -= len;
        // SAFETY: the caller's contract.
        unsafe { world.pages().unmap(start, len) };
    }
}

/// Names a [`Nic`] after its device has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NicId(u64);

/// A simulated NIC.
#[derive(Debug)]
pub struct Nic {
    network: Network,
    domain: NicId,
    index: usize,
}

impl Nic {
    /// Its name.
    pub fn id(&self) -> NicId {
        self.domain
    }

    pub(super) fn new(network: &Network, index: usize) -> Self {
        Self {
            network: network.clone(),
            domain: NicId(network.0.lock().next_serial()),
            index,
        }
    }
}

// SAFETY: regions and rails carry their domain, and the world checks that they match.
unsafe impl Domain for Nic {
    type Region = SimRegion;
    type Rail = SimRail;

    unsafe fn register(&self, memory: &Memory, access: Access) -> Result<SimRegion, RailError> {
        let mut world = self.network.0.lock();
        world.provide("register")?;
        assert!(
            memory.dmabuf.is_some()
                || (memory.start | memory.len).is_multiple_of(world.conditions.page_bytes),
            "a registration that is not of whole pages"
        );
        let key = world.next_serial();
        world.regions.insert(
            key,
            world::Region {
                domain: self.domain,
                memory: *memory,
                access,
            },
        );
        world.usage.regions += 1;
        Ok(SimRegion {
            network: self.network.clone(),
            key,
        })
    }

    fn open_rail(&self) -> Result<SimRail, RailError> {
        let mut world = self.network.0.lock();
        world.provide("open")?;
        let (port, Conditions { limits, tagged, .. }) = (world.ports.len(), world.conditions);
        let (stable, landing) = (world.open_endpoint(port), world.open_endpoint(port));
        world.ports.push(Port {
            domain: self.domain,
            nic: self.index,
            stable,
            landing,
            open: true,
            queue: VecDeque::new(),
            receives: VecDeque::new(),
            mailroom: Mailroom::default(),
            tokens_in_use: alloc::vec![false; limits.transmits + limits.receives + tagged.receives],
            known: BTreeMap::new(),
        });
        Ok(SimRail {
            network: self.network.clone(),
            port,
        })
    }
}

/// Memory registered with a [`Nic`].
#[derive(Debug)]
pub struct SimRegion {
    network: Network,
    key: u64,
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
        let mut world = self.network.0.lock();
        world.regions.remove(&self.key);
        world.usage.regions -= 1;
    }
}

/// A [`SimRail`]'s address book.
#[derive(Debug)]
pub struct SimDirectory {
    network: Network,
    port: usize,
}

impl Directory for SimDirectory {
    type Peer = SimPeer;

    fn resolve(&self, address: &Address) -> Result<SimPeer, RailError> {
        let mut world = self.network.0.lock();
        world.provide("resolve")?;
        let endpoint =
            world
                .endpoint_at(address)
                .ok_or(RailError::new("resolve", 22, "not an address"))?;
        *world.ports[self.port].known.entry(endpoint).or_default() += 1;
        world.usage.peers += 1;
        Ok(SimPeer {
            network: self.network.clone(),
            port: self.port,
            endpoint,
        })
    }
}

/// An entry of a [`SimDirectory`].
#[derive(Debug)]
pub struct SimPeer {
    network: Network,
    port: usize,
    endpoint: usize,
}

impl Drop for SimPeer {
    fn drop(&mut self) {
        let mut world = self.network.0.lock();
        world.usage.peers -= 1;
        let known = &mut world.ports[self.port].known;
        if let Some(others @ 1..) = known.remove(&self.endpoint).map(|count| count - 1) {
            known.insert(self.endpoint, others);
        }
    }
}

/// A rail through a [`Nic`].
#[derive(Debug)]
pub struct SimRail {
    network: Network,
    port: usize,
}

impl SimRail {
    fn transmit(
        &self,
        kind: Kind,
        to: &SimPeer,
        local: &Local<'_, SimRegion>,
        remote: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        assert_eq!(to.port, self.port, "a peer from another rail's directory");
        let mut world = self.network.0.lock();
        if !world.ports[self.port].open {
            return Err(CLOSED);
        }
        world.transmit(Operation {
            kind,
            port: self.port,
            to: to.endpoint,
            local: bytes(local),
            remote,
            immediate,
            token,
        })
    }
}

fn bytes(local: &Local<'_, SimRegion>) -> Bytes {
    Bytes {
        address: local.address,
        len: local.len,
        key: local.region.key,
    }
}

// SAFETY: the world moves bytes only for open ports and endpoints, reports a write after its last
// part, and ends each operation once.
unsafe impl Rail for SimRail {
    type Region = SimRegion;
    type Directory = SimDirectory;

    fn limits(&self) -> Limits {
        self.network.0.lock().conditions.limits
    }

    fn directory(&self) -> SimDirectory {
        SimDirectory {
            network: self.network.clone(),
            port: self.port,
        }
    }

    fn address(&self) -> Address {
        address_of(self.network.0.lock().ports[self.port].stable)
    }

    fn landing_address(&self) -> Address {
        address_of(self.network.0.lock().ports[self.port].landing)
    }

    unsafe fn post_receive(
        &mut self,
        buffer: Local<'_, SimRegion>,
        token: Token,
    ) -> Result<Post, RailError> {
        let mut world = self.network.0.lock();
        if !world.ports[self.port].open {
            return Err(CLOSED);
        }
        if world.refuses() {
            return Ok(Post::Refused);
        }
        world.admit(self.port, bytes(&buffer), token);
        world.ports[self.port]
            .receives
            .push_back((bytes(&buffer), token));
        world.retry_messages_for(self.port);
        Ok(Post::Accepted)
    }

    unsafe fn post_send(
        &mut self,
        to: &SimPeer,
        message: Local<'_, SimRegion>,
        confirm: Confirm,
        token: Token,
    ) -> Result<Post, RailError> {
        let is_unconfirmed = confirm == Confirm::Sent && !self.capabilities().is_offloaded;
        self.transmit(
            Kind::Send,
            to,
            &message,
            Remote {
                address: 0,
                key: if is_unconfirmed { UNCONFIRMED } else { 0 },
            },
            None,
            token,
        )
    }

    unsafe fn post_write(
        &mut self,
        to: &SimPeer,
        source: Local<'_, SimRegion>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        self.transmit(Kind::Write, to, &source, target, immediate, token)
    }

    unsafe fn post_read(
        &mut self,
        from: &SimPeer,
        buffer: Local<'_, SimRegion>,
        source: Remote,
        token: Token,
    ) -> Result<Post, RailError> {
        self.transmit(Kind::Read, from, &buffer, source, None, token)
    }

    fn capabilities(&self) -> Capabilities {
        let conditions = &self.network.0.lock().conditions;
        Capabilities {
            can_fence: conditions.fences,
            is_offloaded: conditions.offloaded,
            has_slow_posts: !conditions.offloaded,
            tagged: Some(conditions.tagged),
            ..Capabilities::default()
        }
    }

    unsafe fn post_tagged_receive(
        &mut self,
        buffer: Local<'_, SimRegion>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        let (mut world, buffer) = (self.network.0.lock(), bytes(&buffer));
        if !world.ports[self.port].open {
            return Err(CLOSED);
        }
        if world.refuses() {
            return Ok(Post::Refused);
        }
        world.admit(self.port, buffer, token);
        if let Some(message) = world.ports[self.port].mailroom.expect(tag, buffer, token) {
            world.usage.unexpected -= 1;
            world.fill(self.port, buffer, token, &message);
        }
        world.retry_messages_for(self.port);
        Ok(Post::Accepted)
    }

    unsafe fn post_tagged_send(
        &mut self,
        to: &SimPeer,
        message: Local<'_, SimRegion>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        let tag = Remote {
            address: tag,
            key: 0,
        };
        self.transmit(Kind::TaggedSend, to, &message, tag, None, token)
    }

    fn cancel_tagged_receive(&mut self, token: Token) {
        let mut world = self.network.0.lock();
        if world.ports[self.port].mailroom.cancel(token) {
            let cause = RailError::new("receive", 125, "cancelled");
            world.report(self.port, Err(Failure::Operation(token, cause)));
        }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        let mut world = self.network.0.lock();
        let wanted = world.random.usize(1..=completions.len());
        let port = &mut world.ports[self.port];
        let mut filled = 0;
        while filled < wanted
            && let Some(&outcome) = port.queue.front()
        {
            if outcome.is_err() && filled > 0 {
                break;
            }
            port.queue.pop_front();
            if let Ok(Completion::Done { token, .. })
            | Err(Failure::Operation(token, _) | Failure::Overflowed(token)) = outcome
            {
                port.tokens_in_use[usize::from(token.0)] = false;
            }
            completions[filled] = outcome?;
            filled += 1;
        }
        Ok(filled)
    }

    fn fence(&mut self) -> Result<(), RailError> {
        if !self.capabilities().can_fence {
            return Err(RailError::new("fence", 95, "the rail cannot fence"));
        }
        let world = &mut *self.network.0.lock();
        world.provide("open")?;
        if !world.ports[self.port].open {
            return Err(CLOSED);
        }
        // Opening an endpoint takes a while, and writes go on landing.
        world.advance(4 * world.conditions.jitter.as_nanos() as u64);
        let landing = world.open_endpoint(self.port);
        let old = core::mem::replace(&mut world.ports[self.port].landing, landing);
        if world.conditions.fences_work {
            world.close_endpoint(old);
        }
        let random = &mut world.random;
        world.ports[self.port]
            .queue
            .retain(|outcome| !matches!(outcome, Ok(Completion::Landed { .. })) || random.bool());
        Ok(())
    }

    fn close_rma_target(&mut self) -> bool {
        let mut world = self.network.0.lock();
        let landing = world.ports[self.port].landing;
        let seals = world.conditions.fences && world.conditions.seals;
        if seals {
            world.close_endpoint(landing);
        }
        seals
    }

    fn cancel_rma(&mut self) -> Result<(), RailError> {
        if !self.capabilities().can_fence {
            return Err(RailError::new("cancel", 95, "the rail cannot fence"));
        }
        let mut world = self.network.0.lock();
        world.blocking_calls += 1;
        world.cancel_rma(self.port);
        Ok(())
    }

    fn abort_path(&mut self, to: &SimPeer) {
        let mut world = self.network.0.lock();
        world.blocking_calls += 1;
        world.abort_path(self.port, to.endpoint);
    }

    fn probe_host(&mut self, to: &SimPeer) -> Liveness {
        let mut world = self.network.0.lock();
        world.blocking_calls += 1;
        world.probe_host(self.port, to.endpoint)
    }

    fn close(&mut self) {
        self.network.0.lock().close(self.port);
    }
}

impl Drop for SimRail {
    fn drop(&mut self) {
        self.close();
    }
}
