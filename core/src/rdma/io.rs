//! The parts of an engine that its connections work with.

use core::time::Duration;

use arrayvec::ArrayVec;

use super::incoming::Receive;
use super::lane::{Lane, Payload, Purpose, Target};
use super::memory::Span;
use super::observer::Observer;
use super::outgoing::Send;
use super::packet::{Packet, PacketHooks};
use super::pinned::Custody;
use super::pool::{Plain, Pool, Stock};
use super::route::Route;
use super::slots::Slots;
use super::wire::{Body, CONTROL_BYTES, EAGER_HEADER_BYTES, Encoder, Introduction, PACKET_BYTES};
use super::{Error, MAX_GROUP, MAX_RECEIVES, Options, Protocol, Tracer, device, rarely};
use crate::freelist::Config;
use crate::msgbuff::{MsgBuff, Parked};
use crate::platform::Platform;
use crate::rail::{Access, MAX_RAILS, Post};
use crate::scheduler::Scheduler;
use crate::sync::{Arc, FallibleArc};
use crate::time::Instant;

/// Loom builds an engine anew for each interleaving, so there its freelists are this much smaller.
const SHRINK: usize = if cfg!(loom) { 32 } else { 1 };

/// Where a transmit is no system call, copying more than this at both ends costs as much as a write.
const CHEAP_COPY_BYTES: usize = 1024;

pub(super) type Lanes<P> = ArrayVec<Lane<P>, MAX_RAILS>;

/// An engine's freelists. They belong to the engine, so an idle connection holds nothing of them.
pub(super) struct Stocks<P: Platform> {
    pub(super) packets: Arc<Stock<PacketHooks<P>, P>>,
    sends: Arc<Stock<Plain<Send<P>>, P>>,
    receives: Arc<Stock<Plain<Receive<P>>, P>>,
}

impl<P: Platform> Stocks<P> {
    pub(super) fn new(device: &Arc<device::Common<P>>, lanes: &Lanes<P>) -> Result<Self, Error> {
        let pages = || device.platform.clone();
        let listening: usize = lanes.iter().map(Lane::receives).sum();
        let packets = Config::new(PACKET_BYTES, 128 / SHRINK).aligned(64);
        let (sends, receives) = (512 / SHRINK, 256 / SHRINK);
        Ok(Self {
            packets: Stock::new(
                packets,
                listening + 96 / SHRINK,
                PacketHooks(Arc::clone(device), Access::Local),
                pages(),
            )?,
            sends: Stock::new(Config::new(0, sends), sends, Plain::HOOKS, pages())?,
            receives: Stock::new(Config::new(0, receives), receives, Plain::HOOKS, pages())?,
        })
    }

    /// Grows each list that ran out, and returns whether any did.
    pub(super) fn restock(&self) -> Result<bool, Error> {
        let [packets, sends, receives] = [
            self.packets.restock(),
            self.sends.restock(),
            self.receives.restock(),
        ];
        Ok(packets? | sends? | receives?)
    }
}

/// What all of an engine's rails can carry, within its options.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub(super) protocol: Protocol,
    pub(super) message_bytes_max: u32,
    pub(super) packet_bytes: usize,
    pub(super) eager_bytes_max: Option<usize>,
    pub(super) stripe_bytes_min: u32,
    /// Under SENDRECV, how far a sender may run ahead of the receives.
    pub(super) unexpected: u64,
    /// The longest send that may go in a bundle, rather than as a write.
    pub(super) bundle_bytes_max: Option<usize>,
    /// Whether even one that comes alone does.
    pub(super) bundles_lone_sends: bool,
    pub(super) stall_after: Option<Duration>,
    /// Whether writes in flight can be stopped, at either end, with the engine left open.
    pub(super) can_fence: bool,
    pub(super) resolves_concurrently: bool,
    /// Whether posts and polls are so brief that one reading of the clock can serve several.
    shares_readings: bool,
    tracer: Option<Tracer>,
    immediates: usize,
}

