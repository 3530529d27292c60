//! Decides when a rail is dead and when a peer is lost, from errors and probes. It posts nothing.
//!
//! A rail that fails is *disabled* until a probe gets through. A *round* probes all rails to one peer
//! at once, and repeats at each [`PROBE_INTERVAL`] until it has a [`Verdict`]. A rail is *dead* once
//! it has missed several probes while another rail answered. The peer is *lost* when no rail answers
//! and its host shows no sign of life. So a peer that is only paused is waited for, however long.

use core::mem;
use core::time::Duration;

use crate::base::timeouts::*;
use crate::base::{HostName, RailSet};
use crate::rail::{Liveness, MAX_RAILS, Post, RailError};
use crate::stats::Event;
use crate::time::Instant;

/// The penalty for a missed probe. It is far less on a rail that is congested or has no token for it.
const MISS: u16 = 10;
const MISS_WHILE_CONGESTED: u16 = 1;

/// The penalty at which a rail is dead. Without failover the peer is then lost, so the bar is higher.
const PENALTY_MAX: u16 = 3 * MISS;
const PENALTY_MAX_WITHOUT_FAILOVER: u16 = 50 * MISS;

const BACKOFF_DOUBLINGS_MAX: u8 = 6;

/// Why a peer may need probing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeReason {
    /// A transmit to it is overdue, or keeps being refused.
    Overdue,
    /// A user has been waiting for it for a while.
    Awaited,
    /// There is a connection to it.
    Idle,
}

