//! A transfer, as its owner describes it. Its parts are plain values whose bounds have been checked.

use crate::base::{Error, Result, rarely};
use crate::wire::{Counter, Location, RegionId, RemoteRegion};

/// Some bytes of one of our regions, and as many of a peer's.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub(super) local: RegionId,
    pub(super) local_offset: u64,
    pub(super) remote: RegionId,
    pub(super) location: Location,
    pub(super) needs_flush: bool,
    pub(super) len: u32,
}

impl Segment {
    /// The `len` bytes at `local_offset` in `local`, and at `remote_offset` in `remote`. They may be none.
    ///
    /// `local` is a [`Region`](crate::rdma::Region), of the engine that the transfer will run on.
    #[inline]
    pub fn new(
        local: &impl AsRef<RemoteRegion>,
        local_offset: u64,
        remote: &RemoteRegion,
        remote_offset: u64,
        len: u32,
    ) -> Result<Self, Error> {
        check_bounds(local.as_ref(), local_offset, len)?;
        check_bounds(remote, remote_offset, len)?;
        Ok(Self {
            local: local.as_ref().id(),
            local_offset,
            remote: remote.id(),
            location: remote.location().plus(remote_offset),
            needs_flush: remote.needs_flush(),
            len,
        })
    }
}

/// An add to a 64-bit counter in a peer's region, which wraps.
#[derive(Clone, Copy, Debug)]
pub struct Signal(pub(super) Counter);

impl Signal {
    /// Adds `add` to the counter at `offset` in `remote`, whose address must be a multiple of 8.
    #[inline]
    pub fn new(remote: &RemoteRegion, offset: u64, add: u64) -> Result<Self, Error> {
        check_bounds(remote, offset, 8)?;
        if !remote.has_counters() {
            return Err(Error::BadCounter(
                "the peer's CPU cannot reach that device memory",
            ));
        }
        if u64::from(remote.location().alignment).wrapping_add(offset) % 8 != 0 {
            return Err(Error::BadCounter("its address is not a multiple of 8"));
        }
        Ok(Self(Counter {
            region: remote.id(),
            offset: offset.into(),
            add: add.into(),
        }))
    }
}

#[inline]
fn check_bounds(region: &RemoteRegion, offset: u64, len: u32) -> Result {
    let size = region.size();
    match offset.checked_add(len.into()) {
        Some(end) if end <= size => Ok(()),
        _ => rarely(Err(Error::OutsideRegion {
            offset,
            len: len as usize,
            size,
        })),
    }
}

/// A list of segments to put or to get, in no order, and what the peer is told once they are in place.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    pub(crate) is_get: bool,
    pub(crate) segments: &'a [Segment],
    pub(crate) signal: Option<Signal>,
    pub(crate) notification: Option<&'a [u8]>,
}

impl<'a> Transfer<'a> {
    /// Copies each of `segments` to the peer.
    pub fn put(segments: &'a [Segment]) -> Self {
        Self {
            is_get: false,
            segments,
            signal: None,
            notification: None,
        }
    }

    /// Copies each of `segments` from the peer.
    pub fn get(segments: &'a [Segment]) -> Self {
        Self {
            is_get: true,
            ..Self::put(segments)
        }
    }

    /// The same, followed by `signal`.
    #[must_use]
    pub fn with_signal(self, signal: Signal) -> Self {
        let signal = Some(signal);
        Self { signal, ..self }
    }

    /// The same, followed by up to [`MAX_NOTIFICATION_BYTES`](crate::rdma::MAX_NOTIFICATION_BYTES) for the
    /// peer's [agent](crate::rdma::Agent::take_notifications).
    #[must_use]
    pub fn with_notification(self, bytes: &'a [u8]) -> Self {
        let notification = Some(bytes);
        Self {
            notification,
            ..self
        }
    }
}
