//! Calls that must not overlap before libfabric 2.5, in spite of `FI_THREAD_SAFE` (point 19).

use super::{Device, Id};
use crate::rules::broken;
use crate::settings::{Fabric, Release};

/// A call that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Race {
    Insert { vector: Id },
    Close { nic: usize },
}

impl Device {
    pub(crate) fn begin_insert(&mut self, vector: Id) -> Option<Race> {
        let fabric = self.domains[self.vectors[vector].domain].fabric;
        (fabric == Fabric::Efa).then(|| self.begin_race(Race::Insert { vector }))?
    }

    pub(crate) fn begin_close(&mut self, endpoint: Id) -> Option<Race> {
        let nic = self.endpoints[endpoint].name?.nic as usize;
        self.begin_race(Race::Close { nic })
    }

    fn begin_race(&mut self, race: Race) -> Option<Race> {
        let can_race = self.settings.release <= Release::V2_4 && !self.settings.instant;
        can_race.then_some(race).inspect(|&it| self.races.push(it))
    }

    pub(crate) fn end_race(&mut self, race: Race) {
        let place = self.races.iter().position(|&it| it == race);
        self.races.swap_remove(place.expect("it has begun"));
    }

    /// For a transmit from `endpoint`, or its progress.
    pub(super) fn check_none_inserting(&self, endpoint: Id) {
        let vector = self.endpoints[endpoint].vector;
        if vector.is_some_and(|vector| self.races.contains(&Race::Insert { vector })) {
            broken(19, "fi_av_insert overlapped a transmit or a poll");
        }
    }

    pub(super) fn check_none_closing(&self, endpoint: Id) {
        let nic = self.domains[self.endpoints[endpoint].domain].nic;
        if self.races.contains(&Race::Close { nic }) {
            broken(19, "an endpoint was enabled while another was closing");
        }
    }
}
