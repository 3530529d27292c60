//! The owner's side of a connection's sending end.

use super::end::{End, Peer};
use super::engine::Engine;
use crate::base::{Error, HostName, MAX_INLINE_BYTES, RequestId, rarely};
use crate::engine::Driver;
use crate::mr::Slice;
use crate::platform::Platform;
use crate::protocol::rma::Operation;
use crate::protocol::write::{NewSend, Offer};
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
    pub(super) end: End<P>,
    /// Whether an eager send may be waiting for its advertisement, which no poll would find in a ring.
    awaits_advert: bool,
}

impl<P: Platform> Sender<P> {
    pub(super) fn new(end: End<P>) -> Self {
        let awaits_advert = false;
        Self { end, awaits_advert }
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
    pub fn peer_private_data(&self) -> u64 {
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

    /// If the connection has failed, does now what dropping this would if it were not detached. Nothing then
    /// touches the memory of its requests, and its calls go on giving that error.
    pub fn abort_if_failed(&mut self) {
        self.end.abort_if_failed();
    }

    /// Starts to send `data` to the next receive buffer with `tag`.
    ///
    /// `None` means "not yet: call again". That is the answer while the oldest receive has no such
    /// buffer, unless the message can go eagerly, and while [`MAX_SENDS`](super::MAX_SENDS) are in flight.
    ///
    /// Where [posts are slow](crate::rail::Capabilities::has_slow_posts), a small send that follows another
    /// may leave later: when a request is next tested and not done, or else when upkeep finds the engine idle.
    #[inline(always)]
    pub fn send(&mut self, data: Slice<'_, P>, tag: i32) -> Result<Option<RequestId>, Error> {
        self.check(data)?;
        let (id, mut started) = (self.end.id, None);
        if let Some((mut driver, request, waiter)) = self.end.begin(1) {
            let offer = driver.send(id, waiter, &NewSend { request, data, tag });
            self.awaits_advert |= offer == Offer::TakenEagerly;
            started = (offer != Offer::Refused).then_some(request);
        }
        self.end.answer(started)
    }

    /// Starts to write `data` at `offset` in a buffer that the receiver has exported. Once the
    /// request is done, the bytes are in place, and a GPU that owns them sees them.
    ///
    /// One-sided operations are in no order with each other or with sends, and the receiver does
    /// not hear of them. Until it is done a write may land more than once, so the target must not
    /// change those bytes on the strength of a flag that it polls.
    ///
    /// `None` means "not yet: call again", as while [`MAX_SENDS`](super::MAX_SENDS) are in flight.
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
        let (id, mut started) = (self.end.id, None);
        self.end.engine.need_rma("a one-sided operation")?;
        let at = remote.locate(offset, len)?;
        if let Some((mut driver, request, waiter)) = self.end.begin(1) {
            match driver.start_one_sided(id, request, (remote, at), operation)? {
                true => started = Some(request),
                false => driver.progress_if_due(waiter),
            }
        }
        self.end.answer(started)
    }

    fn check(&self, data: Slice<'_, P>) -> Result<(), Error> {
        data.check_for(self.end.engine.id(), self.end.id)?;
        check_len(data.len(), self.end.engine.message_bytes_max())
    }

    /// Returns how many bytes were moved once `request` is done, which is less than was offered if
    /// the receive buffer was shorter. Its id is then free.
    ///
    /// Once the connection has failed, every request that was not done gives that error. On rails
    /// that can fence, nothing touches the memory of any by then. On others, drop the sender first, or
    /// [abort](Self::abort_if_failed) it.
    pub fn test(&mut self, request: RequestId) -> Result<Option<usize>, Error> {
        let (id, awaits_advert) = (self.end.id, &mut self.awaits_advert);
        let prepare =
            awaits_advert.then_some(|it: &mut Driver<P>| *awaits_advert = it.match_eager_sends(id));
        let size = self.end.test(request, request.index(), prepare)?;
        Ok(size.map(|size| size as usize))
    }
}

fn check_len(len: usize, limit: usize) -> Result<(), Error> {
    if len > limit {
        rarely(Err(Error::MessageTooLong { len, limit }))
    } else {
        Ok(())
    }
}
