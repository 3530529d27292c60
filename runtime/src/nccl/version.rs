//! Which NCCL is calling, and the quirks that follow from that.

use std::ops::Range;

use crate::topology::HostHash;

/// The NCCL that has loaded the plugin.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    /// Such as 21805 for 2.18.5, or `None` if it cannot be asked.
    pub release: Option<i32>,
    /// The oldest version of the net plugin ABI whose `init` is the one that NCCL called.
    pub abi: u32,
}

impl Version {
    /// Whether it calls `finalize`. If it does not, the plugin must last as long as the process.
    pub(super) fn finalizes(self) -> bool {
        self.abi >= 11
    }

    /// Whether it may finalize a context that a child communicator, made with `splitShare`, still uses.
    pub(super) fn may_finalize_early(self) -> bool {
        const RELEASES: Range<i32> = 22800..22807;
        self.release.is_none_or(|it| RELEASES.contains(&it))
    }

    /// Whether its NVLink SHARP is known not to work with EFA.
    pub(super) fn has_broken_nvls(self) -> bool {
        self.release.is_some_and(|it| it < 21805)
    }

    /// Whether it is known never to look for a tuner in the net plugin's library.
    pub(super) fn predates_tuner(self) -> bool {
        self.release.is_some_and(|it| it < 22100)
    }

    /// Whether it tells `irecv` that a receive is LL's or LL128's.
    pub(super) fn marks_ll_receives(self) -> bool {
        self.abi >= 9
    }

    /// Whether it may lose the net plugin's library when it closes a tuner that it found there, and so
    /// give later communicators no tuner. NCCL 2.26 and the first releases of 2.27 do.
    pub(super) fn loses_unnamed_tuner(self) -> bool {
        self.abi == 10
    }

    /// NCCL 2.26 changed the hash, and brought ABI v10.
    pub(super) fn host_hash(self) -> HostHash {
        match self.abi {
            ..10 => HostHash::Before2_26,
            _ => HostHash::From2_26,
        }
    }
}
