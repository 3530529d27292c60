//! A rail behind a safe interface: each operation owns what it uses until it ends.
//!
//! # Access rules
//!
//! 1. An operation's packet, route and reference to the user's memory are in `entries` from when the
//!    rail accepts it, until its end has been polled, or the rail has cancelled it or been closed.
//! 2. A token is in one of the free lists exactly while its operation is [`OpKind::Free`].
//! 3. A queue is given only packets, spans and routes of its own engine, so region and endpoint number
//!    `index` belong to its rail. Connections check the user's slices with `check_for`.
//!
//! # Evidence
//!
//! The simulated network panics on a breach of rule 1 or 2, in every test of `core/tests/rdma/`. The
//! test `bad_calls_are_refused_and_leave_the_connection_working` covers rule 3.
#![allow(unsafe_code)]

pub(super) mod in_flight;
pub(super) mod poll;
pub(super) mod post;
mod probe;

use alloc::vec::Vec;
use core::mem;
use core::ops::Range;

use super::op::{Op, OpKind};
use crate::base::{Error, Result, rarely};
use crate::mr::{EngineLockToken, MrRef, Packet};
use crate::path::{Route, SharedRoute};
use crate::platform::{Platform, RailOf};
use crate::rail::{Address, Capabilities, Completion, Limits, Rail, TaggedLimits, Token};
use crate::sync::FallibleArc;

/// The most transmits or receives, and the most tagged receives, that a queue uses of its rail's.
const DEPTH_MAX: usize = 4096;
const TAGGED_RECEIVES_MAX: usize = 16384;

/// How many receives a rail posts before it has peers.
const RECEIVES_MIN: usize = 64;

/// How many more an engine posts for each peer, over all its rails: NCCL's window on a connection.
/// A message that finds no receive waits out the NIC's RNR back-off.
const RECEIVES_PER_PEER: usize = 8;

/// How many completions one poll reads.
const BATCH: usize = 16;

/// What one token's operation owns.
struct Entry<P: Platform> {
    op: Op,
    /// How many ticks it has been in flight.
    age: u8,
    /// Whether the rail has cancelled it, and may yet report it.
    is_cancelled: bool,
    packet: Option<Packet<P>>,
    mr: Option<MrRef<P>>,
    /// Kept when the operation ends, since the token's next one most likely takes the same route.
    route: Option<SharedRoute<P>>,
}

impl<P: Platform> Entry<P> {
    const FREE: Self = Self {
        op: Op::FREE,
        age: 0,
        is_cancelled: false,
        packet: None,
        mr: None,
        route: None,
    };

    /// Whether it is in flight to the peer of `route`.
    fn is_for_peer(&self, route: &Route<P>) -> bool {
        let has_peer = |own: &SharedRoute<P>| own.has_same_peer(route);
        self.op.kind != OpKind::Free && self.route.as_ref().is_some_and(has_peer)
    }
}

/// The tokens that are not in use.
#[derive(Default)]
struct FreeTokens {
    /// Probes have tokens of their own, so that a congested rail does not look dead.
    probes: Vec<Token>,
    transmits: Vec<Token>,
    receives: Vec<Token>,
    tagged_receives: Vec<Token>,
}

pub(crate) struct OpQueue<P: Platform> {
    /// Declared first, so that it is closed before `entries` let go of their memory.
    rail: RailOf<P>,
    index: usize,
    limits: Limits,
    /// All 0 unless the engine uses tagged messages.
    tagged: TaggedLimits,
    /// How many times the RMA target has been replaced.
    epoch: u32,
    has_rma_target: bool,
    /// By token: probes, other transmits, the first receives, tagged receives and later receives.
    entries: Vec<Entry<P>>,
    free: FreeTokens,
    probe_tokens: usize,
    /// How many transmit tokens are free or awaited, which is all but the abandoned ones.
    usable_transmits: usize,
    /// How many of the free ones are rationed among peers.
    reserve: usize,
    /// No token outside this range has a route.
    routed: Range<usize>,
    /// The greatest age at which a transmit has ended, since that was last asked.
    longest_wait: u8,
    /// The last poll's completions, and which of them have not been given out.
    batch: [Completion; BATCH],
    unread: Range<usize>,
    lock: EngineLockToken,
}

