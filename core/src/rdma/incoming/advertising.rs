//! Tells the sender of receives, several in a message where it can.

use super::{Incoming, Receive, ring};
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::wire::{ADVERT_RUN, Advert};
use crate::rdma::{Error, MAX_GROUP, RequestId, rarely};

impl<P: Platform> Incoming<P> {
    /// As [`advertise`](Self::advertise), when a receive has just been opened. Returns whether the
    /// connection needs no visit.
    #[inline(always)]
    pub(super) fn advertise_newest(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
    ) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            rarely(Ok(false))
        } else if self.is_routed(io) && self.advertised + 1 == self.posted {
            self.advertise_run(link, io, 1)
        } else {
            rarely(self).advertise(link, io)
        }
    }

    /// Sends the advertisements that are due, and returns whether none is left.
    #[inline(never)]
    pub(super) fn advertise(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            return Ok(true);
        }
        // A connection with nothing open is not told of a fence until it has.
        if self.follows_fences() && !self.is_routed(io) && !self.send_routing(link, io)? {
            return Ok(false);
        }
        while self.advertised < self.posted {
            let due = (self.advertised..self.posted).take(MAX_GROUP);
            let singles = due.take_while(|&it| self.unadvertised(it).buffers.len() == 1);
            if !self.advertise_run(link, io, singles.count().max(1) as u64)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Advertises the next `count` receives in one message, and returns whether the rail took it.
    #[inline(always)]
    fn advertise_run(&mut self, link: &Link<P>, io: &mut Io<P>, count: u64) -> Result<bool, Error> {
        let first = self.advertised;
        let numbers = (0..count).map(|nth| first + nth);
        let post = io.send(
            &link.route,
            link.to(),
            &self.advert(io, first),
            #[inline(always)]
            |encoder| {
                if count > 1 {
                    encoder.set_kind(ADVERT_RUN);
                }
                for number in numbers.clone() {
                    self.unadvertised(number).describe(encoder);
                }
            },
            Purpose::of(Kind::Advert, link.id, RequestId(0)),
        )?;
        if post == Post::Refused {
            return rarely(Ok(false));
        }
        (self.advertised, self.is_streaming) = (first + count, count > 1);
        for number in numbers {
            self.finish_if_filled(link, io, number);
        }
        Ok(true)
    }

    #[inline(always)]
    fn unadvertised(&self, number: u64) -> &Receive<P> {
        let receive = self.receives[ring(number)].as_ref();
        receive.expect("open until advertised")
    }

    #[inline(always)]
    pub(super) fn advert(&self, io: &Io<P>, number: u64) -> Advert {
        Advert {
            number: number.into(),
            credit: self.eager_credit(io).into(),
            fences: io.fences.into(),
        }
    }
}
