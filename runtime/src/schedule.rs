//! When the upkeep thread next drives an engine. An idle engine is driven ever more rarely, because
//! on a virtual machine waking the thread costs more than the upkeep does.

use std::time::{Duration, Instant};

/// The time between the upkeeps of an engine that is in use.
pub(crate) const PERIOD_MIN: Duration = Duration::from_millis(1);

/// The time between sweeps of all engines, and so the longest that a peer waits for a reply. Idle
/// engines have no other upkeep, so they share one wake-up.
pub(crate) const SWEEP_PERIOD: Duration = Duration::from_millis(50);

/// The time between the upkeeps of idle engines that are *awaited*: a request waits on them, or a peer may
/// start one-sided operations. They share one wake-up too.
pub(crate) const AWAITED_PERIOD: Duration = Duration::from_micros(12_500);

/// How long an awaited engine counts as in use after activity. A peer's one-sided operations may show only
/// in its reports of them, one for each tick of 50 ms.
const LINGER: Duration = Duration::from_millis(150);

/// The factor by which an idle engine's period grows. With 4, a short burst of work costs three
/// more wake-ups.
const BACKOFF: u32 = 4;

/// When one engine is driven between sweeps.
#[derive(Default)]
pub(crate) struct Schedule {
    /// When the next upkeep is due, and the current period. `None` once the engine is idle.
    next: Option<(Instant, Duration)>,
    active_at: Option<Instant>,
}

impl Schedule {
    pub(crate) fn due_at(&self) -> Option<Instant> {
        self.next.map(|(at, _)| at)
    }

    pub(crate) fn note_activity(&mut self, now: Instant) {
        self.active_at = Some(now);
    }

    pub(crate) fn was_active_lately(&self, now: Instant) -> bool {
        self.active_at.is_some_and(|at| now < at + LINGER)
    }

    pub(crate) fn note_upkeep(&mut self, now: Instant, is_busy: bool) {
        let period = match is_busy {
            true => Some(PERIOD_MIN),
            false => self.next.map(|(_, period)| period * BACKOFF),
        };
        self.next = (period.filter(|&period| period < SWEEP_PERIOD)).map(|it| (now + it, it));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_thing_to_do_costs_three_more_upkeeps() {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
        schedule.note_upkeep(start, true);
        let upkeeps = std::iter::from_fn(|| {
            let now = schedule.due_at()?;
            schedule.note_upkeep(now, false);
            Some((now - start).as_millis())
        });
        assert_eq!(Vec::from_iter(upkeeps.take(9)), [1, 5, 21]);
    }
}
