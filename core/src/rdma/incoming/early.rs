//! Eager messages, at the receiver.
//!
//! Each goes to the first free buffer with its tag, in the receives whose advertisements its sender
//! had not yet seen. They are matched in the order in which they were sent, as the sender does it.

use super::{Incoming, ring};
use crate::msgbuff::Seq;
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::packet::{self, Packet};
use crate::rdma::wire::{Eager, Message};
use crate::rdma::{EAGER_WINDOW, Error};

#[inline]
fn read<P: Platform>(packet: &Packet<P>) -> (&Eager, &[u8]) {
    match packet::decode::<P>(packet) {
        Some((_, Message::Eager(eager, payload))) => (eager, payload),
        _ => unreachable!("only eager messages are published"),
    }
}

impl<P: Platform> Incoming<P> {
    /// The sender's credit: every eager message numbered below this has a place in the window.
    #[inline(always)]
    pub(super) fn eager_limit(&self, io: &Io<P>) -> u64 {
        if io.bounds.eager_bytes_max.is_none() {
            return 0;
        }
        let oldest = self
            .held
            .first()
            .map_or(self.eager_taken, |packet| read::<P>(packet).0.number.get());
        oldest + EAGER_WINDOW as u64
    }

    /// Takes in eager message `number`. Returns its packet if it is a repeat, or not on credit.
    #[inline]
    pub(in crate::rdma) fn on_eager(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        number: u64,
        packet: Packet<P>,
    ) -> Result<Option<Packet<P>>, Error> {
        if !(self.eager_taken..self.eager_limit(io)).contains(&number) {
            return Ok(Some(packet));
        }
        if let Err(refused) = self.early.publish(Seq(number as u16), packet) {
            return Ok(Some(refused.value));
        }
        while let Some(packet) = self.early.claim(Seq(self.eager_taken as u16)) {
            self.eager_taken += 1;
            self.held.push(packet);
            self.deliver(link, io, self.held.len() - 1)?;
        }
        Ok(None)
    }

    /// Offers a new receive to the messages that were waiting for one.
    #[inline]
    pub(super) fn deliver_held(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<(), Error> {
        let newest = ring(self.posted - 1);
        let mut next = 0;
        while next < self.held.len()
            && self.receives[newest]
                .as_ref()
                .is_some_and(|receive| receive.unfilled > 0)
        {
            next += usize::from(!self.deliver(link, io, next)?);
        }
        Ok(())
    }

    /// Delivers one held message if its receive is posted, and returns whether it was.
    #[inline]
    fn deliver(&mut self, link: &Link<P>, io: &mut Io<P>, position: usize) -> Result<bool, Error> {
        let (eager, payload) = read::<P>(&self.held[position]);
        let seq = Seq(eager.number.get() as u16);
        for number in eager.first_receive.get().max(self.oldest)..self.posted {
            let Some(receive) = &mut self.receives[ring(number)] else {
                continue;
            };
            let Some(index) = receive.first_free(eager.tag.get()) else {
                continue;
            };
            let size = receive.buffers[index].copy_in(payload)?;
            receive.fill(&mut io.slots, index, size)?;
            io.packets.put(self.held.remove(position));
            let completed = self.early.complete(seq);
            debug_assert!(completed.is_ok(), "a held message was claimed");
            self.finish_if_filled(link, io, number);
            return Ok(true);
        }
        Ok(false)
    }
}
