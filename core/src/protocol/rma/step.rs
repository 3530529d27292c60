//! The records of the transfers that an engine has started, and of their steps.

use derive_where::derive_where;

use super::table::{Links, Table};
use crate::base::{Error, RequestId};
use crate::mr::Span;
use crate::platform::Platform;
use crate::stats::Started;
use crate::time::Instant;
use crate::wire::{Counter, Location, RegionId};

/// Who is told that a transfer has ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Owner {
    /// Nobody: the record is free, or is in its queue's list of finished transfers.
    #[default]
    None,
    /// A queue, which knows it by the second number.
    Queue(u32, u32),
    /// The owner of a sender.
    Sender(RequestId),
    /// Nobody any more. It was cancelled or its queue was dropped, and its steps have yet to end.
    Gone,
}

/// One transfer.
#[derive(Default)]
pub(super) struct Request {
    pub(super) owner: Owner,
    /// The index of its connection.
    pub(super) link: u16,
    pub(super) stream: u16,
    /// How many of its steps have not ended.
    pub(super) steps: u32,
    /// Held to `u32::MAX`.
    pub(super) len: u32,
    pub(super) started: Started,
    /// Whether the journal has its start. A small put alone is left out, as small stripes are.
    pub(super) is_recorded: bool,
    pub(super) counter: Option<Counter>,
    pub(super) has_notification: bool,
    /// The index of the buffer with its notification, or with what it writes inline.
    pub(super) buffer: Option<u32>,
    /// The number of its notice, once that has left.
    pub(super) notice: Option<u64>,
    /// Once this is set, none of its steps is posted.
    pub(super) error: Option<Error>,
    /// Whether any of its stripes has started.
    pub(super) has_started: bool,
    /// How many stripes its cancel waits for, and since when by the transport's clock.
    pub(super) delaying_cancel: u32,
    pub(super) cancelled_at: Instant,
    /// Once it has finished, its queue's number for it, and the next that has finished.
    pub(super) ticket: u32,
    next: u32,
}

impl Links for Table<Request> {
    fn next(&mut self, index: u32) -> &mut u32 {
        &mut self[index].next
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Action {
    #[default]
    Put,
    /// A put of its request's own bytes.
    Inline,
    Get,
    Notice,
}

/// ```text
/// Queued ─> Unposted ─> Posted ─> Free
///              ^          │
///              ├──────────┤ to be read back, or failed before a fence that has been reported
///              └─ AwaitingFence
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Free,
    /// It waits in its stream as a whole segment, or is a notice that has not left.
    Queued,
    /// It is a stripe that waits for a rail.
    Unposted,
    Posted,
    /// It has failed, and may yet land. Only a fence makes it safe to do again.
    AwaitingFence,
    /// It only holds a further segment of a gathered write.
    Gathered,
}

/// A completion can be seen before its data is visible to a GPU, but a read through the same NIC cannot
/// pass that data.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ReadBack {
    #[default]
    Needless,
    AfterData,
    /// The data has landed, and the step's operation is now that read.
    Due,
    /// A get's data has landed through a NIC that no longer reaches itself. It waits, as a flush does there.
    Skipped,
}

/// A segment of a transfer, a stripe of one, or its notice.
#[derive_where(Default)]
pub(super) struct Step<P: Platform> {
    pub(super) request: u32,
    pub(super) action: Action,
    pub(super) stage: Stage,
    pub(super) read_back: ReadBack,
    /// The local bytes of a put or a get, until their region is withdrawn.
    pub(super) span: Option<Span<P>>,
    pub(super) len: u32,
    pub(super) remote: Location,
    /// The step with the next segment, if this write is gathered.
    pub(super) next_segment: Option<u32>,
    /// The peer's region. An exported buffer is in none.
    pub(super) region: Option<RegionId>,
    /// Whether that was withdrawn while this step could still reach it.
    pub(super) delays_release: bool,
    /// Whether its transfer was cancelled while it could.
    pub(super) delays_cancel: bool,
    /// Which of its stream's held notices is the first to wait for this stripe, or which this notice is.
    pub(super) batch: u32,
    /// How many stripes without a number this notice waits for.
    pub(super) awaited: u32,
    pub(super) number: Option<u64>,
    pub(super) rail: u8,
    /// The epoch of the RMA target that it was last posted to.
    pub(super) epoch: u32,
    next: u32,
}

impl<P: Platform> Step<P> {
    /// Whether it is a stripe that can touch the target's memory without being posted again.
    pub(super) fn may_reach_target(&self) -> bool {
        self.action != Action::Notice && matches!(self.stage, Stage::Posted | Stage::AwaitingFence)
    }
}

impl<P: Platform> Links for Table<Step<P>> {
    fn next(&mut self, index: u32) -> &mut u32 {
        &mut self[index].next
    }
}