impl<P: Platform> OpQueue<P> {
    pub(super) fn new(rail: RailOf<P>, index: usize, has_rma: bool) -> Self {
        let offered = rail.capabilities().tagged;
        let mut tagged = offered.filter(|_| !has_rma).unwrap_or_default();
        tagged.receives = tagged.receives.min(TAGGED_RECEIVES_MAX);
        // The tokens of tagged receives leave no room for more of the others.
        let receives_max = match tagged.receives {
            0 => DEPTH_MAX,
            _ => RECEIVES_MIN,
        };
        let mut limits = rail.limits();
        limits.transmits = limits.transmits.min(DEPTH_MAX);
        limits.receives = limits.receives.min(receives_max);

        let (transmits, probes) = (limits.transmits, (limits.transmits / 6).min(128));
        let untagged = transmits + limits.receives.min(RECEIVES_MIN);
        let tokens = |range: Range<usize>| range.rev().map(|it| Token(it as u16)).collect();
        let mut free = FreeTokens {
            probes: tokens(0..probes),
            transmits: tokens(probes..transmits),
            receives: tokens(transmits..untagged),
            tagged_receives: tokens(untagged..untagged + tagged.receives),
        };
        // Later receives are added on the data path, which must not allocate.
        free.receives
            .reserve_exact(limits.receives - free.receives.len());
        let mut entries = Vec::with_capacity(transmits + limits.receives + tagged.receives);
        entries.resize_with(untagged + tagged.receives, || Entry::FREE);
        Self {
            rail,
            index,
            limits,
            tagged,
            epoch: 0,
            has_rma_target: true,
            entries,
            free,
            probe_tokens: probes,
            usable_transmits: transmits - probes,
            // Tagged sends are rationed by connection instead.
            reserve: if has_rma { (transmits - probes) / 4 } else { 0 },
            routed: 0..0,
            longest_wait: 0,
            batch: [Completion::Done {
                token: Token(0),
                len: 0,
            }; BATCH],
            unread: 0..0,
            // SAFETY: a queue is behind its engine's lock, and rule 3.
            lock: unsafe { EngineLockToken::new() },
        }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The most completions that can wait unread.
    pub(crate) fn depth(&self) -> usize {
        (self.limits.transmits + self.limits.receives).saturating_add(self.limits.immediates)
    }

    pub(super) fn tagged_limits(&self) -> &TaggedLimits {
        &self.tagged
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        self.rail.capabilities()
    }

    /// The name of the message endpoint.
    pub(crate) fn address(&self) -> Address {
        self.rail.address()
    }

    pub(crate) fn rma_target(&self) -> Option<Address> {
        self.has_rma_target.then(|| self.rail.landing_address())
    }

    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    pub(super) fn has_rma_target(&self) -> bool {
        self.has_rma_target
    }

    /// How many receives it keeps posted.
    pub(super) fn receives(&self) -> usize {
        let others = self.limits.transmits + self.tagged.receives;
        self.entries.len().saturating_sub(others)
    }

    /// Keeps its share of receives posted for so many `peers`, who have so many `rails` to use.
    pub(super) fn expect_peers(&mut self, peers: usize, rails: usize) {
        let wanted = RECEIVES_MIN + RECEIVES_PER_PEER * peers / rails;
        while self.receives() < wanted.min(self.limits.receives) {
            self.free.receives.push(Token(self.entries.len() as u16));
            self.entries.push(Entry::FREE);
        }
    }

    pub(super) fn is_transmitting(&self) -> bool {
        self.free.transmits.len() < self.usable_transmits
    }

    pub(crate) fn wants_receives(&self) -> bool {
        !self.free.receives.is_empty()
    }

    /// Records an operation that the rail has accepted with `token`.
    #[inline(always)]
    fn begin(
        &mut self,
        token: Token,
        op: Op,
        route: &SharedRoute<P>,
    ) -> (&mut Entry<P>, &mut EngineLockToken) {
        let entry = &mut self.entries[usize::from(token.0)];
        debug_assert!(entry.op.kind == OpKind::Free, "rule 2");
        if !matches!(&entry.route, Some(kept) if FallibleArc::ptr_eq(kept, route)) {
            entry.route = Some(rarely(route).clone());
            extend(&mut self.routed, token.0.into());
        }
        (entry.op, entry.age, entry.is_cancelled) = (op, 0, false);
        (entry, &mut self.lock)
    }

    /// Lets go of the routes of operations that have ended, so that their peers can be forgotten.
    pub(crate) fn release_routes(&mut self) {
        for token in mem::take(&mut self.routed) {
            match &mut self.entries[token] {
                entry if entry.op.kind == OpKind::Free => entry.route = None,
                _ => extend(&mut self.routed, token),
            }
        }
    }

    pub(crate) fn check(&mut self) -> Result {
        self.rail.check().map_err(Error::on_rail(self.index))
    }

    /// Replaces the RMA target, or failing that closes it. Returns whether anything has changed.
    pub(super) fn fence(&mut self) -> Result<bool> {
        self.has_rma_target = match self.rail.fence() {
            Ok(()) => true,
            Err(_) if !self.has_rma_target => return Ok(false),
            Err(_) if self.rail.close_rma_target() => false,
            Err(cause) => return Err(Error::on_rail(self.index)(cause)),
        };
        self.epoch += 1;
        Ok(true)
    }

    /// Closes the rail, and returns the packets that were in flight.
    pub(super) fn close(&mut self) -> impl Iterator<Item = Packet<P>> + use<P> {
        self.rail.close();
        (self.limits.transmits, self.limits.receives) = (0, 0);
        (self.usable_transmits, self.routed) = (0, 0..0);
        (self.free, self.has_rma_target) = (FreeTokens::default(), false);
        for entry in &mut self.entries {
            self.lock.release(entry.mr.take());
        }
        let entries = mem::take(&mut self.entries);
        entries.into_iter().filter_map(|entry| entry.packet)
    }
}

/// Widens `range` to include `token`.
#[cold]
fn extend(range: &mut Range<usize>, token: usize) {
    *range = match range.start < range.end {
        true => range.start.min(token)..range.end.max(token + 1),
        false => token..token + 1,
    };
}
