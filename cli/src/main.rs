//! The `multirail` command.

mod bench;
mod plugin;
mod terminal;
mod units;

use std::io;

use clap::{Parser, Subcommand};

/// Tools for multirail, the NCCL network plugin for libfabric and EFA.
#[derive(Debug, Parser)]
#[command(name = "multirail", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Bench(bench::Args),
}

fn main() {
    let outcome = match Cli::parse().command {
        Command::Bench(args) => bench::run(args),
    };
    if let Err(error) = outcome {
        if !error.is::<terminal::Silent>() {
            terminal::note(format_args!("error: {error:#}"));
        }
        exit_at_once(1);
    }
}

/// Skips exit handlers: another thread may be stuck inside the plugin that they would tear down.
#[allow(unsafe_code)]
fn exit_at_once(status: i32) -> ! {
    let _ = io::Write::flush(&mut io::stdout());
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
