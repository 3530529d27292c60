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
    /// Whether a notice has come before its writes, since that was last asked.
    pub(super) has_early_notice: bool,
    /// The engine's count of fences when all its rails were last fenced.
    pub(super) fenced_at: u32,
    /// Whether a link that has ended since then may still write.
    pub(super) has_stray_writes: bool,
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
            has_early_notice: false,
            fenced_at: 0,
            has_stray_writes: false,
        }
    }

    /// Whether peers may be writing, on any rail.
    pub(crate) fn has_targets(&self) -> bool {
        self.targets > 0
    }

    pub(crate) fn take_has_early_notice(&mut self) -> bool {
        core::mem::take(&mut self.has_early_notice)
    }

    pub(crate) fn has_stray_writes(&self) -> bool {
        self.has_stray_writes
    }

    /// Whether such a write could land in a region, so that all rails must be fenced if they can be.
    pub(crate) fn wants_fence(&self) -> bool {
        self.has_stray_writes && !self.regions.is_empty()
    }

    /// Every rail has been fenced, which brings the engine's count to `fences`.
    pub(crate) fn on_fenced(&mut self, fences: u32) {
        self.immediates.on_fenced();
        (self.fenced_at, self.has_stray_writes) = (fences, false);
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

    /// Whether the step at `index` is in use by the connection with the index `link`, and is not gathered in another.
    pub(super) fn is_step_of(&self, link: u16, index: u32) -> bool {
        let step = &self.steps[index];
        !matches!(step.stage, Stage::Free | Stage::Gathered)
            && self.completions.requests[step.request].link == link
    }
}
