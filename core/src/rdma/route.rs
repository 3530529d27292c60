//! How one connection reaches its peer.

use arrayvec::ArrayVec;

use super::Error;
use super::wire::{Connect, Routing, WireAddress};
use crate::platform::{DirectoryOf, PeerOf, Platform};
use crate::rail::{Address, Directory, MAX_RAILS};

/// The peer's endpoints on one rail.
struct Path<P: Platform> {
    stable: PeerOf<P>,
    /// Known only to a sender, and only once it is accepted.
    landing: Option<PeerOf<P>>,
}

/// A path on each rail that both ends have. It never changes: a fence brings a new one.
pub(super) struct Route<P: Platform> {
    /// Never empty. Path `n` was resolved by rail `n`.
    paths: ArrayVec<Path<P>, MAX_RAILS>,
    home: usize,
    /// The message that a sender's route was made from.
    routing: Option<Routing>,
}

impl<P: Platform> Route<P> {
    /// A route to stable endpoints, the first on rail 0 and so on.
    pub(super) fn to_endpoints(
        directories: &[DirectoryOf<P>],
        stable: &[Address],
        home: u8,
    ) -> Result<Self, Error> {
        Self::resolve(
            directories,
            stable.iter().map(|&stable| Ok((stable, None))),
            home,
        )
    }

    /// The route back to whoever sent `connect`, over at most `rails_max` rails.
    pub(super) fn to_sender(
        directories: &[DirectoryOf<P>],
        connect: &Connect,
        rails_max: usize,
    ) -> Result<Self, Error> {
        let stable = connect
            .stable
            .iter()
            .take(rails_max.min(connect.rails.into()));
        Self::resolve(
            directories,
            stable.map(|stable| Ok((read(stable)?, None))),
            connect.home,
        )
    }

    pub(super) fn to_receiver(
        directories: &[DirectoryOf<P>],
        routing: &Routing,
    ) -> Result<Self, Error> {
        let rails = routing.endpoints.iter().take(routing.rails.into());
        let names = rails.map(|rail| Ok((read(&rail.stable)?, Some(read(&rail.landing)?))));
        Ok(Self {
            routing: Some(*routing),
            ..Self::resolve(directories, names, routing.home)?
        })
    }

    fn resolve(
        directories: &[DirectoryOf<P>],
        names: impl Iterator<Item = Result<(Address, Option<Address>), Error>>,
        home: u8,
    ) -> Result<Self, Error> {
        let mut paths = ArrayVec::new();
        for (rail, (directory, names)) in directories.iter().zip(names).enumerate() {
            let resolve = |name: Address| directory.resolve(&name).map_err(Error::on_rail(rail));
            let (stable, landing) = names?;
            paths.push(Path {
                stable: resolve(stable)?,
                landing: landing.map(resolve).transpose()?,
            });
        }
        let home = usize::from(home)
            .checked_rem(paths.len())
            .ok_or(Error::Protocol("it has no rails"))?;
        Ok(Self {
            paths,
            home,
            routing: None,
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
            None => super::rarely(Err(Error::Protocol("it gave no landing address"))),
        }
    }

    #[inline]
    pub(super) fn rails(&self) -> usize {
        self.paths.len()
    }

    /// The rail for messages and small writes, so that the other rails need not be polled for them.
    #[inline]
    pub(super) fn home(&self) -> usize {
        self.home
    }

    pub(super) fn routing(&self) -> Option<&Routing> {
        self.routing.as_ref()
    }

    /// The epoch of the peer's landing endpoint on `rail`.
    #[inline]
    pub(super) fn epoch(&self, rail: usize) -> u32 {
        self.routing
            .as_ref()
            .map_or(0, |routing| routing.endpoints[rail].epoch.get())
    }
}

fn read(address: &WireAddress) -> Result<Address, Error> {
    address
        .get()
        .ok_or(Error::Protocol("an address of impossible length"))
}
