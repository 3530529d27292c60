//! SENDRECV, at the sender: each send is one tagged message, straight from the user's memory.
//!
//! The tag holds the message's number, so the rail need keep no order. It holds the receiver's id
//! too, so a message for a closed connection meets no receive of its successor.

use super::Outgoing;
use super::send::Target;
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::Purpose;
use crate::rdma::link::Link;
use crate::rdma::memory::{Slice, Span};
use crate::rdma::wire::{Announce, ConnectionId, Credit, Deferred};
use crate::rdma::{Error, Protocol, RequestId, rarely};

impl<P: Platform> Outgoing<P> {
    /// Starts a send as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(in crate::rdma) fn send_tagged(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        data: &Slice<'_, P>,
    ) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            return rarely(Err(Error::PeerClosed));
        }
        link.needs_visit |= self.deferred.is_some();
        if self.matched >= self.credit {
            return Ok(false);
        }
        let Some(mut send) = io.sends.take() else {
            return rarely(Ok(false));
        };
        let (source, home) = (data.pin(u32::MAX, &mut io.custody), link.route.home());
        let turn = (ConnectionId(link.to()).tag(self.matched), self.is_idle());
        let purpose = Purpose::carrying(link.id, request, data.len() as u32);
        let post = io.post_tagged(
            home,
            source.as_ref(),
            #[inline(always)]
            |lane, payload| lane.send_tagged(&link.route, payload, turn, purpose),
        );
        if !matches!(post, Ok(Post::Accepted)) {
            Span::release(source, &mut io.custody);
            io.sends.put(send);
            return rarely(post.map(|_| false));
        }
        io.transmitting |= 1 << home;
        let target = Target {
            receive: self.matched,
            buffer: 0,
        };
        send.start_tagged(source, target, home);
        self.keep(link, io, request, send);
        self.matched += 1;
        Ok(true)
    }

    /// Credits may overtake each other.
    pub(in crate::rdma) fn on_credit(&mut self, credit: Credit) {
        self.credit = self.credit.max(credit.limit.get());
    }

    pub(in crate::rdma) fn on_deferred(&mut self, link: &mut Link<P>, deferred: Deferred) {
        self.deferred = self.deferred.max(Some(deferred.number.get()));
        link.needs_visit = true;
    }

    /// Announces the message of a deferred receive, if there is one. Returns whether nothing is left.
    pub(super) fn announce(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let Some(number) = self.deferred.filter(|&it| it < self.sends_offered()) else {
            return Ok(true);
        };
        let is_told = link.notify(
            io,
            &Announce {
                number: number.into(),
            },
        )?;
        self.deferred.take_if(|_| is_told);
        Ok(is_told)
    }

    /// Whether a message is in flight that the receiver closed without.
    pub(super) fn has_sent_in_vain(&self, link: &Link<P>, io: &Io<P>) -> bool {
        io.bounds.protocol == Protocol::SendRecv
            && !self.is_idle()
            && (self.sends.iter().flatten()).any(|send| !send.was_received(link))
    }
}
