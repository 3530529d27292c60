//! Measures each figure for each plugin in turn, in a fresh process for every run.

mod chart;
mod row;
mod table;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::row::{Row, Runs};
use crate::fabric::{Fabric, Fixture, library};
use crate::figures::{FIGURES, Figure, Measure};
use crate::process::{self, Reading};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The plugin to measure [default: multirail, beside this program]
    #[arg(long)]
    plugin: Option<PathBuf>,
    /// What the table and the chart call it
    #[arg(long, default_value = "multirail")]
    name: String,
    /// A plugin to compare it with
    #[arg(long)]
    other: Option<PathBuf>,
    /// What they call that one
    #[arg(long, default_value = "other")]
    other_name: String,
    /// efa-sim's library [default: beside this program]
    #[arg(long)]
    simulator: Option<PathBuf>,
    /// Processes per figure and plugin
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// How long one process may take
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Where to write an SVG chart of the ratios
    #[arg(long, requires = "other")]
    chart: Option<PathBuf>,
    /// The figures to take [default: all]
    #[arg(value_parser = Figure::named)]
    figures: Vec<&'static Figure>,
}

struct Bench<'a> {
    options: &'a Options,
    fixture: Fixture,
    /// Our plugin, and then the other one if there is one.
    plugins: Vec<PathBuf>,
    libfabrics: BTreeSet<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let ours = library(options.plugin.as_deref(), "libnccl_net_multirail.so");
    let other = (options.other.as_deref()).map(|path| library(Some(path), ""));
    let mut bench = Bench {
        options,
        fixture: Fixture::new(options.simulator.as_deref())?,
        plugins: [ours].into_iter().chain(other).collect::<Result<_>>()?,
        libfabrics: BTreeSet::new(),
    };
    let figures = match options.figures.is_empty() {
        true => FIGURES.iter().collect(),
        false => options.figures.clone(),
    };
    let names = [options.name.as_str(), &options.other_name];
    let names = &names[..bench.plugins.len()];

    println!("{}", table::head(names));
    let rows = figures.into_iter().map(|figure| bench.row(figure));
    let print = |row: &Row| println!("{}", table::line(row, names.len()));
    let rows: Vec<_> = rows.inspect(print).collect();
    println!();
    bench.print_notes(&rows, names);
    if let Some(path) = &options.chart
        && let Some(svg) = chart::draw(&rows, names[0], names[1])?
    {
        fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))?;
        println!("The chart is in {}", path.display());
    }
    let has_all = rows.iter().all(|row| row.runs[0].is_ok());
    ensure!(has_all, "{} could not run every figure", names[0]);
    Ok(())
}

impl Bench<'_> {
    fn row(&mut self, figure: &'static Figure) -> Row {
        let count = match figure.measure {
            Measure::Plugin(_) => self.plugins.len(),
            Measure::Crate(_) => 1,
        };
        let mut runs: Vec<Runs> = (0..count).map(|_| Ok(Vec::new())).collect();
        let mut order: Vec<_> = (0..runs.len()).collect();
        for _ in 0..self.options.runs {
            for &index in &order {
                let Ok(values) = &mut runs[index] else {
                    continue;
                };
                match self.take(figure, &self.plugins[index]) {
                    Ok(reading) => {
                        values.push(reading.value);
                        self.libfabrics.extend(reading.libfabric);
                    }
                    Err(error) => runs[index] = Err(error),
                }
            }
            // Alternate the order, so that neither plugin always runs second.
            order.reverse();
        }
        Row { figure, runs }
    }

    fn take(&self, figure: &Figure, plugin: &Path) -> Result<Reading> {
        let inputs = match (figure.fabric, figure.measure) {
            (Fabric::Tcp, Measure::Plugin(_)) => <[_; 2]>::from(UnixStream::pair()?)
                .map(|end| Stdio::from(OwnedFd::from(end)))
                .into(),
            _ => vec![Stdio::null()],
        };
        let program = env::current_exe()?;
        let worker = |input| {
            let mut command = self.fixture.command(figure.fabric, program.as_ref());
            command.arg("measure").arg(plugin).arg(figure.name);
            command.stdin(input);
            command
        };
        let workers = inputs.into_iter().map(worker).collect();
        process::reading_in(&process::run(workers, self.options.timeout)?)
    }

    fn print_notes(&self, rows: &[Row], names: &[&str]) {
        let runs = self.options.runs;
        println!("Medians of {runs}, with half the range. A ratio is the median of each turn's.");
        println!("All but tcp is on a SIMULATED EFA device.");
        for file in &self.libfabrics {
            println!("libfabric: {file}");
        }
        for row in rows {
            for (runs, name) in row.runs.iter().zip(names) {
                if let Err(error) = runs {
                    println!("{name} cannot run {}: {error:#}", row.figure.name);
                }
            }
        }
        if !self.fixture.has_namespaces {
            println!("`unshare` does not work here, so /sys did not show the simulated NICs.");
        }
    }
}
