//! How a connection reaches its peer.

use alloc::vec::Vec;

use arrayvec::ArrayVec;
use zerocopy::little_endian::U32;

use super::health::Health;
use super::peer::PeerState;
use crate::base::{Error, HostName, ProcessName, RailSet, Result, heap, rarely};
use crate::platform::{DirectoryOf, PeerOf, Platform};
use crate::rail::{Address, Directory, MAX_RAILS, Remote};
use crate::sync::{AtomicU16, FallibleArc, Ordering};
use crate::wire::{Connect, EngineInfo, Location, Routing, WireAddress};

type Addresses = ArrayVec<Address, MAX_RAILS>;

/// All that decides a route.
#[derive(Hash)]
pub(crate) struct RouteKey {
    /// The peer's message endpoint on each rail that both ends have.
    addresses: Addresses,
    rma_targets: [Option<Address>; MAX_RAILS],
    initiators: [Option<Address>; MAX_RAILS],
    epochs: [u32; MAX_RAILS],
    home: usize,
    host: HostName,
    process: ProcessName,
    probe_target: Option<Location>,
    regions: Vec<U32>,
}

impl RouteKey {
    /// The route to message endpoints, the first on rail 0 and so on.
    pub(crate) fn to_endpoints(
        addresses: impl IntoIterator<Item = Address>,
        host: HostName,
        home: u8,
    ) -> Result<Self> {
        let addresses: Addresses = addresses.into_iter().collect();
        let home = usize::from(home).checked_rem(addresses.len());
        Ok(Self {
            home: home.ok_or(Error::Protocol("it has no rails"))?,
            addresses,
            rma_targets: [None; _],
            initiators: [None; _],
            epochs: [0; _],
            host,
            process: ProcessName::default(),
            probe_target: None,
            regions: Vec::new(),
        })
    }

    /// The same, with the RMA initiators of `engine`.
    pub(crate) fn with_initiators(self, engine: &EngineInfo) -> Self {
        let initiators = engine.initiators.each_ref().map(WireAddress::get);
        Self { initiators, ..self }
    }

    /// The route back to whoever sent `connect`, from an engine with so many `rails`.
    pub(crate) fn to_sender(connect: &Connect, rails: usize) -> Result<Self> {
        let rails = rails.min(connect.engine.rails.into());
        let shared = connect.addresses.iter().take(rails);
        Ok(Self {
            process: connect.engine.process,
            probe_target: Some(connect.engine.probe_target),
            ..Self::to_endpoints(read(shared)?, connect.engine.host, connect.home)?
                .with_initiators(&connect.engine)
        })
    }

    /// The route that `routing` and its list of `regions` describe, from an engine with so many `rails`.
    pub(crate) fn to_receiver(routing: &Routing, regions: &[U32], rails: usize) -> Result<Self> {
        let endpoints = routing.endpoints.each_ref();
        let shared = endpoints.iter().take(rails.min(routing.rails.into()));
        let addresses = read(shared.map(|rail| &rail.messages))?;
        Ok(Self {
            rma_targets: endpoints.map(|rail| rail.rma_target.get()),
            epochs: endpoints.map(|rail| rail.epoch.get()),
            process: routing.engine.process,
            probe_target: Some(routing.engine.probe_target),
            regions: heap::copied(regions)?,
            ..Self::to_endpoints(addresses, routing.engine.host, routing.home)?
                .with_initiators(&routing.engine)
        })
    }

    pub(super) fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    pub(super) fn host(&self) -> HostName {
        self.host
    }
}

fn read<'a>(addresses: impl Iterator<Item = &'a WireAddress>) -> Result<Addresses> {
    let addresses: Option<_> = addresses.map(WireAddress::get).collect();
    addresses.ok_or(Error::Protocol("an address of impossible length"))
}

/// The peer's endpoints on one rail.
struct Endpoints<P: Platform> {
    messages: PeerOf<P>,
    /// Known only to a sender, and only once it is accepted.
    rma_target: Option<PeerOf<P>>,
    /// Resolved only so that our NIC takes its writes and reads.
    _initiator: Option<PeerOf<P>>,
}

pub(crate) type SharedRoute<P> = FallibleArc<Route<P>>;

/// The peer's endpoints on each rail that both ends have. It never changes: a fence or a withdrawal brings a new one.
///
/// Aligned, so that threads which connect count their references on a cache line of its own.
#[repr(align(64))]
pub(crate) struct Route<P: Platform> {
    peer: FallibleArc<PeerState>,
    /// The rail for messages and small writes, while that works.
    home: usize,
    all: RailSet,
    without_rma_target: RailSet,
    /// Never empty. Entry `n` was resolved by rail `n`.
    endpoints: ArrayVec<Endpoints<P>, MAX_RAILS>,
    epochs: [u32; MAX_RAILS],
    host: HostName,
    /// Known once the peer has our address.
    probe_target: Option<Location>,
    /// By slot, the serial numbers of the regions that a link may still reach.
    regions: Vec<U32>,
    /// By rail, its index among the routes that the transport holds. Only the holder of the engine's lock
    /// uses these, so they order nothing.
    indices: [AtomicU16; MAX_RAILS],
}

