//! Runs a scenario in a process of its own, since settings are per process and a broken rule ends
//! it. That process is this binary again, running only the calling test.

use std::cell::Cell;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus};
use std::{env, fs, thread};

const SCENARIO: &str = "PROVIDER_TEST_SCENARIO";
const NEIGHBOUR: &str = "PROVIDER_TEST_NEIGHBOUR";
/// Scenarios get `efa-direct` alone, unless they have this setting.
pub(crate) const EFA: (&str, &str) = ("FABRIC", "efa");
pub(crate) const OLD: (&str, &str) = ("RELEASE", "1.22");
const WATCHDOG_SECONDS: u32 = 60;

thread_local!(static SCENARIOS_SO_FAR: Cell<usize> = const { Cell::new(0) });

/// Names of `EFA_SIM_*` variables without that prefix, or of libfabric's, and their values.
pub(crate) type Settings<'a> = &'a [(&'a str, &'a str)];

fn variable(setting: &str) -> String {
    match setting.starts_with("FI_") {
        true => setting.into(),
        false => format!("EFA_SIM_{setting}"),
    }
}

pub(crate) fn folder() -> PathBuf {
    env::var_os("EFA_SIM_DIR").unwrap().into()
}

/// Replaces a file in the folder, so that nobody sees half of it.
pub(crate) fn put(name: &str, content: impl AsRef<[u8]>) {
    let draft = folder().join(format!("draft-{}", process::id()));
    fs::write(&draft, content).unwrap();
    fs::rename(draft, folder().join(name)).unwrap();
}

/// Returns how the process ended and what it said, or nothing in another scenario's process.
fn run(settings: Settings<'_>, scenario: impl FnOnce()) -> Option<(ExitStatus, String)> {
    let number = SCENARIOS_SO_FAR
        .replace(SCENARIOS_SO_FAR.get() + 1)
        .to_string();
    if let Ok(wanted) = env::var(SCENARIO) {
        if wanted == number {
            let no_core = libc::rlimit {
                rlim_cur: 0,
                rlim_max: 0,
            };
            // SAFETY: these only limit this process.
            unsafe {
                libc::alarm(WATCHDOG_SECONDS);
                libc::setrlimit(libc::RLIMIT_CORE, &no_core);
            }
            scenario();
            process::exit(0);
        }
        return None;
    }
    let (this, folder) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let folder = folder.path();
    for name in ["libefa-fi.so", "libcuda.so.1"] {
        symlink(this.with_file_name("libefa_sim.so"), folder.join(name)).unwrap();
    }
    let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let libraries = [folder.to_owned()]
        .into_iter()
        .chain(env::split_paths(&libraries));
    let mut command = Command::new(this);
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("EFA_SIM_")) {
        command.env_remove(name);
    }
    let output = command
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(SCENARIO, number)
        .env("FI_PROVIDER", "efa")
        .env("FI_PROVIDER_PATH", format!("@{}", folder.display()))
        .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
        .env("EFA_SIM_DIR", folder)
        .env("EFA_SIM_FABRIC", "efa-direct")
        .env("EFA_SIM_EAGAIN_PERCENT", "0")
        .envs(settings.iter().map(|(name, value)| (variable(name), value)))
        .output()
        .unwrap();
    Some((output.status, String::from_utf8(output.stderr).unwrap()))
}

#[track_caller]
pub(crate) fn passes(settings: Settings<'_>, scenario: impl FnOnce()) {
    if let Some((status, said)) = run(settings, scenario) {
        assert!(status.success(), "{status}: {said}");
    }
}

/// Checks that the provider ends the process, naming `rule`.
#[track_caller]
pub(crate) fn is_caught(rule: &str, settings: Settings<'_>, scenario: impl FnOnce()) {
    aborts(&format!("broken rule: {rule}"), settings, scenario);
}

#[track_caller]
pub(crate) fn aborts(words: &str, settings: Settings<'_>, scenario: impl FnOnce()) {
    if let Some((status, said)) = run(settings, scenario) {
        assert!(said.contains(words), "{status}: {said}");
        assert_eq!(status.signal(), Some(libc::SIGABRT));
    }
}

/// Whether this process was started by [`neighbour`].
pub(crate) fn is_neighbour() -> bool {
    env::var_os(NEIGHBOUR).is_some()
}

/// From within a scenario, runs it in a second process too, with the same folder and settings.
pub(crate) fn neighbour(setting: (&str, &str)) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(env::args_os().skip(1))
        .env(NEIGHBOUR, "")
        .env(variable(setting.0), setting.1);
    command
}

pub(crate) fn run_neighbour(setting: (&str, &str)) {
    let status = neighbour(setting).status();
    assert!(status.unwrap().success());
}
