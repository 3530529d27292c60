//! How much one scan of `/proc` reads of one user's reports.
//!
//! Root reads everyone's reports, and a user can start any number of processes. So the limit is by
//! user, and a user who exceeds it hides only their own reports.

use std::io;

/// A host whose NICs have no endpoint left has about 1,024 engines, of about 60 KiB each.
const BYTES_MAX: u64 = 128 << 20;
const PARTS_MAX: usize = 2048;

/// What is left of one user's quota.
#[derive(Debug)]
pub(crate) struct Quota {
    bytes: u64,
    parts: usize,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            bytes: BYTES_MAX,
            parts: PARTS_MAX,
        }
    }
}

impl Quota {
    pub(crate) fn take_bytes(&mut self, count: u64) -> io::Result<()> {
        self.bytes = self.bytes.checked_sub(count).ok_or_else(|| {
            io::Error::other(format!("its user's reports exceed {} MiB", BYTES_MAX >> 20))
        })?;
        Ok(())
    }

    /// Charges for one report, device or journal, each of which can cost far more than its text.
    pub(crate) fn take_part(&mut self) -> io::Result<()> {
        self.parts = self.parts.checked_sub(1).ok_or_else(|| {
            io::Error::other(format!(
                "its user has more than {PARTS_MAX} reports, devices and engines"
            ))
        })?;
        Ok(())
    }
}
