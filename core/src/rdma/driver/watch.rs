//! Keeps time, and finds the peers that something is waiting for, to be [probed](super::rounds).

use alloc::vec::Vec;
use core::time::Duration;

use super::repairs::Repair;
use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::rdma::connection::Role;
use crate::rdma::health::Need;
use crate::rdma::lane::{Kind, Lane, Target};
use crate::rdma::route::Route;
use crate::rdma::wire::ConnectionId;
use crate::rdma::{Event, MAX_CONNECTIONS, bits};
use crate::sync::FallibleArc;
use crate::time::Instant;

/// How often the driver looks around.
pub(in crate::rdma) const TICK: Duration = Duration::from_millis(50);

/// The most that one tick counts for. Time in which this process was paused is nobody's silence.
const TICK_MAX: Duration = Duration::from_millis(200);

/// After this many ticks, a transmit or a refusal is overdue.
const TICKS_OVERDUE: u8 = 5;

/// Every connection is looked at within this many ticks.
const TICKS_PER_SCAN: usize = 16;

const BUSY_FOR: Duration = Duration::from_millis(400);

/// How often a rail whose landing endpoint is missing tries for a new one.
const NEW_LANDINGS_EVERY: Duration = Duration::from_secs(2);

/// A peer that is being probed, by way of one connection's route.
pub(super) type Patient<P> = (FallibleArc<Route<P>>, ConnectionId);

pub(super) struct Watch<P: Platform> {
    ticked_at: Instant,
    /// By the driver's clock.
    new_landings_at: Instant,
    /// Until when each rail counts as busy, since an overdue transmit has ended there.
    pub(super) busy_until: [Instant; MAX_RAILS],
    /// The rails with a probe in flight to themselves, of any round.
    pub(super) self_silent: u8,
    /// Those whose last probe to themselves that ended, failed.
    pub(super) self_failing: u8,
    next_to_scan: usize,
    /// Each has a round under way. It has capacity for all from the start.
    pub(super) patients: Vec<Patient<P>>,
}

impl<P: Platform> Watch<P> {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            ticked_at: now,
            new_landings_at: Instant(0),
            busy_until: Default::default(),
            self_silent: 0,
            self_failing: 0,
            next_to_scan: 0,
            patients: Vec::with_capacity(MAX_CONNECTIONS as usize + 1),
        }
    }
}

impl<P: Platform> Driver<P> {
    pub(super) fn tick_if_due(&mut self) {
        let now = self.io.observer.read_clock();
        self.reroute_senders_if_due(now);
        if now.since(self.watch.ticked_at) >= TICK {
            self.tick();
        }
    }

    #[cold]
    pub(super) fn tick(&mut self) {
        let now = self.io.observer.read_clock();
        let elapsed = now.since(self.watch.ticked_at);
        // Ticks that waited in the mailbox count as one.
        if elapsed < TICK / 2 {
            return;
        }
        if self.closed_by.is_some() {
            self.post_bulletin();
            return;
        }
        (self.watch.ticked_at, self.io.clock) = (now, self.io.clock.plus(elapsed.min(TICK_MAX)));
        // An answer that nobody has read is not silence.
        (0..self.io.lanes.len()).for_each(|rail| _ = self.drain(rail));
        self.reroute_senders_if_due(now);
        self.release_closes_if_due(now);
        self.look_at_rails();
        self.look_at_probes();
        self.look_at_transmits();
        self.look_at_refusals();
        if !(self.watch.patients.is_empty() && self.outbox.is_empty()) {
            self.calm.disturb();
        }
        let is_calm = (self.calm).holds((self.rounds, self.io.observer.ring.count()));
        if !is_calm {
            self.look_at_connections();
        }
        self.examine_patients(false);
        if !is_calm {
            self.take_census();
        }
        self.post_bulletin();
        self.io.observer.time_next_requests();
    }

