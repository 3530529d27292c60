//! Chooses the runs of the next step.
//!
//! All runs of a step go side by side. A device is in at most one, since its rails share a GPU and a
//! PCIe switch. So any even number of healthy hosts takes as many steps as a device has rails.

use std::collections::{BTreeMap, BTreeSet};

use super::blame::{Verdict, are_surely_bad, bad_paths, verdict};
use super::evidence::{Evidence, Pair, Records};

/// A NIC with this many bad runs gets no further partner that is not known to work. That ends the
/// search if a whole slot is dead.
const BLIND_RUNS_MAX: usize = 3;

/// There are none once all is known that runs can tell.
pub(super) fn next_step(evidence: &Evidence) -> Vec<Pair> {
    let mut busy_by_device = BTreeMap::<u8, BTreeSet<usize>>::new();
    let mut step = Vec::new();
    for (&slot, records) in &evidence.slots {
        let busy = busy_by_device.entry(slot.device).or_default();
        let is_open = |it| matches!(verdict(records, it), Verdict::Unmeasured | Verdict::Suspect);
        let mut open = Vec::from_iter(records.iter().filter(|(_, it)| is_open(it)));
        open.sort_by_key(|(_, it)| it.runs());
        for (&rank, _) in open {
            if !busy.contains(&rank)
                && let Some(partner) = partner_for(rank, records, busy)
            {
                let ranks = [rank, partner];
                busy.extend(ranks);
                step.push(Pair { slot, ranks });
            }
        }
        for (ranks, path) in bad_paths(records) {
            if !are_surely_bad(&[path]) && !ranks.iter().any(|it| busy.contains(it)) {
                busy.extend(ranks);
                step.push(Pair { slot, ranks });
            }
        }
    }
    step
}

fn partner_for(rank: usize, records: &Records, busy: &BTreeSet<usize>) -> Option<usize> {
    let own = &records[&rank];
    let (runs, half) = (own.runs(), records.len() / 2);
    let candidates = records.iter().filter(|&(other, record)| {
        let is_settled = own
            .paths
            .get(other)
            .is_some_and(|path| are_surely_bad(&[path]));
        let can_tell = record.is_proven
            || runs == 0
            || (runs < BLIND_RUNS_MAX && verdict(records, record) != Verdict::Faulty);
        *other != rank && !busy.contains(other) && !is_settled && can_tell
    });
    let partner = candidates.min_by_key(|&(other, record)| {
        (
            // Two new NICs can prove each other in one run.
            runs == 0 && !record.paths.is_empty(),
            !record.is_proven,
            own.paths.get(other).map_or(0, |path| path.runs),
            // Neighbours in rank often share a switch, and would leave the rest of the network out.
            other.abs_diff(rank).abs_diff(half),
        )
    });
    partner.map(|(&other, _)| other)
}

#[cfg(test)]
mod tests {
    use super::super::evidence::Run;
    use super::super::inventory::Slot;
    use super::*;
    use crate::bench::Rates;

    /// A rank, device and rail.
    type Nic = (usize, u8, u8);

    #[derive(Debug, Default, PartialEq)]
    struct Findings {
        faulty: Vec<Nic>,
        suspect: Vec<Nic>,
        paths: Vec<[Nic; 2]>,
    }

    /// Checks hosts whose devices have four rails. `rate` is from one NIC to another, and 0 fails.
    /// Also returns the number of steps.
    fn check(
        hosts: usize,
        devices: u8,
        mut rate: impl FnMut(Nic, Nic) -> f64,
    ) -> (Findings, usize) {
        let slots = (0..devices).flat_map(|device| (0..4).map(move |rail| Slot { device, rail }));
        let nics = Vec::from_iter(slots.flat_map(|slot| (0..hosts).map(move |rank| (slot, rank))));
        let (mut runs, mut steps) = (Vec::new(), 0);
        loop {
            let evidence = Evidence::new(&nics, &runs, None);
            let step = next_step(&evidence);
            if step.is_empty() {
                return (findings(&evidence), steps);
            }
            steps += 1;
            let mut busy = BTreeSet::new();
            for pair in step {
                let [a, b] = pair
                    .ranks
                    .map(|rank| (rank, pair.slot.device, pair.slot.rail));
                assert!(
                    busy.insert((a.0, a.1)) && busy.insert((b.0, b.1)),
                    "{pair:?}"
                );
                let (out, back) = (rate(a, b), rate(b, a));
                let outcome = (out * back > 0.0).then_some(Rates { out, back });
                let outcome = outcome.ok_or("dead".into());
                runs.push(Run { pair, outcome });
            }
        }
    }

