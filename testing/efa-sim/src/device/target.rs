//! What a NIC does with the requests that reach it (points 3, 7, 8, 10, 11, 14 and 15).

use std::time::Instant;

use libfabric_sys::bindgen as sys;
use multirail_core::sim::faults::Loss;

use super::endpoints::Receive;
use super::{Completion, Device, Id, Result};
use crate::cuts::Direction;
use crate::gpu;
use crate::memory::{Span, scatter};
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Flaw, Release};
use crate::wire::{Header, Kind, Name, Packet};

const LANDED: u32 = sys::FI_RMA | sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA;

/// A message that has been placed once, and will be again before its receive completes.
#[derive(Debug)]
pub(super) struct SecondPlacement {
    pub(super) time: Instant,
    pub(super) endpoint: Id,
    pub(super) receive: Receive,
    message: Packet,
}

impl Device {
    /// Returns the reply. Even a lost packet gets one, so that a slow machine is never mistaken for
    /// a dead path.
    pub(crate) fn serve(&mut self, request: Packet, now: Instant) -> Packet {
        let mut header = request.header;
        let outage = self.cross_cuts(&header, Direction::In).or(header.outage());
        header.set_outage(outage);
        let outcome = match outage {
            None if self.is_cancelled_self_write(&header) => Err(Status::PeerGone),
            None => self.execute(&request, now),
            Some(outage) => {
                match outage.loss {
                    Loss::Requests => {}
                    Loss::Replies => _ = self.execute(&request, now),
                    Loss::Late if outage.is_silent => self.stalled_packets.push(request),
                    Loss::Late => self.delay_landing(request, now),
                }
                Err(Status::PeerSilent)
            }
        };
        header.status = *outcome.as_ref().err().unwrap_or(&Status::Success);
        let payload = outcome.unwrap_or_default();
        Packet { header, payload }
    }

    /// A NIC's write to itself crosses no network, so nothing of it is on its way once its endpoint has closed.
    fn is_cancelled_self_write(&self, header: &Header) -> bool {
        let is_open = || {
            self.endpoints
                .iter()
                .any(|(_, it)| it.name == Some(header.from))
        };
        header.kind == Kind::Write && header.is_loopback() && !is_open()
    }

    pub(super) fn delay_landing(&mut self, request: Packet, now: Instant) {
        let landing = now + 2 * self.settings.silence;
        self.late_packets.push_back((landing, request));
    }

    pub(super) fn land_late_packets(&mut self, now: Instant) {
        while let Some((_, request)) = self.late_packets.pop_front_if(|(time, _)| *time <= now) {
            _ = self.execute(&request, now);
        }
    }

    pub(super) fn land_second_placements(&mut self, now: Instant) {
        let due: Vec<_> = self
            .second_placements
            .extract_if(.., |it| it.time <= now)
            .collect();
        for SecondPlacement {
            endpoint,
            receive,
            message,
            ..
        } in due
        {
            let placed = self.place_message(endpoint, &receive, &message);
            self.end_receive(endpoint, &receive, &message, placed);
        }
    }

    /// Returns the payload of the reply.
    fn execute(&mut self, packet: &Packet, now: Instant) -> Result<Vec<u8>, Status> {
        let header = &packet.header;
        // The name has the queue key, so a reused queue pair refuses the old one's packets.
        let is_meant = |name: Name| match Flaw::ReusedQueuePair.is_on() {
            true => (name.gid(), name.queue_pair) == (header.to.gid(), header.to.queue_pair),
            false => name == header.to,
        };
        let found = (self.endpoints.iter()).find(|(_, it)| it.name.is_some_and(is_meant));
        let (id, endpoint) = found.ok_or(Status::PeerGone)?;
        let is_direct = endpoint.options.fabric == Fabric::Direct;
        match header.kind {
            Kind::Read | Kind::Write | Kind::Immediate if !header.emulated => {
                return self.execute_rma(id, packet);
            }
            Kind::Send if is_direct || self.is_zero_copy(id) => {
                self.deliver_message(id, packet, now)?
            }
            Kind::Send => broken(1, "a message from efa-direct reached an endpoint of efa"),
            _ if is_direct => broken(1, "a packet from efa reached an endpoint of efa-direct"),
            Kind::Data => self.place_data(id, packet),
            _ => self.endpoints[id].software.accept(packet)?,
        }
        Ok(Vec::new())
    }

