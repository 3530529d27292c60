//! Receives that their owner has [recalled](crate::rdma::Receiver::recall), at the receiver.

use super::{Incoming, ring};
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::wire::{Landed, Recall};
use crate::rdma::{Error, Sizes};

impl<P: Platform> Incoming<P> {
    /// Recalls every open receive.
    pub(in crate::rdma) fn recall(&mut self, link: &mut Link<P>) {
        self.owes_recall |= !self.is_idle() && self.recalled < self.posted;
        (self.recalled, link.needs_visit) = (self.posted, true);
    }

    /// Returns whether the sender has been told of the last recall.
    pub(super) fn send_recall(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        if self.owes_recall && link.peer_finished.is_none() {
            let before = self.recalled.into();
            self.owes_recall = !link.notify(io, &Recall { before })?;
            return Ok(!self.owes_recall);
        }
        Ok(true)
    }

    /// Does what a sender that has closed no longer can: returns the free buffers of the recalled
    /// group that it had begun. Failing that group would lose the messages in the others.
    pub(super) fn take_back_recalled(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
    ) -> Result<(), Error> {
        let number = self.oldest;
        if link.peer_finished != Some(number) || number >= self.recalled.min(self.advertised) {
            return Ok(());
        }
        let buffers = self.receives[ring(number)]
            .as_ref()
            .map_or(0, |it| it.buffers.len());
        (0..buffers as u8).try_for_each(|buffer| {
            let (number, size) = (number.into(), Sizes::RETURNED.into());
            self.on_landed(
                link,
                io,
                Landed {
                    number,
                    buffer,
                    size,
                },
                &[],
            )
        })
    }
}
