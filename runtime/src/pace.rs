//! When each engine next has its upkeep. On a virtual machine, waking up costs more than an upkeep.

use std::time::{Duration, Instant};

/// The time between the upkeeps of an engine that is in use, and between chores.
pub(crate) const PERIOD_MIN: Duration = Duration::from_millis(1);

/// The time between sweeps of all engines, and so the longest that a peer waits for a reply. Idle
/// engines have no other upkeep, so they share one wake-up.
pub(crate) const SWEEP_PERIOD: Duration = Duration::from_millis(50);

/// Steep, so that an engine with a brief thing to do now and then costs three wake-ups for each.
const BACKOFF: u32 = 4;

/// An engine's upkeeps between sweeps.
#[derive(Default)]
pub(crate) struct Pace {
    /// When the next is due, and how long after the last that is. `None` once the engine is idle.
    next: Option<(Instant, Duration)>,
}

impl Pace {
    pub(crate) fn due_at(&self) -> Option<Instant> {
        self.next.map(|(at, _)| at)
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
        let (start, mut pace) = (Instant::now(), Pace::default());
        pace.note_upkeep(start, true);
        let upkeeps = std::iter::from_fn(|| {
            let now = pace.due_at()?;
            pace.note_upkeep(now, false);
            Some((now - start).as_millis())
        });
        assert_eq!(Vec::from_iter(upkeeps.take(9)), [1, 5, 21]);
    }
}
