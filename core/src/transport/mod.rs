//! Posts and polls on an engine's rails, owns what is in flight there, and queues the connections that
//! have more to post. It knows no protocol.

mod limits;
mod op;
mod queue;
mod striping;

use alloc::collections::VecDeque;
use core::array;
use core::time::Duration;

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

pub(crate) use self::limits::EffectiveLimits;
pub(crate) use self::op::{Op, OpKind, StripeId};
pub(crate) use self::queue::OpQueue;
pub(crate) use self::queue::in_flight::AbortScope;
pub(crate) use self::queue::poll::{CqError, FailedOp};
pub(crate) use self::queue::post::{Opcode, Payload, Priority};
use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, RailSet, Result, rarely};
use crate::freelist::Config;
use crate::mr::{
    Domains, EngineLockToken, Packet, PacketHooks, Packets, QueuedSpan, Rings, SharedPool, Slice,
    Span,
};
use crate::options::Options;
use crate::path::{Route, RouteCache, RouteKey, SharedRoute};
use crate::platform::Platform;
use crate::rail::{Access, Domain, Limits, MAX_RAILS, Post, Rail, Token};
use crate::scheduler::Scheduler;
use crate::stats::Recorder;
use crate::sync::Arc;
use crate::time::Instant;
use crate::wire::{Body, Encoder, EngineInfo, PACKET_BYTES, Probe, Traffic, WireAddress};

/// How many packets a pool grows by, and how many it starts with beside the posted receives. Loom
/// builds an engine for each interleaving, so there they are few.
const PACKETS_PER_BLOCK: usize = if cfg!(loom) { 4 } else { 128 };
const SPARE_PACKETS: usize = if cfg!(loom) { 3 } else { 96 };

pub(crate) type PacketPool<P> = SharedPool<PacketHooks<P>, P>;

pub(crate) struct Transport<P: Platform> {
    queues: ArrayVec<OpQueue<P>, MAX_RAILS>,
    /// The rails that may have transmits in flight.
    transmitting: RailSet,
    /// The indices of the connections with something to post or a deadline, with capacity for all. Each
    /// keeps its own posts, so one peer that takes nothing holds up no other.
    pub(crate) pending: VecDeque<u16>,
    /// The sum of the queues' epochs.
    fences: u32,
    packets: Packets<P>,
    lock: EngineLockToken,
    limits: EffectiveLimits,
    stats: Recorder<P>,
    scheduler: Scheduler,
    /// Moves on at each tick, and all but stands still while this process does.
    clock: Instant,
    platform: P,
    info: EngineInfo,
    /// Leads to this engine's own message endpoints.
    loopback: SharedRoute<P>,
    /// Set on offloaded rails. Declared after the queues, so that those close first.
    rings: Option<Rings<P>>,
}

impl<P: Platform> Transport<P> {
    /// Opens a rail on each of `domains`. Other threads use the route cache that comes with it.
    pub(crate) fn open(
        platform: &P,
        domains: &Arc<Domains<P>>,
        options: &Options,
    ) -> Result<(Self, RouteCache<P>)> {
        let (mut queues, mut directories) = (ArrayVec::<OpQueue<P>, _>::new(), ArrayVec::new());
        for (index, domain) in domains.all().iter().enumerate() {
            let rail = domain.open_rail().map_err(Error::on_rail(index))?;
            directories.push(rail.directory());
            queues.push(OpQueue::new(rail, index, options));
        }
        let limits = EffectiveLimits::new(&queues, options)?;
        let config = Config::new(PACKET_BYTES, PACKETS_PER_BLOCK).aligned(64);
        let count = queues.iter().map(OpQueue::receives).sum::<usize>() + SPARE_PACKETS;
        let hooks = PacketHooks::new(domains, Access::Local);
        let packets = SharedPool::new(config, count, hooks, platform.clone())?;
        let is_offloaded = queues[0].capabilities().is_offloaded;
        let rings = is_offloaded
            .then(|| Rings::new(domains, platform))
            .transpose()?;
        let may_fail_over = options.failover && limits.can_fence;
        let routes = RouteCache::new(directories, platform.random(), may_fail_over);
        let own = RouteKey::to_endpoints(queues.iter().map(OpQueue::address), options.host, 0)?;
        let info = EngineInfo {
            rails: queues.len() as u8,
            host: options.host,
            process: options.process,
            probe_target: rings.as_ref().map(Rings::probe_target).unwrap_or_default(),
            initiators: initiators(&queues),
        };
        let transport = Self {
            info,
            loopback: routes.loopback(&own.with_initiators(&info))?,
            queues,
            transmitting: RailSet::NONE,
            pending: VecDeque::with_capacity(MAX_CONNECTIONS as usize),
            fences: 0,
            packets: Packets::new(&packets),
            #[expect(unsafe_code)]
            // SAFETY: a transport is behind its engine's lock, and connections check each slice's engine.
            lock: unsafe { EngineLockToken::new() },
            limits,
            stats: Recorder::new(platform.clone(), options.tracer, !limits.has_slow_posts),
            scheduler: Scheduler::new(options.stripe_bytes_min),
            clock: Instant(0),
            platform: platform.clone(),
            rings,
        };
        Ok((transport, routes))
    }

