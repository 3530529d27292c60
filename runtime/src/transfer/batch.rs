//! What one transfer moves, and what it tells the peer.

use std::time::Duration;

use super::address::MAX_NOTIFICATION_BYTES;
use super::region::{Region, RemoteRegion, check_bounds};
use crate::error::{Error, TransferError};
use crate::raw::{Segment, Signal};

/// A longer range becomes several segments.
const SEGMENT_BYTES_MAX: usize = 1 << 30;

/// A list of ranges to [write](super::Peer::write) or [read](super::Peer::read), in any number of regions.
/// It may be used again, and a call that fails leaves it as it was.
///
/// The ranges move in no order, so their destinations should not overlap.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(super) segments: Vec<Segment>,
    pub(super) signal: Option<Signal>,
    pub(super) notification: Option<Vec<u8>>,
    pub(super) timeout: Option<Duration>,
}

impl Batch {
    /// One that moves nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the `len` bytes at `local_offset` in `local`, and at `remote_offset` in `remote`.
    pub fn range(
        &mut self,
        local: &Region,
        local_offset: usize,
        remote: &RemoteRegion,
        remote_offset: usize,
        len: usize,
    ) -> Result<&mut Self, Error> {
        check_bounds(local.len(), local_offset, len)?;
        check_bounds(remote.len(), remote_offset, len)?;
        for done in (0..len).step_by(SEGMENT_BYTES_MAX) {
            let [here, there] = [local_offset, remote_offset].map(|it| (it + done) as u64);
            let len = (len - done).min(SEGMENT_BYTES_MAX) as u32;
            (self.segments).push(Segment::new(local.raw(), here, &remote.0, there, len)?);
        }
        Ok(self)
    }

    /// Adds pages of `page_bytes` each, by their indices in `local` and in `remote`. The two lists pair up.
    pub fn pages(
        &mut self,
        local: &Region,
        local_pages: &[usize],
        remote: &RemoteRegion,
        remote_pages: &[usize],
        page_bytes: usize,
    ) -> Result<&mut Self, Error> {
        if local_pages.len() != remote_pages.len() {
            let (ours, theirs) = (local_pages.len(), remote_pages.len());
            let text = format!("{ours} local pages cannot pair up with {theirs} remote ones");
            return Err(Error::Argument(text));
        }
        for (len, pages) in [(local.len(), local_pages), (remote.len(), remote_pages)] {
            if let Some(last) = pages.iter().max() {
                check_bounds(len, last.saturating_mul(page_bytes), page_bytes)?;
            }
        }
        // Pages that follow each other at both ends go as one.
        let mut pairs = local_pages.iter().zip(remote_pages).peekable();
        while let Some((&here, &there)) = pairs.next() {
            let is_next = |count, (&a, &b): (&usize, &usize)| {
                (a.wrapping_sub(here), b.wrapping_sub(there)) == (count, count)
            };
            let mut count = 1;
            while pairs.next_if(|&pair| is_next(count, pair)).is_some() {
                count += 1;
            }
            self.range(
                local,
                here * page_bytes,
                remote,
                there * page_bytes,
                count * page_bytes,
            )?;
        }
        Ok(self)
    }

    /// Has the peer's agent get a [notification](super::Agent::notification) of `bytes`, up to
    /// [`MAX_NOTIFICATION_BYTES`], once all is in place. It replaces any that the batch had.
    pub fn notify(&mut self, bytes: &[u8]) -> Result<&mut Self, Error> {
        let (len, limit) = (bytes.len(), MAX_NOTIFICATION_BYTES);
        if len > limit {
            return Err(TransferError::MessageTooLong { len, limit }.into());
        }
        self.notification = Some(bytes.to_vec());
        Ok(self)
    }

    /// Has `add` added to the peer's [counter](Region::counter) at `offset` in `remote`, once all is in place.
    /// A counter is 64 bits of host memory, at an address that is a multiple of 8. It replaces any signal that the batch had.
    pub fn signal(
        &mut self,
        remote: &RemoteRegion,
        offset: usize,
        add: u64,
    ) -> Result<&mut Self, Error> {
        self.signal = Some(Signal::new(&remote.0, offset as u64, add)?);
        Ok(self)
    }

    /// Has the transfer [cancelled](super::Transfer::cancel) if it has not ended this long after its start. It
    /// then ends with [`Error::TimedOut`].
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = Some(timeout);
        self
    }
}
