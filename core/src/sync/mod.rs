//! The one source of synchronization primitives, so that loom checks the code that ships.
//!
//! Loom cannot see inside `spin` or `triomphe`. Under `cfg(loom)` they are
//! swapped for stand-ins built on loom's own types. The shim also closes two gaps in loom:
//!
//! - Loom reorders a write only with the latest access to its atomic, so a thread's own load hides
//!   other threads' loads from the swap that follows it. The shim makes loads conflict.
//! - Neither loom nor x86 fails a weak compare-and-swap spuriously. All of ours go through
//!   [`try_replace`], which models and stress tests make fail in a chosen pattern.

pub(crate) mod handoff;
#[cfg(loom)]
mod modelled;
#[cfg(not(loom))]
mod native;
#[cfg(any(test, loom))]
pub(crate) mod spurious;
pub(crate) mod try_lock;

#[cfg(loom)]
pub(crate) use modelled::*;
#[cfg(not(loom))]
pub(crate) use native::*;

/// A weak compare-and-swap that tests can make fail for no reason, as it does on Arm and as
/// neither x86 nor loom ever would. Returns whether `new` was stored; a failure orders nothing.
pub(crate) fn try_replace(word: &AtomicU64, current: u64, new: u64, success: Ordering) -> bool {
    #[cfg(any(test, loom))]
    if spurious::is_due() {
        return false;
    }
    word.compare_exchange_weak(current, new, success, Ordering::Relaxed)
        .is_ok()
}