impl<P: Platform> Route<P> {
    pub(super) fn resolve(
        key: &RouteKey,
        directories: &[DirectoryOf<P>],
        peer: FallibleArc<PeerState>,
    ) -> Result<Self> {
        peer.note_process(key.process);
        let (mut endpoints, all) = (ArrayVec::new(), RailSet::first(key.addresses.len()));
        for rail in all.iter() {
            let directory = &directories[rail];
            let resolve = |name| directory.resolve(name).map_err(Error::on_rail(rail));
            endpoints.push(Endpoints {
                messages: resolve(&key.addresses[rail])?,
                rma_target: key.rma_targets[rail].as_ref().map(resolve).transpose()?,
                _initiator: key.initiators[rail].as_ref().map(resolve).transpose()?,
            });
        }
        Ok(Self {
            peer,
            home: key.home,
            all,
            without_rma_target: all.filter(|rail| key.rma_targets[rail].is_none()),
            endpoints,
            epochs: key.epochs,
            host: key.host,
            probe_target: key.probe_target,
            regions: heap::copied(&key.regions)?,
            indices: core::array::from_fn(|_| AtomicU16::new(u16::MAX)),
        })
    }

    pub(crate) fn index_on(&self, rail: usize) -> Option<u16> {
        Some(self.indices[rail % MAX_RAILS].load(Ordering::Relaxed)).filter(|&it| it != u16::MAX)
    }

    pub(crate) fn set_index_on(&self, rail: usize, index: Option<u16>) {
        self.indices[rail].store(index.unwrap_or(u16::MAX), Ordering::Relaxed);
    }

    pub(crate) fn peer(&self) -> &FallibleArc<PeerState> {
        &self.peer
    }

    pub(crate) fn host(&self) -> HostName {
        self.host
    }

    /// As [`PeerState::health`].
    pub(crate) fn health<T>(&self, action: impl FnOnce(&mut Health) -> T) -> T {
        self.peer.health(action)
    }

    pub(crate) fn rails(&self) -> usize {
        self.endpoints.len()
    }

    pub(crate) fn message_endpoint(&self, rail: usize) -> &PeerOf<P> {
        &self.endpoints[rail].messages
    }

    pub(crate) fn rma_target(&self, rail: usize) -> Result<&PeerOf<P>> {
        match &self.endpoints[rail].rma_target {
            Some(target) => Ok(target),
            None => rarely(Err(Error::Protocol("it gave no address to write to"))),
        }
    }

    /// How many times the peer had replaced its RMA target on `rail`.
    pub(crate) fn epoch(&self, rail: usize) -> u32 {
        self.epochs[rail]
    }

    pub(crate) fn probe_target(&self, rail: usize) -> Option<Remote> {
        self.probe_target.map(|target| target.at(rail, 0))
    }

    /// The serial number of the peer's region in `slot`, if it has listed one.
    pub(crate) fn region_in(&self, slot: u16) -> Option<u32> {
        self.regions.get(usize::from(slot)).map(|it| it.get())
    }

    /// The one rail for messages and small writes, so that the others need not be polled for them.
    pub(crate) fn home(&self) -> usize {
        self.nearest(self.home, self.peer.disabled())
    }

    /// The home rail while no rail is disabled.
    pub(crate) fn preferred_home(&self) -> usize {
        self.home
    }

    /// The rails not to write on.
    pub(crate) fn unwritable(&self) -> RailSet {
        self.peer.disabled() | self.without_rma_target
    }

    /// The rail on which to write what was planned for `rail`.
    #[inline(always)]
    pub(crate) fn writable_for(&self, rail: usize) -> usize {
        match self.unwritable() {
            RailSet::NONE => rail,
            // A write on a disabled rail is done again if it fails. One without a target is fatal.
            unwritable if unwritable == self.all => {
                rarely(self).nearest(rail, self.without_rma_target)
            }
            unwritable => rarely(self).nearest(rail, unwritable),
        }
    }

    pub(crate) fn has_enabled_rail(&self) -> bool {
        self.peer.disabled() != self.all
    }

    /// `rail`, or if that is `excluded` the next that is not, if there is one.
    pub(crate) fn nearest(&self, rail: usize, excluded: RailSet) -> usize {
        if !excluded.contains(rail) {
            return rail;
        }
        let mut others = (rail..rarely(self).rails()).chain(0..rail);
        others.find(|&it| !excluded.contains(it)).unwrap_or(rail)
    }

    pub(crate) fn has_same_peer(&self, other: &Self) -> bool {
        FallibleArc::ptr_eq(&self.peer, &other.peer)
    }

    pub(crate) fn has_same_endpoints(&self, other: &Self, rail: usize) -> bool {
        let target = |route: &Self| route.rma_target(rail).ok().map(|_| route.epoch(rail));
        self.has_same_peer(other) && target(self) == target(other)
    }
}
