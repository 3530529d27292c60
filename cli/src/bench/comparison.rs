//! The rails' results side by side, and which of them fall behind.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::SLOW_SHARE;
use super::report::Row;
use crate::terminal::{BAD, GOOD, HEADING, Silent, escape, note, paint, print};
use crate::units::format_bytes;

/// A suspect rail is reported once it has been slower than the median rail in this many rounds, and
/// cleared once it has kept up in `GOOD_ROUNDS_NEEDED`. On a busy host, any one round may go either
/// way.
const SLOW_ROUNDS_NEEDED: usize = 4;
const GOOD_ROUNDS_NEEDED: usize = 2;

/// One run of one rail, or why it failed.
pub(super) type Outcome = Result<Vec<Row>, String>;

/// A rail, and its counterpart on the other side.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Pair {
    pub(super) device: usize,
    pub(super) rail: usize,
    pub(super) nic: String,
    pub(super) peer_nic: String,
}

impl Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (nic, peer_nic) = (escape(&self.nic), escape(&self.peer_nic));
        write!(
            f,
            "rail {} of device {} ({nic} to {peer_nic})",
            self.rail, self.device
        )
    }
}

/// Scripts rely on the field names here, in [`Rail`] and in [`Pair`]: add, but never rename.
#[derive(Debug, Serialize)]
pub(super) struct Comparison {
    rails: Vec<Rail>,
    #[serde(skip)]
    smallest: usize,
    #[serde(skip)]
    largest: usize,
    #[serde(skip)]
    json: bool,
}

#[derive(Debug, Serialize)]
struct Rail {
    #[serde(flatten)]
    pair: Pair,
    slow: bool,
    /// If it is slow, its best share of the median rail's rate in its slow rounds.
    #[serde(skip)]
    share: f64,
    error: Option<String>,
    results: Vec<Row>,
}

impl Rail {
    fn new(pair: Pair, outcome: Outcome) -> Self {
        Self {
            pair,
            slow: false,
            share: 1.0,
            error: outcome.as_ref().err().cloned(),
            results: outcome.unwrap_or_default(),
        }
    }

    fn row(&self, size: usize) -> Option<&Row> {
        self.results.iter().find(|row| row.size_bytes == size)
    }

    /// Messages per second in the slower direction. Unlike bandwidth, that can be compared for empty
    /// messages too.
    fn rate(&self, size: usize) -> Option<f64> {
        let row = self.row(size)?;
        Some(
            row.messages_per_second
                .min(row.reverse_messages_per_second?),
        )
    }

    fn slow_direction(&self, size: usize) -> Option<&'static str> {
        let row = self.row(size)?;
        let (out, back) = (row.messages_per_second, row.reverse_messages_per_second?);
        Some(if out < SLOW_SHARE * back {
            "to the peer"
        } else if back < SLOW_SHARE * out {
            "from the peer"
        } else {
            "both ways"
        })
    }
}

impl Comparison {
    pub(super) fn new(sizes: &[usize], json: bool) -> Self {
        Self {
            rails: Vec::new(),
            smallest: sizes.iter().copied().min().unwrap_or(0),
            largest: sizes.iter().copied().max().unwrap_or(0),
            json,
        }
    }

    pub(super) fn add(&mut self, pair: Pair, outcome: Outcome) -> Result<()> {
        let rail = Rail::new(pair, outcome);
        if !self.json {
            if self.rails.is_empty() {
                let latency = format!("µs at {}", format_bytes(self.smallest));
                let bandwidth = format!("GB/s at {}", format_bytes(self.largest));
                print(paint(
                    HEADING,
                    align([
                        &"device",
                        &"rail",
                        &"NIC",
                        &"peer's NIC",
                        &latency,
                        &bandwidth,
                        &"GB/s back",
                    ]),
                ))?;
            }
            let figure = |size, of: fn(&Row) -> String| rail.row(size).map_or("failed".into(), of);
            let latency = figure(self.smallest, |row| format!("{:.2}", row.latency_median_us));
            let bandwidth = figure(self.largest, |row| {
                format!("{:.3}", row.bytes_per_second / 1e9)
            });
            let back = figure(self.largest, |row| {
                format!("{:.3}", row.reverse_bytes_per_second.unwrap_or(0.0) / 1e9)
            });
            let pair = &rail.pair;
            let (nic, peer_nic) = (escape(&pair.nic), escape(&pair.peer_nic));
            print(align([
                &pair.device,
                &pair.rail,
                &nic,
                &peer_nic,
                &latency,
                &bandwidth,
                &back,
            ]))?;
        }
        self.rails.push(rail);
        Ok(())
    }

