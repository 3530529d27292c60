//! Everything that a protocol needs from the world around it.

use crate::memory::Pages;
use crate::rail::{self, Domain, Rail};
use crate::time::Instant;

/// The embedder's pages, NICs, clock and entropy.
pub trait Platform: Pages + Clone + Send + Sync + 'static {
    /// A NIC.
    type Domain: Domain;

    /// Reads a monotonic clock. The data path calls this for large messages, so it must be cheap.
    fn now(&self) -> Instant;

    /// Returns bits that a peer cannot guess. Never called on the data path.
    fn random(&self) -> u64;

    /// Lets other threads, and time, move on while a close or an abort waits.
    fn pause(&self);
}

pub(crate) type RailOf<P> = <<P as Platform>::Domain as Domain>::Rail;
pub(crate) type RegionOf<P> = <<P as Platform>::Domain as Domain>::Region;
pub(crate) type DirectoryOf<P> = <RailOf<P> as Rail>::Directory;
pub(crate) type PeerOf<P> = rail::Resolved<RailOf<P>>;
