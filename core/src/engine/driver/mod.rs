//! The loop that moves an engine on: commands, pending posts, polls and ticks.

mod abort;
mod calls;
mod dispatch;
mod fence;
mod one_sided;

use core::mem;
use core::time::Duration;

use super::abort_run::AbortRun;
use super::connection::Connection;
use super::connections::Connections;
use super::failover::Failover;
use super::mailbox::{Command, Job, Mailbox};
use super::protocols::Protocols;
use super::scan::Scan;
use super::waiter::Waiter;
use crate::base::timeouts::{LONG_POLL, SERVING_MAX, TICK, TICK_MAX};
use crate::base::{ConnectionId, Error, RailSet, Result};
use crate::mr::decode;
use crate::options::Options;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::{rma, write};
use crate::rail::{Completion, MAX_RAILS};
use crate::stats::Event;
use crate::sync::{Arc, Ordering};
use crate::time::Instant;
use crate::transport::Transport;
use crate::wire::{Message, Routing};

/// How many completions one poll reads.
const BATCH: usize = 16;

/// One data call's poll in this many also reads a rail on which nothing is expected.
const POLLS_PER_QUIET_RAIL: usize = 8;
/// A poll that takes this many times as long as the quickest has probably moved bytes.
const SLOW_POLL_FACTOR: u32 = 4;

/// One of a queue's polls reads up to this many batches from a rail. Its caller starts a transfer on each of its
/// streams between two, and tests all that is in flight.
const BATCHES_PER_QUEUE_POLL: usize = 16;
/// While some rails stay busy, one of its polls in this many reads the others too.
const QUEUE_POLLS_PER_QUIET_RAILS: usize = 16;
/// While data calls come at a high rate, only one poll in this many runs commands. So a thread that
/// connects without pause gets little of their time.
const BUSY_POLLS_PER_COMMANDS: usize = 64;

/// The most pending connections that one data call serves.
const PENDING_PER_POLL: usize = 4;

pub(crate) struct Driver<P: Platform> {
    conns: Connections<P>,
    /// The last poll's completions.
    batch: [Completion; BATCH],
    failover: Failover<P>,
    aborts: AbortRun,
    scan: Scan,
    stall_after: Option<Duration>,
    /// How many times data calls have polled.
    polls: usize,
    /// How many records the journal had when that was last looked at.
    records: usize,
    /// The least time that a poll of all rails has taken, as when it finds nothing.
    quickest_poll: Duration,
    /// The rails that had completions at a queue's last poll.
    busy_rails: RailSet,
    ticked_at: Instant,
    /// Whether a fence has failed halfway, so that some of the old RMA targets are still open.
    fence_failed: bool,
    /// Why the rails were closed, once they are.
    closed_by: Option<Error>,
}

impl<P: Platform> Driver<P> {
    pub(crate) fn new(
        transport: Transport<P>,
        pools: &write::Pools<P>,
        mailbox: Arc<Mailbox<P>>,
        options: &Options,
        random: u32,
    ) -> Result<Self> {
        let protocols = Protocols {
            write: write::Shared::new(pools, transport.limits(), options.stripe_bytes_min),
            rma: rma::Shared::new(random),
        };
        let mut driver = Self {
            ticked_at: transport.now(),
            batch: [Completion::Landed {
                immediate: 0,
                len: 0,
            }; BATCH],
            failover: Failover::new(&transport),
            conns: Connections::new(transport, protocols, mailbox),
            aborts: AbortRun::new(options.closes_together),
            scan: Scan::default(),
            stall_after: options.stall_after,
            polls: 0,
            records: 0,
            quickest_poll: Duration::MAX,
            busy_rails: RailSet::NONE,
            fence_failed: false,
            closed_by: None,
        };
        for rail in driver.conns.transport.rails().iter() {
            driver.conns.transport.post_receives(rail)?;
        }
        Ok(driver)
    }

