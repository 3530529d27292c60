//! Repairs that may block, and so are left to whoever serves the engine.

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::RailError;
use crate::rdma::route::Route;
use crate::rdma::{Error, bits};

#[derive(Clone, Copy)]
pub(super) enum Repair {
    /// Replaces the landing endpoint.
    Fence,
    /// Closes the rail for good.
    Retire,
}

impl Repair {
    /// What keeps a copy that went by `route` from landing.
    pub(super) fn to_stop_copy<P: Platform>(route: &Route<P>, rail: usize) -> Self {
        match route.has_landing(rail) {
            true => Self::Fence,
            false => Self::Retire,
        }
    }
}

/// For each kind of repair the rails that await it, a bit for each.
#[derive(Default)]
pub(super) struct Repairs([u8; 2]);

impl Repairs {
    fn of(&self, repair: Repair) -> u8 {
        self.0[repair as usize]
    }

    fn is_empty(&self) -> bool {
        self.0 == [0; 2]
    }

    pub(super) fn note_done(&mut self, repair: Repair, rail: usize) {
        self.0[repair as usize] &= !(1 << rail);
    }
}

impl<P: Platform> Driver<P> {
    pub(super) fn want(&mut self, repair: Repair, rail: usize) {
        if self.repairs.is_empty() {
            self.hand_over(Job::Repair);
        }
        self.repairs.0[repair as usize] |= 1 << rail;
    }

    /// Does what was [wanted](Self::want). After an error the rails must be closed.
    pub(in crate::rdma) fn repair_rails(&mut self) -> Result<(), Error> {
        const DEAD: RailError = RailError::new("transmit", 110, "the NIC does not answer itself");
        while self.closed_by.is_none() && !self.repairs.is_empty() {
            let retiring = self.repairs.of(Repair::Retire);
            for rail in bits(retiring) {
                self.drain(rail);
                self.io.fences += 1;
                for casualty in self.io.lanes[rail].close() {
                    self.on_failed(rail, casualty, DEAD);
                }
                self.repairs.note_done(Repair::Retire, rail);
            }
            // Also has the senders told of the rails that are gone.
            let fencing = self.repairs.of(Repair::Fence);
            if fencing | retiring != 0 {
                self.fence(fencing)?;
            }
        }
        self.visit(usize::MAX);
        Ok(())
    }
}
