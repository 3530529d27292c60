//! Decides which lines are written, with a token bucket that all kinds share. Callers pass the
//! time.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use log::Level;

/// How many lines of one kind are written before the rest of their run is hidden.
const RUN_LINES_MAX: u32 = 8;

/// A kind's run ends when it has been quiet this long.
const RUN_GAP: Duration = Duration::from_secs(600);

/// The bucket gains one token, which pays for one line, in this time.
const PERIOD: Duration = Duration::from_secs(15);

/// The most tokens that the bucket holds.
const TOKENS_MAX: u32 = 32;

pub(crate) struct Line {
    pub(crate) level: Level,
    pub(crate) location: (&'static str, u32),
    pub(crate) text: String,
}

struct Run {
    lines_left: u32,
    last_seen: Instant,
}

/// The lines of one kind that have been neither written nor counted in a summary.
struct Hidden {
    kind: u64,
    first: Line,
    count: u64,
    since: Instant,
}

pub(crate) struct Limiter {
    runs: HashMap<u64, Run>,
    /// Oldest first, so that kinds take turns.
    hidden: VecDeque<Hidden>,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl Limiter {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            runs: HashMap::new(),
            hidden: VecDeque::new(),
            full_at: now,
        }
    }

    /// Returns the line if it is to be written.
    pub(crate) fn admit(
        &mut self,
        kind: u64,
        line: impl FnOnce() -> Line,
        now: Instant,
    ) -> Option<Line> {
        let earlier = self.runs.remove(&kind);
        // A kind's first line needs no token: it may name the cause of the flood, and kinds are
        // few.
        let is_first_ever = earlier.is_none();
        let lines_left = earlier
            .filter(|run| now - run.last_seen < RUN_GAP)
            .map_or(RUN_LINES_MAX, |run| run.lines_left);
        let admitted = lines_left > 0 && (self.take_token(now) || is_first_ever);
        let run = Run {
            // Once a line is hidden so is the rest of its run, which leaves the tokens for
            // summaries.
            lines_left: if admitted { lines_left - 1 } else { 0 },
            last_seen: now,
        };
        self.runs.insert(kind, run);
        if admitted {
            return Some(line());
        }
        match self.hidden.iter_mut().find(|hidden| hidden.kind == kind) {
            Some(hidden) => hidden.count += 1,
            None => self.hidden.push_back(Hidden {
                kind,
                first: line(),
                count: 1,
                since: now,
            }),
        }
        None
    }

    pub(crate) fn has_hidden(&self) -> bool {
        !self.hidden.is_empty()
    }

    /// As [`summary`](Self::summary), once a burst has had time to end. A single kind then uses
    /// only half of the tokens.
    pub(crate) fn due_summary(&mut self, now: Instant) -> Option<Line> {
        if now - self.hidden.front()?.since < 2 * PERIOD {
            return None;
        }
        self.summary(now)
    }

    /// One line for the kind that has waited longest, if there is a token.
    pub(crate) fn summary(&mut self, now: Instant) -> Option<Line> {
        if !(self.has_hidden() && self.take_token(now)) {
            return None;
        }
        let Hidden { first, count, .. } = self.hidden.pop_front()?;
        let plural = if count == 1 { "" } else { "s" };
        Some(Line {
            text: format!("Hid {count} warning{plural} like this: {}", first.text),
            ..first
        })
    }

    fn take_token(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.max(now) + PERIOD;
        let has_token = full_at - now <= TOKENS_MAX * PERIOD;
        if has_token {
            self.full_at = full_at;
        }
        has_token
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::ops::Range;

    use super::*;

    const TICKS_PER_MINUTE: u32 = 60;

    struct Log {
        limiter: Limiter,
        now: Instant,
        submitted: u64,
        /// The lines written, and those that summaries have counted.
        accounted: u64,
    }

    impl Log {
        fn new() -> Self {
            let now = Instant::now();
            Self {
                limiter: Limiter::new(now),
                now,
                submitted: 0,
                accounted: 0,
            }
        }

        /// Each of `kinds` occurs once a second, never with the same text.
        fn run(&mut self, minutes: u32, kinds: Range<u64>) -> Vec<Line> {
            let mut lines = Vec::new();
            for _ in 0..minutes * TICKS_PER_MINUTE {
                for kind in kinds.clone() {
                    self.submitted += 1;
                    let line = || Line {
                        level: Level::Warn,
                        location: ("file", kind as u32),
                        text: format!("peer {}", self.submitted),
                    };
                    lines.extend(self.limiter.admit(kind, line, self.now));
                }
                lines.extend(self.limiter.due_summary(self.now));
                self.now += Duration::from_secs(60) / TICKS_PER_MINUTE;
            }
            for line in &lines {
                let hidden = line.text.strip_prefix("Hid ");
                self.accounted +=
                    hidden.map_or(1, |rest| rest.split(' ').next().unwrap().parse().unwrap());
            }
            lines
        }
    }

    #[test]
    fn one_kind_is_written_8_times_and_then_twice_a_minute() {
        let mut log = Log::new();
        let lines = log.run(1, 0..1);
        assert_eq!(lines.len(), 8 + 1);
        assert_eq!(lines[8].text, "Hid 31 warnings like this: peer 9");
        assert!((57..=60).contains(&log.run(30, 0..1).len()));
    }

    #[test]
    fn many_kinds_share_four_lines_a_minute_in_turn() {
        let mut log = Log::new();
        assert_eq!(log.run(1, 0..40).len(), 40 + 3);
        let lines = log.run(100, 0..40);
        assert_eq!(lines.len(), 400);
        let heard: HashSet<_> = lines.iter().map(|line| line.location).collect();
        assert_eq!(heard.len(), 40);
    }

    #[test]
    fn a_new_kind_gets_through_a_flood() {
        let mut log = Log::new();
        log.run(2, 0..40);
        assert_eq!(log.run(1, 0..41)[0].location.1, 40);
    }

    #[test]
    fn every_line_is_accounted_for_once_a_flood_has_ended() {
        let mut log = Log::new();
        log.run(3, 0..20);
        log.run(6, 0..0);
        assert_eq!(log.accounted, log.submitted);
    }

    #[test]
    fn a_kind_starts_afresh_only_after_ten_quiet_minutes() {
        let mut log = Log::new();
        log.run(1, 0..1);
        for (quiet_minutes, lines) in [(9, 1), (10, 8 + 1)] {
            log.run(quiet_minutes, 0..0);
            assert_eq!(log.run(1, 0..1).len(), lines);
        }
    }
}
