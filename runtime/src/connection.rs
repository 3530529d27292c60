//! The two ends of a connection, and what can be started on each.

use std::fmt;
use std::sync::Arc;

use crate::queue::{Queue, Work};
use crate::raw::{self, RequestId};
use crate::{Buffer, Endpoint, Error, Exported, RemoteBuffer, Request, TransferError};

enum Transmit {
    Send(Buffer, i32),
    Write(Buffer, RemoteBuffer, u64),
    Inline(Vec<u8>, RemoteBuffer, u64),
    Read(Buffer, RemoteBuffer, u64),
}

impl Transmit {
    fn into_buffer(self) -> Buffer {
        match self {
            Self::Send(buffer, _) | Self::Write(buffer, ..) | Self::Read(buffer, ..) => buffer,
            Self::Inline(..) => unreachable!("an inline write gives nothing back"),
        }
    }
}

impl Work for Transmit {
    type End = raw::Sender;

    fn lane(&self) -> Option<i32> {
        if let Self::Send(_, tag) = self {
            Some(*tag)
        } else {
            None
        }
    }

    fn post(&self, sender: &mut raw::Sender) -> Result<Option<RequestId>, TransferError> {
        match self {
            Self::Send(buffer, tag) => sender.send(buffer.contents()?, *tag),
            Self::Write(buffer, remote, offset) => {
                sender.write(buffer.contents()?, remote, *offset)
            }
            Self::Inline(bytes, remote, offset) => sender.write_inline(bytes, remote, *offset),
            Self::Read(buffer, remote, offset) => sender.read(buffer.contents()?, remote, *offset),
        }
    }

    fn test(&mut self, sender: &mut raw::Sender, id: RequestId) -> Result<bool, TransferError> {
        let size = sender.test(id)?;
        if let (Self::Send(buffer, _), Some(size)) = (self, size) {
            buffer.set_len(size);
        }
        Ok(size.is_some())
    }
}

/// The end of a connection that sends, writes and reads.
///
/// Clones are the same end. It closes once they, and all its requests, have been dropped.
#[derive(Clone)]
pub struct Sender(Arc<Queue<Transmit>>);

impl Sender {
    pub(crate) fn new(endpoint: &Endpoint, sender: raw::Sender) -> Self {
        Self(Queue::new(endpoint, sender))
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.0.with_end(|sender| sender.rails())
    }

    /// Sends `message`. The n-th send with some tag meets the n-th receive buffer with that tag, and
    /// is done only once that has been posted. If it is shorter, the message is cut to fit.
    ///
    /// The buffer comes back with its length set to what was sent. Sends and receives that are
    /// started in a row, and the next after those, may wait up to 51 ms if no request is polled.
    pub fn send(&self, message: Buffer, tag: i32) -> Request<Buffer> {
        self.0
            .start(Transmit::Send(message, tag), Transmit::into_buffer)
    }

    /// Writes `data` at `offset` in a buffer that the receiver has [exported](Receiver::export).
    /// Once the request is done, the bytes are in place.
    ///
    /// One-sided operations are in no order with each other or with sends, and the receiver does
    /// not hear of them. To tell it, send a message when they are done: until then, a write may
    /// land more than once.
    ///
    /// ```
    /// # let endpoint = multirail::Runtime::new(multirail::config::Config::loopback(2))?.open(0)?;
    /// # let listener = endpoint.listen()?;
    /// # let (connecting, accepting) = (endpoint.connect(&listener.handle()), listener.accept());
    /// # let (sender, receiver) = (connecting.wait()?, accepting.wait()?);
    /// let exported = receiver.export(endpoint.buffer(4096)?)?;
    /// let remote = exported.remote();
    ///
    /// let mut data = endpoint.buffer(3)?;
    /// data.copy_from_slice(b"abc");
    /// sender.write(data, &remote, 100).wait()?;
    /// sender.write_inline(b"de", &remote, 103).wait()?;
    /// assert_eq!(&*sender.read(endpoint.buffer(5)?, &remote, 100).wait()?, b"abcde");
    /// assert!(sender.write_inline(b"too far", &remote, 4090).wait().is_err());
    /// # Ok::<(), multirail::Error>(())
    /// ```
    pub fn write(&self, data: Buffer, remote: &RemoteBuffer, offset: u64) -> Request<Buffer> {
        self.0.start(
            Transmit::Write(data, *remote, offset),
            Transmit::into_buffer,
        )
    }