    pub(crate) fn limits(&self) -> &EffectiveLimits {
        &self.limits
    }

    pub(crate) fn info(&self) -> EngineInfo {
        // A cancel replaces an initiator.
        let initiators = initiators(&self.queues);
        EngineInfo {
            initiators,
            ..self.info
        }
    }

    pub(crate) fn rings(&mut self) -> Option<&mut Rings<P>> {
        self.rings.as_mut()
    }

    pub(crate) fn stats(&mut self) -> &mut Recorder<P> {
        &mut self.stats
    }

    pub(crate) fn count_received(&mut self, rail: usize, bytes: u32) {
        self.stats.rail(rail).received.count(bytes);
    }

    /// Counts a peer's puts to us, and its gets from us.
    pub(crate) fn count_reported(&mut self, traffic: &Traffic) {
        for (rail, (puts, gets)) in traffic.puts.iter().zip(&traffic.gets).enumerate() {
            let counts = self.stats.rail(rail);
            (counts.received).add_reported(puts.messages.get(), puts.bytes.get());
            (counts.sent).add_reported(gets.messages.get(), gets.bytes.get());
        }
    }

    /// Puts the first `len_max` bytes of `slice` in flight, if it has any.
    pub(crate) fn span(&mut self, slice: &Slice<'_, P>, len_max: u32) -> Option<Span<P>> {
        slice.span(len_max, &mut self.lock)
    }

    pub(crate) fn queued_span(&mut self, queued: &QueuedSpan<P>) -> Span<P> {
        queued.span(&mut self.lock)
    }

    pub(crate) fn release(&mut self, span: impl Into<Option<Span<P>>>) {
        Span::release(span.into(), &mut self.lock);
    }

    pub(crate) fn lock_token(&mut self) -> &mut EngineLockToken {
        &mut self.lock
    }

    /// The time by which peers are judged.
    pub(crate) fn clock(&self) -> Instant {
        self.clock
    }

    pub(crate) fn advance_clock(&mut self, time: Duration) {
        self.clock = self.clock.plus(time);
    }

    /// Reads the platform's clock.
    pub(crate) fn now(&self) -> Instant {
        self.platform.now()
    }

    pub(crate) fn loopback(&self) -> &SharedRoute<P> {
        &self.loopback
    }

    /// Whether `route` is the one by which our NICs reach themselves. A connection's never is.
    pub(crate) fn is_loopback(&self, route: &Route<P>) -> bool {
        route.has_same_peer(&self.loopback)
    }

    // Rails

    pub(crate) fn rails(&self) -> RailSet {
        RailSet::first(self.queues.len())
    }

    pub(crate) fn queues(&self) -> &[OpQueue<P>] {
        &self.queues
    }

    pub(crate) fn queue(&mut self, rail: usize) -> &mut OpQueue<P> {
        &mut self.queues[rail]
    }

    /// The rails and tokens among which are all transmits in flight but probes.
    pub(crate) fn transmits(&self) -> impl Iterator<Item = (usize, Token)> + use<P> {
        let tokens = self.queues.iter().map(OpQueue::transmit_tokens);
        let by_rail = (0..).zip(ArrayVec::<_, MAX_RAILS>::from_iter(tokens));
        by_rail.flat_map(|(rail, tokens)| tokens.map(move |token| (rail, token)))
    }

    /// One of the rails' limits, over all of them.
    pub(crate) fn sum(&self, limit: fn(&Limits) -> usize) -> usize {
        self.queues.iter().map(|it| limit(it.limits())).sum()
    }

