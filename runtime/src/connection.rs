//! The two ends of a connection, and what can be started on each.

use std::fmt;
use std::sync::Arc;

use multirail_core::rdma::RemoteBuffer;

use crate::buffer::{Buffer, Exported};
use crate::devices::EngineLease;
use crate::error::Error;
use crate::queue::Queue;
use crate::raw;
use crate::receives::Receives;
use crate::request::Request;
use crate::transmits::{Transmit, Transmits};

/// The end of a connection that sends, writes and reads.
///
/// Clones are the same end. It closes once they, and all its requests, have been dropped.
#[derive(Clone)]
pub struct Sender(Arc<Queue<Transmits>>);

impl Sender {
    pub(crate) fn new(lease: &Arc<EngineLease>, sender: raw::Sender) -> Self {
        Self(Queue::new(lease, Transmits::new(sender)))
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.0.with(|it| it.sender.rails())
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
        self.0.with(|it| it.sender.fmt(f))
    }
}

/// The end of a connection that receives, and that exports buffers.
///
/// Clones are the same end. It closes once they, and all its requests, have been dropped.
#[derive(Clone)]
pub struct Receiver(Arc<Queue<Receives>>);

impl Receiver {
    pub(crate) fn new(lease: &Arc<EngineLease>, receiver: raw::Receiver) -> Self {
        Self(Queue::new(lease, Receives::new(lease, receiver)))
    }

    /// How many rails the two ends share.
    pub fn rails(&self) -> usize {
        self.0.with(|it| it.receiver.rails())
    }

    /// Receives the next message with `tag`, up to the capacity of `buffer`, which comes back with
    /// its length set to what arrived.
    ///
    /// Receives are served in order, whatever their tags: a message may wait until every earlier
    /// receive has had its own. For messages that come in any order, use
    /// [`receive_group`](Self::receive_group).
    ///
    /// # Cancel safety
    ///
    /// If the request is dropped, its message goes to the next receive with that tag, and it holds up
    /// no other. That receive may come back with another buffer than it gave, of at least the same
    /// capacity, and with a message as long as the dropped buffer.
    ///
    /// The dropped buffer still cuts a message that is sent before the sender has heard of the drop,
    /// as that send's result shows. Under SENDRECV the sender never hears, and a message that is too
    /// long for the dropped buffer fails the connection.
    pub fn receive(&self, buffer: Buffer, tag: i32) -> Request<Buffer> {
        self.0
            .start(vec![(buffer, tag)], |mut group| group.swap_remove(0))
    }

    /// Receives a message into each of 1 to [`MAX_GROUP`](crate::MAX_GROUP) buffers, chosen by the
    /// tag beside it. They may be sent in any order. It is as [cancel-safe](Self::receive)
    /// as a single receive, however many of its messages have come. A group that is still wanted
    /// when its sender closes fails as a whole.
    pub fn receive_group(
        &self,
        group: impl IntoIterator<Item = (Buffer, i32)>,
    ) -> Request<Vec<Buffer>> {
        self.0.start(group.into_iter().collect(), |group| group)
    }

    /// Lets the sender [write](Sender::write) and [read](Sender::read) `buffer`, to its length, for
    /// as long as the connection lasts. Pass it [`Exported::remote`] by any means.
    ///
    /// Close the sender first if you can. Closing this end under a live sender costs a fence, which
    /// restarts the writes in flight on all of this endpoint's connections.
    ///
    /// On `tcp` the CPU does a NIC's work, once a millisecond unless this endpoint is being polled, and
    /// every 12.5 ms [after a pause](Request#what-waiting-costs). For full speed, call [`Endpoint::progress`](crate::Endpoint::progress) meanwhile.
    pub fn export(&self, buffer: Buffer) -> Result<Exported, Error> {
        let remote = self.0.with(|it| it.receiver.export(buffer.contents()?))?;
        Ok(Exported::new(buffer, remote))
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.with(|it| it.receiver.fmt(f))
    }
}