    /// Makes progress for `waiter`, and for all who wait on the same rails. The cost does not grow with
    /// the number of connections.
    #[inline(always)]
    pub(crate) fn progress(&mut self, waiter: &mut Waiter) {
        // First, so that what was held back to be batched does not also wait for a poll.
        let has_more =
            (self.conns.mailbox.commands.is_ready() || self.has_pending()) && self.slow_path();
        self.polls = self.polls.wrapping_add(1);
        let mut others = self.conns.transport.transmitting();
        let Protocols { write, rma } = &self.conns.protocols;
        if write.expects_writes_on_all_rails() || rma.has_targets() {
            others = RailSet::first(MAX_RAILS);
        } else if self.polls.is_multiple_of(POLLS_PER_QUIET_RAIL) {
            others.insert(self.polls / POLLS_PER_QUIET_RAIL % MAX_RAILS);
        }
        others.remove(waiter.home());
        self.conns.transport.stats().begin_poll();
        self.poll_for_round(waiter.home(), has_more);
        waiter.is_poll_due(&self.conns.mailbox.reads);
        if !others.is_empty() {
            self.poll_each(others, has_more);
        }
    }

    /// As [`progress`](Self::progress), for a queue. Peers' puts come unannounced, so it reads every rail, unless
    /// those that were busy still are.
    #[inline(always)]
    pub(crate) fn progress_for_queue(&mut self) {
        if self.conns.mailbox.commands.is_ready() || self.has_pending() {
            self.slow_path();
        }
        self.polls = self.polls.wrapping_add(1);
        self.conns.transport.stats().begin_poll();
        let expected = mem::take(&mut self.busy_rails) | self.conns.transport.transmitting();
        let mut left = expected;
        while let Some(rail) = left.pop() {
            self.poll_until_empty(rail);
        }
        if self.busy_rails.is_empty()
            || self.polls.is_multiple_of(QUEUE_POLLS_PER_QUIET_RAILS)
            || self.conns.protocols.rma.take_has_early_notice()
        {
            self.poll_quiet(self.conns.transport.rails() - expected);
        }
    }

    #[inline(never)]
    fn poll_quiet(&mut self, mut rails: RailSet) {
        while let Some(rail) = rails.pop() {
            self.poll_until_empty(rail);
        }
    }

    #[inline(always)]
    fn poll_until_empty(&mut self, rail: usize) {
        let count = self.poll(rail);
        if count > 0 {
            self.busy_rails.insert(rail);
        }
        if count == BATCH {
            self.poll_more(rail);
        }
    }

    #[inline(never)]
    fn poll_more(&mut self, rail: usize) {
        _ = (1..BATCHES_PER_QUEUE_POLL).all(|_| self.poll(rail) == BATCH);
    }

    /// Polls those of `rails` that exist.
    #[inline(never)]
    fn poll_each(&mut self, rails: RailSet, has_more: bool) {
        for rail in (rails & self.conns.transport.rails()).iter() {
            self.poll_for_round(rail, has_more);
        }
    }

    /// Polls `rail`. That spares the round's other calls a poll, unless completions are left, or the
    /// engine `has_more` to post.
    #[inline(always)]
    fn poll_for_round(&mut self, rail: usize, has_more: bool) {
        if self.poll(rail) < BATCH && !has_more {
            self.conns.mailbox.reads.count(rail);
        }
    }

    /// As [`progress`](Self::progress), unless another call has just made it.
    #[cold]
    pub(crate) fn progress_if_due(&mut self, waiter: &mut Waiter) {
        if waiter.is_poll_due(&self.conns.mailbox.reads) {
            self.progress(waiter);
        }
    }

    /// Returns whether posts are still pending.
    #[cold]
    fn slow_path(&mut self) -> bool {
        if self.polls.is_multiple_of(BUSY_POLLS_PER_COMMANDS)
            || !self.conns.mailbox.is_busy.load(Ordering::Relaxed)
        {
            self.run_commands();
        }
        if self.has_pending() {
            self.post_pending(PENDING_PER_POLL);
        }
        self.has_pending()
    }