    fn execute_rma(&mut self, id: Id, packet: &Packet) -> Result<Vec<u8>, Status> {
        let (endpoint, header) = (&self.endpoints[id], &packet.header);
        if !self.has_address_handle(id, &header.from) && !endpoint.software.knows(&header.from) {
            return Err(Status::UnknownInitiator);
        }
        let is_unsolicited = endpoint.options.unsolicited_writes;
        if header.has_immediate && header.features.unsolicited_writes != is_unsolicited {
            return Err(Status::FeatureMismatch);
        }
        match header.kind {
            Kind::Read => {
                let source = self.remote(endpoint.domain, header, sys::FI_REMOTE_READ)?;
                // On PCIe a read does not pass earlier writes. A self read's flush waits for its completion.
                if let Some(gpu) = source
                    .gpu()
                    .filter(|_| header.len > 0 && !header.is_self_read())
                    .filter(|_| !Flaw::FlushByPeerRead.is_on())
                {
                    let mut memory = gpu::memory();
                    let flush = memory.begin_flush(gpu, header.to.nic as usize);
                    memory.end_flush(flush);
                }
                let part = header.part_offset..header.part_offset + header.part_len;
                return Ok(source.part(part).read());
            }
            Kind::Write => (self.place_write(id, packet))
                .inspect_err(|&status| self.report_failed_write(id, header, status))?,
            _ if is_unsolicited => self.announce_write(id, header, None),
            _ if endpoint.options.fabric == Fabric::Efa => {
                self.endpoints[id].software.accept(packet)?
            }
            _ => {
                let receive = self.take_receive(id)?;
                self.announce_write(id, header, Some(receive));
            }
        }
        Ok(Vec::new())
    }

    pub(super) fn write_target(&self, id: Id, write: &Header) -> Result<Span, Status> {
        self.remote(self.endpoints[id].domain, write, sys::FI_REMOTE_WRITE)
    }

    pub(super) fn place_write(
        &mut self,
        id: Id,
        packet @ Packet { header, payload }: &Packet,
    ) -> Result<(), Status> {
        let target = self.write_target(id, header)?;
        if !self.spoil_write(target, packet) {
            return Ok(());
        }
        scatter(
            &[target],
            header.part_offset,
            payload,
            header.blocks.are_ordered(),
        );
        Ok(())
    }

    fn take_receive(&mut self, endpoint: Id) -> Result<Receive, Status> {
        let receives = &mut self.endpoints[endpoint].receives;
        receives.pop_front().ok_or(Status::ReceiverNotReady)
    }

    fn deliver_message(&mut self, id: Id, message: &Packet, now: Instant) -> Result<(), Status> {
        let receive = self.take_receive(id)?;
        let placed = self.place_message(id, &receive, message);
        if placed.is_ok() && message.header.blocks.may_repeat() {
            let time = now + self.jitter();
            let message = message.clone();
            self.second_placements.push(SecondPlacement {
                time,
                endpoint: id,
                receive,
                message,
            });
        } else {
            self.end_receive(id, &receive, message, placed);
        }
        placed.map_err(|status| match status {
            Status::BadLocalRegion => Status::BadRemoteRegion,
            _ => status,
        })
    }

    fn place_message(&self, id: Id, receive: &Receive, message: &Packet) -> Result<(), Status> {
        let room = self.local(self.endpoints[id].domain, &receive.buffers, sys::FI_RECV)?;
        if room.iter().map(|it| it.len()).sum::<usize>() < message.payload.len() {
            return Err(Status::ReceiveTooShort);
        }
        scatter(
            &room,
            0,
            &message.payload,
            message.header.blocks.are_ordered(),
        );
        Ok(())
    }

    fn end_receive(
        &mut self,
        id: Id,
        receive: &Receive,
        message: &Packet,
        placed: Result<(), Status>,
    ) {
        self.complete(Completion {
            status: placed.err().unwrap_or_default(),
            ..receive.completion(id, &message.header)
        });
    }

    pub(super) fn announce_write(&mut self, id: Id, write: &Header, receive: Option<Receive>) {
        self.complete(Completion {
            endpoint: Some(id),
            took_receive: receive.is_some(),
            context: receive.and_then(|receive| receive.context),
            flags: LANDED,
            len: write.len,
            immediate: write.immediate,
            from: Some(write.from),
            ..Completion::default()
        });
    }

    /// An unsolicited write fails at its target too, with no context and a worthless immediate.
    fn report_failed_write(&mut self, id: Id, write: &Header, status: Status) {
        if !write.has_immediate || !write.features.unsolicited_writes {
            return;
        }
        if self.settings.release == Release::V1_22 {
            return self.report_internal(id, status);
        }
        let immediate = self.random.u32(..);
        self.complete(Completion {
            endpoint: Some(id),
            flags: LANDED,
            immediate,
            status,
            ..Completion::default()
        });
    }
}
