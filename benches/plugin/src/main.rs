//! `make bench` and `make instructions`: measures any NCCL net plugin through its C ABI, and the
//! transfer API of the `multirail` crate that is built in.
//!
//! The first process loads no plugin. It starts this program again, as a worker, for each run.

mod bare;
mod calls;
mod compare;
mod fabric;
mod figures;
mod gpu;
mod instructions;
mod measure;
mod pages;
mod process;
mod proxy;
mod puts;
mod rma;
mod stream;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use anyhow::Result;
use clap::Parser;
use multirail_nccl_abi::LogLevel;
use multirail_nccl_abi::client::log::Subscription;

use crate::calls::LoadedPlugin;
use crate::figures::{Figure, Measure};
use crate::workload::Workload;

/// Measures NCCL net plugins, on a simulated EFA device and on loopback.
#[derive(Debug, Parser)]
enum Task {
    /// Time a plugin, alone or beside another
    Compare(compare::Options),
    /// Count a plugin's instructions under callgrind, and check them against a budget
    Instructions(instructions::Options),
    #[command(hide = true)]
    Measure { plugin: PathBuf, figure: String },
    #[command(hide = true)]
    Count { plugin: PathBuf, workload: Workload },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Compare(options) => compare::run(&options),
        Task::Instructions(options) => instructions::run(&options),
        Task::Measure { plugin, figure } => work(|| {
            let measure = Figure::named(&figure)?.measure;
            // NCCL always has several threads. In a single-threaded process, glibc's locks skip
            // their atomic instructions.
            thread::spawn(|| {
                loop {
                    thread::park()
                }
            });
            process::publish(match measure {
                Measure::Plugin(take) => take(LoadedPlugin::load(&plugin)?)?,
                Measure::Crate(take) => take()?,
            })
        }),
        Task::Count { plugin, workload } => {
            work(|| instructions::exercise(LoadedPlugin::load(&plugin)?, workload))
        }
    };
    status_of(outcome).into()
}

fn work(job: impl FnOnce() -> Result<()>) -> ! {
    let _warnings = Subscription::new(|line| {
        if line.level == LogLevel::WARN {
            eprintln!("{}", line.text);
        }
    });
    calls::exit(status_of(job()))
}

fn status_of(outcome: Result<()>) -> u8 {
    let failed = outcome.inspect_err(|error| eprintln!("error: {error:#}"));
    failed.is_err().into()
}
