//! SENDRECV, at the receiver: each receive is one tagged receive, straight into the user's memory.
//!
//! A message that finds none is kept by the rail, so the sender needs credit. That covers every
//! posted receive, and as many more as the rail keeps gladly.
//!
//! A rail takes only so many tagged receives. A connection's first that finds no room is deferred
//! until the sender announces its message, so that those that wait cannot shut out one that need not.

use super::{Incoming, Receive, place, ring};
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose, Rank};
use crate::rdma::link::Link;
use crate::rdma::memory::Slice;
use crate::rdma::wire::{Announce, Credit, Deferred};
use crate::rdma::{Error, MAX_RECEIVES, Protocol, RequestId, rarely};

/// How far a deferred receive is from being posted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Deferral {
    /// The sender has yet to be told of it.
    Untold,
    Told,
    Announced,
}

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
        if number - self.oldest == MAX_RECEIVES as u64 || self.deferral.is_some() {
            return rarely(Ok(false));
        }
        let Some(mut receive) = io.receives.take() else {
            return rarely(Ok(false));
        };
        receive.start(request, &[(buffer, 0)], io, |_, _, _| None);
        let rank = if self.is_idle() {
            Rank::First
        } else {
            Rank::Ahead
        };
        match post(link, io, &receive, number, rank) {
            Ok(Post::Accepted) => {}
            Ok(Post::Refused) if rank == Rank::First => {
                (self.deferral, link.needs_visit) = rarely((Some(Deferral::Untold), true));
            }
            post => {
                receive.release(io);
                io.receives.put(receive);
                return rarely(post.map(|_| false));
            }
        }
        self.advertised = self.open(link, io, receive) + 1;
        link.needs_visit |= !self.extend_credit(link, io)? || link.peer_finished.is_some();
        Ok(true)
    }

    pub(in crate::rdma) fn on_announce(&mut self, link: &mut Link<P>, announce: Announce) {
        if self.deferral.is_some() && announce.number.get() == self.oldest {
            (self.deferral, link.needs_visit) = (Some(Deferral::Announced), true);
        }
    }

    /// Moves a deferred receive on, and returns whether it owes the rail nothing for now.
    pub(super) fn post_deferred(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let (number, Some(deferral)) = (self.oldest, self.deferral) else {
            return Ok(true);
        };
        // A sender that has closed announces nothing, and may have sent it.
        if deferral == Deferral::Announced || link.peer_finished.is_some() {
            let receive = self.receives[ring(number)].as_ref().expect("it is open");
            let is_posted = post(link, io, receive, number, Rank::Announced)? == Post::Accepted;
            self.deferral = (!is_posted).then_some(Deferral::Announced);
            return Ok(is_posted);
        }
        let number = number.into();
        let is_told = deferral == Deferral::Told || link.notify(io, &Deferred { number })?;
        self.deferral = Some(if is_told { Deferral::Told } else { deferral });
        Ok(is_told)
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

#[inline(always)]
fn post<P: Platform>(
    link: &Link<P>,
    io: &mut Io<P>,
    receive: &Receive<P>,
    number: u64,
    rank: Rank,
) -> Result<Post, Error> {
    let purpose = Purpose::filling(Kind::Fill, link.id, place(link, number, 0), 0);
    io.post_tagged(
        link.route.home(),
        receive.buffers[0].span.as_ref(),
        #[inline(always)]
        |lane, payload| lane.receive_tagged(payload, (link.id.tag(number), rank), purpose),
    )
}
