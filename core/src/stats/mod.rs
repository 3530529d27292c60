//! What an engine reports: its counters, its journal, stalls and events.

mod event;
mod journal;
mod metrics;
mod recorder;
mod stall;

pub use self::event::Event;
pub(crate) use self::journal::RECORDS;
pub use self::journal::{ConnectionName, Journal, Record, Step, Tracer};
pub use self::metrics::{Counts, Latencies, Metrics, RailCounts, RailMetrics, Tally};
pub(crate) use self::recorder::{
    ConnectionCounts, Direction, Recorder, Snapshot, Started, WriteEdge,
};

pub use self::stall::{Stall, StallReason, Suspect, Wait, Work};
