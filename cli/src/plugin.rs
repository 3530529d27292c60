//! Choosing a plugin and one of its devices.

use std::ffi::{OsString, c_int};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use multirail_nccl_abi::client::log::{Capture, Subscription};
use multirail_nccl_abi::client::{self, Context, Plugin};
use multirail_nccl_abi::{LogLevel, Version};
use serde::Serialize;

use crate::{helper, terminal};

/// Gives the copy of our plugin that is linked into a program.
pub type BuiltIn = fn(Version) -> Plugin;

/// Our library as cargo names it, and as NCCL expects it.
const OUR_NAMES: [&str; 2] = ["libnccl_net_multirail.so", "libnccl-net-multirail.so"];
const NEWEST_ABI: Version = Version::ALL[Version::ALL.len() - 1];

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Plugin")]
pub(crate) struct PluginArgs {
    /// Any NCCL net plugin [default: multirail's]
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::FilePath)]
    plugin: Option<PathBuf>,

    /// The plugin's number for the device to use [default: 0, or all of them rail by rail]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(c_int).range(0..))]
    pub(crate) device: Option<c_int>,

    /// The version of NCCL's ABI to call, 6 to 12 [default: the newest that the plugin has]
    #[arg(long, value_name = "VERSION")]
    abi: Option<Version>,

    /// Show the plugin's INFO lines as well as its warnings
    #[arg(long, short)]
    verbose: bool,
}

/// A device of a started plugin.
#[derive(Debug)]
pub(crate) struct Device {
    /// What the plugin warned of as it started.
    pub(crate) warnings: Vec<String>,
    pub(crate) context: Context,
    pub(crate) version: Version,
    pub(crate) identity: Identity,
    pub(crate) is_multirail: bool,
}

/// What a report says about a [`Device`]. The names are escaped.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Identity {
    pub(crate) plugin: String,
    pub(crate) abi_version: u8,
    pub(crate) device: c_int,
    pub(crate) device_name: String,
}

impl PluginArgs {
    /// Shows the plugin's log on standard error, with `prefix` before each line.
    pub(crate) fn show_log(&self, prefix: String) -> Subscription {
        let verbose = self.verbose;
        Subscription::new(move |line| match line.level {
            LogLevel::WARN => terminal::note(format_args!("{prefix}WARN {}", line.text)),
            LogLevel::INFO | LogLevel::VERSION if verbose => {
                terminal::note(format_args!("{prefix}INFO {}", line.text))
            }
            _ => {}
        })
    }

    pub(crate) fn open(&self, built_in: Option<BuiltIn>) -> Result<Device> {
        let plugin = match (self.library()?, built_in) {
            (Some(path), _) => load(&path, self.abi)?,
            (None, Some(built_in)) => built_in(self.abi.unwrap_or(NEWEST_ABI)),
            (None, None) => bail!("multirail's library is gone: name a plugin with --plugin"),
        };
        let log = Capture::this_thread();
        let context = plugin.init(0)?;
        let (device, count) = (self.device.unwrap_or(0), context.devices()?);
        ensure!(
            device < count,
            "there is no device {device}: the plugin has {count}, numbered from 0"
        );
        let identity = Identity {
            plugin: terminal::escape(&plugin.name().to_string_lossy()),
            abi_version: plugin.version().number(),
            device,
            device_name: terminal::escape(&context.properties(device)?.name.to_string_lossy()),
        };
        Ok(Device {
            context,
            version: plugin.version(),
            identity,
            warnings: log.warnings(),
            is_multirail: log
                .lines()
                .iter()
                .any(|line| release_in(&line.text).is_some()),
        })
    }

    /// The flags that make the same choices in another process.
    pub(crate) fn to_flags(&self) -> Result<Vec<OsString>> {
        let mut flags = Vec::new();
        flags.extend(
            self.device
                .map(|device| format!("--device={device}").into()),
        );
        if let Some(path) = self.library()? {
            flags.extend(["--plugin".into(), path.into()]);
        }
        flags.extend(self.abi.map(|version| format!("--abi={version}").into()));
        flags.extend(self.verbose.then(|| "--verbose".into()));
        Ok(flags)
    }

    /// The library to load. There is none after `cargo install`, which installs only programs.
    pub(crate) fn library(&self) -> Result<Option<PathBuf>> {
        Ok(match &self.plugin {
            // Given a bare name, the dynamic loader would not look in the current directory.
            Some(path) if path.exists() => Some(path::absolute(path)?),
            Some(name) => Some(name.clone()),
            None => our_library()?,
        })
    }
}

/// Loads a plugin, and takes the table of `version`, or else the newest.
pub(crate) fn load(path: &Path, version: Option<Version>) -> client::Result<Plugin> {
    // SAFETY: the user chose this library to be run, as they would for NCCL.
    #[allow(unsafe_code)]
    unsafe {
        Plugin::load(path, version)
    }
}

/// multirail's version, if `log_line` is the line that it logs at `init`. The name in its table
/// does not identify it, since aws-ofi-nccl has the same one.
pub(crate) fn release_in(log_line: &str) -> Option<&str> {
    log_line
        .split_once("Initializing multirail ")?
        .1
        .split([',', ' '])
        .next()
}

/// The library that was built or installed with this program.
pub(crate) fn our_library() -> Result<Option<PathBuf>> {
    Ok(find_ours(&helper::this_program()?))
}

fn find_ours(program: &Path) -> Option<PathBuf> {
    let beside = program.parent()?;
    [beside, &beside.with_file_name("lib")]
        .into_iter()
        .flat_map(|directory| OUR_NAMES.map(|name| directory.join(name)))
        .find(|path| path.exists())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn our_plugin_is_sought_beside_the_program_and_then_in_lib() -> Result<()> {
        let prefix = tempfile::tempdir()?;
        let program = prefix.path().join("bin/multirail");
        assert_eq!(find_ours(&program), None);

        for library in [
            "lib/libnccl-net-multirail.so",
            "bin/libnccl_net_multirail.so",
        ] {
            let library = prefix.path().join(library);
            fs::create_dir(library.parent().unwrap())?;
            fs::write(&library, "")?;
            assert_eq!(find_ours(&program), Some(library));
        }
        Ok(())
    }
}
