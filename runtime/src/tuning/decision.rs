//! The decision itself. It depends only on its arguments, so ranks that have the same ones agree.

use super::cells::{Cells, Choice};
use super::index::Index;
use super::question::{Question, Shape};
use super::table::Table;

/// The cost of a cell that must lose. It cannot be -1, which wins from NCCL 2.31.
const PROHIBITIVE_COST: f32 = 1e30;

/// What decides for one communicator.
#[derive(Debug)]
pub struct Rules {
    index: Index,
    is_simple_only: bool,
}

/// Who made a choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The cluster's table.
    Table {
        /// The row's line in its file.
        line: u32,
    },
    /// AWS's tuner.
    Aws,
}

/// The answer to a [`Question`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// What is to run. With `None`, NCCL takes the cheapest cell that is not withheld.
    pub choice: Option<(Source, Choice)>,
    /// The cells that NCCL allows, but whose protocol is unsafe on this network.
    pub withheld: Cells,
}

impl Rules {
    /// `carries_ll` says whether every NIC keeps the order that LL and LL128 need.
    pub fn new(table: &Table, shape: Shape, carries_ll: bool) -> Self {
        Self {
            index: Index::new(table, shape),
            is_simple_only: !carries_ll && shape.nodes > 1,
        }
    }

    /// Chooses among the cells that NCCL has `allowed`: by the table, or else by asking `aws`, which
    /// is told the cells that are left.
    #[inline]
    pub fn decide(
        &self,
        question: Question,
        allowed: Cells,
        aws: impl FnOnce(Cells) -> Option<Choice>,
    ) -> Decision {
        let withheld = self.withhold(allowed).withheld;
        let usable = allowed.without(withheld);
        let choice = match self.index.find(question, usable) {
            Some((line, choice)) => Some((Source::Table { line }, choice)),
            None => aws(usable)
                .filter(|choice| usable.contains(choice.algorithm, choice.protocol))
                .map(|choice| (Source::Aws, choice)),
        };
        Decision { choice, withheld }
    }

    /// Chooses nothing, and only withholds what is unsafe.
    #[inline]
    pub(super) fn withhold(&self, allowed: Cells) -> Decision {
        // Only the user's own `NCCL_PROTO` can leave no Simple cell, and that asks for LL.
        let withheld = match self.is_simple_only && !allowed.and(Cells::SIMPLE).is_empty() {
            true => allowed.without(Cells::SIMPLE),
            false => Cells::default(),
        };
        Decision {
            choice: None,
            withheld,
        }
    }
}

impl Decision {
    /// Edits the flat table of costs that the decision was made for, so that NCCL follows it.
    #[inline]
    pub fn apply(&self, costs: &mut [f32]) {
        for (at, cost) in costs.iter_mut().take(Cells::COUNT).enumerate() {
            if self.withheld.contains_index(at) {
                *cost = PROHIBITIVE_COST;
            }
        }
        if let Some((_, choice)) = self.choice {
            costs[Cells::index(choice.algorithm, choice.protocol)] = 0.0;
        }
    }
}
