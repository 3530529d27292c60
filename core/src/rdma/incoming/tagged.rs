//! SENDRECV, at the receiver: each receive is one tagged receive, straight into the user's memory.
//!
//! A message that finds none is kept by the rail, so the sender needs credit. That covers every
//! posted receive, and as many more as the rail keeps gladly.

use super::{Incoming, place};
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::Slice;
use crate::rdma::wire::Credit;
use crate::rdma::{Error, MAX_RECEIVES, Protocol, RequestId, rarely};

impl<P: Platform> Incoming<P> {
    /// Starts a receive as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(in crate::rdma) fn receive_tagged(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        buffer: Slice<'_, P>,
    ) -> Result<bool, Error> {
        let number = self.posted;
        if number - self.oldest == MAX_RECEIVES as u64 {
            return rarely(Ok(false));
        }
        let Some(mut receive) = io.receives.take() else {
            return rarely(Ok(false));
        };
        receive.start(request, &[(buffer, 0)], io, |_, _, _| None);
        let turn = (link.id.tag(number), self.is_idle());
        let purpose = Purpose::filling(Kind::Fill, link.id, place(link, number, 0), 0);
        let span = receive.buffers[0].span.as_ref();
        let post = io.post_tagged(
            link.route.home(),
            span,
            #[inline(always)]
            |lane, payload| lane.receive_tagged(payload, turn, purpose),
        );
        if !matches!(post, Ok(Post::Accepted)) {
            receive.release(io);
            io.receives.put(receive);
            return rarely(post.map(|_| false));
        }
        self.advertised = self.open(link, io, receive) + 1;
        link.needs_visit |= !self.extend_credit(link, io)? || link.peer_finished.is_some();
        Ok(true)
    }

    /// Tells the sender of its credit once half the lead is used up, which is before any posted
    /// receive lacks it. Returns whether nothing is left to tell.
    #[inline(always)]
    pub(super) fn extend_credit(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let limit = self.credit(io);
        if io.bounds.protocol != Protocol::SendRecv
            || limit - self.credited <= io.bounds.unexpected / 2
            || link.peer_finished.is_some()
        {
            return Ok(true);
        }
        let sent = link.notify(
            io,
            &Credit {
                limit: limit.into(),
            },
        )?;
        if sent {
            self.credited = limit;
        }
        Ok(sent)
    }
}
