//! Stops a job's victim, and then continues or kills it.

use std::ffi::c_int;
use std::fs;

use crate::rank::Rank;
use crate::traffic::until;

/// Returns if another rank continues this one.
pub(crate) fn stop_here(rank: &Rank) {
    rank.tell_process_id("victim");
    // SAFETY: it only stops this process.
    unsafe { libc::raise(libc::SIGSTOP) };
}

pub(crate) fn die_here() -> ! {
    // SAFETY: it only ends this process.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be caught")
}

/// Returns the victim's process id once it has stopped.
pub(crate) fn await_stop(rank: &Rank) -> c_int {
    let victim = rank.hear_process_id("victim").cast_signed();
    until(|| {
        fs::read_to_string(format!("/proc/{victim}/status"))
            .unwrap()
            .contains("(stopped)")
    });
    victim
}

pub(crate) fn signal(stopped_victim: c_int, signal: c_int) {
    // SAFETY: it is a rank of this job, which is stopped, so the id is still its own.
    assert_eq!(unsafe { libc::kill(stopped_victim, signal) }, 0);
}
