//! Registered memory that transfers name, here and at any number of peers.

use alloc::boxed::Box;

use super::registration::Registration;
use crate::base::Error;
use crate::base::timeouts::{ABORT_GRACE, GRACE_WITHOUT_FENCE};
use crate::engine::Driver;
use crate::memory::{Memory, MemoryKind};
use crate::platform::Platform;
use crate::protocol::rma::Counters;
use crate::wire::RemoteRegion;

/// How to [export](Registration::export) memory. Start from `default()`, and set its fields.
#[derive(Default, derive_more::Debug)]
#[debug("ExportOptions(counters: {}, needs_flush: {needs_flush})", counters.is_some())]
#[non_exhaustive]
pub struct ExportOptions {
    /// What applies signals to device memory, which takes none without it. Host memory needs nothing.
    pub counters: Option<Box<dyn Counters>>,
    /// Whether a write can have landed without being visible, as on GPUs before Hopper. A peer then reads
    /// each stripe back, which costs its signal a round trip.
    pub needs_flush: bool,
}

/// Memory for [`Transfer`](super::Transfer)s: ours, and those of each peer that has its descriptor.
///
/// Dropping it withdraws it. Only the transfers that name it fail, with [`Error::RegionWithdrawn`], and once
/// the drop returns nothing reads or writes the memory. A signal to it that is on its way is lost.
///
/// That takes a round trip to each peer that has linked to the engine. If one has not answered after 250 ms,
/// the rails are fenced. Where they [cannot be](crate::rail::Capabilities::can_fence), the engine is closed
/// after 2 seconds, or at once if a link to it has ever been aborted.
#[derive(derive_more::Debug)]
#[debug("Region({:?})", self.memory())]
pub struct Region<P: Platform> {
    descriptor: RemoteRegion,
    registration: Registration<P>,
}

impl<P: Platform> Registration<P> {
    /// Makes it a region. An engine has up to [`MAX_REGIONS`](super::MAX_REGIONS).
    pub fn export(self, mut options: ExportOptions) -> Result<Region<P>, Error> {
        let Memory { len, kind, .. } = *self.memory();
        self.engine().need_rma("a region")?;
        let has_counters = kind == MemoryKind::Host || options.counters.is_some();
        let (id, location) =
            (self.engine().0.lock()).export_region(&self.memory, &mut options.counters)?;
        Ok(Region {
            descriptor: RemoteRegion::new(id, location, len, options.needs_flush, has_counters),
            registration: self,
        })
    }
}

impl<P: Platform> Region<P> {
    /// What peers need to reach it.
    pub fn descriptor(&self) -> RemoteRegion {
        self.descriptor
    }

    /// The range that was registered.
    pub fn memory(&self) -> &Memory {
        self.registration.memory()
    }
}

impl<P: Platform> AsRef<RemoteRegion> for Region<P> {
    fn as_ref(&self) -> &RemoteRegion {
        &self.descriptor
    }
}

impl<P: Platform> Drop for Region<P> {
    /// This stops peers. Dropping the registration then stops our own operations.
    fn drop(&mut self) {
        let engine = self.registration.engine();
        let (withdrawals, _counters) = engine.0.lock().withdraw(self.descriptor.id());
        let grace = match engine.0.limits.can_fence {
            true => ABORT_GRACE,
            false => GRACE_WITHOUT_FENCE,
        };
        // This thread may be the one that does upkeep, and a peer may be waiting for us just as we are for it.
        let is_released = |driver: &mut Driver<P>| !driver.awaits_release(withdrawals);
        engine
            .0
            .drive_until(grace, || _ = engine.run_jobs(), is_released);
        let outcome = engine.0.lock().end_withdrawal(withdrawals);
        if outcome.is_err() {
            engine.close();
        }
    }
}