/// What a round has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Pending,
    /// The peer is there, and the `dead` rails, if any, do not reach it.
    Reachable {
        dead: RailSet,
    },
    /// No rail reaches the peer, or without failover one does not. The health is then as new.
    Lost {
        rail: Option<usize>,
        cause: Option<RailError>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Probe {
    #[default]
    Unwanted,
    Due,
    InFlight,
    Answered,
    Failed,
}

/// One rail to one peer.
#[derive(Clone, Copy, Debug, Default)]
struct RailHealth {
    probe: Probe,
    /// For the probes of this round that it missed while another rail answered.
    penalty: u16,
    /// Whether its probe is due, and found no token or packet.
    is_starved: bool,
    /// Whether a probe by write has failed in this round. A message must confirm that, since a
    /// write also fails at a peer that has only removed our address.
    write_failed: bool,
    /// Whether the last probe by message that ended in this round failed.
    is_failing: bool,
    /// Its recent failures, and whether the present one is among them.
    failures: u8,
    is_counted: bool,
    /// Whether one of those failures has been reported, and whether its recovery has yet to be.
    was_reported: bool,
    is_reported_down: bool,
    /// While it is disabled, when it may be enabled. Otherwise, when it was.
    enabled_at: Instant,
    cause: Option<RailError>,
}

#[derive(Clone, Copy, Debug)]
struct Round {
    began_at: Instant,
    reviewed_at: Instant,
    /// When a rail or the peer's host last answered.
    heard_at: Instant,
    /// The silence without errors that followed, up to [`HOST_PROBE_AFTER`]. It may have been a pause, and so
    /// does not count towards [`ERRORS_MAX`].
    unjudged: Duration,
    /// Whether the host was the last to answer, so that the peer's process may be paused.
    may_be_paused: bool,
    /// Whether its probes go by a route that has the peer's probe target.
    has_probe_target: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    rails: [RailHealth; MAX_RAILS],
    all: RailSet,
    fails_over: bool,
    /// Always empty without failover.
    disabled: RailSet,
    /// The disabled rails that a round found dead. What is in flight there is given up.
    dead: RailSet,
    round: Option<Round>,
    round_ended_at: Instant,
}

impl Health {
    pub(super) fn new(all: RailSet, fails_over: bool) -> Self {
        Self {
            all,
            fails_over,
            ..Self::default()
        }
    }

    pub(super) fn disabled(&self) -> RailSet {
        self.disabled
    }

    pub(crate) fn is_dead(&self, rail: usize) -> bool {
        self.dead.contains(rail)
    }

    fn rails_where(&self, test: impl Fn(&RailHealth) -> bool) -> RailSet {
        self.all.filter(|rail| test(&self.rails[rail]))
    }

    fn rails_with(&self, probe: Probe) -> RailSet {
        self.rails_where(|rail| rail.probe == probe)
    }

    pub(crate) fn note_error(&mut self, rail: usize, cause: RailError) {
        self.rails[rail].cause = Some(cause);
    }

    /// Takes `rail` out of use until a probe gets through, and returns whether it was in use.
    pub(crate) fn disable(&mut self, rail: usize, now: Instant) -> bool {
        let health = &mut self.rails[rail];
        if self.disabled.contains(rail) {
            return false;
        }
        if now.since(health.enabled_at) >= FAILURES_KEPT {
            (health.failures, health.was_reported) = (0, false);
        }
        health.enabled_at = now;
        self.disabled.insert(rail);
        if self.round.is_some() {
            self.probe_again(RailSet::only(rail));
        }
        true
    }

    /// Counts the present failure of a disabled rail towards its back-off. Returns false if it had
    /// been counted. A failed write is not counted, since the peer's fence may have caused it.
    pub(crate) fn count_failure(&mut self, rail: usize, now: Instant) -> bool {
        let health = &mut self.rails[rail];
        if mem::replace(&mut health.is_counted, true) {
            return false;
        }
        if let Some(doublings) = health.failures.checked_sub(1) {
            health.enabled_at = now.plus(BACKOFF_MIN * (1 << doublings.min(BACKOFF_DOUBLINGS_MAX)));
        }
        health.failures = health.failures.saturating_add(1);
        true
    }

    fn enable(&mut self, rail: usize, now: Instant) {
        if self.disabled.contains(rail) {
            let health = &mut self.rails[rail];
            (health.enabled_at, health.is_counted, health.cause) = (now, false, None);
            self.disabled.remove(rail);
            self.dead.remove(rail);
        }
    }

    pub(crate) fn wants_round(&self, reason: ProbeReason, now: Instant) -> bool {
        let down = || self.disabled | self.rails_where(|rail| rail.is_reported_down);
        let pause = match reason {
            ProbeReason::Overdue => RECHECK_OVERDUE,
            _ if !down().is_empty() => RECHECK_DISABLED,
            ProbeReason::Awaited => RECHECK_AWAITED,
            ProbeReason::Idle => return false,
        };
        self.round.is_none() && now.since(self.round_ended_at) >= pause
    }

    /// Starts a round, and returns false if one was under way.
    pub(crate) fn begin_round(&mut self, now: Instant, has_probe_target: bool) -> bool {
        if self.round.is_some() {
            return false;
        }
        self.round = Some(Round {
            began_at: now,
            reviewed_at: now,
            heard_at: now,
            unjudged: Duration::ZERO,
            may_be_paused: false,
            has_probe_target,
        });
        for rail in &mut self.rails {
            (rail.penalty, rail.write_failed, rail.is_failing) = (0, false, false);
        }
        self.probe_again(self.all);
        true
    }

    /// Whether a round has outlasted its first probes. Until then a review probes no host, and loses no peer.
    pub(crate) fn has_long_round(&self, now: Instant) -> bool {
        self.round
            .is_some_and(|round| now.since(round.began_at) >= PROBE_INTERVAL)
    }

    /// Returns whether a round is under way without the probe target, and notes that it now has it.
    pub(crate) fn offer_probe_target(&mut self) -> bool {
        let round = self.round.as_mut();
        round.is_some_and(|round| !mem::replace(&mut round.has_probe_target, true))
    }

    /// A rail has at most one probe in flight, however many rounds that probe outlasts.
    fn probe_again(&mut self, rails: RailSet) {
        for rail in (rails - self.rails_with(Probe::InFlight)).iter() {
            self.rails[rail].probe = Probe::Due;
        }
    }

    /// Offers `post` each rail whose probe is due, and whether that may be a write. `None` from it
    /// means that there was no token or packet.
    pub(crate) fn post_probes(&mut self, mut post: impl FnMut(usize, bool) -> Option<Post>) {
        for rail in self.rails_with(Probe::Due).iter() {
            let health = &mut self.rails[rail];
            let outcome = post(rail, !health.write_failed);
            health.is_starved = outcome.is_none();
            if outcome == Some(Post::Accepted) {
                health.probe = Probe::InFlight;
            }
        }
    }

    pub(crate) fn on_probe_answered(&mut self, rail: usize, now: Instant) {
        let health = &mut self.rails[rail];
        (health.probe, health.is_failing) = (Probe::Answered, false);
        if now >= health.enabled_at || self.disabled == self.all {
            self.enable(rail, now);
        }
    }

    pub(crate) fn on_probe_failed(&mut self, rail: usize, was_write: bool, cause: RailError) {
        let health = &mut self.rails[rail];
        health.cause = Some(cause);
        health.write_failed |= was_write;
        health.is_failing |= !was_write;
        health.probe = if was_write { Probe::Due } else { Probe::Failed };
    }

    pub(crate) fn on_probe_cancelled(&mut self, rail: usize) {
        self.rails[rail].probe = Probe::Due;
    }

    /// Judges the round, if its probes have had their time or have all ended alike.
    ///
    /// Unless the peer `was_reached` before, a rail that takes no probe counts as silent.
    /// `probe_host` tests the peer's host on one rail, and is told whether that rail was offered a
    /// probe by write.
    pub(crate) fn review(
        &mut self,
        now: Instant,
        was_reached: bool,
        congested: RailSet,
        probe_host: impl FnMut(usize, bool) -> Liveness,
    ) -> Verdict {
        let answered = self.rails_with(Probe::Answered);
        let is_settled = answered == self.all || self.rails_with(Probe::Failed) == self.all;
        let is_due = |round: &Round| is_settled || now.since(round.reviewed_at) >= PROBE_INTERVAL;
        let Some(mut round) = self.round.filter(is_due) else {
            return Verdict::Pending;
        };
        round.reviewed_at = now;
        let verdict = if answered.is_empty() {
            self.judge_peer(&mut round, was_reached, probe_host)
        } else {
            (round.heard_at, round.unjudged, round.may_be_paused) = (now, Duration::ZERO, false);
            self.penalize(congested, probe_host);
            self.judge_rails(answered, now)
        };
        match verdict {
            Verdict::Pending => {
                self.round = Some(round);
                self.probe_again(self.all);
            }
            Verdict::Reachable { .. } => (self.round, self.round_ended_at) = (None, now),
            Verdict::Lost { .. } => *self = Self::new(self.all, self.fails_over),
        }
        verdict
    }

    /// Penalizes each rail that has not answered, while another has.
    fn penalize(
        &mut self,
        congested: RailSet,
        mut probe_host: impl FnMut(usize, bool) -> Liveness,
    ) {
        for (rail, health) in self.all.iter().zip(&mut self.rails) {
            // A paused peer may have receives left on some rails only. With failover that costs a
            // rail. Without, it must not cost the peer.
            let mut may_be_paused = || {
                let liveness = probe_host(rail, !health.is_starved && !health.write_failed);
                matches!(liveness, Liveness::Answers | Liveness::Unknown)
            };
            let is_congested =
                !health.is_failing && (health.is_starved || congested.contains(rail));
            health.penalty = match health.probe {
                Probe::Answered => 0,
                _ if !self.fails_over && !health.is_failing && may_be_paused() => 0,
                _ if is_congested => health.penalty.saturating_add(MISS_WHILE_CONGESTED),
                _ => health.penalty.saturating_add(MISS),
            };
        }
    }

    /// Declares rails dead, once every rail has either `answered` or reached the highest penalty.
    fn judge_rails(&mut self, answered: RailSet, now: Instant) -> Verdict {
        let penalty_max = match self.fails_over {
            true => PENALTY_MAX,
            false => PENALTY_MAX_WITHOUT_FAILOVER,
        };
        let dead = self.rails_where(|rail| rail.penalty >= penalty_max);
        if answered | dead != self.all {
            return Verdict::Pending;
        }
        if !self.fails_over && !dead.is_empty() {
            return self.lost(dead, dead.iter().next());
        }
        for rail in dead.iter() {
            self.disable(rail, now);
        }
        self.dead = self.dead | dead;
        if self.disabled == self.all {
            answered.iter().for_each(|rail| self.enable(rail, now));
        }
        Verdict::Reachable { dead }
    }

    /// Decides, when no rail has answered, whether the peer is lost.
    fn judge_peer(
        &self,
        round: &mut Round,
        was_reached: bool,
        mut probe_host: impl FnMut(usize, bool) -> Liveness,
    ) -> Verdict {
        let silence = round.reviewed_at.since(round.heard_at);
        let (mut gone, mut may_be_paused) = (RailSet::NONE, false);
        for (rail, health) in self.all.iter().zip(&self.rails) {
            let is_in_flight = health.probe == Probe::InFlight;
            // A rail that has failed proves nothing while its next probe hangs: the peer may be paused.
            if health.is_failing && !is_in_flight {
                gone.insert(rail);
            } else if silence >= HOST_PROBE_AFTER || round.may_be_paused {
                let was_offered =
                    (!health.is_starved || self.is_dead(rail)) && !health.write_failed;
                match probe_host(rail, was_offered) {
                    Liveness::Gone => gone.insert(rail),
                    Liveness::Silent => {}
                    Liveness::Answers => may_be_paused = true,
                    Liveness::Unknown => {
                        let has_failed =
                            health.is_failing || (health.write_failed && !health.is_starved);
                        let could_wait = was_reached || health.is_starved || is_in_flight;
                        may_be_paused |= could_wait && !self.is_dead(rail) && !has_failed;
                    }
                }
            }
        }
        if !round.may_be_paused && self.rails_where(|it| it.is_failing).is_empty() {
            round.unjudged = silence.min(HOST_PROBE_AFTER);
        }
        let silence_max = match gone == self.all {
            true => round.unjudged + ERRORS_MAX,
            false => SILENCE_MAX,
        };
        if may_be_paused {
            (round.heard_at, round.may_be_paused) = (round.reviewed_at, true);
            round.unjudged = Duration::ZERO;
        } else if silence >= silence_max {
            return self.lost(self.all, None);
        }
        Verdict::Pending
    }

    /// Names the first of `rails` that has reported an error, or else `silent`.
    fn lost(&self, rails: RailSet, silent: Option<usize>) -> Verdict {
        let rail = rails.iter().find(|&rail| self.rails[rail].cause.is_some());
        Verdict::Lost {
            rail: rail.or(silent),
            cause: rail.and_then(|rail| self.rails[rail].cause),
        }
    }

    /// The next change that the operator has not heard of. A rail is down if it is dead, or has
    /// failed twice. A peer's report is not enough, since our own probes may still get through.
    pub(crate) fn next_change(&mut self, host: HostName) -> Option<Event> {
        for (rail, health) in self.all.iter().zip(&mut self.rails) {
            let has_failed_twice = health.failures > 1 && health.cause.is_some();
            if !self.disabled.contains(rail) {
                if mem::take(&mut health.is_reported_down) {
                    return Some(Event::RailUp { rail, host });
                }
            } else if (self.dead.contains(rail) || has_failed_twice) && !health.was_reported {
                (health.was_reported, health.is_reported_down) = (true, true);
                let cause = health.cause;
                return Some(Event::RailDown { rail, host, cause });
            }
        }
        None
    }
}
