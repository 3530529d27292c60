//! Which rails reach one peer, as far as errors and probes tell. It only decides, and posts nothing.
//!
//! Probes go in *rounds*, over all rails at once. Silence counts against a rail only while another
//! answers, and against the peer only where its host would have answered for it. So a peer that is
//! merely paused is waited for, however long.

use core::time::Duration;

use super::bits;
use crate::rail::{Liveness, MAX_RAILS, Post, RailError};
use crate::time::Instant;

/// How long probes are given before a round takes stock, and probes again.
const BEAT: Duration = Duration::from_millis(200);

/// What a beat counts for that a rail misses while another answers. It is far less if the rail is
/// busy: still working off a long queue, or with no token for the probe.
const MISS: u16 = 10;
const MISS_WHILE_BUSY: u16 = 1;

/// What a rail may miss. Without failover the peer is then lost, so more is asked.
const MISSES_MAX: u16 = 3 * MISS;
const MISSES_MAX_WITHOUT_FAILOVER: u16 = 50 * MISS;

/// How long all rails are silent before the peer's host is asked after.
const SOUND_AFTER: Duration = Duration::from_secs(1);

/// How long all rails may fail, and how long the host may be silent, before the peer is lost.
const FAILING_MAX: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(20);

/// A rail that has worked for this long is forgiven its earlier failures.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

/// A rail's second failure keeps it out of use for this long, and each one more for twice as long.
const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_DOUBLINGS_MAX: u8 = 6;

/// Why a peer may need probing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// A transmit to it is overdue, or keeps being refused.
    Overdue,
    /// A user has been waiting for it for a while.
    Awaited,
    /// There is a connection to it.
    Idle,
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
struct Path {
    probe: Probe,
    /// Beats of this round that it missed while another rail answered.
    misses: u16,
    /// Its probe is due, and could not even be offered to the rail.
    starved: bool,
    /// A write to the beacon has failed in this round. A message must confirm that, as it also
    /// fails at a peer that has only forgotten us.
    beacon_failed: bool,
    /// Its last probe of this round that ended, failed.
    failing: bool,
    /// Failures since it was last forgiven, and whether the present one is among them.
    strikes: u8,
    blamed: bool,
    /// Whether the operator has been told since then, and whether of its return.
    reported: bool,
    awaits_good_news: bool,
    /// While it is shunned, when it may be used again. Otherwise, since when it is.
    turning_point: Instant,
    cause: Option<RailError>,
}

#[derive(Clone, Copy, Debug)]
struct Round {
    began_at: Instant,
    beat_at: Instant,
    /// When there was last a reason to think that the peer is there.
    heard_at: Instant,
    /// Whether that was its host's answer, so that the peer may be paused.
    is_excused: bool,
    /// Whether its probes go by a route that has the peer's beacon.
    has_beacon: bool,
}

/// What a round has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Pending,
    /// The peer is there, and these rails do not reach it.
    Dead(u8),
    /// No rail does, or one that cannot be done without: a rail to blame, and what it reported. Its
    /// health is as new, for whoever connects next.
    Lost(Option<usize>, Option<RailError>),
}

/// The sets of rails here have a bit for each.
#[derive(Debug)]
pub(super) struct Health {
    paths: [Path; MAX_RAILS],
    all: u8,
    fails_over: bool,
    /// Not to be used. Always empty without failover.
    shunned: u8,
    /// Those of them that a round found dead, so that what is in flight there is given up.
    condemned: u8,
    round: Option<Round>,
    rested_at: Instant,
}

impl Health {
    pub(super) fn new(rails: usize, fails_over: bool) -> Self {
        Self {
            paths: Default::default(),
            all: (1 << rails) - 1,
            fails_over,
            shunned: 0,
            condemned: 0,
            round: None,
            rested_at: Instant(0),
        }
    }

    pub(super) fn shunned(&self) -> u8 {
        self.shunned
    }

    pub(super) fn is_condemned(&self, rail: usize) -> bool {
        self.condemned >> rail & 1 == 1
    }

    pub(super) fn wants_round(&self, need: Need, now: Instant) -> bool {
        let rest_ms = match need {
            Need::Overdue => 300,
            _ if self.shunned | self.such(|path| path.awaits_good_news) != 0 => 500,
            Need::Awaited => 4000,
            Need::Idle => return false,
        };
        self.round.is_none() && now.since(self.rested_at) >= Duration::from_millis(rest_ms)
    }

    /// Starts a round, and returns whether none was under way.
    pub(super) fn begin_round(&mut self, now: Instant, has_beacon: bool) -> bool {
        if self.round.is_some() {
            return false;
        }
        self.round = Some(Round {
            began_at: now,
            beat_at: now,
            heard_at: now,
            is_excused: false,
            has_beacon,
        });
        for path in &mut self.paths {
            (path.misses, path.beacon_failed, path.failing) = (0, false, false);
        }
        self.probe_again(self.all);
        true
    }

