//! Every timeout and interval of an engine.
//!
//! Those that judge a peer run on the transport's clock, which all but stops while this process is
//! paused. Waiting for a peer that is known to be there has no timeout.

use core::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

// Ticks

/// How often an engine looks for overdue work.
pub(crate) const TICK: Duration = ms(50);
/// The most that one tick adds to the transport's clock.
pub(crate) const TICK_MAX: Duration = ms(200);
/// After this many ticks, a transmit in flight or a refused post is overdue.
pub(crate) const TICKS_OVERDUE: u8 = 5;
/// After this many ticks, a probe is not merely behind a queue.
pub(crate) const TICKS_PROBE_HANGS: u8 = 20;
/// How often upkeep calls [`Rail::check`](crate::rail::Rail::check).
pub(crate) const RAIL_CHECK: Duration = ms(500);
/// How long other threads stay off the engine's lock after a data call, at least and at most.
pub(crate) const QUIET_MIN: Duration = Duration::from_micros(2);
pub(crate) const QUIET_MAX: Duration = ms(1);
/// A poll of all rails that takes this long has moved bytes, even if it found no completion.
pub(crate) const LONG_POLL: Duration = Duration::from_micros(150);
/// How long one call goes on serving peers' writes and reads, where the CPU does the NIC's work.
pub(crate) const SERVING_MAX: Duration = ms(2);

// Probing a peer

/// How long probes have to be answered before they are counted and sent again.
pub(crate) const PROBE_INTERVAL: Duration = ms(200);
/// How long a connection waits without progress before its peer is probed.
pub(crate) const PROBE_AFTER_WAITING: Duration = ms(2_000);
/// The pause between two rounds of probes: with a transmit overdue, with a rail disabled, and
/// with only a user waiting.
pub(crate) const RECHECK_OVERDUE: Duration = ms(300);
pub(crate) const RECHECK_DISABLED: Duration = ms(500);
pub(crate) const RECHECK_AWAITED: Duration = ms(4_000);
/// How long all rails are silent before the peer's host is probed.
pub(crate) const HOST_PROBE_AFTER: Duration = ms(1_000);
/// How long all rails may fail, and how long the host may be silent, before the peer is lost.
pub(crate) const ERRORS_MAX: Duration = ms(2_000);
pub(crate) const SILENCE_MAX: Duration = ms(20_000);
/// A link's target sends its window at least this often, while its engine is in use.
pub(crate) const LINK_KEEPALIVE: Duration = ms(60_000);
/// How long a rail counts as congested after an overdue transmit has completed on it.
pub(crate) const CONGESTED_FOR: Duration = ms(400);

// Failover

/// A rail's second failure disables it for this long, and each further one for twice as long.
pub(crate) const BACKOFF_MIN: Duration = ms(1_000);
/// A rail's earlier failures are forgotten once it has worked for this long.
pub(crate) const FAILURES_KEPT: Duration = ms(60_000);
/// Fences that one sender asks for count as one run if they are no further apart than this.
pub(crate) const FENCE_RUN_GAP: Duration = ms(10_000);
/// How often a rail that has no RMA target tries to open one.
pub(crate) const RMA_TARGET_RETRY: Duration = ms(2_000);
/// What a flush waits in place of a read on a dead NIC: far longer than PCIe holds a write.
pub(crate) const FLUSH_WITHOUT_READ: Duration = ms(1);

// Opening and closing

/// How long a connect tries to deliver its `Reject`.
pub(crate) const REJECT: Duration = ms(2_000);
/// How long a connection tries to post its `Close`.
pub(crate) const CLOSE: Duration = ms(5_000);
/// How long the last data may take to arrive after the peer's `Close`.
pub(crate) const DRAIN: Duration = ms(10_000);
/// How long a failed message waits for a `Close` that would explain it.
pub(crate) const CLOSE_AFTER_ERROR: Duration = ms(250);
/// How long a closing engine waits for the advertisements that a peer's eager sends need, and for
/// the confirmation of sends that were done without one.
pub(crate) const LINGER_FOR_PEERS: Duration = ms(10_000);
/// After this many ticks it no longer waits for such a confirmation.
pub(crate) const TICKS_BARRIER_HANGS: u8 = 20;
/// How long it then gives its other messages on each rail in turn.
pub(crate) const LINGER_PER_RAIL: Duration = ms(25);

// Aborts

/// How long an abort waits for posted transmits before it cancels them.
pub(crate) const ABORT_GRACE: Duration = ms(250);
/// How long a withdrawal, a cancel or a link's failure waits, on rails where the only other way is to close
/// the engine.
pub(crate) const GRACE_WITHOUT_FENCE: Duration = ms(2_000);
/// Aborts that are this close together share one grace.
pub(crate) const ABORT_RUN_GAP: Duration = ms(1_000);
/// The pause in a run of aborts after which senders are told of its fence. The second applies
/// where the engine's other connections are likely to be aborted too.
pub(crate) const REROUTE_AFTER: Duration = ms(10);
pub(crate) const REROUTE_AFTER_IN_JOINT_ABORT: Duration = ms(500);
/// How often the `Close` messages of a communicator's abort are sent.
pub(crate) const CLOSE_BATCH: Duration = ms(200);

// Others

/// A pool that cannot grow can deadlock its engine, so after this long the engine is closed.
pub(crate) const POOL_GROWTH: Duration = ms(30_000);
/// A refused send that has not been offered again for this long is no longer reported as a stall.
pub(crate) const SEND_ABANDONED: Duration = ms(2_000);