    /// The rails that may have transmits in flight.
    pub(crate) fn transmitting(&self) -> RailSet {
        self.transmitting
    }

    /// Whether an awaited transmit is in flight.
    pub(crate) fn is_transmitting(&self) -> bool {
        self.queues.iter().any(OpQueue::is_transmitting)
    }

    pub(crate) fn owes_peers(&self) -> bool {
        self.queues.iter().any(OpQueue::owes_peers)
    }

    /// Notes that no peer needs the messages that connection `id` has in flight.
    pub(crate) fn forget_owed(&mut self, id: ConnectionId) {
        self.queues.iter_mut().for_each(|it| it.forget_owed(id));
    }

    /// The kind of each transmit in flight that refers to memory in `scope`.
    pub(crate) fn users_of(&self, scope: &AbortScope<'_, P>) -> impl Iterator<Item = OpKind> {
        self.queues.iter().flat_map(|queue| queue.users_of(scope))
    }

    pub(crate) fn rails_using(&self, scope: &AbortScope<'_, P>) -> RailSet {
        self.rails()
            .filter(|rail| self.queues[rail].users_of(scope).next().is_some())
    }

    /// The rails with a transmit of connection `id` that has been given up, and still has the user's memory.
    pub(crate) fn rails_with_abandoned(&self, id: ConnectionId) -> RailSet {
        let scope = AbortScope::Connection(id);
        (self.rails()).filter(|rail| self.queues[rail].users_of(&scope).any(OpKind::is_abandoned))
    }

    pub(crate) fn without_rma_target(&self) -> RailSet {
        let has_none = |rail: usize| !self.queues[rail].has_rma_target();
        self.rails().filter(has_none)
    }

    /// How many times an RMA target has been replaced, on any rail.
    pub(crate) fn fences(&self) -> u32 {
        self.fences
    }

    pub(crate) fn fence(&mut self, rail: usize) -> Result {
        self.fences += u32::from(self.queues[rail].fence()?);
        Ok(())
    }

    /// Lets go of the routes that no transmit has, so that their peers can be forgotten.
    pub(crate) fn release_routes(&mut self) {
        self.queues.iter_mut().for_each(OpQueue::release_routes);
    }

    pub(crate) fn expect_peers(&mut self, peers: usize) {
        let rails = self.queues.len();
        for queue in &mut self.queues {
            queue.expect_peers(peers, rails);
        }
    }

    pub(crate) fn close(&mut self) {
        let packets = self.queues.iter_mut().flat_map(OpQueue::close);
        packets.for_each(|packet| self.packets.put(packet));
    }

    // Packets

    /// The end of the packet pool that other threads use.
    pub(crate) fn packet_pool(&self) -> Arc<PacketPool<P>> {
        self.packets.shared()
    }

    pub(crate) fn recycle(&mut self, packet: impl Into<Option<Packet<P>>>) {
        if let Some(packet) = packet.into() {
            self.packets.put(packet);
        }
    }

