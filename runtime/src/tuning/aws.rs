//! Finds AWS's tuner, and learns whether it has anything to say on this host.

use std::env;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use multirail_nccl_abi::ResultCode;
use siphasher::sip::SipHasher13;

use super::aws_calls::{Context, Functions, Model};
use super::cells::Cells;
use super::library::Library;
use super::names::Collective;
use super::question::{Question, Shape};
use crate::config::Report;
use crate::environment;
use crate::lock::lock;

/// The names that aws-ofi-nccl's releases give it.
const FILES: [&str; 3] = [
    "libnccl-tuner-ofi.so",
    "libnccl-ofi-tuner.so",
    "libnccl-tuner-aws-ofi.so",
];
/// Where AWS's packages and images put it. The dynamic loader is asked first.
const FOLDERS: [&str; 6] = [
    "/opt/amazon/ofi-nccl/lib",
    "/opt/amazon/ofi-nccl/lib64",
    "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu",
    "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu",
    "/opt/amazon/aws-ofi-nccl/lib",
    "/opt/aws-ofi-nccl/lib",
];

/// AWS's tuner, on an instance type that it knows.
#[derive(Debug)]
pub struct AwsTuner {
    /// Its library.
    pub path: PathBuf,
    /// A digest of its choices, which differs between instance types and between some releases.
    pub digest: u16,
    functions: Functions,
}

/// Why AWS's tuner has no part in the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoAwsTuner {
    /// It was not looked for.
    #[error("this host is not on EC2")]
    NotOnEc2,
    /// None of its names is found.
    #[error("it is not installed")]
    NotInstalled,
    /// The loader's error.
    #[error("it does not load: {0}")]
    Unloadable(String),
    /// Its `init` returned this.
    #[error("{0:?} fails to start, with {1}: check OFI_NCCL_TUNER_TYPE")]
    Failed(PathBuf, ResultCode),
    /// Its `init` made no context.
    #[error(
        "{0:?} does not know this instance type, or OFI_NCCL_TUNER_TYPE or OFI_NCCL_FORCE_NUM_RAILS switches it off"
    )]
    Declined(PathBuf),
}

impl NoAwsTuner {
    /// Whether it is installed and broken, so that a job may have lost its tuning.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Unloadable(_) | Self::Failed(..))
    }
}

impl AwsTuner {
    pub(super) fn load(report: &Report) -> Result<Self, NoAwsTuner> {
        report.instance.as_ref().ok_or(NoAwsTuner::NotOnEc2)?;
        let (path, functions) = find()?;
        match with_plain_settings(report, || digest(functions)) {
            Ok(Some(digest)) => Ok(Self {
                path,
                digest,
                functions,
            }),
            Ok(None) => Err(NoAwsTuner::Declined(path)),
            Err(code) => Err(NoAwsTuner::Failed(path, code)),
        }
    }

    pub(super) fn init(
        &self,
        shape: Shape,
        model: &mut Model,
    ) -> Result<Option<Context>, NoAwsTuner> {
        let context = self.functions.init(shape, model);
        context.map_err(|code| NoAwsTuner::Failed(self.path.clone(), code))
    }
}

fn find() -> Result<(PathBuf, Functions), NoAwsTuner> {
    let folders = [""].into_iter().chain(FOLDERS).map(Path::new);
    let mut absence = NoAwsTuner::NotInstalled;
    for file in folders.flat_map(|folder| FILES.map(|file| folder.join(file))) {
        // If a library that it needs is missing, the loader's error starts with that name.
        let missing = format!("{}: cannot open shared object file", file.display());
        match Library::open(&file) {
            Ok(library) if library.is_multirail() => {}
            Ok(library) => match Functions::of(&library) {
                Some(functions) => return Ok((library.path().unwrap_or(file), functions)),
                None => {
                    absence = NoAwsTuner::Unloadable(format!(
                        "{file:?} has neither v3 nor v6 of NCCL's tuner"
                    ))
                }
            },
            Err(error) if error.starts_with(&missing) => {}
            Err(error) => absence = NoAwsTuner::Unloadable(error),
        }
    }
    Err(absence)
}

/// AWS's tuner reads all of aws-ofi-nccl's variables at its first `init`, and fails on a spelling that
/// only we take. Other threads may see the values meanwhile, so they keep their meaning.
fn with_plain_settings<T>(report: &Report, work: impl FnOnce() -> T) -> T {
    static CHANGING: Mutex<()> = Mutex::new(());
    let _only_changer = lock(&CHANGING);
    let mut originals = Vec::new();
    for (name, plain) in report.for_aws_tuner() {
        let original = env::var_os(name);
        if original != plain {
            environment::set(name, plain.as_deref());
            originals.push((name, original));
        }
    }
    let outcome = work();
    for (name, original) in originals {
        environment::set(name, original.as_deref());
    }
    outcome
}

/// Hashes its choices over a grid. Two hosts' libraries may differ and yet agree, and the same
/// library disagrees with itself on another instance type.
fn digest(functions: Functions) -> Result<Option<u16>, ResultCode> {
    let (mut hasher, mut has_context) = (SipHasher13::new(), false);
    for (nodes, per_node) in [4, 16, 64]
        .into_iter()
        .flat_map(|it| [(it, 1), (it, 2), (it, 8)])
    {
        let ranks = nodes * per_node;
        let Some(context) = functions.init(Shape { nodes, ranks }, &mut Model::default())? else {
            continue;
        };
        has_context = true;
        for collective in Collective::ALL {
            for power in 10..34 {
                let question = Question::new(collective, 1 << power);
                (context.choose(question, &[1.0; Cells::COUNT], Cells::ALL)).hash(&mut hasher);
            }
        }
    }
    Ok(has_context.then(|| hasher.finish() as u16))
}
