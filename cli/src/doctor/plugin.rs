//! Which plugin NCCL would take, and whether it loads and starts.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::host::{Host, blame_damaged};
use super::nccl::Nccl;
use super::report::Finding;
use super::trial::{Loaded, Trial};
use crate::child::{self, Ending, Output};
use crate::survey::Libfabric;
use crate::units::counted;
use crate::{helper, plugin};

pub(super) const DEFAULT_NAME: &str = "libnccl-net.so";
const VARIABLE: &str = "NCCL_NET_PLUGIN";
const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The files that NCCL would try, in order. It stops at the first that starts and is wanted.
#[derive(Debug)]
pub(super) struct Search<'a> {
    host: &'a Host,
    missing: Vec<OsString>,
    attempts: Vec<Attempt>,
}

#[derive(Debug)]
struct Attempt {
    name: OsString,
    trial: Trial,
    output: Output,
    /// The library that kept it from loading, if one is damaged.
    damaged: Option<PathBuf>,
}

impl<'a> Search<'a> {
    pub(super) fn as_nccl_would(host: &'a Host, nccl: Option<&Nccl>) -> Result<Self> {
        let mut search = Self {
            host,
            missing: Vec::new(),
            attempts: Vec::new(),
        };
        for entry in entries(host.environment.get(VARIABLE)) {
            let mut names = spellings("libnccl-net-", entry).into_iter().peekable();
            while let Some(name) = names.next() {
                let attempt = Attempt::new(host, nccl, name)?;
                // A bare suffix may well be the name of a folder or a program.
                let is_suffix =
                    names.peek().is_some() && matches!(attempt.trial.loaded, Some(Err(_)));
                if is_suffix || attempt.is_missing() {
                    search.missing.push(attempt.name);
                    continue;
                }
                let loaded = attempt.loaded().is_some();
                let is_last = attempt.output.ending != Ending::Finished || attempt.serves(host);
                search.attempts.push(attempt);
                if is_last {
                    return Ok(search);
                } else if loaded {
                    break;
                }
            }
        }
        Ok(search)
    }

    /// The last plugin that loaded.
    pub(super) fn library(&self) -> Option<&Loaded> {
        self.attempts
            .iter()
            .filter_map(Attempt::loaded)
            .rfind(|loaded| loaded.name.is_some())
    }

    pub(super) fn libfabric(&self) -> Option<&Libfabric> {
        self.library()?.libfabric.as_ref()
    }

    /// Why the last file that was tried did not load.
    pub(super) fn loader_error(&self) -> Option<&str> {
        Some(
            self.attempts
                .last()?
                .trial
                .loaded
                .as_ref()?
                .as_ref()
                .err()?,
        )
    }

    /// The damaged library that kept the last file from loading.
    pub(super) fn damaged(&self) -> Option<&Path> {
        self.attempts.last()?.damaged.as_deref()
    }

    /// The plugin's warnings, if it started.
    pub(super) fn warnings(&self) -> &[String] {
        match self.attempts.last().map(|attempt| &attempt.trial) {
            Some(trial) if matches!(trial.started, Some(Ok(_))) => &trial.warnings,
            _ => &[],
        }
    }

    pub(super) fn findings(&self) -> Result<Vec<Finding>> {
        let use_ours = how_to_use_ours()?;
        let Some((last, earlier)) = self.attempts.split_last() else {
            return Ok(vec![self.nothing_found(&use_ours)]);
        };
        let earlier = earlier
            .iter()
            .map(|attempt| attempt.finding(&use_ours).into_warning());
        Ok(earlier.chain([last.finding(&use_ours)]).collect())
    }

    fn nothing_found(&self, use_ours: &str) -> Finding {
        let environment = &self.host.environment;
        let names = self.missing.join(OsStr::new(" or "));
        let cause = match (environment.get(VARIABLE), names.is_empty()) {
            (None, _) => format!("the dynamic loader finds no {}", names.display()),
            (_, true) => format!("{} turns plugins off", environment.quote(VARIABLE)),
            _ => format!(
                "{}, and the dynamic loader finds no {}",
                environment.quote(VARIABLE),
                names.display()
            ),
        };
        Finding::failed(
            format!("NCCL would run without a plugin: {cause}"),
            use_ours,
        )
    }
}

impl Attempt {
    fn new(host: &Host, nccl: Option<&Nccl>, name: OsString) -> Result<Self> {
        let program = helper::this_program()?;
        let abi = nccl.and_then(Nccl::newest_abi).unwrap_or(u8::MAX);
        let output = host.run(
            child::task(&program, "plugin")
                .args([&abi.to_string(), "--"])
                .arg(&name),
        )?;
        let mut attempt = Self {
            name,
            trial: output.findings().unwrap_or_default(),
            output,
            damaged: None,
        };
        let has_hung = matches!(attempt.output.ending, Ending::Hung(_));
        if attempt.loaded().is_none() && !attempt.is_missing() && !has_hung {
            let mut locate = child::task(&program, "locate");
            attempt.damaged = host.damaged_library(locate.arg("--").arg(&attempt.name));
        }
        Ok(attempt)
    }