impl Bounds {
    pub(super) fn new<P: Platform>(lanes: &Lanes<P>, options: &Options) -> Result<Self, Error> {
        let least = |limit: fn(&Lane<P>) -> usize| lanes.iter().map(limit).min().unwrap_or(0);
        let packet_bytes = least(|lane| lane.limits().message_bytes).min(PACKET_BYTES);
        if packet_bytes < CONTROL_BYTES {
            return Err(Error::Unsupported(
                "a rail's messages are too short for the handshake",
            ));
        }
        let (message_bytes, immediates) = match options.protocol {
            Protocol::Rdma => (
                least(|lane| lane.limits().write_bytes),
                least(|lane| lane.limits().immediates),
            ),
            Protocol::SendRecv => (least(|lane| lane.tagged_limits().message_bytes), 0),
        };
        let open_buffers = immediates.max(least(|lane| lane.tagged_limits().receives));
        if open_buffers < MAX_GROUP
            || least(|lane| lane.limits().transmits.min(lane.limits().receives)) == 0
        {
            return Err(Error::Unsupported(
                "a rail's queues are too shallow for the protocol, or it has none",
            ));
        }
        let eager_room = packet_bytes - EAGER_HEADER_BYTES;
        let is_costly = lanes.iter().any(Lane::confirms_at_a_cost);
        let eager_bytes_max = options.eager_bytes_max.map(|wanted| wanted.min(eager_room));
        let worth_copying = if is_costly {
            usize::MAX
        } else {
            CHEAP_COPY_BYTES
        };
        Ok(Self {
            protocol: options.protocol,
            bundle_bytes_max: eager_bytes_max.map(|max| max.min(worth_copying)),
            bundles_lone_sends: is_costly,
            packet_bytes,
            // NCCL reports sizes as `int`.
            message_bytes_max: message_bytes.min(i32::MAX as usize) as u32,
            eager_bytes_max,
            stripe_bytes_min: options.stripe_bytes_min,
            // A tag has 8 bits of a message's number, and none may be in use twice.
            unexpected: least(|lane| lane.tagged_limits().unexpected).min(256 - MAX_RECEIVES)
                as u64,
            stall_after: options.stall_after,
            can_fence: options.protocol == Protocol::Rdma && lanes.iter().all(Lane::can_fence),
            resolves_concurrently: lanes.iter().all(Lane::resolves_concurrently),
            shares_readings: !is_costly,
            tracer: options.tracer,
            immediates,
        })
    }
}

pub(super) struct Io<P: Platform> {
    pub(super) platform: P,
    pub(super) bounds: Bounds,
    pub(super) lanes: Lanes<P>,
    /// The rails that may have transmits in flight, a bit for each.
    pub(super) transmitting: u8,
    /// How many times a landing endpoint has been replaced, on any rail.
    pub(super) fences: u32,
    /// Moves on at each tick, and all but stands still while this process does.
    pub(super) clock: Instant,
    pub(super) introduction: Introduction,
    /// How many connections have exported a buffer.
    pub(super) exporters: usize,
    /// Leads to this engine's own stable endpoints.
    pub(super) loopback: FallibleArc<Route<P>>,
    pub(super) observer: Observer<P>,
    pub(super) scheduler: Scheduler,
    pub(super) slots: Slots,
    pub(super) custody: Custody,
    pub(super) packets: Pool<PacketHooks<P>, P>,
    pub(super) sends: Pool<Plain<Send<P>>, P>,
    pub(super) receives: Pool<Plain<Receive<P>>, P>,
}

