//! A rail behind a safe interface: each operation owns what it uses until it ends.
//!
//! # Access rules
//!
//! 1. An operation's packet, route and reference to the user's memory are in the [table] from when the
//!    rail accepts it, until its end has been polled, or the rail has cancelled it or been closed.
//!    An [unfinished](crate::rail::Failure::Unfinished) one has no end but the close.
//! 2. A token is given out again only after that, and a post is made only within its class's limit.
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
mod table;

use self::table::{Class, OpTable};
use crate::base::{Error, Result};
use crate::mr::{EngineLockToken, Packet};
use crate::options::Options;
use crate::platform::{Platform, RailOf};
use crate::rail::{Address, Capabilities, Limits, Rail, TaggedLimits};

/// The most transmits or receives, and the most tagged receives, that a queue uses of its rail's.
const DEPTH_MAX: usize = 4096;
const TAGGED_RECEIVES_MAX: usize = 16384;

/// How many receives a rail posts before it has peers.
const RECEIVES_MIN: usize = 64;

/// How many more an engine posts for each peer, over all its rails: NCCL's window on a connection.
/// A message that finds no receive waits out the NIC's RNR back-off.
const RECEIVES_PER_PEER: usize = 8;

pub(crate) struct OpQueue<P: Platform> {
    /// Declared first, so that it is closed before the operations let go of their memory.
    rail: RailOf<P>,
    index: usize,
    table: OpTable<P>,
    limits: Limits,
    /// All 0 unless the engine uses tagged messages.
    tagged: TaggedLimits,
    /// How many of the rail's transmits are kept for probes, so that a congested rail does not look dead.
    probes_max: usize,
    /// How many are left for all others.
    transmits_max: usize,
    /// How many of those are rationed among peers.
    reserve: usize,
    /// How many receives it keeps posted.
    receives: usize,
    defers_confirmation: bool,
    /// How many times the RMA target has been replaced.
    epoch: u32,
    has_rma_target: bool,
    /// The greatest age at which a transmit has ended, since that was last asked.
    longest_wait: u8,
    lock: EngineLockToken,
}

impl<P: Platform> OpQueue<P> {
    pub(super) fn new(rail: RailOf<P>, index: usize, options: &Options) -> Self {
        let has_rma = options.protocol.uses_rma();
        let offered = rail.capabilities().tagged;
        let mut tagged = offered.filter(|_| !has_rma).unwrap_or_default();
        tagged.receives = tagged.receives.min(TAGGED_RECEIVES_MAX);
        let mut limits = rail.limits();
        limits.transmits = limits.transmits.min(DEPTH_MAX);
        limits.receives = limits.receives.min(DEPTH_MAX);
        let probes_max = (limits.transmits / 6).min(128);
        let transmits_max = limits.transmits - probes_max;
        let tokens = limits.transmits + limits.receives + tagged.receives;
        Self {
            defers_confirmation: rail.capabilities().confirms_in_order && !options.confirms_sends,
            rail,
            index,
            table: OpTable::new(index, tokens, limits.transmits),
            limits,
            tagged,
            probes_max,
            transmits_max,
            // Tagged sends are rationed by connection instead.
            reserve: if has_rma { transmits_max / 4 } else { 0 },
            receives: limits.receives.min(RECEIVES_MIN),
            epoch: 0,
            has_rma_target: true,
            longest_wait: 0,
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

    pub(super) fn defers_confirmation(&self) -> bool {
        self.defers_confirmation
    }

    /// The name of the message endpoint.
    pub(crate) fn address(&self) -> Address {
        self.rail.address()
    }

    pub(super) fn initiator(&self) -> Option<Address> {
        self.rail.initiator_address()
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
        self.receives
    }

    /// Keeps its share of receives posted for so many `peers`, who have so many `rails` to use.
    pub(super) fn expect_peers(&mut self, peers: usize, rails: usize) {
        let wanted = RECEIVES_MIN + RECEIVES_PER_PEER * peers / rails;
        self.receives = self.receives.max(wanted.min(self.limits.receives));
    }

    /// How many receives it has yet to post.
    pub(crate) fn receives_wanted(&self) -> usize {
        self.receives - self.table.count(Class::Receive)
    }

    pub(super) fn is_transmitting(&self) -> bool {
        self.table.count(Class::Transmit) > 0
    }

    /// Lets go of the routes of operations that have ended, so that their peers can be forgotten.
    pub(crate) fn release_routes(&mut self) {
        self.table.release_routes();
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
    pub(super) fn close(&mut self) -> impl Iterator<Item = Packet<P>> {
        self.rail.close();
        (self.limits.transmits, self.limits.receives, self.receives) = (0, 0, 0);
        (self.probes_max, self.transmits_max, self.tagged.receives) = (0, 0, 0);
        self.has_rma_target = false;
        self.table.clear().filter_map(|entry| {
            self.lock.release(entry.mr);
            entry.packet
        })
    }
}