    /// Whether the file itself is missing. If a dependency is, the loader's error starts with that
    /// name.
    fn is_missing(&self) -> bool {
        let absence = format!(
            "{}: cannot open shared object file: No such file",
            self.name.display()
        );
        matches!(&self.trial.loaded, Some(Err(loader_error)) if loader_error.starts_with(&absence))
    }

    fn loaded(&self) -> Option<&Loaded> {
        self.trial.loaded.as_ref()?.as_ref().ok()
    }

    fn serves(&self, host: &Host) -> bool {
        matches!(self.trial.started, Some(Ok(_)))
            && self.loaded().is_some_and(|loaded| is_wanted(host, loaded))
    }

    fn finding(&self, use_ours: &str) -> Finding {
        const REINSTALL: &str = "install the plugin again, built for this system";
        let (name, ending) = (self.name.display(), self.output.describe_ending());
        if let Some(damaged) = &self.damaged {
            return blame_damaged(&format!("{name} does not load"), damaged);
        }
        let loaded = match &self.trial.loaded {
            None => return Finding::failed(format!("loading {name} {ending}"), REINSTALL),
            Some(Err(loader_error)) => {
                let fix = match loader_error.split_once(": cannot open shared object file") {
                    _ if loader_error.contains("libfabric.so.1") => "see libfabric, below".into(),
                    Some((library, why)) if why.contains("No such file") => {
                        format!("install {library}, or add its folder to LD_LIBRARY_PATH")
                    }
                    Some((library, _)) => format!("let this user read {library}"),
                    None => REINSTALL.into(),
                };
                return Finding::failed(format!("{name} does not load: {loader_error}"), fix);
            }
            Some(Ok(loaded)) => loaded,
        };
        let path = &loaded.path;
        match &self.trial.started {
            _ if loaded.name.is_none() => Finding::failed(
                format!("{path} is not an NCCL net plugin of ABI v6 to v12"),
                use_ours,
            ),
            None => Finding::failed(
                format!("{path} loads, but starting it {ending}"),
                "see whether fi_info and nvidia-smi run, and what dmesg says of their drivers",
            ),
            Some(Err(error)) => Finding::failed(
                format!("{path} loads, but does not start: {error}"),
                "start with the other failures below; FI_LOG_LEVEL=info multirail bench --verbose shows more",
            ),
            Some(Ok(_)) if self.output.ending != Ending::Finished => Finding::failed(
                format!("{path} starts, but stopping it {ending}"),
                REINSTALL,
            ),
            Some(Ok(devices)) => self.success(path, &counted(*devices, "device"), use_ours),
        }
    }

    fn success(&self, path: &str, devices: &str, use_ours: &str) -> Finding {
        match self.trial.release.as_deref() {
            Some(RELEASE) => Finding::ok(format!(
                "{path} is multirail {RELEASE}, and starts with {devices}"
            )),
            Some(other) => Finding::warning(
                format!(
                    "{path} is multirail {other}, but this command and the checks below are of {RELEASE}"
                ),
                use_ours,
            ),
            None => Finding::warning(
                format!(
                    "{path} starts with {devices}, but is not multirail, which the checks below are about"
                ),
                use_ours,
            ),
        }
    }
}

/// Whether `NCCL_NET` lets NCCL take this plugin. NCCL compares the names ignoring only case.
pub(super) fn is_wanted(host: &Host, plugin: &Loaded) -> bool {
    let name = plugin.name.as_deref().unwrap_or_default();
    host.environment
        .get("NCCL_NET")
        .is_none_or(|wanted| wanted.eq_ignore_ascii_case(name))
}

fn entries(value: Option<&OsStr>) -> Vec<&OsStr> {
    match value {
        None => vec![DEFAULT_NAME.as_ref()],
        Some(value) if value.eq_ignore_ascii_case("none") => Vec::new(),
        Some(list) => {
            let entries = list.as_bytes().split(|&byte| byte == b',');
            entries
                .filter(|entry| !entry.is_empty())
                .map(OsStr::from_bytes)
                .collect()
        }
    }
}

/// An entry that is neither a path nor a library's name may be a suffix too.
pub(super) fn spellings(prefix: &str, entry: &OsStr) -> Vec<OsString> {
    let bytes = entry.as_bytes();
    let mut names = vec![entry.to_owned()];
    if !(bytes.contains(&b'/') || bytes.starts_with(b"lib") && bytes.ends_with(b".so")) {
        names.push([prefix.as_ref(), entry, ".so".as_ref()].join(OsStr::new("")));
    }
    names
}

/// What to type so that NCCL takes the library that came with this command.
pub(super) fn how_to_use_ours() -> Result<String> {
    let Some(library) = plugin::our_library()? else {
        return Ok(
            "this command came without the plugin: get that with make install, or from a package"
                .into(),
        );
    };
    let quote = |path: &Path| anyhow::Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
    let folder = library.with_file_name("multirail");
    Ok(if folder.join(DEFAULT_NAME).exists() {
        format!(
            "export {VARIABLE}=multirail LD_LIBRARY_PATH={}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}",
            quote(&folder)?
        )
    } else {
        format!("export {VARIABLE}={}", quote(&library)?)
    })
}