    /// Whether a round has outlasted its first beat. Until then a review sounds no host, and loses no peer.
    pub(super) fn has_long_round(&self, now: Instant) -> bool {
        (self.round).is_some_and(|round| now.since(round.began_at) >= BEAT)
    }

    /// Returns whether a round is under way without the beacon, and notes that it now has it.
    pub(super) fn offer_beacon(&mut self) -> bool {
        (self.round.as_mut()).is_some_and(|round| !core::mem::replace(&mut round.has_beacon, true))
    }

    /// A rail has one probe in flight at most, however many rounds that outlasts.
    fn probe_again(&mut self, rails: u8) {
        for rail in bits(rails & !self.with(Probe::InFlight)) {
            self.paths[rail].probe = Probe::Due;
        }
    }

    fn with(&self, probe: Probe) -> u8 {
        self.such(|path| path.probe == probe)
    }

    fn such(&self, test: impl Fn(&Path) -> bool) -> u8 {
        bits(self.all).fold(0, |set, rail| {
            set | u8::from(test(&self.paths[rail])) << rail
        })
    }

    /// Offers `post` each probe that is due, and whether it may be a write to the beacon.
    pub(super) fn post_probes(&mut self, mut post: impl FnMut(usize, bool) -> Option<Post>) {
        for rail in bits(self.with(Probe::Due)) {
            let path = &mut self.paths[rail];
            let outcome = post(rail, !path.beacon_failed);
            path.starved = outcome.is_none();
            if outcome == Some(Post::Accepted) {
                path.probe = Probe::InFlight;
            }
        }
    }

    /// Takes `rail` out of use until a probe gets through, and returns whether it was in use.
    pub(super) fn shun(&mut self, rail: usize, cause: Option<RailError>, now: Instant) -> bool {
        let path = &mut self.paths[rail];
        path.cause = cause.or(path.cause);
        if self.shunned >> rail & 1 == 1 {
            return false;
        }
        if now.since(path.turning_point) >= FORGIVEN_AFTER {
            (path.strikes, path.reported) = (0, false);
        }
        path.turning_point = now;
        self.shunned |= 1 << rail;
        if self.round.is_some() {
            self.probe_again(1 << rail);
        }
        true
    }

    /// Holds it against a shunned rail, as a write that may have met a fence is not. Returns
    /// whether this failure had yet to be counted.
    pub(super) fn blame(&mut self, rail: usize, now: Instant) -> bool {
        let path = &mut self.paths[rail];
        if core::mem::replace(&mut path.blamed, true) {
            return false;
        }
        if let Some(doublings) = path.strikes.checked_sub(1) {
            path.turning_point =
                now.plus(BACKOFF_MIN * (1 << doublings.min(BACKOFF_DOUBLINGS_MAX)));
        }
        path.strikes = path.strikes.saturating_add(1);
        true
    }

    pub(super) fn on_answer(&mut self, rail: usize, now: Instant) {
        let path = &mut self.paths[rail];
        (path.probe, path.failing) = (Probe::Answered, false);
        if now >= path.turning_point || self.shunned == self.all {
            self.restore(rail, now);
        }
    }

    pub(super) fn on_probe_failed(&mut self, rail: usize, was_write: bool, cause: RailError) {
        let path = &mut self.paths[rail];
        path.cause = Some(cause);
        path.beacon_failed |= was_write;
        path.failing |= !was_write;
        path.probe = if was_write { Probe::Due } else { Probe::Failed };
    }

    pub(super) fn on_probe_cancelled(&mut self, rail: usize) {
        self.paths[rail].probe = Probe::Due;
    }

    fn restore(&mut self, rail: usize, now: Instant) {
        if self.shunned >> rail & 1 == 1 {
            let path = &mut self.paths[rail];
            (path.turning_point, path.blamed, path.cause) = (now, false, None);
            self.shunned &= !(1 << rail);
            self.condemned &= !(1 << rail);
        }
    }

    /// Takes stock, if it is time. `sound` asks after the peer's host on one rail, and is told
    /// whether a probe that may be a write was offered there. Unless the peer has been `reached`
    /// before, rails that take no probe count as silent. The `busy` ones are slow for every peer.
    pub(super) fn review(
        &mut self,
        now: Instant,
        (reached, busy): (bool, u8),
        sound: impl FnMut(usize, bool) -> Liveness,
    ) -> Verdict {
        let is_settled = [Probe::Answered, Probe::Failed]
            .iter()
            .any(|&probe| self.with(probe) == self.all);
        let Some(mut round) = self
            .round
            .filter(|round| is_settled || now.since(round.beat_at) >= BEAT)
        else {
            return Verdict::Pending;
        };
        round.beat_at = now;
        let verdict = match self.with(Probe::Answered) {
            0 => self.judge_peer(&mut round, reached, sound),
            answered => {
                (round.heard_at, round.is_excused) = (now, false);
                self.judge_rails(answered, busy, now, sound)
            }
        };
        match verdict {
            Verdict::Pending => {
                self.round = Some(round);
                self.probe_again(self.all);
            }
            Verdict::Dead(_) => (self.round, self.rested_at) = (None, now),
            Verdict::Lost(..) => *self = Self::new(self.all.count_ones() as usize, self.fails_over),
        }
        verdict
    }

