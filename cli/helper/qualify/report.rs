//! The results, for the terminal and as the file for a bug report.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use multirail_cli::terminal::{self, BAD, DOUBTFUL, FAINT, GOOD, HEADING, Silent, escape, paint};
use serde::Serialize;

use super::experiments::Experiment;
use super::host::{Counters, Facts};
use super::lab::{Event, Verdict};

const HELD: &str = "held";
const BROKEN: &str = "broken";
const NOT_TESTABLE: &str = "not testable here";
const SIDES: [&str; 2] = ["here", "at the peer"];
/// The width of the two columns before the evidence.
const INDENT: usize = 43;

/// Each pair is of this host, and then of the peer.
#[derive(Default, Serialize)]
pub(super) struct Report {
    #[serde(skip)]
    path: PathBuf,
    rounds: u16,
    hosts: Vec<Facts>,
    counters_before: [Counters; 2],
    counters_after: [Counters; 2],
    experiments: Vec<Finding>,
    /// The experiment that was under way. The file is written before each, in case it crashes.
    unfinished: Option<&'static str>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    verdict: &'static str,
    evidence: String,
    /// It met an error that has nothing to do with its assumption.
    has_failed: bool,
    if_broken: &'static str,
    counters_raised: [Counters; 2],
}

impl Report {
    pub(super) fn create(path: &Path, rounds: u16) -> Result<Self> {
        let report = Self {
            path: path.into(),
            rounds,
            ..Self::default()
        };
        // An earlier run's results stay until this run has met its peer.
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| report.cannot_write())?;
        Ok(report)
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    fn save(&self) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        fs::write(&self.path, text).with_context(|| self.cannot_write())
    }

    pub(super) fn begin(&mut self, hosts: [Facts; 2]) -> Result<()> {
        for (role, it) in ["Testing", "against"].into_iter().zip(&hosts) {
            let Facts {
                nic,
                name,
                fabric,
                libfabric,
                ..
            } = it;
            terminal::print(escape(&format!(
                "{role} {nic} on {name}: {fabric}, libfabric {libfabric}"
            )))?;
        }
        self.hosts = hosts.into();
        terminal::print("")?;
        self.save()
    }

    pub(super) fn note(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Progressed => return Ok(()),
            Event::Counted(counters) => {
                (self.counters_before, self.counters_after) = (counters.clone(), counters)
            }
            Event::Began(experiment) => self.unfinished = Some(experiment.name),
            Event::Ended(experiment, verdict, after) => {
                let after = after.unwrap_or_default();
                let raised = [0, 1].map(|side| raised(&self.counters_after[side], &after[side]));
                let finding = Finding::new(experiment, verdict, raised);
                finding.print()?;
                self.experiments.push(finding);
                (self.counters_after, self.unfinished) = (after, None);
            }
        }
        self.save()
    }

    /// Sums up. `error` is why the run was cut short, if it was.
    pub(super) fn end(mut self, error: Option<&str>) -> Result<()> {
        self.error = error.map(String::from);
        self.save()?;
        self.print_counters()?;
        let count = |verdict| {
            self.experiments
                .iter()
                .filter(|it| it.verdict == verdict)
                .count()
        };
        let [held, broken, untested] = [HELD, BROKEN, NOT_TESTABLE].map(count);
        terminal::print(format_args!(
            "\n{held} {HELD}, {broken} {BROKEN}, {untested} {NOT_TESTABLE}."
        ))?;
        if self.hosts.iter().any(|it| it.is_simulated) {
            terminal::print(paint(
                DOUBTFUL,
                "This was the simulator, and says nothing of hardware.",
            ))?;
        }
        terminal::print(escape(&format!(
            "For a bug report, attach {}.",
            self.path.display()
        )))?;
        let failed = self.experiments.iter().filter(|it| it.has_failed).count();
        match (error, self.unfinished) {
            (Some(error), Some(name)) => bail!("the run ended in {name}: {error}"),
            (Some(error), None) => bail!("{error}"),
            _ if failed > 0 => bail!("{failed} of the experiments could not be carried out"),
            _ if broken > 0 => Err(Silent("an assumption is broken").into()),
            _ => Ok(()),
        }
    }

    fn print_counters(&self) -> Result<()> {
        let line =
            |name: &str, before: &str, after: &str| format!("{name:32} {before:>12} {after:>12}");
        for (side, place) in SIDES.into_iter().enumerate() {
            let heading = line(&format!("Error counters {place}"), "before", "after");
            terminal::print(format_args!("\n{}", paint(HEADING, heading)))?;
            if self.counters_before[side].is_empty() {
                terminal::print("none can be read")?;
            }
            for (name, before) in &self.counters_before[side] {
                let after = self.counters_after[side]
                    .get(name)
                    .map_or("?".into(), u64::to_string);
                terminal::print(escape(&line(name, &before.to_string(), &after)))?;
            }
        }
        Ok(())
    }
}

/// By how much each counter has risen, if it has.
pub(super) fn raised(before: &Counters, after: &Counters) -> Counters {
    let rise = |(name, after): (&String, &u64)| {
        Some((name.clone(), after.checked_sub(*before.get(name)?)?))
    };
    after
        .iter()
        .filter_map(rise)
        .filter(|&(_, rise)| rise > 0)
        .collect()
}

impl Finding {
    fn new(
        experiment: &Experiment,
        verdict: Result<Verdict>,
        counters_raised: [Counters; 2],
    ) -> Self {
        let has_failed = verdict.is_err();
        let (verdict, evidence) = match verdict {
            Ok(Verdict::Held(evidence)) => (HELD, evidence),
            Ok(Verdict::Broken(evidence)) => (BROKEN, evidence),
            Ok(Verdict::NotTestable(reason)) => (NOT_TESTABLE, reason),
            Err(error) => (NOT_TESTABLE, format!("the experiment failed: {error:#}")),
        };
        let Experiment {
            name, if_broken, ..
        } = *experiment;
        Self {
            name,
            verdict,
            evidence,
            has_failed,
            if_broken,
            counters_raised,
        }
    }

    fn print(&self) -> Result<()> {
        let style = match self.verdict {
            HELD => GOOD,
            NOT_TESTABLE if !self.has_failed => DOUBTFUL,
            _ => BAD,
        };
        let verdict = paint(style, format!("{:19}", self.verdict));
        terminal::print(format_args!(
            "{:24}{verdict}{}",
            self.name,
            escape(&self.evidence)
        ))?;
        if self.verdict == BROKEN {
            terminal::print(format_args!(
                "{:INDENT$}{}",
                "",
                paint(HEADING, self.if_broken)
            ))?;
        }
        for (counters, place) in self.counters_raised.iter().zip(SIDES) {
            for (name, rise) in counters {
                let line = format!("{name} rose by {rise} {place}");
                terminal::print(format_args!("{:INDENT$}{}", "", paint(FAINT, line)))?;
            }
        }
        Ok(())
    }
}
