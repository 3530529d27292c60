//! Which tuner NCCL will load. The net plugin must know before NCCL looks.
//!
//! NCCL tries `NCCL_TUNER_PLUGIN`, or else `libnccl-tuner.so`. If neither opens, it takes the net
//! plugin's library.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use super::version::Version;
use crate::config::Report;
use crate::tuning::Library;

pub(super) const TUNER_PLUGIN: &str = "NCCL_TUNER_PLUGIN";

/// The tuner that NCCL will load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// multirail's.
    Ours,
    /// The one in the library with this name.
    Other(OsString),
    /// None, as `NCCL_TUNER_PLUGIN` says so or NCCL is too old.
    Off,
}

/// Why `NCCL_PROTO=simple` cannot be left to our tuner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    /// See [`Lookup`].
    #[error("NCCL will not load multirail's tuner")]
    NotOurs,
    /// It does not mark the receives of LL, so nothing would check the tuner.
    #[error("NCCL is older than 2.24")]
    OldNccl,
    /// Likewise.
    #[error("NCCL_NET_OPTIONAL_RECV_COMPLETION hides which receives are LL's")]
    Unmarked,
    /// It may give NCCL other values than those that we see.
    #[error("NCCL has an env plugin, which may name another tuner")]
    EnvPlugin,
    /// RCCL has its own search and its own choice of protocols.
    #[error("RCCL may overrule a tuner")]
    Rccl,
    /// Another library stands between NCCL and us, or NCCL names another copy of multirail.
    #[error("NCCL may not find its tuner in this copy of multirail")]
    OtherLibrary,
}

impl Lookup {
    pub(super) fn new(report: &Report, nccl: Option<Version>) -> Self {
        let value = report.given(TUNER_PLUGIN).unwrap_or_default();
        if value.eq_ignore_ascii_case("none") || nccl.is_some_and(Version::predates_tuner) {
            return Self::Off;
        }
        match named_tuner(report) {
            _ if value.eq_ignore_ascii_case("STATIC_PLUGIN") => Self::Other(value.into()),
            Some((name, library)) if !library.is_multirail() => Self::Other(name),
            _ => Self::Ours,
        }
    }

    /// The doubt that a job's variables alone show.
    pub(super) fn doubt_from_variables(&self, report: &Report) -> Option<Doubt> {
        let value = |name| report.given(name).map(OsStr::to_string_lossy);
        if *self != Self::Ours {
            Some(Doubt::NotOurs)
        } else if value("NCCL_NET_OPTIONAL_RECV_COMPLETION").is_some_and(|it| it.trim() != "1") {
            Some(Doubt::Unmarked)
        } else if value("NCCL_ENV_PLUGIN").is_some_and(|it| !it.eq_ignore_ascii_case("none")) {
            Some(Doubt::EnvPlugin)
        } else {
            None
        }
    }

    /// Any doubt, in the process that `nccl` has loaded us into.
    pub(super) fn doubt(&self, report: &Report, nccl: Version) -> Option<Doubt> {
        let is_this_copy = || match named_tuner(report) {
            Some((_, library)) => library.is_this_copy(),
            None => net_plugin_name(report).is_some(),
        };
        (self.doubt_from_variables(report))
            .or_else(|| (!nccl.marks_ll_receives()).then_some(Doubt::OldNccl))
            .or_else(|| Library::loaded("libnccl-env.so").map(|_| Doubt::EnvPlugin))
            .or_else(|| Library::loaded("librccl.so.1").map(|_| Doubt::Rccl))
            .or_else(|| (!is_this_copy()).then_some(Doubt::OtherLibrary))
    }
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours => f.write_str("multirail's tuner"),
            Self::Other(name) => write!(
                f,
                "the tuner in {name:?}, which NCCL loads in place of multirail's"
            ),
            Self::Off => f.write_str("NCCL's own choice, with no tuner"),
        }
    }
}

/// The name by which NCCL has opened this copy of multirail as its net plugin.
pub(super) fn net_plugin_name(report: &Report) -> Option<OsString> {
    let list = report.given("NCCL_NET_PLUGIN").unwrap_or_default();
    let entries = list.as_bytes().split(|&byte| byte == b',');
    let mut names = entries.flat_map(|entry| file_names("libnccl-net", OsStr::from_bytes(entry)));
    names.find(|name| Library::loaded(name).is_some_and(|library| library.is_this_copy()))
}

fn named_tuner(report: &Report) -> Option<(OsString, Library)> {
    let names = file_names(
        "libnccl-tuner",
        report.given(TUNER_PLUGIN).unwrap_or_default(),
    );
    (names.into_iter()).find_map(|name| Library::open(&name).ok().map(|library| (name, library)))
}

/// The files that NCCL tries for a variable's `value`.
fn file_names(stem: &str, value: &OsStr) -> Vec<OsString> {
    match value.is_empty() {
        true => vec![format!("{stem}.so").into()],
        false => vec![
            value.into(),
            format!("{stem}-{}.so", value.display()).into(),
        ],
    }
}
