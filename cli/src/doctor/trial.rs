//! What doctor's children do with a library.

use std::ffi::{CString, OsStr};
use std::path::{Path, PathBuf};

use anyhow::Result;
use multirail_nccl_abi::client::Plugin;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{LogLevel, Version};
use serde::{Deserialize, Serialize};

use crate::child::publish;
use crate::loader::{Libfabric, Library};
use crate::plugin;

/// How far loading and starting a plugin got.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Trial {
    /// What was loaded, or the loader's error.
    pub(super) loaded: Option<Result<Loaded, String>>,
    /// How many devices it has, or why it did not start.
    pub(super) started: Option<Result<usize, String>>,
    /// multirail's version, if that is what it is.
    pub(super) release: Option<String>,
    pub(super) warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Loaded {
    pub(super) path: String,
    /// The versions that it exports, oldest first.
    pub(super) abis: Vec<u8>,
    /// What `NCCL_NET` must be, if it is a net plugin.
    pub(super) name: Option<String>,
    pub(super) libfabric: Option<Libfabric>,
}

/// A library that the loader has found.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Located {
    pub(super) path: PathBuf,
    pub(super) has_tuner: bool,
}

/// Publishes the file that the loader finds for `name`, if it loads one.
pub fn locate(name: &OsStr) -> Result<()> {
    let Ok(library) = Library::open(name) else {
        return Ok(());
    };
    let mut symbols =
        (1..=9).flat_map(|version| CString::new(format!("ncclTunerPlugin_v{version}")));
    publish(&Located {
        path: library.path().into(),
        has_tuner: symbols.any(|symbol| library.has(&symbol)),
    })
}

/// Loads and starts a plugin as an NCCL whose newest ABI is `abi_max` would, and publishes each step.
pub fn try_plugin(name: &OsStr, abi_max: u8) -> Result<()> {
    let mut trial = Trial::default();
    let library = match Library::open(name) {
        Ok(library) => library,
        Err(loader_error) => {
            trial.loaded = Some(Err(loader_error));
            return publish(&trial);
        }
    };
    let abis = Version::ALL
        .into_iter()
        .filter(|version| library.has(version.symbol()));
    let version = abis.clone().rfind(|it| it.number() <= abi_max);
    let plugin = plugin::load(Path::new(name), version).ok();
    trial.loaded = Some(Ok(Loaded {
        path: library.path(),
        abis: abis.map(Version::number).collect(),
        name: plugin
            .as_ref()
            .map(|plugin| plugin.name().to_string_lossy().into()),
        libfabric: library
            .has(c"fi_version")
            .then(Libfabric::of_this_process)
            .flatten(),
    }));
    publish(&trial)?;
    plugin.map_or(Ok(()), |plugin| start(&plugin, trial))
}

fn start(plugin: &Plugin, mut trial: Trial) -> Result<()> {
    let log = Capture::all_threads();
    let context = plugin.init(0);
    let count = match &context {
        Ok(context) => context.devices().map_err(|error| error.to_string()),
        Err(error) => Err(cause_of(&error.to_string()).into()),
    };
    trial.started = Some(match count {
        Ok(0) => Err("it has no devices".into()),
        count => count.map(|count| count as usize),
    });
    for line in log.lines() {
        if let Some(release) = plugin::release_in(&line.text) {
            trial.release = Some(release.into());
        }
        if line.level == LogLevel::WARN {
            trial.warnings.push(line.text);
        }
    }
    publish(&trial)
}

/// Cuts off the end of our plugin's warning, which says what NCCL will do about the failure.
fn cause_of(failure: &str) -> &str {
    failure
        .split_once(". NCCL will now")
        .map_or(failure, |(cause, _)| cause)
}