    /// As [`write`](Self::write), for a copy of up to [`MAX_INLINE_BYTES`](crate::MAX_INLINE_BYTES).
    pub fn write_inline(&self, data: &[u8], remote: &RemoteBuffer, offset: u64) -> Request<()> {
        self.0
            .start(Transmit::Inline(data.to_vec(), *remote, offset), drop)
    }

    /// Fills `buffer`, to its length, from `offset` in a buffer that the receiver has exported.
    pub fn read(&self, buffer: Buffer, remote: &RemoteBuffer, offset: u64) -> Request<Buffer> {
        self.0.start(
            Transmit::Read(buffer, *remote, offset),
            Transmit::into_buffer,
        )
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.with_end(|sender| sender.fmt(f))
    }
}

struct Group(Vec<(Buffer, i32)>);

impl Work for Group {
    type End = raw::Receiver;

    fn lane(&self) -> Option<i32> {
        None
    }

    fn post(&self, receiver: &mut raw::Receiver) -> Result<Option<RequestId>, TransferError> {
        let group = self
            .0
            .iter()
            .map(|(buffer, tag)| Ok((buffer.contents()?, *tag)));
        receiver.receive(&group.collect::<Result<Vec<_>, TransferError>>()?)
    }

    fn test(&mut self, receiver: &mut raw::Receiver, id: RequestId) -> Result<bool, TransferError> {
        let Some(sizes) = receiver.test(id)? else {
            return Ok(false);
        };
        for ((buffer, _), &size) in self.0.iter_mut().zip(&*sizes) {
            buffer.set_len(size as usize);
        }
        Ok(true)
    }
}

/// The end of a connection that receives, and that exports buffers.
///
/// Clones are the same end. It closes once they, and all its requests, have been dropped.
#[derive(Clone)]
pub struct Receiver(Arc<Queue<Group>>);

impl Receiver {
    pub(crate) fn new(endpoint: &Endpoint, receiver: raw::Receiver) -> Self {
        Self(Queue::new(endpoint, receiver))
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.0.with_end(|receiver| receiver.rails())
    }

    /// Receives the next message with `tag`, up to the capacity of `buffer`, which comes back with
    /// its length set to what arrived.
    ///
    /// Receives are served in order, whatever their tags: a message may wait until every earlier
    /// receive has had its own. For messages that come in any order, use
    /// [`receive_group`](Self::receive_group).
    pub fn receive(&self, buffer: Buffer, tag: i32) -> Request<Buffer> {
        self.start([(buffer, tag)], |Group(mut group)| group.swap_remove(0).0)
    }

    /// Receives a message into each of 1 to [`MAX_GROUP`](crate::MAX_GROUP) buffers, chosen by the
    /// tag beside it. They may be sent in any order.
    pub fn receive_group(
        &self,
        group: impl IntoIterator<Item = (Buffer, i32)>,
    ) -> Request<Vec<Buffer>> {
        self.start(group, |Group(group)| {
            group.into_iter().map(|(buffer, _)| buffer).collect()
        })
    }

    fn start<T: 'static>(
        &self,
        group: impl IntoIterator<Item = (Buffer, i32)>,
        result: fn(Group) -> T,
    ) -> Request<T> {
        let mut group: Vec<_> = group.into_iter().collect();
        group
            .iter_mut()
            .for_each(|(buffer, _)| buffer.set_len(buffer.capacity()));
        self.0.start(Group(group), result)
    }

    /// Lets the sender [write](Sender::write) and [read](Sender::read) `buffer`, to its length, for
    /// as long as the connection lasts. Pass it [`Exported::remote`] by any means.
    ///
    /// Close the sender first if you can. Closing this end under a live sender costs a fence, which
    /// restarts the writes in flight on all of this endpoint's connections.
    ///
    /// On `tcp` the CPU does a NIC's work, once a millisecond unless this endpoint is being polled.
    /// For full speed, call [`Endpoint::progress`] meanwhile.
    pub fn export(&self, buffer: Buffer) -> Result<Exported, Error> {
        let remote = self
            .0
            .with_end(|receiver| receiver.export(buffer.contents()?))?;
        Ok(Exported::new(buffer, remote))
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.with_end(|receiver| receiver.fmt(f))
    }
}
