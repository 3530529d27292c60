//! Tells Valgrind which bytes of a block may be touched: those of taken buffers, and no others.
//!
//! This does nothing without the `redzones` feature. Outside Valgrind it does not change the layout.

use core::ptr::NonNull;

/// The least number of unused bytes after each buffer.
pub(super) fn gap_bytes() -> usize {
    // `VALGRIND_AVAILABLE` is false if Valgrind's headers were missing at build time.
    #[cfg(feature = "redzones")]
    if crabgrind::VALGRIND_AVAILABLE && crabgrind::valgrind::running_mode().is_valgrind() {
        return 64;
    }
    0
}

#[cfg_attr(not(feature = "redzones"), expect(unused_variables))]
pub(super) fn set_access(bytes: NonNull<[u8]>, is_allowed: bool) {
    #[cfg(feature = "redzones")]
    if crabgrind::VALGRIND_AVAILABLE {
        use crabgrind::memcheck::{MemState, mark_memory};

        let state = match is_allowed {
            true => MemState::Defined,
            false => MemState::NoAccess,
        };
        // The only error is that Memcheck is not running.
        _ = mark_memory(bytes.as_ptr().cast(), bytes.len(), state);
    }
}
