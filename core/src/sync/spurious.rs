//! Makes chosen weak compare-and-swaps fail.

use core::cell::Cell;

std::thread_local! {
    // A loom model runs all its threads on one real thread, so they share this.
    static PATTERN: Cell<u64> = const { Cell::new(0) };
}

/// From now on this thread's `n`th weak compare-and-swap fails if bit `n % 64` of `pattern` is set.
#[cfg_attr(not(loom), allow(unreachable_pub))]
pub fn fail_weak_swaps(pattern: u64) {
    PATTERN.set(pattern);
}

pub(super) fn is_due() -> bool {
    PATTERN.replace(PATTERN.get().rotate_right(1)) & 1 == 1
}
