//! `multirail-helper`: the part of the `multirail` command that links to libfabric and hwloc.

mod built_in;
mod config;
mod forecast;
mod loopback;
mod qualify;
mod survey;
mod topo;
mod tune;

use anyhow::anyhow;
use multirail_cli::bench;
use multirail_cli::command::{Command, Role, Task};

#[allow(unsafe_code)]
fn main() {
    // SAFETY: the program has only begun, so there is no other thread.
    unsafe { multirail_cli::main(play) }
}

fn play(role: Role) -> anyhow::Result<()> {
    match role {
        Role::Command(Command::Bench(args)) | Role::Task(Task::Bench(args)) => {
            bench::run(args, Some(built_in::plugin))
        }
        Role::Task(Task::Lead(args)) => bench::lead_inherited(args, Some(built_in::plugin)),
        Role::Task(Task::Follow(args)) => bench::follow(args, Some(built_in::plugin)),
        Role::Command(Command::Config(args)) => config::run(&args),
        Role::Command(Command::Qualify(args)) => qualify::run(&args),
        Role::Command(Command::Topo(args)) => topo::run(&args),
        Role::Command(Command::Tune(args)) => tune::run(&args),
        Role::Task(Task::Survey { loopback }) => survey::run(loopback),
        _ => Err(anyhow!("this is only a helper: run multirail instead")),
    }
}
