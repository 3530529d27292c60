//! Writes and reads that the receiver did not ask for, and does not hear of.
//!
//! They are cut, posted and frozen like the pieces of a send. No receipt speaks of them, so a piece
//! that a fence stopped is simply done again.

use super::Outgoing;
use super::send::Send;
use crate::platform::Platform;
use crate::rail::{Post, Remote};
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::Span;
use crate::rdma::packet::Packet;
use crate::rdma::remote_buffer::{Location, RemoteBuffer};
use crate::rdma::{Error, RequestId};

/// The local side of a one-sided operation, which has at least one byte.
pub(in crate::rdma) enum OneSided<P: Platform> {
    Write(Span<P>),
    /// A copy of the bytes, kept in case they must be written again.
    Inline(Packet<P>),
    Read(Span<P>),
}

impl<P: Platform> OneSided<P> {
    pub(in crate::rdma) fn inline(io: &mut Io<P>, bytes: &[u8]) -> Option<Self> {
        io.packet_with(bytes).map(Self::Inline)
    }

    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Write(span) | Self::Read(span) => span.len(),
            Self::Inline(packet) => **packet as u32,
        }
    }

    pub(super) fn span(&self) -> Option<&Span<P>> {
        match self {
            Self::Write(span) | Self::Read(span) => Some(span),
            Self::Inline(_) => None,
        }
    }

    /// Posts `purpose.len` bytes from `offset` on `rail`.
    #[inline(never)]
    pub(super) fn post(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        rail: usize,
        offset: u32,
        remote: Remote,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        match self {
            Self::Write(span) => {
                io.lanes[rail].write(&link.route, (span, offset), remote, None, purpose)
            }
            Self::Read(span) => {
                let purpose = Purpose {
                    kind: Kind::Fetch,
                    ..purpose
                };
                io.lanes[rail].read(&link.route, (span, offset), remote, purpose)
            }
            Self::Inline(kept) => {
                let mut packet = io.packet_with(&kept.bytes()[..**kept]);
                let post = io.lanes[rail].write_packet(&link.route, &mut packet, remote, purpose);
                io.recycle(packet);
                post
            }
        }
    }

    /// Reads `len` bytes from `offset` in its destination, which for a write is `remote`, on `rail`.
    pub(super) fn read_back(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        rail: usize,
        (offset, len): (u32, u32),
        remote: Remote,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let (mut packet, lane) = (io.packets.take(), &mut io.lanes[rail]);
        let post = match self {
            Self::Read(span) => {
                lane.read_back(&io.loopback, (span, offset, len), &mut packet, purpose)
            }
            _ => lane.read_packet(&link.route, (remote, len), &mut packet, purpose),
        };
        io.recycle(packet);
        post
    }

    #[cold]
    pub(super) fn release(self, io: &mut Io<P>) {
        match self {
            Self::Write(span) | Self::Read(span) => Span::release(Some(span), &mut io.custody),
            Self::Inline(packet) => io.packets.put(packet),
        }
    }
}

impl<P: Platform> Outgoing<P> {
    /// Whether this connection's receiver exported `remote`, just as it stands.
    pub(in crate::rdma) fn admit(&mut self, remote: &RemoteBuffer) -> bool {
        let genuine = self
            .secret
            .is_some_and(|secret| remote.is_signed_with(secret));
        if genuine {
            self.fences_heard_of = self.fences_heard_of.max(remote.fences());
        }
        genuine
    }

    /// Starts what `operation` makes as `request`, or returns false if it must be offered again.
    /// With its `remote` side comes whether that is host memory.
    pub(in crate::rdma) fn start_one_sided(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        remote: (Location, bool),
        operation: impl FnOnce(&mut Io<P>) -> Option<OneSided<P>>,
    ) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            return Err(Error::PeerClosed);
        }
        let Some(mut send) = io.sends.take() else {
            return Ok(false);
        };
        let Some(operation) = operation(io) else {
            io.sends.put(send);
            return Ok(false);
        };
        send.start_one_sided(link, io, operation, remote);
        self.launch(link, io, request, send);
        Ok(true)
    }

    /// Whether a one-sided operation is waiting to be posted, or for a fence.
    pub(super) fn has_stalled_one_sided(&self) -> bool {
        let stalled = |send: &Send<P>| send.is_one_sided() && send.unposted | send.frozen != 0;
        !self.is_idle() && self.sends.iter().flatten().any(|send| stalled(send))
    }
}
