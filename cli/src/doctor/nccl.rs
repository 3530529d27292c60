//! Whether each NCCL that a job might use can call the plugin.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use object::{Object, ObjectSection, ReadCache};

use super::host::Host;
use super::plugin::DEFAULT_NAME;
use super::report::Finding;
use super::trial::Loaded;

const SYSTEM_NAMES: [&str; 2] = ["libnccl.so.2", "librccl.so.1"];
/// Where a folder of Python's packages has NCCL. Some builds of PyTorch link it into their own.
const PYTORCH_FILES: [&str; 4] = [
    "nvidia/nccl/lib/libnccl.so.2",
    "torch/lib/libnccl.so.2",
    "torch/lib/librccl.so",
    "torch/lib/libtorch_cuda.so",
];
/// These releases of NCCL forget `NCCL_NET_PLUGIN` when they unload the plugin, after the last
/// communicator.
const FORGETFUL_RELEASES: [&str; 2] = ["2.28.", "2.29."];

/// What an NCCL library's `.rodata` says about it. None of its code is run.
#[derive(Debug)]
pub(super) struct Nccl {
    /// Its owner, release and path.
    title: String,
    release: Option<String>,
    /// The versions whose symbols it looks for.
    abis: BTreeSet<u8>,
    /// Whether it has GIN, and so reads GIN's variables.
    pub(super) has_gin: bool,
}

/// The NCCLs that a job might use, or why the one that was named cannot be read.
#[derive(Debug)]
pub(super) struct Libraries(Result<Vec<Nccl>>);

impl Libraries {
    pub(super) fn find(host: &Host, named: Option<&Path>) -> Result<Self> {
        Ok(Self(match named {
            Some(path) => (Nccl::read("", path).map(|nccl| vec![nccl]))
                .with_context(|| format!("cannot read NCCL from {}", path.display())),
            // A file with no NCCL in it is normal, as when PyTorch uses the system's.
            None => Ok((installed(host)?.iter())
                .filter_map(|(owner, path)| Nccl::read(owner, path).ok())
                .collect()),
        }))
    }

    /// The likeliest: PyTorch's comes before the system's.
    pub(super) fn of_the_job(&self) -> Option<&Nccl> {
        self.0.as_ref().ok()?.first()
    }

    pub(super) fn check(&self, host: &Host, plugin: Option<&Loaded>) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        match &self.0 {
            Err(error) => findings.push(Finding::failed(
                format!("{error:#}"),
                "give --nccl the path of a libnccl.so.2",
            )),
            Ok(all) if all.is_empty() => findings.push(Finding::warning(
                "neither the dynamic loader nor python3 has an NCCL, so the plugin's ABI was not checked",
                "activate the job's Python environment, or name its library with --nccl",
            )),
            Ok(all) => {
                for nccl in all {
                    findings.push(nccl.suits(plugin));
                    findings.extend(nccl.reloads_another(host, plugin)?);
                }
            }
        }
        Ok(findings)
    }
}

fn installed(host: &Host) -> Result<Vec<(&'static str, PathBuf)>> {
    let mut files = Vec::from_iter(of_pytorch(host).map(|path| ("PyTorch's ", path)));
    for name in SYSTEM_NAMES {
        let path = host
            .locate(name)?
            .filter(|path| !files.iter().any(|(_, known)| is_same_file(known, path)));
        files.extend(path.map(|path| ("", path)));
    }
    Ok(files)
}

fn of_pytorch(host: &Host) -> Option<PathBuf> {
    let mut python = Command::new("python3");
    // Importing torch would take seconds.
    python.args([
        "-c",
        "import sys; print(*filter(None, sys.path), sep='\\n')",
    ]);
    let folders = host.run(&mut python).ok()?.stdout;
    let mut files = folders
        .lines()
        .flat_map(|folder| PYTORCH_FILES.map(|file| Path::new(folder).join(file)));
    files.find(|file| file.exists())
}

pub(super) fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!([one, other].map(fs::canonicalize), [Ok(one), Ok(other)] if one == other)
}

