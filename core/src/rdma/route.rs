//! How a connection reaches its peer.

use arrayvec::ArrayVec;

use super::neighbour::{Neighbour, Neighbours};
use super::remote_buffer::Location;
use super::wire::{Connect, Routing, WireAddress};
use super::{Error, HostName, rarely};
use crate::platform::{DirectoryOf, PeerOf, Platform};
use crate::rail::{Address, Directory, MAX_RAILS, Remote};
use crate::sync::FallibleArc;

/// The peer's endpoints on one rail.
struct Path<P: Platform> {
    stable: PeerOf<P>,
    /// Known only to a sender, and only once it is accepted.
    landing: Option<PeerOf<P>>,
}

impl<P: Platform> Path<P> {
    fn resolve(
        directory: &DirectoryOf<P>,
        rail: usize,
        stable: Address,
        landing: Option<Address>,
    ) -> Result<Self, Error> {
        let resolve = |name: Address| directory.resolve(&name).map_err(Error::on_rail(rail));
        Ok(Self {
            stable: resolve(stable)?,
            landing: landing.map(resolve).transpose()?,
        })
    }
}

/// All that decides a route.
#[derive(Hash)]
pub(super) struct Itinerary {
    /// The peer's endpoints on each rail that both ends have, and the epochs of the landing ones.
    stable: ArrayVec<Address, MAX_RAILS>,
    landings: [Option<Address>; MAX_RAILS],
    epochs: [u32; MAX_RAILS],
    home: usize,
    host: HostName,
    beacon: Option<Location>,
}

impl Itinerary {
    /// To stable endpoints, the first on rail 0 and so on, from an engine with so many `rails`.
    pub(super) fn to_endpoints(
        stable: &[Address],
        host: HostName,
        home: u8,
        rails: usize,
    ) -> Result<Self, Error> {
        Self::new(stable.iter().take(rails).copied().map(Ok), host, home)
    }

    /// Back to whoever sent `connect`.
    pub(super) fn to_sender(connect: &Connect, rails: usize) -> Result<Self, Error> {
        let peer = &connect.introduction;
        let stable = connect.stable.iter().take(rails.min(peer.rails.into()));
        Ok(Self {
            beacon: Some(peer.beacon),
            ..Self::new(stable.map(read), peer.host, connect.home)?
        })
    }

    pub(super) fn to_receiver(routing: &Routing, rails: usize) -> Result<Self, Error> {
        let (peer, endpoints) = (&routing.introduction, &routing.endpoints);
        let shared = endpoints.iter().take(rails.min(routing.rails.into()));
        let stable = shared.map(|rail| read(&rail.stable));
        Ok(Self {
            landings: endpoints.each_ref().map(|rail| rail.landing.get()),
            epochs: endpoints.each_ref().map(|rail| rail.epoch.get()),
            beacon: Some(peer.beacon),
            ..Self::new(stable, peer.host, routing.home)?
        })
    }

    fn new(
        stable: impl Iterator<Item = Result<Address, Error>>,
        host: HostName,
        home: u8,
    ) -> Result<Self, Error> {
        let stable: ArrayVec<_, MAX_RAILS> = stable.collect::<Result<_, _>>()?;
        let home = usize::from(home).checked_rem(stable.len());
        Ok(Self {
            home: home.ok_or(Error::Protocol("it has no rails"))?,
            stable,
            landings: [None; _],
            epochs: [0; _],
            host,
            beacon: None,
        })
    }
}

/// A path on each rail that both ends have. It never changes: a fence brings a new one.
///
/// Aligned, so that threads which connect count their references on a cache line of its own.
#[repr(align(64))]
pub(super) struct Route<P: Platform> {
    pub(super) neighbour: FallibleArc<Neighbour>,
    /// The rail for messages and small writes, while that works.
    home: usize,
    /// A bit for each rail that it has, and for those of them without a landing endpoint.
    all: u8,
    sealed: u8,
    /// Never empty. Path `n` was resolved by rail `n`.
    paths: ArrayVec<Path<P>, MAX_RAILS>,
    /// For a sender, those of the landing endpoints.
    epochs: [u32; MAX_RAILS],
    pub(super) host: HostName,
    /// Known once the peer knows us.
    beacon: Option<Location>,
}