impl<P: Platform> Io<P> {
    pub(super) fn new(
        platform: P,
        bounds: Bounds,
        lanes: Lanes<P>,
        loopback: FallibleArc<Route<P>>,
        introduction: Introduction,
        stocks: &Stocks<P>,
    ) -> Self {
        Self {
            observer: Observer::new(platform.clone(), bounds.tracer, bounds.shares_readings),
            platform,
            bounds,
            lanes,
            transmitting: 0,
            fences: 0,
            clock: Instant(0),
            introduction,
            exporters: 0,
            loopback,
            scheduler: Scheduler::new(bounds.stripe_bytes_min),
            slots: Slots::new(bounds.immediates),
            #[expect(unsafe_code)]
            // SAFETY: this is part of its engine's driver, and connections check each slice's engine.
            custody: unsafe { Custody::new() },
            packets: Pool::new(&stocks.packets),
            sends: Pool::new(&stocks.sends),
            receives: Pool::new(&stocks.receives),
        }
    }

    /// Sends `body`, and whatever `trailer` adds, to `to` on the route's home rail.
    #[inline(always)]
    pub(super) fn send<B: Body>(
        &mut self,
        route: &FallibleArc<Route<P>>,
        to: u64,
        body: &B,
        trailer: impl FnOnce(&mut Encoder<'_>),
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let mut packet = self.encode(to, body, trailer);
        let post = self.post(route, &mut packet, purpose);
        if let Some(unsent) = packet {
            rarely(&mut self.packets).put(unsent);
        }
        post
    }

    /// Sends the message in `packet` on the route's home rail, which takes it if it accepts.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        route: &FallibleArc<Route<P>>,
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let home = route.home();
        self.transmitting |= 1 << home;
        self.lanes[home].send(route, packet, purpose)
    }

    /// A packet that holds such a message.
    #[inline(always)]
    pub(super) fn encode<B: Body>(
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

    /// Makes a tagged post on `rail`, of `span` or else of no bytes.
    #[inline(always)]
    pub(super) fn post_tagged(
        &mut self,
        rail: usize,
        span: Option<&Span<P>>,
        post: impl FnOnce(&mut Lane<P>, Payload<'_, P>) -> Result<Post, Error>,
    ) -> Result<Post, Error> {
        let mut packet = None;
        let payload = match span {
            Some(span) => Payload::User(span),
            None => {
                packet = rarely(&mut self.packets).take();
                Payload::Empty(&mut packet)
            }
        };
        let post = post(&mut self.lanes[rail], payload);
        self.recycle(packet);
        post
    }

    /// A packet that holds a copy of `bytes`, which fit.
    pub(super) fn packet_with(&mut self, bytes: &[u8]) -> Option<Packet<P>> {
        let mut packet = self.packets.take()?;
        packet.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        *packet = bytes.len();
        Some(packet)
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, packet: Option<Packet<P>>) {
        if let Some(packet) = packet {
            self.packets.put(packet);
        }
    }

    pub(super) fn recycle_window(&mut self, window: &mut MsgBuff<Packet<P>, ()>) {
        for (_, parked) in window.drain() {
            if let Parked::Message(packet) = parked {
                self.packets.put(packet);
            }
        }
    }

    /// Posts packets on `rail` for incoming messages, as far as it and the pool allow.
    #[inline(always)]
    pub(super) fn replenish(&mut self, rail: usize) -> Result<(), Error> {
        let lane = &mut self.lanes[rail];
        while lane.wants_packets() {
            let mut packet = self.packets.take_spare();
            let post = lane.listen(&mut packet);
            if let Some(unused) = packet {
                rarely(&mut self.packets).put(unused);
            }
            if post? == Post::Refused {
                break;
            }
        }
        Ok(())
    }

    /// The rails with a transmit in flight that holds memory of `target`, a bit for each.
    pub(super) fn rails_holding(&self, target: Target<'_, P>) -> u8 {
        let holding = self.lanes.iter().map(|lane| lane.holders(target).next());
        (holding.rev()).fold(0, |rails, holder| rails << 1 | u8::from(holder.is_some()))
    }

    /// Whether `route` is one by which our NICs reach themselves. A connection's never is.
    pub(super) fn is_loopback(&self, route: &Route<P>) -> bool {
        route.leads_to(&self.loopback.neighbour)
    }
}
