//! The way to an engine's own landing endpoints.
//!
//! A NIC copies eager messages into device memory through them, so that a fence can stop a copy that
//! hangs. One through the stable endpoint stops only when its rail is closed for good.

use alloc::vec::Vec;

use super::lane::Lane;
use super::route::Route;
use super::{Error, heap};
use crate::platform::Platform;
use crate::sync::FallibleArc;

pub(super) struct OwnLandings<P: Platform> {
    /// Oldest first. Those that an operation still has are kept, as dropping a route may block.
    routes: Vec<FallibleArc<Route<P>>>,
    is_last_current: bool,
}

impl<P: Platform> OwnLandings<P> {
    pub(super) fn new(loopback: &Route<P>, lanes: &[Lane<P>]) -> Result<Self, Error> {
        let mut landings = Self {
            routes: Vec::new(),
            is_last_current: false,
        };
        landings.renew(loopback, lanes).map(|()| landings)
    }

    /// Comes before a fence.
    pub(super) fn suspend(&mut self) {
        self.is_last_current = false;
    }

    /// Follows a fence, and may block. After an error there is no route until the next.
    pub(super) fn renew(&mut self, loopback: &Route<P>, lanes: &[Lane<P>]) -> Result<(), Error> {
        (self.routes).retain(|route| FallibleArc::strong_count(route) > 1);
        if loopback.neighbour.fails_over {
            self.routes.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
            self.routes
                .push(heap::share(loopback.with_landings(lanes)?)?);
            self.is_last_current = true;
        }
        Ok(())
    }

    pub(super) fn on(&self, rail: usize) -> Option<&FallibleArc<Route<P>>> {
        (self.routes.last()).filter(|route| self.is_last_current && route.has_landing(rail))
    }
}
