//! Choosing a plugin and one of its devices.

use std::env;
use std::ffi::{OsString, c_int};
use std::path::{self, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use multirail_nccl_abi::client::log::Subscription;
use multirail_nccl_abi::client::{Context, Plugin};
use multirail_nccl_abi::{LogLevel, Version};
use serde::Serialize;

use crate::terminal;

/// Our library as cargo names it, and as NCCL expects it.
const OUR_NAMES: [&str; 2] = ["libnccl_net_multirail.so", "libnccl-net-multirail.so"];

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Plugin")]
pub(crate) struct PluginArgs {
    /// Any NCCL net plugin [default: multirail's, beside this program or in ../lib]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,

    /// The plugin's number for the device to use
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(c_int).range(0..))]
    device: c_int,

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
    pub(crate) context: Context,
    pub(crate) version: Version,
    pub(crate) identity: Identity,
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
    pub(crate) fn show_log(&self, prefix: &'static str) -> Subscription {
        let verbose = self.verbose;
        Subscription::new(move |line| match line.level {
            LogLevel::WARN => terminal::note(format_args!("{prefix}WARN {}", line.text)),
            LogLevel::INFO | LogLevel::VERSION if verbose => {
                terminal::note(format_args!("{prefix}INFO {}", line.text))
            }
            _ => {}
        })
    }

    pub(crate) fn open(&self) -> Result<Device> {
        let path = self.path()?;
        // SAFETY: the user chose this library to be run, as they would for NCCL.
        #[allow(unsafe_code)]
        let plugin = unsafe { Plugin::load(path, self.abi) }?;
        let context = plugin.init(0)?;
        let (device, count) = (self.device, context.devices()?);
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
        })
    }

    /// The flags that make the same choices in another process.
    pub(crate) fn to_flags(&self) -> Result<Vec<OsString>> {
        let mut flags = vec![
            "--plugin".into(),
            self.path()?.into(),
            format!("--device={}", self.device).into(),
        ];
        flags.extend(self.abi.map(|version| format!("--abi={version}").into()));
        flags.extend(self.verbose.then(|| "--verbose".into()));
        Ok(flags)
    }

    fn path(&self) -> Result<PathBuf> {
        match &self.plugin {
            // Given a bare name, the dynamic loader would not look in the current directory.
            Some(path) if path.exists() => Ok(path::absolute(path)?),
            Some(name) => Ok(name.clone()),
            None => find_ours(&env::current_exe().context("cannot find this program's directory")?),
        }
    }
}

fn find_ours(program: &Path) -> Result<PathBuf> {
    let beside = program.parent().unwrap_or(program);
    let lib = beside.with_file_name("lib");
    let mut candidates = [beside, &lib]
        .into_iter()
        .flat_map(|directory| OUR_NAMES.map(|name| directory.join(name)));
    candidates.find(|path| path.exists()).with_context(|| {
        let (name, beside, lib) = (OUR_NAMES[0], beside.display(), lib.display());
        format!("{name} is in neither {beside} nor {lib}: build it, or name a plugin with --plugin")
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn our_plugin_is_sought_beside_the_program_and_then_in_lib() -> Result<()> {
        let prefix = tempfile::tempdir()?;
        let program = prefix.path().join("bin/multirail");
        assert!(
            find_ours(&program)
                .unwrap_err()
                .to_string()
                .contains("--plugin")
        );

        for library in [
            "lib/libnccl-net-multirail.so",
            "bin/libnccl_net_multirail.so",
        ] {
            let library = prefix.path().join(library);
            fs::create_dir(library.parent().unwrap())?;
            fs::write(&library, "")?;
            assert_eq!(find_ours(&program)?, library);
        }
        Ok(())
    }
}
