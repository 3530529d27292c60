//! The name by which `NCCL_NET` selects the plugin.

use std::env;
use std::ffi::{CStr, CString};

/// The one that health checks look for in `Using network ...`.
pub(crate) const DEFAULT: &CStr = c"Libfabric";

const ALL: [&str; 4] = ["Libfabric", "AWS Libfabric", "OFI", "multirail"];

/// Our spelling of `NCCL_NET`, if that is one of our names. NCCL ignores the case but not the space
/// around it, so that stays.
pub(crate) fn asked_for() -> Option<CString> {
    let value = env::var("NCCL_NET").ok()?;
    let typed = value.trim();
    let name = ALL.iter().find(|name| name.eq_ignore_ascii_case(typed))?;
    CString::new(value.replace(typed, name)).ok()
}
