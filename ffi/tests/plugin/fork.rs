//! Forking as a data loader does.

use std::panic::{self, AssertUnwindSafe};

/// Forks a child that does `work` and calls `exit`, and waits for it.
pub(crate) fn in_a_forked_child(work: impl FnOnce()) {
    // SAFETY: the only other busy thread is the plugin's, whose part in this is what is tested.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets a timer, which ends a child that hangs.
        unsafe { libc::alarm(60) };
        let failed = panic::catch_unwind(AssertUnwindSafe(work)).is_err();
        // SAFETY: this is the child's only thread, apart from any of the plugin's.
        unsafe { libc::exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the forked child's wait status");
}