    /// Makes progress on every rail and connection. Returns whether anything happened or is still owed.
    pub(crate) fn progress_fully(&mut self) -> bool {
        let start = self.conns.transport.now();
        let mut was_active = self.catch_up();
        if !self.conns.transport.limits().is_offloaded && self.conns.protocols.rma.has_targets() {
            was_active |= self.serve_silent_operations();
        }
        let now = self.conns.transport.stats().read_clock();
        // Where the CPU does the NIC's work, a large transfer shows only in the time that polls take.
        if now.since(start) >= LONG_POLL && !self.conns.transport.limits().is_offloaded {
            self.conns.mailbox.note_activity();
        }
        self.reroute_senders_if_due(now);
        if now.since(self.ticked_at) >= TICK {
            self.tick();
        }
        self.post_pending(usize::MAX);
        self.note_new_records();
        was_active || self.has_pending() || self.conns.transport.is_transmitting()
    }

    /// `tcp` serves one write or read per socket in a poll, and reports it only if it has an immediate. So this
    /// polls on while polls take far longer than the quickest has. Returns whether any had a completion.
    fn serve_silent_operations(&mut self) -> bool {
        let (start, mut was_active) = (self.conns.transport.now(), false);
        let mut before = start;
        loop {
            was_active |= self.drain_all();
            let now = self.conns.transport.now();
            let took = now.since(mem::replace(&mut before, now));
            self.quickest_poll = self.quickest_poll.min(took);
            if took <= self.quickest_poll * SLOW_POLL_FACTOR || now.since(start) >= SERVING_MAX {
                return was_active;
            }
        }
    }

    /// Whether peers may start one-sided operations at any time, which may need our polls.
    pub(crate) fn is_target(&self) -> bool {
        self.conns.protocols.write.has_exports() || self.conns.protocols.rma.has_targets()
    }

    /// A request can end without a completion, as by a timeout. The journal has a record of that.
    fn note_new_records(&mut self) {
        let records = self.conns.transport.stats().records();
        if mem::replace(&mut self.records, records) != records {
            self.conns.mailbox.note_activity();
        }
    }

    /// Takes in the commands and completions that have come, and returns whether there were any.
    fn catch_up(&mut self) -> bool {
        let was_active = self.run_commands() | self.drain_all();
        self.conns.transport.release_routes();
        was_active
    }

    /// Returns whether any rail had a completion.
    fn drain_all(&mut self) -> bool {
        let rails = self.conns.transport.rails().iter();
        rails.map(|rail| self.drain(rail)).sum::<usize>() > 0
    }

    /// Polls `rail` until it has nothing, or as often as its queue is deep. Returns how many polls
    /// found something.
    fn drain(&mut self, rail: usize) -> usize {
        let depth = self.conns.queue(rail).depth();
        let found_any = |_: &usize| {
            self.conns.transport.stats().begin_poll();
            self.poll(rail) > 0
        };
        (0..depth).take_while(found_any).count()
    }

    fn has_pending(&self) -> bool {
        let connections = self.conns.transport.pending.len();
        self.conns.unposted_jobs() | connections | self.failover.retransmits.len() != 0
    }

    fn post_pending(&mut self, count_max: usize) {
        self.conns.post_jobs();
        self.failover.retransmits.post(&mut self.conns, count_max);
        self.conns.post_pending(count_max);
        if self.conns.protocols.rma.wants_fence() && self.conns.transport.limits().can_fence {
            self.failover.request_full_fence(&self.conns);
        }
    }

    /// Runs the commands that have come, and returns whether there were any.
    fn run_commands(&mut self) -> bool {
        let any = self.conns.mailbox.commands.is_ready();
        while any && let Some(command) = self.conns.mailbox.commands.try_pop() {
            self.run(command);
        }
        any
    }

