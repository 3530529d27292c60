//! What one transfer moves, and what it tells the peer.

use std::sync::Weak;
use std::time::Duration;

use super::address::MAX_NOTIFICATION_BYTES;
use super::region::{Region, RemoteRegion, check_bounds};
use crate::error::{Error, Side, TransferError};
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
    /// The [lifetimes](Region::lifetime) of the local regions that they name.
    pub(super) locals: Vec<Weak<()>>,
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
        check_bounds(Side::Local, local.len(), local_offset, len)?;
        check_bounds(Side::Remote, remote.len(), remote_offset, len)?;
        self.note_local(local);
        self.push(local, local_offset, remote, remote_offset, len);
        Ok(self)
    }

    /// Adds pages by their indices in `local` and in `remote`. The two lists pair up, and the two regions
    /// must have pages of the same size.
    pub fn pages(
        &mut self,
        local: &Region,
        local_pages: &[usize],
        remote: &RemoteRegion,
        remote_pages: &[usize],
    ) -> Result<&mut Self, Error> {
        let (page_bytes, theirs) = (local.page_bytes(), remote.page_bytes);
        if page_bytes != theirs {
            return Err(Error::Argument(format!(
                "the local region has pages of {page_bytes} bytes, and the remote one of {theirs}"
            )));
        } else if local_pages.len() != remote_pages.len() {
            let (ours, theirs) = (local_pages.len(), remote_pages.len());
            let text = format!("{ours} local pages cannot pair up with {theirs} remote ones");
            return Err(Error::Argument(text));
        }
        for (side, len, pages) in [
            (Side::Local, local.len(), local_pages),
            (Side::Remote, remote.len(), remote_pages),
        ] {
            if let Some(last) = pages.iter().copied().reduce(usize::max) {
                check_bounds(side, len, last.saturating_mul(page_bytes), page_bytes)?;
            }
        }
        self.note_local(local);
        self.segments.reserve(local_pages.len());
        // Pages that follow each other at both ends go as one.
        let mut next = 0;
        while next < local_pages.len() {
            let (here, there, mut count) = (local_pages[next], remote_pages[next], 1);
            while local_pages.get(next + count) == Some(&(here + count))
                && remote_pages[next + count] == there + count
            {
                count += 1;
            }
            let [here, there, len] = [here, there, count].map(|it| it * page_bytes);
            self.push(local, here, remote, there, len);
            next += count;
        }
        Ok(self)
    }

    fn note_local(&mut self, region: &Region) {
        let lifetime = region.lifetime();
        if !self.locals.iter().rev().any(|it| it.ptr_eq(&lifetime)) {
            self.locals.push(lifetime);
        }
    }

    /// Adds a range whose bounds have been checked.
    #[inline(always)]
    fn push(
        &mut self,
        local: &Region,
        here: usize,
        remote: &RemoteRegion,
        there: usize,
        len: usize,
    ) {
        let mut done = 0;
        while done < len {
            let (here, there) = ((here + done) as u64, (there + done) as u64);
            let part = (len - done).min(SEGMENT_BYTES_MAX);
            let segment = Segment::new(local.raw(), here, &remote.raw, there, part as u32);
            self.segments
                .push(segment.expect("it lies in both regions"));
            done += part;
        }
    }

    /// Has the peer's agent get a [notification](super::Agent::notification) of `bytes`, up to
    /// [`MAX_NOTIFICATION_BYTES`], once all is in place. A batch has at most one.
    pub fn notify(&mut self, bytes: &[u8]) -> Result<&mut Self, Error> {
        let (len, limit) = (bytes.len(), MAX_NOTIFICATION_BYTES);
        if len > limit {
            return Err(TransferError::MessageTooLong { len, limit }.into());
        } else if self.notification.is_some() {
            return Err(Error::Argument(
                "the batch has a notification already".into(),
            ));
        }
        self.notification = Some(bytes.to_vec());
        Ok(self)
    }

    /// Has `add` added to the peer's [counter](Region::counter) at `offset` in `remote`, once all is in place.
    /// A counter is 64 bits of host memory, at an address that is a multiple of 8. A batch has at most one signal.
    pub fn signal(
        &mut self,
        remote: &RemoteRegion,
        offset: usize,
        add: u64,
    ) -> Result<&mut Self, Error> {
        if self.signal.is_some() {
            return Err(Error::Argument("the batch has a signal already".into()));
        }
        check_bounds(Side::Remote, remote.len(), offset, size_of::<u64>())?;
        self.signal = Some(Signal::new(&remote.raw, offset as u64, add)?);
        Ok(self)
    }

    /// Has the transfer [cancelled](super::Transfer::cancel) if it has not ended this long after its start. It
    /// then ends with [`Error::TimedOut`]. Timeouts are noticed up to 13 ms late.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = Some(timeout);
        self
    }
}