    fn judge_rails(
        &mut self,
        answered: u8,
        busy: u8,
        now: Instant,
        mut sound: impl FnMut(usize, bool) -> Liveness,
    ) -> Verdict {
        let misses_max = if self.fails_over {
            MISSES_MAX
        } else {
            MISSES_MAX_WITHOUT_FAILOVER
        };
        for (rail, path) in bits(self.all).zip(&mut self.paths) {
            let is_busy = !path.failing && (path.starved || busy >> rail & 1 == 1);
            path.misses = match path.probe {
                Probe::Answered => 0,
                // A paused peer may have receives left on some rails only. That costs a rail which
                // can be spared, and must not cost the peer.
                _ if !self.fails_over
                    && !path.failing
                    && matches!(
                        sound(rail, !path.starved && !path.beacon_failed),
                        Liveness::Answers | Liveness::Unknown
                    ) =>
                {
                    0
                }
                _ if is_busy => path.misses.saturating_add(MISS_WHILE_BUSY),
                _ => path.misses.saturating_add(MISS),
            };
        }
        let dead = self.such(|path| path.misses >= misses_max);
        if answered | dead != self.all {
            return Verdict::Pending;
        }
        if !self.fails_over && dead != 0 {
            return self.loss(dead, bits(dead).next());
        }
        for rail in bits(dead) {
            self.shun(rail, None, now);
        }
        self.condemned |= dead;
        if self.shunned == self.all {
            bits(answered).for_each(|rail| self.restore(rail, now));
        }
        Verdict::Dead(dead)
    }

    fn judge_peer(
        &self,
        round: &mut Round,
        reached: bool,
        mut sound: impl FnMut(usize, bool) -> Liveness,
    ) -> Verdict {
        let silence = round.beat_at.since(round.heard_at);
        let (mut gone, mut excused) = (0, false);
        for rail in bits(self.all) {
            let path = &self.paths[rail];
            let was_probed = (!path.starved || self.is_condemned(rail)) && !path.beacon_failed;
            match silence {
                // Once its errors have stopped, a probe may hang at a peer that is paused.
                _ if path.failing && path.probe != Probe::InFlight => gone |= 1 << rail,
                silence if silence < SOUND_AFTER && !round.is_excused => {}
                _ => match sound(rail, was_probed) {
                    Liveness::Gone => gone |= 1 << rail,
                    Liveness::Silent => {}
                    Liveness::Answers => excused = true,
                    Liveness::Unknown => {
                        let may_be_paused =
                            reached || path.starved || path.probe == Probe::InFlight;
                        let has_failed = path.failing || (path.beacon_failed && !path.starved);
                        excused |= may_be_paused && !self.is_condemned(rail) && !has_failed;
                    }
                },
            }
        }
        if excused {
            (round.heard_at, round.is_excused) = (round.beat_at, true);
        } else if silence
            >= if gone == self.all {
                FAILING_MAX
            } else {
                SILENCE_MAX
            }
        {
            return self.loss(self.all, None);
        }
        Verdict::Pending
    }

    /// Blames the first of `rails` that has reported an error, or else `silent`.
    fn loss(&self, rails: u8, silent: Option<usize>) -> Verdict {
        let rail = bits(rails).find(|&rail| self.paths[rail].cause.is_some());
        Verdict::Lost(
            rail.or(silent),
            rail.and_then(|rail| self.paths[rail].cause),
        )
    }

    /// The next rail that the operator has yet to hear of: with its cause if it is down, or else
    /// because it is back. Down means found dead, or failed twice, while another rail works. The
    /// peer's word is not enough: our probes may get through, and would then say that it is back.
    pub(super) fn next_news(&mut self) -> Option<(usize, Result<(), Option<RailError>>)> {
        bits(self.all).find_map(|rail| {
            let Path { strikes, cause, .. } = self.paths[rail];
            let is_down = self.is_condemned(rail) || (strikes > 1 && cause.is_some());
            let (path, is_shunned) = (&mut self.paths[rail], self.shunned >> rail & 1 == 1);
            if is_shunned && is_down && !path.reported {
                (path.reported, path.awaits_good_news) = (true, true);
                return Some((rail, Err(path.cause)));
            }
            (!is_shunned && core::mem::take(&mut path.awaits_good_news)).then_some((rail, Ok(())))
        })
    }
}
