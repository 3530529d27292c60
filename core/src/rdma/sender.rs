//! The owner's side of a connection's sending end.

use core::fmt;

use super::end::End;
use super::{Engine, Error, MAX_SENDS, RequestId, Slice, rarely};
use crate::platform::Platform;

/// The end of a connection that sends. Dropping it closes the connection, and aborts any sends
/// that are still in flight.
pub struct Sender<P: Platform> {
    end: End<P>,
    /// A bit for each id in use.
    in_use: [u64; MAX_SENDS / 64],
}

impl<P: Platform> Sender<P> {
    pub(super) fn new(end: End<P>) -> Self {
        Self {
            end,
            in_use: [0; _],
        }
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine<P> {
        &self.end.engine
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.end.rails
    }

    /// Starts to send `data` to the next receive buffer with `tag`.
    ///
    /// `None` means "not yet: call again". That is the answer while the oldest receive has no such
    /// buffer, unless the message can go eagerly, and while [`MAX_SENDS`] are in flight.
    #[inline(always)]
    pub fn send(&mut self, data: Slice<'_, P>, tag: i32) -> Result<Option<RequestId>, Error> {
        let End {
            engine,
            id,
            board,
            home,
            ..
        } = &self.end;
        data.check_engine(engine)?;
        if data.len() > engine.message_bytes_max() {
            return rarely(Err(Error::MessageTooLong {
                len: data.len(),
                limit: engine.message_bytes_max(),
            }));
        }
        let Some(mut driver) = engine.enter() else {
            return rarely(board.check().map(|()| None));
        };
        let free = self.free_id();
        let looked = free.is_none()
            || driver.with_sender(*id, |outgoing, link, io| Ok(outgoing.has_advert(link, io)))
                != Some(true);
        if looked {
            driver.progress(*home);
        }
        let Some(request) = free else {
            return rarely(board.check().map(|()| None));
        };
        board.begin(request.index());
        if driver.with_sender(
            *id,
            #[inline(always)]
            |outgoing, link, io| outgoing.send(link, io, request, data, tag),
        ) != Some(true)
        {
            // The caller may do nothing but call this again.
            if !looked {
                driver.progress(*home);
            }
            return board.check().map(|()| None);
        }
        drop(driver);
        self.in_use[request.index() / 64] |= 1 << (request.index() % 64);
        self.end.outstanding += 1;
        Ok(Some(request))
    }

    #[inline(always)]
    fn free_id(&self) -> Option<RequestId> {
        let word = self.in_use.iter().position(|&word| word != u64::MAX)?;
        Some(RequestId(
            (word * 64) as u8 + self.in_use[word].trailing_ones() as u8,
        ))
    }

    /// Returns how many bytes were sent once `request` is done, which is less than was offered if
    /// the receive buffer was shorter. Its id is then free.
    ///
    /// Once the connection has failed, every request that was not done gives that error.
    #[inline(always)]
    pub fn test(&mut self, request: RequestId) -> Result<Option<usize>, Error> {
        let (word, bit) = (request.index() / 64, 1 << (request.index() % 64));
        if self.in_use[word] & bit == 0 {
            return rarely(Err(Error::UnknownRequest));
        }
        let size = self.end.test(request.index(), |_| {})?;
        if size.is_some() {
            self.in_use[word] &= !bit;
            self.end.outstanding -= 1;
        }
        Ok(size.map(|size| size as usize))
    }
}

impl<P: Platform> fmt::Debug for Sender<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.end).finish()
    }
}
