//! Makes each rank a host, whose name the others' logs must give.

use std::fs;

use multirail_nccl_abi::client::{Context, Result};

use super::veth;
use crate::rank::Rank;
use crate::setup::Setup;

/// Without root all ranks keep the machine's name.
pub(crate) fn take_name(rank: &Rank) {
    let name = format!("host-{}", rank.number);
    // SAFETY: `name` has that length, and only this thread's new namespace is renamed.
    unsafe {
        if libc::unshare(libc::CLONE_NEWUTS) == 0 {
            libc::sethostname(name.as_ptr().cast(), name.len());
        }
    }
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    // The plugin keeps at least the end of the first label.
    let label = name.trim().split('.').next().unwrap().as_bytes();
    rank.tell(
        &format!("name-{}", rank.number),
        &label[label.len().saturating_sub(6)..],
    );
}

pub(super) fn boot(rank: &Rank) -> Result<Context> {
    take_name(rank);
    if !Setup::current().is_simulated() {
        veth::plug_in(rank);
    }
    rank.init()
}

pub(crate) fn name_of(rank: &Rank, peer: usize) -> String {
    String::from_utf8(rank.hear(&format!("name-{peer}"))).unwrap()
}