    fn findings(evidence: &Evidence) -> Findings {
        let mut findings = Findings::default();
        for (slot, records) in &evidence.slots {
            let nic = |rank| (rank, slot.device, slot.rail);
            for (&rank, record) in records {
                match verdict(records, record) {
                    Verdict::Unmeasured => panic!("{:?} was not measured", nic(rank)),
                    Verdict::Good => {}
                    Verdict::Faulty => findings.faulty.push(nic(rank)),
                    Verdict::Suspect => findings.suspect.push(nic(rank)),
                }
            }
            findings
                .paths
                .extend(bad_paths(records).map(|(ranks, _)| ranks.map(nic)));
        }
        findings.faulty.sort();
        findings
    }

    fn faulty(nics: &[Nic]) -> Findings {
        Findings {
            faulty: nics.into(),
            ..Findings::default()
        }
    }

    #[test]
    fn healthy_p5s_take_as_many_steps_however_many_they_are() {
        for (hosts, steps) in [(2, 4), (4, 4), (64, 4), (256, 4), (65, 5), (3, 8)] {
            assert_eq!(check(hosts, 8, |_, _| 1.0), (faulty(&[]), steps), "{hosts}");
        }
    }

    #[test]
    fn any_one_nic_is_blamed_whether_it_is_dead_or_slow_either_way() {
        for hosts in [3, 4, 5, 16, 64, 65] {
            // Of many hosts, those at the ends and in the middle are paired in ways of their own.
            let is_tried = |rank: &usize| hosts <= 16 || (rank + 2) % 32 < 4;
            let ranks = (0..hosts).filter(is_tried);
            for bad in ranks.map(|rank| (rank, 0, (rank % 4) as u8)) {
                for (sends, receives) in [(0.2, 1.0), (1.0, 0.2), (0.0, 0.0)] {
                    let (found, steps) = check(hosts, 1, |from, to| match bad {
                        _ if from == bad => sends,
                        _ if to == bad => receives,
                        _ => 1.0,
                    });
                    assert_eq!(found, faulty(&[bad]), "{hosts} hosts");
                    assert!(steps <= if hosts < 16 { 15 } else { 7 }, "{hosts}: {steps}");
                }
            }
        }
    }

    #[test]
    fn many_faults_are_told_apart_even_if_they_meet() {
        // A whole host, two first partners, and every seventh host's last rail.
        let is_bad = |(rank, device, rail): Nic| {
            rank == 9
                || (rank % 64 == 3 && rail == 0)
                || (rank % 7 == 0 && (device, rail) == (1, 3))
        };
        let (found, steps) = check(128, 2, |from, _| if is_bad(from) { 0.0 } else { 1.0 });
        let all = (0..128).flat_map(|rank| (0..8).map(move |it| (rank, it / 4, it % 4)));
        assert_eq!(found, faulty(&Vec::from_iter(all.filter(|&it| is_bad(it)))));
        assert!(steps <= 12, "{steps}");
    }

    #[test]
    fn a_bad_path_is_blamed_on_neither_end() {
        let path = [(1, 0, 2), (33, 0, 2)];
        for bad_rate in [0.0, 0.5] {
            let (found, _) = check(
                64,
                1,
                |from, to| if [from, to] == path { bad_rate } else { 1.0 },
            );
            let expected = Findings {
                paths: vec![path],
                ..Findings::default()
            };
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn load_that_passes_blames_nobody() {
        let mut slow_runs = 0..2;
        let rate = |from, _| match from == (7, 0, 1) && slow_runs.next().is_some() {
            true => 0.3,
            false => 1.0,
        };
        assert_eq!(check(64, 1, rate).0, faulty(&[]));
    }

    #[test]
    fn without_a_partner_that_works_no_end_is_blamed() {
        let (found, _) = check(2, 1, |from, _| if from == (1, 0, 2) { 0.2 } else { 1.0 });
        assert_eq!(
            (found.faulty, found.suspect),
            (vec![], vec![(0, 0, 2), (1, 0, 2)])
        );

        let (found, steps) = check(64, 1, |from, _| if from.2 == 1 { 0.0 } else { 1.0 });
        assert_eq!((found.faulty.len(), found.suspect.len()), (0, 64));
        assert!(steps <= 7, "{steps}");
    }
}