    /// A packet with a message for `to`, which is `body` and whatever `trailer` adds.
    #[inline(always)]
    pub(crate) fn encode<B: Body>(
        &mut self,
        to: u64,
        body: &B,
        trailer: impl FnOnce(&mut Encoder<'_>),
    ) -> Option<Packet<P>> {
        let mut packet = self.packets.take()?;
        let mut encoder = Encoder::new(packet.bytes_mut(), to, body);
        trailer(&mut encoder);
        *packet = encoder.len();
        Some(packet)
    }

    /// A packet with a copy of `bytes`, which fit.
    pub(crate) fn packet_with(&mut self, bytes: &[u8]) -> Option<Packet<P>> {
        Some(filled::<P>(self.packets.take()?, bytes))
    }

    /// A packet with a copy of the message that is in flight with `token`.
    pub(crate) fn copy_message(&mut self, rail: usize, token: Token) -> Option<Packet<P>> {
        let message = self.queues[rail].message(token)?;
        Some(filled::<P>(self.packets.take()?, message))
    }

    // Posting

    /// Posts a transmit to the peer of `route`.
    #[inline(always)]
    pub(crate) fn transmit(
        &mut self,
        rail: usize,
        route: &SharedRoute<P>,
        op: Op,
        opcode: Opcode<'_, P>,
        payload: Payload<'_, P>,
    ) -> Result<Post> {
        self.transmitting.insert(rail);
        self.queues[rail].transmit(route, op, opcode, payload)
    }

    /// Has the NIC of `rail` read `len` bytes of `span`, from `offset`, into a packet.
    pub(crate) fn read_own(
        &mut self,
        rail: usize,
        op: Op,
        span: &Span<P>,
        offset: u32,
        len: u32,
    ) -> Result<Post> {
        let opcode = Opcode::ReadOwn(span, offset);
        self.with_scratch(len, |it, payload| {
            it.transmit_to_self(rail, op, opcode, payload)
        })
    }

    /// As [`transmit`](Self::transmit), to the NIC of `rail` itself.
    pub(crate) fn transmit_to_self(
        &mut self,
        rail: usize,
        op: Op,
        opcode: Opcode<'_, P>,
        payload: Payload<'_, P>,
    ) -> Result<Post> {
        self.transmitting.insert(rail);
        self.queues[rail].transmit(&self.loopback, op, opcode, payload)
    }

    /// Sends the message in `packet` on the route's home rail, which takes the packet if it accepts.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        route: &SharedRoute<P>,
        op: Op,
        packet: &mut Option<Packet<P>>,
    ) -> Result<Post> {
        let payload = Payload::message(packet);
        self.transmit(route.home(), route, op, Opcode::Send, payload)
    }

    /// Gives `post` the whole of `span`. A packet stands in for an empty buffer, as even a zero-length
    /// operation needs a valid descriptor.
    #[inline(always)]
    pub(crate) fn with_whole<T>(
        &mut self,
        span: &mut Option<Span<P>>,
        post: impl FnOnce(&mut Self, Payload<'_, P>) -> T,
    ) -> T {
        match span {
            Some(_) => post(self, Payload::Whole(span)),
            None => rarely(self).with_scratch(0, post),
        }
    }

    /// Gives `post` the first `len` bytes of a packet whose contents nobody reads.
    #[inline(always)]
    pub(crate) fn with_scratch<T>(
        &mut self,
        len: u32,
        post: impl FnOnce(&mut Self, Payload<'_, P>) -> T,
    ) -> T {
        let mut packet = self.packets.take();
        let result = post(self, Payload::packet(&mut packet, len as usize));
        self.recycle(packet);
        result
    }

    /// Posts receives on `rail`, as far as it and the packet pool allow.
    #[inline(always)]
    pub(crate) fn post_receives(&mut self, rail: usize) -> Result {
        let queue = &mut self.queues[rail];
        let mut next = (queue.receives_wanted() > 0)
            .then(|| self.packets.take_spare())
            .flatten();
        while next.is_some() {
            let mut packet = next;
            next = (queue.receives_wanted() > 1)
                .then(|| self.packets.take_spare())
                .flatten();
            let post = queue.receive(&mut packet, next.is_some());
            if let Some(unused) = packet {
                self.recycle(rarely(unused));
                self.recycle(next);
                return post.map(drop);
            }
        }
        Ok(())
    }

    /// Posts a probe. Returns `None` if the rail was not asked, for want of a token or a packet.
    pub(crate) fn probe(
        &mut self,
        rail: usize,
        route: &SharedRoute<P>,
        may_write: bool,
    ) -> Option<Post> {
        let is_loopback = self.is_loopback(route);
        let mut packet = self.encode(0, &Probe { reserved: 0 }, |_| {});
        let post = self.queues[rail].probe(route, is_loopback, &mut packet, may_write);
        self.recycle(packet);
        post
    }

    /// Notes that a batch of completions from `rail` has been dealt with.
    pub(crate) fn end_batch(&mut self, rail: usize) {
        if !self.queues[rail].is_transmitting() {
            self.transmitting.remove(rail);
        }
    }
}

fn initiators<P: Platform>(queues: &[OpQueue<P>]) -> [WireAddress; MAX_RAILS] {
    array::from_fn(|rail| {
        let initiator = queues.get(rail).and_then(OpQueue::initiator);
        initiator.map_or_else(WireAddress::new_zeroed, |it| WireAddress::new(&it))
    })
}

fn filled<P: Platform>(mut packet: Packet<P>, bytes: &[u8]) -> Packet<P> {
    packet.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
    *packet = bytes.len();
    packet
}
