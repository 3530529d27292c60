//! Chooses a collective's algorithm, protocol and channels for NCCL.
//!
//! This is public only for the plugin and the command, and changes with them. [`Rules`] decide, from a
//! [`Table`] and from what AWS's tuner answers. [`Sources`] loads those two.
//!
//! ```
//! use multirail::tuning::{Algorithm, Cells, Collective, Question, Rules, Shape, Source, Table};
//!
//! let table = Table::parse(b"allreduce,0,65536,tree,simple,-1,4,32")?;
//! let rules = Rules::new(&table, Shape { nodes: 4, ranks: 32 }, true);
//! let decision = rules.decide(Question::new(Collective::AllReduce, 4096), Cells::ALL, |_| None);
//! let (source, choice) = decision.choice.unwrap();
//! assert_eq!((source, choice.algorithm), (Source::Table { line: 1 }, Algorithm::Tree));
//! # Ok::<(), multirail::tuning::BadRow>(())
//! ```

mod aws;
mod aws_calls;
mod cells;
mod columns;
mod decision;
mod index;
mod library;
mod names;
mod question;
mod row;
mod sources;
mod table;
#[cfg(test)]
mod tests;

pub use self::aws::{AwsTuner, NoAwsTuner};
pub use self::aws_calls::{ChunkQuestion, Model};
pub use self::cells::{Cells, Choice};
pub use self::decision::{Decision, Rules, Source};
pub(crate) use self::library::Library;
pub use self::library::NAME;
pub use self::names::{Algorithm, Collective, Protocol, UnknownName};
pub use self::question::{Question, Shape};
pub use self::row::Row;
pub use self::sources::{Sources, Tuner};
pub use self::table::{BadRow, Table, TableError};
