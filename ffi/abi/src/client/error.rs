//! How loading or calling a plugin fails.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::{ResultCode, Version};

/// The result of a call into a plugin.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to load or call a plugin. Calls go by their names in NCCL's headers.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    #[error("cannot load the plugin")]
    Load(#[source] libloading::Error),
    #[error("{} is not an NCCL net plugin of ABI v6 to v12", path.display())]
    NotAPlugin { path: PathBuf },
    #[error("{} does not export ABI {version}", path.display())]
    VersionNotExported { path: PathBuf, version: Version },
    #[error("the plugin has no {call}")]
    Missing { call: &'static str },
    /// The plugin returned an error. `warning` is the last that it logged on the calling thread.
    #[error("{call} returned {code}{}", warning.as_ref().map_or(String::new(), |text| format!(": {text}")))]
    Call {
        call: &'static str,
        code: ResultCode,
        warning: Option<String>,
    },
    #[error("{call} succeeded without giving a valid {output}")]
    BadOutput {
        call: &'static str,
        output: &'static str,
    },
    #[error("{bytes} bytes are too many for {call} in this version of the ABI")]
    TooLarge { call: &'static str, bytes: usize },
    #[error("cannot map memory")]
    Map(#[source] io::Error),
    #[error("no connection after {0:?}")]
    ConnectTimeout(Duration),
}

impl Error {
    /// The code that the plugin returned, if that is what went wrong.
    pub fn code(&self) -> Option<ResultCode> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}