impl<P: Platform> Route<P> {
    pub(super) fn resolve(
        itinerary: &Itinerary,
        directories: &[DirectoryOf<P>],
        neighbours: &Neighbours,
    ) -> Result<Self, Error> {
        let (mut paths, mut sealed) = (ArrayVec::new(), 0);
        for (rail, &stable) in itinerary.stable.iter().enumerate() {
            let landing = itinerary.landings[rail];
            paths.push(Path::resolve(&directories[rail], rail, stable, landing)?);
            sealed |= u8::from(landing.is_none()) << rail;
        }
        Ok(Self {
            neighbour: neighbours.at(&itinerary.stable, itinerary.host)?,
            home: itinerary.home,
            all: (1 << paths.len()) - 1,
            sealed,
            paths,
            epochs: itinerary.epochs,
            host: itinerary.host,
            beacon: itinerary.beacon,
        })
    }

    #[inline(always)]
    pub(super) fn stable(&self, rail: usize) -> &PeerOf<P> {
        &self.paths[rail].stable
    }

    #[inline(always)]
    pub(super) fn landing(&self, rail: usize) -> Result<&PeerOf<P>, Error> {
        match &self.paths[rail].landing {
            Some(landing) => Ok(landing),
            None => rarely(Err(Error::Protocol("it gave no landing address"))),
        }
    }

    pub(super) fn beacon(&self, rail: usize) -> Option<Remote> {
        self.beacon.map(|beacon| Remote {
            address: beacon.address.get(),
            key: beacon.keys[rail].get(),
        })
    }

    #[inline]
    pub(super) fn rails(&self) -> usize {
        self.paths.len()
    }

    /// The rail for messages and small writes, so that the other rails need not be polled for them.
    #[inline(always)]
    pub(super) fn home(&self) -> usize {
        self.nearest(self.home, self.neighbour.shunned())
    }

    /// The home rail when all is well.
    #[inline(always)]
    pub(super) fn first_home(&self) -> usize {
        self.home
    }

    /// The rails not to write on, a bit for each.
    #[inline(always)]
    pub(super) fn unwritable(&self) -> u8 {
        self.neighbour.shunned() | self.sealed
    }

    /// The rail on which to write what was planned for `rail`.
    #[inline(always)]
    pub(super) fn writable_for(&self, rail: usize) -> usize {
        match self.unwritable() {
            0 => rail,
            // A write that fails is done again, whereas one with nowhere to go is fatal.
            unwritable if unwritable == self.all => rarely(self).nearest(rail, self.sealed),
            unwritable => rarely(self).nearest(rail, unwritable),
        }
    }

    /// Whether any rail is in use.
    pub(super) fn is_open(&self) -> bool {
        self.neighbour.shunned() != self.all
    }

    /// `rail`, or if that is `out`, the next that is not, if there is one.
    #[inline(always)]
    pub(super) fn nearest(&self, rail: usize, out: u8) -> usize {
        if out >> rail & 1 == 0 {
            return rail;
        }
        let mut others = rarely(rail..self.rails()).chain(0..rail);
        others.find(|other| out >> other & 1 == 0).unwrap_or(rail)
    }

    pub(super) fn leads_to(&self, neighbour: &FallibleArc<Neighbour>) -> bool {
        FallibleArc::ptr_eq(&self.neighbour, neighbour)
    }

    /// Whether both lead to the same endpoints on `rail`.
    pub(super) fn has_same_ends(&self, other: &Self, rail: usize) -> bool {
        let landing = |route: &Self| route.landing(rail).ok().map(|_| route.epoch(rail));
        self.leads_to(&other.neighbour) && landing(self) == landing(other)
    }

    /// The epoch of the peer's landing endpoint on `rail`.
    #[inline]
    pub(super) fn epoch(&self, rail: usize) -> u32 {
        self.epochs[rail]
    }
}

fn read(address: &WireAddress) -> Result<Address, Error> {
    address
        .get()
        .ok_or(Error::Protocol("an address of impossible length"))
}