impl Nccl {
    fn read(owner: &str, path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        // Most of the file is GPU code, which is left unread.
        let file = ReadCache::new(File::open(path)?);
        let library = object::File::parse(&file)
            .ok()
            .context("it is not a library")?;
        let constants = library
            .section_by_name(".rodata")
            .map(|section| section.data())
            .transpose()?;
        let constants = constants.unwrap_or_default();
        let release = numbers_after("NCCL version ", constants)
            .chain(numbers_after("RCCL version ", constants))
            .chain(numbers_after("RCCL version : ", constants))
            .find(|number| number.contains('.'));
        let shown = release.unwrap_or("of unknown version");
        let nccl = Self {
            title: format!("{owner}NCCL {shown} at {}", path.display()),
            release: release.map(String::from),
            has_gin: memmem::find(constants, b"NCCL_GIN_TYPE").is_some(),
            abis: numbers_after("ncclNetPlugin_v", constants)
                .filter_map(|number| number.trim_end_matches('.').parse().ok())
                .collect(),
        };
        ensure!(!nccl.abis.is_empty(), "it loads no net plugins");
        Ok(nccl)
    }

    pub(super) fn newest_abi(&self) -> Option<u8> {
        self.abis.last().copied()
    }

    /// Whether a wrong word in `NCCL_ALGO` or `NCCL_PROTO` is an error. That came with ABI v9, in 2.24.
    pub(super) fn refuses_unknown_words(&self) -> bool {
        self.newest_abi() >= Some(9)
    }

    fn suits(&self, plugin: Option<&Loaded>) -> Finding {
        let (title, takes) = (&self.title, range(self.abis.iter()));
        let Some(plugin) = plugin else {
            return Finding::skipped(format!(
                "{title} takes ABI {takes}, and has no plugin to call"
            ));
        };
        match plugin.abis.iter().rfind(|abi| self.abis.contains(abi)) {
            Some(abi) => Finding::ok(format!("{title} would call the plugin through ABI v{abi}")),
            None => Finding::failed(
                format!(
                    "{title} takes ABI {takes}, but the plugin has {}",
                    range(plugin.abis.iter())
                ),
                if self.abis.last() < plugin.abis.first() {
                    "upgrade NCCL, or the PyTorch that brings it"
                } else {
                    "upgrade the plugin"
                },
            ),
        }
    }

    fn reloads_another(&self, host: &Host, plugin: Option<&Loaded>) -> Result<Option<Finding>> {
        let release = self.release.as_deref().unwrap_or_default();
        let forgets = FORGETFUL_RELEASES
            .iter()
            .any(|series| release.starts_with(series));
        let pinned = host.environment.nccl_number("NCCL_NET_PLUGIN_REF_COUNT") > Some(0);
        let Some(plugin) = plugin.filter(|_| forgets && !pinned) else {
            return Ok(None);
        };
        let successor = match host.locate(DEFAULT_NAME)? {
            Some(path) if is_same_file(&path, plugin.path.as_ref()) => return Ok(None),
            Some(path) => path.display().to_string(),
            None => "no plugin".into(),
        };
        Ok(Some(Finding::warning(
            format!(
                "NCCL {release} forgets NCCL_NET_PLUGIN when a process's last communicator ends, and its next would get {successor}"
            ),
            "export NCCL_NET_PLUGIN_REF_COUNT=1",
        )))
    }
}

/// The digits and dots that follow each `prefix`.
fn numbers_after<'a>(prefix: &'a str, bytes: &'a [u8]) -> impl Iterator<Item = &'a str> {
    memmem::find_iter(bytes, prefix).filter_map(move |start| {
        let mut runs =
            bytes[start + prefix.len()..].split(|byte| !matches!(byte, b'0'..=b'9' | b'.'));
        str::from_utf8(runs.next()?).ok()
    })
}

fn range<'a>(mut abis: impl DoubleEndedIterator<Item = &'a u8>) -> String {
    let ends = [abis.next(), abis.next_back()].into_iter().flatten();
    Vec::from_iter(ends.map(|abi| format!("v{abi}"))).join(" to ")
}
