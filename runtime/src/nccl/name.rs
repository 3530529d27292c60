//! The name by which `NCCL_NET` selects the plugin.

use std::env;
use std::ffi::CStr;

/// The name that health checks look for in NCCL's line `Using network ...`.
pub const DEFAULT_NAME: &CStr = c"Libfabric";

const NAMES: [&str; 4] = ["Libfabric", "AWS Libfabric", "OFI", "multirail"];

/// Our spelling of `NCCL_NET`, if that is one of our names. Space around the value is kept, because
/// NCCL's comparison ignores only the case.
pub fn requested_name() -> Option<String> {
    let value = env::var("NCCL_NET").ok()?;
    let typed = value.trim();
    let name = NAMES.iter().find(|name| name.eq_ignore_ascii_case(typed))?;
    Some(value.replace(typed, name))
}