    /// Measures each rail that seems slow again, alternating with the median rail, so that both see
    /// the same load.
    pub(super) fn remeasure_suspects(
        &mut self,
        mut measure: impl FnMut(&Pair) -> Result<Outcome>,
    ) -> Result<()> {
        for suspect in self.suspects() {
            let (mut slow_shares, mut good_rounds) = (Vec::new(), 0);
            while slow_shares.len() < SLOW_ROUNDS_NEEDED && good_rounds < GOOD_ROUNDS_NEEDED {
                let Some(median) = self.median().filter(|&median| median != suspect) else {
                    break;
                };
                // If the median rail fails now, the next round picks another.
                let Some(wanted) = self.rerun(median, &mut measure)? else {
                    continue;
                };
                match self.rerun(suspect, &mut measure)?.map(|rate| rate / wanted) {
                    Some(share) if share < SLOW_SHARE => slow_shares.push(share),
                    Some(_) => good_rounds += 1,
                    None => break,
                }
            }
            let rail = &mut self.rails[suspect];
            if slow_shares.len() == SLOW_ROUNDS_NEEDED {
                (rail.slow, rail.share) = (true, slow_shares.into_iter().fold(0.0, f64::max));
            } else if good_rounds == GOOD_ROUNDS_NEEDED {
                note(format_args!(
                    "{} kept up when it was measured again",
                    rail.pair
                ));
            }
        }
        Ok(())
    }

    /// Returns the new run's rate, and keeps that run if it is the rail's fastest, or failed.
    fn rerun(
        &mut self,
        index: usize,
        measure: &mut impl FnMut(&Pair) -> Result<Outcome>,
    ) -> Result<Option<f64>> {
        let best = &mut self.rails[index];
        let new = Rail::new(best.pair.clone(), measure(&best.pair)?);
        let rate = new.rate(self.largest);
        if rate.is_none() || rate > best.rate(self.largest) {
            *best = new;
        }
        Ok(rate)
    }

    fn rates(&self) -> impl Iterator<Item = (usize, f64)> {
        (self.rails.iter().enumerate())
            .filter_map(|(index, rail)| Some((index, rail.rate(self.largest)?)))
    }

    fn suspects(&self) -> Vec<usize> {
        let wanted = self
            .median()
            .and_then(|it| self.rails[it].rate(self.largest));
        let behind = self
            .rates()
            .filter(|&(_, rate)| Some(rate / SLOW_SHARE) < wanted);
        behind.map(|(index, _)| index).collect()
    }

    /// The median of the rails that are not known to be slow. Of two middle rails it takes the
    /// faster, so that up to half of the rails can be found slow.
    fn median(&self) -> Option<usize> {
        let mut rates = Vec::from_iter(self.rates().filter(|&(index, _)| !self.rails[index].slow));
        rates.sort_by(|a, b| a.1.total_cmp(&b.1));
        rates.get(rates.len() / 2).map(|&(index, _)| index)
    }

    /// Gives the verdict, which is an error if a rail is slow or failed.
    pub(super) fn finish(self) -> Result<()> {
        let problems: Vec<_> = self
            .rails
            .iter()
            .filter_map(|rail| self.problem(rail))
            .collect();
        if self.json {
            print(serde_json::to_string_pretty(&self)?)?;
        } else if !problems.is_empty() {
            print(format_args!("\n{}", problems.join("\n")))?;
        } else if self.rails.len() == 1 {
            print("\nEvery byte arrived intact. There is no other rail to compare this one with.")?;
        } else {
            print(format_args!(
                "\n{} Every byte arrived intact.",
                paint(GOOD, "No rail is slow.")
            ))?;
        }
        ensure!(problems.is_empty(), Silent("a rail is slow or failed"));
        Ok(())
    }

