//! The sources of choices that a process has, and the tuner that they make for one communicator.

use std::fmt;
use std::path::PathBuf;

use super::aws::{AwsTuner, NoAwsTuner};
use super::aws_calls::{ChunkQuestion, Context, Model};
use super::cells::Cells;
use super::decision::{Decision, Rules};
use super::question::{Question, Shape};
use super::table::{Table, TableError};
use crate::config::Report;

/// What comes before NCCL's own choice. It displays as a list of the sources, in their order.
#[derive(Debug)]
pub struct Sources {
    /// The table that `MULTIRAIL_TUNING` names.
    pub table: Option<(PathBuf, Table)>,
    /// AWS's tuner, or why it has no part.
    pub aws: Result<AwsTuner, NoAwsTuner>,
}

/// Answers NCCL's questions about one communicator. No answer allocates.
#[derive(Debug)]
pub struct Tuner {
    rules: Rules,
    aws: Option<Context>,
}

impl Sources {
    /// Reads the table and loads AWS's tuner, as the variables in `report` ask.
    pub fn load(report: &Report) -> Result<Self, TableError> {
        let path = report.valid_settings().tuning_table.clone();
        let table = path.map(|path| Table::read(&path).map(|table| (path, table)));
        Ok(Self {
            table: table.transpose()?,
            aws: AwsTuner::load(report),
        })
    }

    /// `carries_ll` is as for [`Rules::new`].
    pub fn tuner(
        &self,
        shape: Shape,
        carries_ll: bool,
        model: &mut Model,
    ) -> Result<Tuner, NoAwsTuner> {
        let none = Table::default();
        let table = self.table.as_ref().map_or(&none, |(_, table)| table);
        Ok(Tuner {
            rules: Rules::new(table, shape, carries_ll),
            aws: (self.aws.as_ref()).map_or(Ok(None), |aws| aws.init(shape, model))?,
        })
    }
}

impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((path, table)) = &self.table {
            let (rows, digest) = (table.rows().len(), table.digest());
            let plural = if rows == 1 { "" } else { "s" };
            write!(
                f,
                "table {digest:06x} ({rows} row{plural} in {path:?}), then "
            )?;
        }
        if let Ok(AwsTuner { path, digest, .. }) = &self.aws {
            write!(f, "AWS's tuner {digest:04x} ({path:?}), then ")?;
        }
        f.write_str("NCCL's own choice")?;
        match &self.aws {
            Ok(_) | Err(NoAwsTuner::NotOnEc2) => Ok(()),
            Err(why) => write!(f, ". AWS's tuner has no part, as {why}"),
        }
    }
}

impl Tuner {
    /// Decides, given NCCL's flat table of `costs`.
    #[inline]
    pub fn decide(&self, question: Question, costs: &[f32]) -> Decision {
        let aws = |usable| self.aws.as_ref()?.choose(question, costs, usable);
        self.rules.decide(question, Cells::allowed_by(costs), aws)
    }

    /// Leaves the choice to NCCL, and only withholds what is unsafe.
    pub fn withhold(&self, costs: &[f32]) -> Decision {
        self.rules.withhold(Cells::allowed_by(costs))
    }

    /// The chunk size to use in place of NCCL's `proposed` one.
    pub fn chunk_bytes(&self, question: ChunkQuestion, proposed: usize) -> usize {
        let wanted = (self.aws.as_ref()).and_then(|aws| aws.chunk_bytes(question, proposed));
        wanted.unwrap_or(proposed)
    }
}