    fn look_at_rails(&mut self) {
        for rail in bits(self.io.scheduler.take_slow_rails()) {
            drop((self.mailbox.jobs).push(Job::Report(Event::RailSlow { rail })));
        }
        if self.io.clock.since(self.watch.new_landings_at) >= NEW_LANDINGS_EVERY {
            self.watch.new_landings_at = self.io.clock;
            for rail in 0..self.io.lanes.len() {
                if self.io.lanes[rail].is_sealed() {
                    self.want(Repair::Fence, rail);
                }
            }
        }
    }

    fn look_at_probes(&mut self) {
        self.watch.self_silent = 0;
        for (rail, lane) in self.io.lanes.iter_mut().enumerate() {
            lane.age_probes();
            self.watch.self_silent |=
                u8::from(lane.is_probing(&self.io.loopback.neighbour)) << rail;
        }
    }

    fn look_at_transmits(&mut self) {
        for rail in 0..self.io.lanes.len() {
            if self.io.lanes[rail].take_longest_wait() >= TICKS_OVERDUE {
                self.watch.busy_until[rail] = self.io.clock.plus(BUSY_FOR);
            }
            for token in self.io.lanes[rail].transmit_tokens() {
                self.rescue(rail, token);
                let Some((purpose, route)) = self.io.lanes[rail].awaited(token) else {
                    continue;
                };
                let route = route.clone();
                let age = self.io.lanes[rail].age(token);
                if age >= TICKS_OVERDUE && route.neighbour.fails_over && self.has_arrived(purpose) {
                    // Its receiver may have exited, so no probe could show that this rail is at fault.
                    self.abandon(rail, token, None);
                    continue;
                }
                if age >= TICKS_OVERDUE {
                    // Under SENDRECV a send waits for the peer's user, so it is never late.
                    let is_tagged = purpose.kind == Kind::Carry
                        && self.io.lanes[rail].tagged_limits().receives > 0;
                    self.consider(
                        &route,
                        purpose.connection,
                        if is_tagged {
                            Need::Awaited
                        } else {
                            Need::Overdue
                        },
                    );
                }
            }
        }
    }

    fn look_at_refusals(&mut self) {
        for position in 0..self.outbox.len() {
            let parcel = &mut self.outbox[position];
            if core::mem::replace(&mut parcel.has_waited, true) {
                let (route, id) = (parcel.route.clone(), parcel.purpose.connection);
                self.consider(&route, id, Need::Overdue);
            }
        }
        for position in 0..self.to_visit.len() {
            let Some(connection) = &mut self.connections[usize::from(self.to_visit[position])]
            else {
                continue;
            };
            connection.ticks_refused = connection.ticks_refused.saturating_add(1);
            if connection.ticks_refused >= TICKS_OVERDUE {
                let (route, id) = (connection.link.route.clone(), connection.link.id);
                let withholds_failure = connection.withholds_failure();
                if matches!(&connection.role, Role::Receiver(incoming) if incoming.awaits_loopback())
                {
                    self.consider(&self.io.loopback.clone(), id, Need::Overdue);
                }
                self.consider(&route, id, Need::Overdue);
                if withholds_failure {
                    let rails = self.io.rails_holding(Target::Connection(id));
                    bits(rails).for_each(|rail| self.want(Repair::Cancel, rail));
                }
            }
        }
    }

    fn look_at_connections(&mut self) {
        self.consider(&self.io.loopback.clone(), ConnectionId(0), Need::Idle);
        let count = self.connections.len();
        // At least one, as a rail may have a single probe.
        let spare = self
            .io
            .lanes
            .iter()
            .map(Lane::spare_probes)
            .fold(1, usize::max);
        let patients_max = self.watch.patients.len() + spare;
        for _ in 0..count.div_ceil(TICKS_PER_SCAN).max(count.min(64)) {
            // With very many peers, each simply gets its turn less often.
            if self.watch.patients.len() >= patients_max {
                break;
            }
            self.watch.next_to_scan = (self.watch.next_to_scan + 1) % count;
            if let Some(connection) = &mut self.connections[self.watch.next_to_scan]
                && let Some(need) = connection.need(self.io.clock)
            {
                if connection.is_connecting() || !connection.is_idle() {
                    self.calm.disturb();
                }
                let (route, id) = (connection.link.route.clone(), connection.link.id);
                self.consider(&route, id, need);
            }
        }
    }
}
