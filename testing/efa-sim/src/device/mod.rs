//! One process's simulated NICs. This module does no I/O, and its callers pass the time.
//!
//! Objects are numbered by slabs, so keys and address vector slots are reused at once, as are queue
//! pair numbers (point 4).

mod addresses;
mod completions;
mod endpoints;
mod events;
mod flaws;
mod initiator;
mod options;
mod outages;
mod parts;
mod posting;
mod races;
mod regions;
mod software;
mod target;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;
use slab::Slab;

use self::completions::Completion;
pub(crate) use self::completions::{Entry, Failure};
pub(crate) use self::endpoints::Bindings;
pub(crate) use self::options::{Options, Sizes, limits};
pub(crate) use self::posting::{Buffer, Post, Remote, Request};
pub(crate) use self::races::Race;
pub(crate) use self::regions::Registration;
pub(crate) use self::software::Filter;
use crate::counters::Counters;
use crate::forks::DontForkPages;
use crate::hosts::Host;
use crate::paths::Paths;
use crate::quotas::{Quotas, Resource};
use crate::settings::{Fabric, Settings};
use crate::wire::{Kind, Packet};

/// Fails with one of libfabric's error numbers, positive.
pub(crate) type Result<T, E = u32> = std::result::Result<T, E>;

/// An object's place among those of its kind.
pub(crate) type Id = usize;

#[derive(Debug)]
pub(crate) struct Device {
    settings: &'static Settings,
    host: Host,
    /// Seeded, for faults. Q_Keys have their own generator, since they must differ between
    /// processes that share a seed.
    random: fastrand::Rng,
    queue_keys: fastrand::Rng,
    /// Numbers operations and registrations. It never repeats.
    serial: u64,
    nics: Vec<Nic>,
    quotas: Quotas,
    paths: Paths,
    next_recheck: Option<Instant>,
    dont_fork: DontForkPages,
    fabrics: Slab<Fabric>,
    domains: Slab<Domain>,
    regions: Slab<regions::Region>,
    vectors: Slab<addresses::AddressVector>,
    queues: Slab<completions::Queue>,
    events: Slab<events::Events>,
    endpoints: Slab<endpoints::Endpoint>,
    transmits: BTreeMap<u64, initiator::Transmit>,
    /// The addresses of the contexts that operations hold.
    contexts: BTreeSet<usize>,
    late_packets: VecDeque<(Instant, Packet)>,
    /// Late packets that wait for a silent path to be mended.
    stalled_packets: Vec<Packet>,
    second_placements: Vec<target::SecondPlacement>,
    counters: Counters,
    /// What a flaw has put off, and the placement that one will repeat after a close.
    belated: VecDeque<(Instant, flaws::Belated)>,
    last_placement: Option<flaws::Belated>,
    /// The calls under way that others must not overlap.
    races: Vec<Race>,
    /// A client's call has given the NICs something to do.
    has_new_work: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Domain {
    /// The fabric object that it was opened from.
    pub(crate) parent: Id,
    pub(crate) nic: usize,
    pub(crate) fabric: Fabric,
    /// It was opened with `FI_MR_LOCAL`.
    pub(crate) needs_descriptors: bool,
    pub(crate) api_version: u32,
    /// It was opened with `FI_THREAD_SAFE`.
    pub(crate) is_thread_safe: bool,
    /// It was opened with `FI_HMEM`.
    pub(crate) knows_gpus: bool,
}

#[derive(Debug, Default)]
struct Nic {
    /// When its link will have carried all that it was given.
    idle_at: Option<Instant>,
    /// The hosts and NICs that have ever answered it.
    answered_by: HashSet<(Host, u64)>,
}

impl Device {
    pub(crate) fn new(settings: &'static Settings, host: Host, quotas: Quotas) -> Self {
        Self {
            settings,
            host,
            random: fastrand::Rng::with_seed(settings.seed),
            queue_keys: fastrand::Rng::with_seed(host),
            serial: 0,
            nics: (0..settings.profile.nics).map(|_| Nic::default()).collect(),
            quotas,
            paths: Paths::new(settings, host),
            next_recheck: None,
            dont_fork: DontForkPages::default(),
            fabrics: Slab::new(),
            domains: Slab::new(),
            regions: Slab::new(),
            vectors: Slab::new(),
            queues: Slab::new(),
            events: Slab::new(),
            endpoints: Slab::new(),
            transmits: BTreeMap::new(),
            contexts: BTreeSet::new(),
            late_packets: VecDeque::new(),
            stalled_packets: Vec::new(),
            second_placements: Vec::new(),
            counters: Counters::new(settings),
            belated: VecDeque::new(),
            last_placement: None,
            races: Vec::new(),
            has_new_work: false,
        }
    }

    pub(crate) fn take_new_work(&mut self) -> bool {
        std::mem::take(&mut self.has_new_work)
    }

    pub(crate) fn open_fabric(&mut self, fabric: Fabric) -> Id {
        self.fabrics.insert(fabric)
    }

    pub(crate) fn fabric(&self, fabric: Id) -> Fabric {
        self.fabrics[fabric]
    }

    pub(crate) fn close_fabric(&mut self, fabric: Id) -> Result<()> {
        let mut parents = (self.domains.iter().map(|(_, domain)| domain.parent))
            .chain(self.events.iter().map(|(_, events)| events.parent));
        ensure(parents.all(|parent| parent != fabric), sys::FI_EBUSY)?;
        self.fabrics.remove(fabric);
        Ok(())
    }

    pub(crate) fn open_domain(&mut self, domain: Domain) -> Id {
        self.domains.insert(domain)
    }

    pub(crate) fn close_domain(&mut self, domain: Id) -> Result<()> {
        let mut parents = (self.regions.iter().map(|(_, region)| region.domain))
            .chain(self.vectors.iter().map(|(_, vector)| vector.domain))
            .chain(self.queues.iter().map(|(_, queue)| queue.domain))
            .chain(self.endpoints.iter().map(|(_, endpoint)| endpoint.domain));
        ensure(parents.all(|parent| parent != domain), sys::FI_EBUSY)?;
        self.domains.remove(domain);
        Ok(())
    }

    fn take_quota(&mut self, domain: Id, resource: Resource) -> Result<()> {
        ensure(
            self.quotas.take(self.domains[domain].nic, resource),
            sys::FI_ENOMEM,
        )
    }

    fn give_quota_back(&mut self, domain: Id, resource: Resource) {
        self.quotas.give_back(self.domains[domain].nic, resource);
    }

    fn jitter(&mut self) -> Duration {
        Duration::from_micros(self.random.u64(..=u64::from(self.settings.jitter_us)))
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

pub(crate) fn ensure(condition: bool, error: u32) -> Result<()> {
    if condition { Ok(()) } else { Err(error) }
}

impl Kind {
    /// The right that its local buffer needs, which is also its flag in a completion.
    pub(crate) fn access(self) -> u32 {
        match self {
            Self::Write => sys::FI_WRITE,
            Self::Read => sys::FI_READ,
            _ => sys::FI_SEND,
        }
    }

    /// Whether it is an operation of the provider's own, and not of a client's.
    fn is_control(self) -> bool {
        matches!(self, Self::Grant | Self::Trigger | Self::Handshake)
    }
}
