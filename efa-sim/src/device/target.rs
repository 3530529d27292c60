//! What a NIC does with the requests that reach it (points 3, 8, 10, 11, 14 and 15).

use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::endpoints::Receive;
use super::{Completion, Device, Id, Result};
use crate::rules::Status;
use crate::settings::Loss;
use crate::wire::{Header, Kind, Packet};

const LANDED: u32 = sys::FI_RMA | sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA;

impl Device {
    /// Returns the reply. Even a loss is answered, so that a busy machine cannot pass for one.
    pub(crate) fn serve(&mut self, request: Packet, now: Instant) -> Packet {
        let mut header = request.header;
        let outcome = match self.loss_at(header.to.nic as usize) {
            None => self.execute(&request),
            Some(loss) => {
                match loss {
                    Loss::Requests => {}
                    Loss::Replies => _ = self.execute(&request),
                    Loss::Late => {
                        let landing = now + 2 * self.settings.silence;
                        self.stragglers.push_back((landing, request));
                    }
                }
                Err(Status::PeerSilent)
            }
        };
        header.status = *outcome.as_ref().err().unwrap_or(&Status::Success);
        let payload = outcome.unwrap_or_default();
        Packet { header, payload }
    }

    pub(super) fn land_stragglers(&mut self, now: Instant) {
        while let Some((_, request)) = self.stragglers.pop_front_if(|(time, _)| *time <= now) {
            _ = self.execute(&request);
        }
    }

    /// Counts a packet, and says what becomes of it if its path is dead.
    fn loss_at(&mut self, nic: usize) -> Option<Loss> {
        let cut = self.settings.cut.filter(|cut| cut.nic == nic)?;
        let received = &mut self.nics.get_mut(nic)?.packets_received;
        *received += 1;
        (*received > cut.after_packets).then_some(cut.loss)
    }

    /// Returns the payload of the reply.
    fn execute(&mut self, Packet { header, payload }: &Packet) -> Result<Vec<u8>, Status> {
        let id = Id::from(header.to.queue_pair);
        // The name has the queue key, so a reused queue pair refuses the old one's packets.
        let endpoint = (self.endpoints.get(id)).filter(|it| it.name == Some(header.to));
        let endpoint = endpoint.ok_or(Status::PeerGone)?;
        let knows_initiator = |vector| self.vectors[vector].slot_of(&header.from).is_some();
        let part = header.part_offset..header.part_offset + header.part_len;
        match header.kind {
            Kind::Send => self.deliver_message(id, header, payload)?,
            _ if !endpoint.vector.is_some_and(knows_initiator) => {
                return Err(Status::UnknownInitiator);
            }
            _ if header.has_immediate
                && header.unsolicited_writes != endpoint.unsolicited_writes =>
            {
                return Err(Status::FeatureMismatch);
            }
            Kind::Read => {
                let source = self.remote(endpoint.domain, header, sys::FI_REMOTE_READ)?;
                return Ok(source.part(part).read());
            }
            Kind::Write => match self.remote(endpoint.domain, header, sys::FI_REMOTE_WRITE) {
                Ok(target) if header.block_order => target.part(part).write_in_order(payload),
                Ok(target) => target.part(part).write(payload),
                Err(status) => {
                    self.report_failed_write(id, header, status);
                    return Err(status);
                }
            },
            Kind::Immediate => self.deliver_immediate(id, header)?,
        }
        Ok(Vec::new())
    }

    fn take_receive(&mut self, endpoint: Id) -> Result<Receive, Status> {
        let receives = &mut self.endpoints[endpoint].receives;
        receives.pop_front().ok_or(Status::ReceiverNotReady)
    }

    fn deliver_message(&mut self, id: Id, header: &Header, payload: &[u8]) -> Result<(), Status> {
        let Receive { buffer, context } = self.take_receive(id)?;
        let (status, answer) = match self.local(self.endpoints[id].domain, &buffer, sys::FI_RECV) {
            Err(status) => (status, Err(Status::BadRemoteRegion)),
            Ok(room) if room.len() < payload.len() => {
                (Status::ReceiveTooShort, Err(Status::ReceiveTooShort))
            }
            Ok(room) => {
                room.write_in_order(payload);
                (Status::Success, Ok(()))
            }
        };
        let data_flag = u32::from(header.has_immediate) * sys::FI_REMOTE_CQ_DATA;
        self.complete(Completion {
            endpoint: id,
            context,
            flags: sys::FI_MSG | sys::FI_RECV | data_flag,
            len: payload.len(),
            immediate: header.immediate,
            status,
            took_receive: true,
            flush: None,
        });
        answer
    }

    fn deliver_immediate(&mut self, endpoint: Id, header: &Header) -> Result<(), Status> {
        let receive = (!header.unsolicited_writes).then(|| self.take_receive(endpoint));
        let receive = receive.transpose()?;
        self.complete(Completion {
            endpoint,
            took_receive: receive.is_some(),
            context: receive.and_then(|receive| receive.context),
            flags: LANDED,
            len: header.len,
            immediate: header.immediate,
            ..Completion::default()
        });
        Ok(())
    }

    /// An unsolicited write fails at its target too, with no context and a worthless immediate.
    fn report_failed_write(&mut self, endpoint: Id, header: &Header, status: Status) {
        if header.has_immediate && header.unsolicited_writes {
            let immediate = self.chance.u32(..);
            self.complete(Completion {
                endpoint,
                flags: LANDED,
                immediate,
                status,
                ..Completion::default()
            });
        }
    }
}
