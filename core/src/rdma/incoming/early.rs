//! Eager messages, at the receiver.
//!
//! Each goes to the first free buffer with its tag, in the receives whose advertisements its sender
//! had not yet seen. They are matched in the order in which they were sent, as the sender does it.
//!
//! The CPU copies one into host memory. Into device memory the NIC does, by a write to itself.

use super::{Incoming, place, ring};
use crate::msgbuff::Seq;
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::packet::Packet;
use crate::rdma::slots::Place;
use crate::rdma::wire::{self, Eager};
use crate::rdma::{EAGER_WINDOW, Error, rarely, remove};

/// An eager message that is next in order.
pub(super) struct Held<P: Platform> {
    pub(super) packet: Packet<P>,
    /// The device buffer that it has met, if the rail refused the copy.
    bound_for: Option<Place>,
}

#[inline(always)]
fn read<P: Platform>(packet: &Packet<P>) -> (&Eager, &[u8]) {
    wire::eager(&packet.bytes()[..**packet])
}

impl<P: Platform> Incoming<P> {
    /// The sender's credit: every eager message numbered below this has a place in the window.
    #[inline(always)]
    pub(super) fn eager_credit(&self, io: &Io<P>) -> u64 {
        if io.bounds.eager_bytes_max.is_none() {
            return 0;
        }
        let oldest = match self.held.first() {
            Some(held) => read::<P>(&held.packet).0.number.get(),
            None => self.eager_taken,
        };
        oldest + EAGER_WINDOW as u64
    }

    /// Takes in eager message `number`. Returns its packet if it is a repeat, or not on credit.
    #[inline]
    pub(in crate::rdma) fn on_eager(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        number: u64,
        packet: Packet<P>,
    ) -> Result<Option<Packet<P>>, Error> {
        if !(self.eager_taken..self.eager_credit(io)).contains(&number) {
            return rarely(Ok(Some(packet)));
        }
        if number != self.eager_taken {
            let published = self.early.publish(Seq(number as u16), packet);
            return rarely(Ok(published.err().map(|refused| refused.value)));
        }
        io.recycle(self.early.pass_tail());
        let mut next = Some(packet);
        while let Some(packet) = next {
            self.eager_taken += 1;
            self.deliver(link, io, packet, self.held.len())?;
            next = self.early.take_tail();
        }
        Ok(None)
    }

    /// Offers a new receive to the messages that were waiting for one.
    #[inline(never)]
    pub(super) fn deliver_held(&mut self, link: &mut Link<P>, io: &mut Io<P>) -> Result<(), Error> {
        let newest = ring(self.posted - 1);
        let mut next = 0;
        while next < self.held.len()
            && self.receives[newest]
                .as_ref()
                .is_some_and(|receive| receive.unfilled > 0)
        {
            next += usize::from(!self.deliver_again(link, io, next)?);
        }
        Ok(())
    }

    /// Posts the copies that the rail refused, and returns whether none is left.
    pub(super) fn post_copies(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
    ) -> Result<bool, Error> {
        while let Some(position) = self.held.iter().position(|held| held.bound_for.is_some()) {
            if !self.deliver_again(link, io, position)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As [`deliver`](Self::deliver), for the message that is held at `position`.
    #[inline(never)]
    fn deliver_again(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        position: usize,
    ) -> Result<bool, Error> {
        let Held { packet, bound_for } = remove(&mut self.held, position);
        match bound_for {
            Some(place) => self.copy_out(link, io, packet, position, place),
            None => self.deliver(link, io, packet, position),
        }
    }

    /// Sends a message to its buffer if that is posted, and returns whether it has left. If not,
    /// it is held at `position`.
    #[inline(always)]
    fn deliver(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        packet: Packet<P>,
        position: usize,
    ) -> Result<bool, Error> {
        let (eager, payload) = read::<P>(&packet);
        for number in eager.first_receive.get().max(self.oldest)..self.posted {
            let Some(receive) = &mut self.receives[ring(number)] else {
                continue;
            };
            let Some(index) = receive.first_free(eager.tag.get()) else {
                continue;
            };
            let Some(size) = receive.buffers[index].copy_in(payload) else {
                receive.buffers[index].reserve(&mut io.slots);
                return self.copy_out(link, io, packet, position, place(link, number, index));
            };
            io.packets.put(packet);
            receive.fill(io, index, size)?;
            self.finish_if_filled(link, io, number);
            return Ok(true);
        }
        self.hold(packet, position, None);
        Ok(false)
    }

    #[inline(never)]
    fn hold(&mut self, packet: Packet<P>, position: usize, bound_for: Option<Place>) {
        self.held.insert(position, Held { packet, bound_for });
    }

    /// Has the NIC copy a message into the buffer at `place`, and returns whether it will. If not,
    /// it is held at `position`.
    #[inline(never)]
    fn copy_out(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        packet: Packet<P>,
        position: usize,
        place: Place,
    ) -> Result<bool, Error> {
        let len = read::<P>(&packet).1.len() as u32;
        let mut packet = Some(packet);
        let post = self.post_copy(
            link,
            io,
            &mut packet,
            Purpose::filling(Kind::Copy, link.id, place, len),
        );
        let Some(packet) = packet else {
            return Ok(true);
        };
        self.hold(packet, position, Some(place));
        link.needs_visit = true;
        post.map(|_| false)
    }

    pub(in crate::rdma) fn rail_of_refused_copy(
        &self,
        link: &Link<P>,
        io: &Io<P>,
    ) -> Option<usize> {
        (self.held.iter().any(|held| held.bound_for.is_some())).then(|| rail_for_copies(link, io))
    }

    /// Posts the copy of as much of `packet` as fits into the reserved buffer that `purpose` names.
    pub(in crate::rdma) fn post_copy(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        packet: &mut Option<Packet<P>>,
        mut purpose: Purpose,
    ) -> Result<Post, Error> {
        let place = purpose.place();
        let span = self.receives[usize::from(place.receive)]
            .as_ref()
            .and_then(|receive| receive.buffers[usize::from(place.buffer)].span.as_ref())
            .expect("a reserved buffer stays open until it is filled");
        purpose.len = purpose.len.min(span.len());
        let rail = rail_for_copies(link, io);
        // The connection's own rails may all be out while others work. Tries are for after a probe.
        let own = &io.loopback.neighbour;
        if own.shunned() >> rail & 1 == 1 && !own.with(|health| health.is_condemned(rail)) {
            return Ok(Post::Refused);
        }
        io.transmitting |= 1 << rail;
        io.lanes[rail].copy_out(&io.loopback, packet, span, purpose)
    }
}

/// One of the connection's own rails, since a flush reads on no other.
fn rail_for_copies<P: Platform>(link: &Link<P>, io: &Io<P>) -> usize {
    (link.route).nearest(link.route.first_home(), io.loopback.neighbour.shunned())
}
