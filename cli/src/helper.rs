//! Reaching `multirail-helper`, the program that links to libfabric and hwloc.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

const NAME: &str = "multirail-helper";

pub(crate) fn this_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find this program's file")
}

/// Gives libfabric its variables as the plugin would: without the space around them.
pub(crate) fn trim_for_libfabric(
    command: &mut Command,
    value_of: impl Fn(&str) -> Option<OsString>,
) {
    for name in ["FI_PROVIDER", "FI_TCP_IFACE"] {
        match value_of(name).unwrap_or_default().to_string_lossy().trim() {
            "" => command.env_remove(name),
            value => command.env(name, value),
        };
    }
}

pub(crate) fn path() -> Result<PathBuf> {
    Ok(this_program()?.with_file_name(NAME))
}

/// Replaces this process with the helper, on the same arguments. Returns only an error.
pub fn exec() -> Result<()> {
    let path = path()?;
    let mut helper = Command::new(&path);
    trim_for_libfabric(&mut helper, |name| env::var_os(name));
    let error = helper.args(env::args_os().skip(1)).exec();
    Err(error).with_context(|| format!("cannot run {}, which is part of multirail", path.display()))
}