    fn run(&mut self, command: Command<P>) {
        match command {
            Command::Tick => return self.tick(),
            Command::Install(connection, peers) => self.install(connection, peers),
            Command::Routing(packet, route) => {
                if let Some((to, Message::Routing(routing, _))) = decode::<P>(&packet) {
                    self.on_routing(ConnectionId(to), routing, route);
                }
                self.conns.transport.recycle(packet);
            }
            Command::Confirm(id) => {
                self.conns.with(id, |_, cx| cx.conn.confirm());
                self.conns.mark_pending(id.index());
            }
            Command::Close { id, in_abort } => self.close(id, in_abort),
        }
        self.scan.wake();
        self.conns.mailbox.note_activity();
    }

    /// Takes a new connection. The engine has so many `peers`, that one's included.
    pub(crate) fn install(&mut self, connection: Connection<P>, peers: usize) {
        let id = connection.conn().id();
        self.conns.transport.expect_peers(peers);
        self.conns.install(connection);
        if let Some(error) = self.closed_by {
            self.conns.fail(id, |_| error);
        }
    }

    fn on_routing(&mut self, id: ConnectionId, routing: &Routing, route: Result<SharedRoute<P>>) {
        self.conns.try_with(id, |role, cx| match route.clone() {
            _ if !cx.conn.takes_routing() => Ok(()),
            Ok(route) => role.on_routing(cx, routing, route),
            // The listener's address still serves to tell the receiver that we have failed.
            Err(error) => {
                cx.conn.note_receiver(routing);
                Err(error)
            }
        });
        self.conns.mark_pending(id.index());
        Failover::abandon_fenced_writes(&mut self.conns, id);
        if let (Ok(route), None) = (route, self.conns.get(id).and_then(|it| it.remote_id())) {
            // The receiver waits for this sender, which is gone. If too many jobs wait, it is not told.
            let receiver = ConnectionId(routing.from.get());
            self.conns.hand_over(Job::Refuse(receiver, route));
        }
    }

    /// Moves the transport's clock on, and does all that is timed by it.
    #[cold]
    fn tick(&mut self) {
        let now = self.conns.transport.stats().read_clock();
        let elapsed = now.since(self.ticked_at);
        // Ticks that waited in the mailbox count as one.
        if elapsed < TICK / 2 {
            return;
        }
        if self.closed_by.is_none() {
            self.ticked_at = now;
            self.conns.transport.advance_clock(elapsed.min(TICK_MAX));
            // An answer that nobody has read is not silence.
            self.drain_all();
            self.conns.transport.release_routes();
            self.reroute_senders_if_due(now);
            self.conns.release_closes_if_due(now);
            for rail in self.conns.transport.take_slow_rails().iter() {
                self.conns.report(Event::RailSlow { rail });
            }
            self.look_for_trouble();
            self.conns.transport.stats().time_next_requests();
            self.note_new_records();
        }
        self.publish_snapshot();
    }

    fn look_for_trouble(&mut self) {
        if self.failover.tick(&mut self.conns) {
            self.scan.wake();
        }
        let records = self.conns.transport.stats().records();
        let is_idle = self.scan.tick(self.polls, records);
        if !is_idle && self.failover.scan_connections(&mut self.conns) {
            self.scan.wake();
        }
        self.review_rounds(false);
        if !is_idle {
            self.scan.advance(&mut self.conns, self.stall_after);
        }
    }

    /// Moves on the rounds of probes that a tick had to leave, which may block.
    pub(crate) fn review_probes(&mut self) {
        if self.failover.take_review() {
            self.review_rounds(true);
        }
    }

    fn review_rounds(&mut self, may_block: bool) {
        if self.closed_by.is_none()
            && let Err(error) = self.failover.review_rounds(&mut self.conns, may_block)
        {
            self.close_rails(error);
        }
    }

    /// Copies the engine's figures to where other threads read them. Returns false while one is reading.
    pub(crate) fn publish_snapshot(&mut self) -> bool {
        self.conns.publish_snapshot(self.scan.counts())
    }
}
