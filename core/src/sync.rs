//! The one source of synchronization primitives, so that loom checks the code that ships.
//!
//! Loom cannot see inside `spin`, `crossbeam-queue` or `triomphe`. Under `cfg(loom)` they are
//! swapped for stand-ins built on loom's own types.

#[cfg(loom)]
mod modelled;
#[cfg(not(loom))]
mod native;
#[cfg(any(test, loom))]
pub(crate) mod spurious;

#[cfg(loom)]
pub use modelled::queue_waits;
#[cfg(loom)]
pub(crate) use modelled::*;
#[cfg(not(loom))]
pub(crate) use native::*;

/// A weak compare-and-swap that tests can make fail for no reason, as it does on Arm and as
/// neither x86 nor loom ever would. Returns whether `new` was stored; a failure orders nothing.
#[inline]
pub(crate) fn try_replace(word: &AtomicU64, current: u64, new: u64, success: Ordering) -> bool {
    #[cfg(any(test, loom))]
    if spurious::is_due() {
        return false;
    }
    word.compare_exchange_weak(current, new, success, Ordering::Relaxed)
        .is_ok()
}