    fn problem(&self, rail: &Rail) -> Option<String> {
        let pair = &rail.pair;
        if let Some(error) = &rail.error {
            return Some(format!(
                "{} {pair}: {}",
                paint(BAD, "FAILED"),
                escape(error)
            ));
        }
        let percent = 100.0 * rail.slow.then_some(rail.share)?;
        Some(format!(
            "{} {pair}: at most {percent:.0}% of the median rail's bandwidth {}, in {SLOW_ROUNDS_NEEDED} rounds against it",
            paint(BAD, "SLOW"),
            rail.slow_direction(self.largest)?
        ))
    }
}

fn align([device, rail, nic, peer_nic, latency, bandwidth, back]: [&dyn Display; 7]) -> String {
    format!(
        "{device:>6} {rail:>5}  {nic:<15} {peer_nic:<15} {latency:>14} {bandwidth:>16} {back:>10}"
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hdrhistogram::Histogram;

    use super::*;

    /// A rate of 0 stands for a failure.
    fn outcome(rate: usize) -> Outcome {
        let row = |size, rate| {
            let second = Duration::from_secs(1);
            let mut row = Row::new(size, &Histogram::new(3).unwrap(), 8, rate, second);
            row.set_reverse(rate, second);
            row
        };
        match rate {
            0 => Err("dead".into()),
            _ => Ok(vec![row(1024, rate), row(8, 1000 / rate)]),
        }
    }

    fn compare(rates: &[usize]) -> Comparison {
        let mut comparison = Comparison::new(&[1024, 8], true);
        for (rail, &rate) in rates.iter().enumerate() {
            let pair = Pair {
                device: 0,
                rail,
                nic: "a".into(),
                peer_nic: "b".into(),
            };
            comparison.add(pair, outcome(rate)).unwrap();
        }
        comparison
    }

    #[test]
    fn a_rail_is_suspect_well_below_the_median_at_the_largest_size() {
        for (rates, slow) in [
            (&[100, 71, 95, 100][..], &[][..]),
            (&[100, 69, 100, 100], &[1]),
            (&[50, 100], &[0]),
            (&[50, 100, 50, 100], &[0, 2]),
            (&[100, 100, 400], &[]),
            (&[0, 0, 50, 100], &[2]),
            (&[1], &[]),
            (&[0], &[]),
        ] {
            assert_eq!(compare(rates).suspects(), slow, "{rates:?}");
        }
    }

    /// The problems reported for four rails, of which the last is suspect, after these further
    /// runs. Each run is a rail and its rate.
    fn problems_after(runs: &[(usize, usize)]) -> Vec<String> {
        let (mut comparison, mut runs) = (compare(&[110, 100, 105, 59]), runs.iter());
        let measure = |pair: &Pair| {
            let &(rail, rate) = runs.next().expect("no more runs");
            assert_eq!(pair.rail, rail);
            Ok(outcome(rate))
        };
        comparison.remeasure_suspects(measure).unwrap();
        assert_eq!(runs.next(), None);
        let problems = comparison
            .rails
            .iter()
            .filter_map(|rail| comparison.problem(rail));
        problems
            .map(|line| console::strip_ansi_codes(&line).into())
            .collect()
    }

    const SLOW_ROUND: [(usize, usize); 2] = [(2, 100), (3, 50)];
    const GOOD_ROUND: [(usize, usize); 2] = [(2, 100), (3, 80)];

    #[test]
    fn load_that_lasts_or_comes_and_goes_makes_no_rail_count_as_slow() {
        assert!(problems_after(&[(2, 55), (3, 50), (2, 40), (3, 45)]).is_empty());
        assert!(
            problems_after(&[SLOW_ROUND, SLOW_ROUND, GOOD_ROUND, SLOW_ROUND, GOOD_ROUND].concat())
                .is_empty()
        );
    }

    #[test]
    fn one_lucky_round_does_not_clear_a_slow_rail() {
        let runs = [
            SLOW_ROUND,
            [(2, 50), (3, 50)],
            SLOW_ROUND,
            [(2, 100), (3, 60)],
            SLOW_ROUND,
        ]
        .concat();
        let [problem] = problems_after(&runs).try_into().unwrap();
        assert!(
            problem.starts_with("SLOW rail 3 of device 0 (a to b): at most 60% "),
            "{problem}"
        );
    }

    #[test]
    fn either_rail_may_fail_in_a_round() {
        let problems = problems_after(&[(2, 0), (1, 100), (3, 0)]);
        let failed = |rail| format!("FAILED rail {rail} of device 0 (a to b): dead");
        assert_eq!(problems, [2, 3].map(failed));
    }
}
