//! The `multirail` command, and what it shares with `multirail-helper`.
//!
//! The command links to neither libfabric nor hwloc, so that it starts on a host where they are
//! broken and can say so. Whatever needs them is in the helper, a second program beside it.
//!
//! # Trusted
//!
//! - [`main`] sets `NCCL_DEBUG`, so each program's `main.rs` calls it before there is another
//!   thread.
//! - `plugin` and `loader` run the libraries that the user chose, as NCCL would. `loader` opens
//!   them only in a child process, and never closes them.
//! - `cuda` and `bench/gpu.rs` call the CUDA driver with the signatures of `cuda.h`.
//! - The helper's `built_in.rs` declares `multirail-ffi`'s tables with their own types, and copies
//!   one for `Plugin::linked` after the constructor has run.
//! - The helper's `qualify::raw` posts to rails and calls CUDA, under the rules that it states.

pub mod bench;
pub mod check;
pub mod child;
pub mod command;
pub mod cuda;
pub mod doctor;
pub mod environment;
pub mod helper;
pub mod live;
mod loader;
pub mod pattern;
mod plugin;
pub mod qualify;
pub mod survey;
pub mod terminal;
pub mod tune;
pub mod units;
pub mod why;

use std::{env, io};

use command::Role;
pub use plugin::BuiltIn;

/// The whole of either program's `main`: calls `run` with the process's role, and reports a
/// failure.
///
/// # Safety
///
/// The process has no other thread, since this changes the environment.
#[allow(unsafe_code)]
pub unsafe fn main(run: fn(Role) -> anyhow::Result<()>) {
    if env::var_os("NCCL_DEBUG").is_none() {
        // We show the plugin's warnings. Without `NCCL_DEBUG`, it would also write some to standard
        // error.
        // SAFETY: the caller's promise.
        unsafe { env::set_var("NCCL_DEBUG", "WARN") };
    }
    let outcome = run(Role::of_this_process());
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
