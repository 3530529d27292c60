//! The `multirail` command, and what it shares with `multirail-helper`.
//!
//! The command links to neither libfabric nor hwloc, so that it starts on a host where they are
//! broken and can say so. Whatever needs them is in the helper, a second program beside it.

pub mod bench;
pub mod child;
pub mod command;
pub mod doctor;
pub mod environment;
pub mod helper;
pub mod live;
mod loader;
pub mod pattern;
mod plugin;
pub mod survey;
pub mod terminal;
pub mod units;

use std::{env, io};

use command::Role;
pub use plugin::BuiltIn;

/// The whole of either program's `main`: plays the process's role, and tells of a failure.
///
/// # Safety
///
/// The process has no other thread, since this changes the environment.
#[allow(unsafe_code)]
pub unsafe fn main(play: fn(Role) -> anyhow::Result<()>) {
    if env::var_os("NCCL_DEBUG").is_none() {
        // We show the plugin's warnings. Unless told so, it writes some to standard error itself.
        // SAFETY: the caller's promise.
        unsafe { env::set_var("NCCL_DEBUG", "WARN") };
    }
    let outcome = play(Role::of_this_process());
    terminal::end_progress();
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
