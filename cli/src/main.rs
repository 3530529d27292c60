//! The `multirail` command.

use multirail_cli::command::{Command, Role, Task};
use multirail_cli::{bench, check, doctor, helper, live, why};

#[allow(unsafe_code)]
fn main() {
    // SAFETY: the program has only begun, so there is no other thread.
    unsafe { multirail_cli::main(run) }
}

fn run(role: Role) -> anyhow::Result<()> {
    match role {
        Role::Command(Command::Doctor(args)) => doctor::run(&args),
        Role::Command(Command::Check(args)) => check::run(&args),
        Role::Command(Command::Why(args)) => why::run(&args),
        Role::Command(Command::Top(args)) => live::top::run(&args),
        Role::Command(Command::Metrics(args)) => live::metrics::run(&args),
        Role::Command(Command::Trace(args)) => live::trace::run(&args),
        Role::Command(Command::Completions(args)) => args.run(),
        Role::Command(Command::Bench(args)) | Role::Task(Task::Bench(args)) => {
            bench::run(args, None)
        }
        Role::Task(Task::Lead(args)) => bench::lead_inherited(args, None),
        Role::Task(Task::Gpus) => bench::list_gpus(),
        Role::Task(Task::Follow(args)) => bench::follow(args, None),
        Role::Task(Task::Plugin { abi_max, name }) => doctor::try_plugin(&name, abi_max),
        Role::Task(Task::Locate { name }) => doctor::locate(&name),
        Role::Command(
            Command::Config(_) | Command::Qualify(_) | Command::Topo(_) | Command::Tune(_),
        )
        | Role::Task(Task::Survey { .. }) => helper::exec(),
    }
}
