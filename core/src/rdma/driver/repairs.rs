//! Work on the rails that may block or make system calls, and so is left to whoever serves the engine.

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rdma::lane::Lane;
use crate::rdma::{Error, bits};

#[derive(Clone, Copy)]
pub(super) enum Repair {
    /// Replaces the landing endpoint.
    Fence,
    /// Stops our own writes and reads.
    Cancel,
}

#[derive(Default)]
pub(super) struct Repairs {
    /// For each kind of repair the rails that await it, a bit for each.
    rails: [u8; 2],
    /// Whether a round of probes is going badly, so that its peer's host may have to be asked after.
    is_review_due: bool,
}

impl Repairs {
    fn of(&self, repair: Repair) -> u8 {
        self.rails[repair as usize]
    }

    fn is_empty(&self) -> bool {
        self.rails == [0; 2] && !self.is_review_due
    }

    pub(super) fn note_done(&mut self, repair: Repair, rail: usize) {
        self.rails[repair as usize] &= !(1 << rail);
    }
}

impl<P: Platform> Driver<P> {
    pub(super) fn want(&mut self, repair: Repair, rail: usize) {
        self.ask_for_repairs().rails[repair as usize] |= 1 << rail;
    }

    pub(super) fn want_review(&mut self) {
        self.ask_for_repairs().is_review_due = true;
    }

    fn ask_for_repairs(&mut self) -> &mut Repairs {
        if self.repairs.is_empty() {
            self.hand_over(Job::Repair);
        }
        &mut self.repairs
    }

    pub(in crate::rdma) fn review_rounds_if_due(&mut self) {
        if self.closed_by.is_none() && core::mem::take(&mut self.repairs.is_review_due) {
            self.examine_patients(true);
        }
    }

    /// After an error the rails must be closed.
    pub(in crate::rdma) fn check_rails(&mut self) -> Result<(), Error> {
        self.io.lanes.iter_mut().try_for_each(Lane::check)
    }

    /// Does what was [wanted](Self::want). After an error the rails must be closed.
    pub(in crate::rdma) fn repair_rails(&mut self) -> Result<(), Error> {
        while self.closed_by.is_none() && !self.repairs.is_empty() {
            self.review_rounds_if_due();
            bits(self.repairs.of(Repair::Cancel)).try_for_each(|rail| self.cancel_rma(rail))?;
            if let rails @ 1.. = self.repairs.of(Repair::Fence) {
                self.fence(rails)?;
                self.reroute_senders();
            }
        }
        self.visit(usize::MAX);
        Ok(())
    }
}
