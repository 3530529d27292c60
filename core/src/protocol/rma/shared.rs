//! What an engine's links share. An idle link holds none of it but its credit.

use alloc::boxed::Box;

use super::completions::Completions;
use super::immediates::Immediates;
use super::inbox::Inboxes;
use super::regions::{Counters, Regions};
use super::step::{Stage, Step};
use super::table::Table;
use crate::base::Error;
use crate::conn::role::Context;
use crate::platform::Platform;
use crate::transport::Transport;
use crate::wire::RegionId;

pub(super) type Cx<'a, P> = Context<'a, P, Shared<P>>;

pub(crate) struct Shared<P: Platform> {
    pub(crate) completions: Completions,
    pub(super) steps: Table<Step<P>>,
    pub(crate) regions: Regions<P>,
    pub(crate) immediates: Immediates,
    pub(crate) inboxes: Inboxes,
    /// How many targets are open.
    pub(super) targets: usize,
    /// Of the targets that have ended while their initiators could write, the engine's count of fences
    /// when one was last told where to.
    pub(super) ended_routed_at: Option<u32>,
}

impl<P: Platform> Shared<P> {
    /// `random` tells this engine's regions from others'.
    pub(crate) fn new(random: u32) -> Self {
        Self {
            completions: Completions::default(),
            steps: Table::default(),
            regions: Regions::new(random),
            immediates: Immediates::default(),
            inboxes: Inboxes::default(),
            targets: 0,
            ended_routed_at: None,
        }
    }

    /// Whether peers may be writing, on any rail.
    pub(crate) fn has_targets(&self) -> bool {
        self.targets > 0
    }

    pub(crate) fn ended_routed_at(&self) -> Option<u32> {
        self.ended_routed_at
    }

    /// Whether all rails should be fenced, to free what links that have ended still hold.
    pub(crate) fn wants_fence(&self) -> bool {
        self.immediates.wants_fence()
    }

    /// Every rail has been fenced, so no link that has ended can write.
    pub(crate) fn on_fenced(&mut self) {
        self.immediates.on_fenced();
        self.ended_routed_at = None;
    }

    /// Takes a region out of use, and fails our transfers that name it. Operations that a rail has taken
    /// keep their own references to its memory. The result is for dropping outside the lock.
    pub(crate) fn withdraw(
        &mut self,
        id: RegionId,
        transport: &mut Transport<P>,
    ) -> Option<Box<dyn Counters>> {
        let region = self.regions.withdraw(id);
        for index in self.steps.indices() {
            let step = &mut self.steps[index];
            if let Some(span) = step.span.take_if(|it| it.is_in(region.memory.mr())) {
                transport.release(span);
                let request = &mut self.completions.requests[step.request];
                request.error.get_or_insert(Error::RegionWithdrawn);
            }
        }
        region.memory.release(transport.lock_token());
        region.counters
    }

    /// Whether the step at `index` is in use, by the connection with the index `link`.
    pub(super) fn is_step_of(&self, link: u16, index: u32) -> bool {
        let step = &self.steps[index];
        step.stage != Stage::Free && self.completions.requests[step.request].link == link
    }
}
