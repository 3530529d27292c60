//! Tells Valgrind which bytes of a block may be touched: those of taken buffers, and no others.
//!
//! This does nothing without the `redzones` feature. Outside Valgrind it does not change the layout.

use core::ptr::NonNull;

/// The least number of unused bytes after each buffer.
pub(super) fn gap_bytes() -> usize {
    if memcheck::is_running() { 64 } else { 0 }
}

#[inline]
pub(super) fn allow(bytes: NonNull<[u8]>) {
    memcheck::set_access(bytes, true);
}

#[inline]
pub(super) fn forbid(bytes: NonNull<[u8]>) {
    memcheck::set_access(bytes, false);
}

#[cfg(feature = "redzones")]
mod memcheck {
    use core::ptr::NonNull;

    use crabgrind::memcheck::{MemState, mark_memory};

    /// False also if Valgrind's headers were missing at build time.
    pub(super) fn is_running() -> bool {
        crabgrind::VALGRIND_AVAILABLE && crabgrind::valgrind::running_mode().is_valgrind()
    }

    pub(super) fn set_access(bytes: NonNull<[u8]>, allowed: bool) {
        let state = if allowed {
            MemState::Defined
        } else {
            MemState::NoAccess
        };
        if crabgrind::VALGRIND_AVAILABLE {
            // The only error is that Memcheck is not running.
            let _ = mark_memory(bytes.as_ptr().cast(), bytes.len(), state);
        }
    }
}

#[cfg(not(feature = "redzones"))]
mod memcheck {
    use core::ptr::NonNull;

    pub(super) fn is_running() -> bool {
        false
    }

    #[inline]
    pub(super) fn set_access(_: NonNull<[u8]>, _allowed: bool) {}
}
