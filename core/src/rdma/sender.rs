//! The owner's side of a connection's sending end.

use super::end::{End, Peer};
use super::engine::Engine;
use crate::base::{Error, HostName, MAX_INLINE_BYTES, MAX_SENDS, RequestId, rarely};
use crate::mr::Slice;
use crate::platform::Platform;
use crate::protocol::write::{NewSend, Operation};
use crate::wire::RemoteBuffer;

/// The end of a connection that sends. Dropping it closes the connection, and aborts any requests
/// that are still in flight: once the drop returns, nothing touches their memory.
///
/// That takes up to 250 ms if the peer does not answer. On rails that
/// [cannot fence](crate::rail::Capabilities::can_fence) it then closes the engine, which takes up to
/// 100 ms more, and which [`detach_on_drop`](Self::detach_on_drop) avoids.
#[derive(derive_more::Debug)]
#[debug("Sender({end:?})")]
pub struct Sender<P: Platform> {
    end: End<P>,
    /// A bit for each id in use.
    in_use: [u64; MAX_SENDS / 64],
    /// Whether nothing has been tested since the last send was started.
    is_posting: bool,
}

impl<P: Platform> Sender<P> {
    pub(super) fn new(end: End<P>) -> Self {
        Self {
            end,
            in_use: [0; _],
            is_posting: false,
        }
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine<P> {
        &self.end.engine
    }

    /// The host of the other end.
    pub fn peer_host(&self) -> HostName {
        self.end.peer.host()
    }

    /// The engine of the other end.
    pub fn peer(&self) -> &Peer {
        &self.end.peer
    }

    /// The private data that the other end gave, in [`Engine::listen_with`].
    pub fn peer_private_data(&self) -> u32 {
        self.end.private_data
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.end.rails
    }

    /// Has its drop neither wait for what a NIC has already taken, nor stop it. That memory then
    /// stays in flight until its registration [is idle](super::Registration::is_idle). Dropping the
    /// registration sooner does the waiting and the stopping instead.
    pub fn detach_on_drop(&mut self) {
        self.end.is_detached = true;
    }

    /// Starts to send `data` to the next receive buffer with `tag`.
    ///
    /// `None` means "not yet: call again". That is the answer while the oldest receive has no such
    /// buffer, unless the message can go eagerly, and while [`MAX_SENDS`] are in flight.
    ///
    /// Small sends that are started in a row, and the next after those, may leave later: when a
    /// request is next tested and not done, or else when upkeep finds the engine idle.
    #[inline(always)]
    pub fn send(&mut self, data: Slice<'_, P>, tag: i32) -> Result<Option<RequestId>, Error> {
        self.check(data)?;
        let end = &self.end;
        let Some(mut driver) = end.engine.enter() else {
            return rarely(end.not_yet());
        };
        let Some(request) = self.free_id() else {
            driver.progress_meanwhile(end.home);
            return rarely(end.not_yet());
        };
        end.status.begin(request.index());
        let send = NewSend {
            request,
            data,
            tag,
            is_one_of_many: self.is_posting,
        };
        if !driver.send(end.id, end.home, &send) {
            return end.not_yet();
        }
        drop(driver);
        self.is_posting = true;
        Ok(Some(self.begin(request)))
    }

    /// Starts to write `data` at `offset` in a buffer that the receiver has exported. Once the
    /// request is done, the bytes are in place, and a GPU that owns them sees them.
    ///
    /// One-sided operations are in no order with each other or with sends, and the receiver does
    /// not hear of them. Until it is done a write may land more than once, so the target must not
    /// change those bytes on the strength of a flag that it polls.
    ///
    /// `None` means "not yet: call again", as while [`MAX_SENDS`] are in flight.
    pub fn write(
        &mut self,
        data: Slice<'_, P>,
        remote: &RemoteBuffer,
        offset: u64,
    ) -> Result<Option<RequestId>, Error> {
        self.check(data)?;
        self.start_one_sided(remote, offset, data.len(), Operation::Write(&data))
    }

    /// As [`write`](Self::write), for up to [`MAX_INLINE_BYTES`] that need no registration: they
    /// are copied during the call.
    pub fn write_inline(
        &mut self,
        data: &[u8],
        remote: &RemoteBuffer,
        offset: u64,
    ) -> Result<Option<RequestId>, Error> {
        let limit = MAX_INLINE_BYTES.min(self.end.engine.message_bytes_max());
        check_len(data.len(), limit)?;
        self.start_one_sided(remote, offset, data.len(), Operation::Inline(data))
    }

    /// Starts to fill `buffer` from `offset` in a buffer that the receiver has exported. Otherwise
    /// as [`write`](Self::write).
    pub fn read(
        &mut self,
        buffer: Slice<'_, P>,
        remote: &RemoteBuffer,
        offset: u64,
    ) -> Result<Option<RequestId>, Error> {
        self.check(buffer)?;
        self.start_one_sided(remote, offset, buffer.len(), Operation::Read(&buffer))
    }

    fn start_one_sided(
        &mut self,
        remote: &RemoteBuffer,
        offset: u64,
        len: usize,
        operation: Operation<'_, P>,
    ) -> Result<Option<RequestId>, Error> {
        let end = &self.end;
        end.engine.need_rma("a one-sided operation")?;
        let far = Some((remote.locate(offset, len)?, remote.is_host())).filter(|_| len > 0);
        let Some(mut driver) = end.engine.enter() else {
            return end.not_yet();
        };
        driver.admit(end.id, remote)?;
        let started = self.free_id().filter(|&request| {
            end.status.begin(request.index());
            driver.start_one_sided(end.id, request, far, operation)
        });
        let Some(request) = started else {
            driver.progress_meanwhile(end.home);
            return end.not_yet();
        };
        drop(driver);
        Ok(Some(self.begin(request)))
    }

    #[inline(always)]
    fn check(&self, data: Slice<'_, P>) -> Result<(), Error> {
        data.check_for(self.end.engine.id(), self.end.id)?;
        check_len(data.len(), self.end.engine.message_bytes_max())
    }

    #[inline(always)]
    fn begin(&mut self, request: RequestId) -> RequestId {
        self.in_use[request.index() / 64] |= 1 << (request.index() % 64);
        self.end.note_started();
        request
    }

    #[inline(always)]
    fn free_id(&self) -> Option<RequestId> {
        let word = self.in_use.iter().position(|&word| word != u64::MAX)?;
        let bit = self.in_use[word].trailing_ones() as u8;
        Some(RequestId((word * 64) as u8 + bit))
    }

    /// Returns how many bytes were moved once `request` is done, which is less than was offered if
    /// the receive buffer was shorter. Its id is then free.
    ///
    /// Once the connection has failed, every request that was not done gives that error. On rails
    /// that can fence, nothing touches the memory of any by then. On others, drop the sender first.
    #[inline(always)]
    pub fn test(&mut self, request: RequestId) -> Result<Option<usize>, Error> {
        let (word, bit) = (request.index() / 64, 1 << (request.index() % 64));
        if self.in_use[word] & bit == 0 {
            return rarely(Err(Error::UnknownRequest));
        }
        self.is_posting = false;
        let size = self.end.test(request.index(), |_| {})?;
        if size.is_some() {
            self.in_use[word] &= !bit;
            self.end.note_reported_done();
        }
        Ok(size.map(|size| size as usize))
    }
}

#[inline(always)]
fn check_len(len: usize, limit: usize) -> Result<(), Error> {
    if len > limit {
        rarely(Err(Error::MessageTooLong { len, limit }))
    } else {
        Ok(())
    }
}
