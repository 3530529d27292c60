//! What a NIC does late or wrongly under `EFA_SIM_BREAK`, so that `multirail qualify` has something to catch.
//!
//! A late placement ignores that its registration may have closed. So the client must keep its memory.

use std::time::Instant;

use super::initiator::Transmit;
use super::{Completion, Device, Id};
use crate::memory::{Span, gather};
use crate::settings::Flaw;
use crate::wire::{Header, Kind, Packet};

const BLOCK_BYTES: usize = 128;
const FLAG_BYTES: usize = 8;

/// Something that the NIC should have done already, or never.
#[derive(Debug)]
pub(super) enum Belated {
    Placement(Span, Vec<u8>),
    /// A packet of a write, whose source is yet to be read.
    Packet(Header, Vec<Span>),
    /// An entry for that queue.
    Completion(Id, Completion),
}

impl Device {
    fn postpone(&mut self, action: Belated) {
        let time = Instant::now() + 2 * self.settings.silence;
        self.belated.push_back((time, action));
        self.has_new_work = true;
    }

    /// Does what is due, and returns the requests to send.
    pub(super) fn act_belatedly(&mut self, now: Instant) -> Vec<Packet> {
        let mut requests = Vec::new();
        while let Some((_, action)) = self.belated.pop_front_if(|(time, _)| *time <= now) {
            match action {
                Belated::Placement(place, bytes) => place.write(&bytes),
                Belated::Packet(header, source) => {
                    let part = header.part_offset..header.part_offset + header.part_len;
                    let payload = gather(&source, part);
                    requests.push(Packet { header, payload });
                }
                Belated::Completion(queue, entry) => {
                    if let Some(queue) = self.queues.get_mut(queue) {
                        queue.entries.push_back(entry);
                    }
                }
            }
        }
        requests
    }

    /// Does to a packet of a write what the flaws ask. Returns whether it is still to be placed now.
    pub(super) fn spoil_write(
        &mut self,
        target: Span,
        Packet { header, payload }: &Packet,
    ) -> bool {
        let place = target.part(header.part_offset..header.part_offset + payload.len());
        let placement = || Belated::Placement(place, payload.clone());
        let (repeats, outlasts_close) = match (header.has_immediate, header.is_loopback()) {
            (true, _) => (Flaw::WriteAfterImmediate, Flaw::CloseUnderWrite),
            (false, false) => (Flaw::WriteAfterSuccess, Flaw::CloseUnderWrite),
            (false, true) => (Flaw::WriteAfterSuccess, Flaw::CancelSelfWrite),
        };
        if outlasts_close.is_on() || Flaw::DeregisterUnderWrite.is_on() {
            self.last_placement = Some(placement());
        }
        if Flaw::WriteOrder.is_on() {
            for end in (BLOCK_BYTES..=payload.len()).step_by(BLOCK_BYTES) {
                let flag = end - FLAG_BYTES..end;
                place.part(flag.clone()).write(&payload[flag]);
            }
        }
        let is_held_back = Flaw::WriteOrder.is_on() || Flaw::WritePlaced.is_on();
        if is_held_back || repeats.is_on() {
            self.postpone(placement());
        }
        let is_dropped = header.is_loopback() && Flaw::SelfWrite.is_on();
        !is_held_back && !is_dropped
    }

    pub(super) fn spoil_read(&mut self, buffers: &[Span], Packet { header, payload }: &Packet) {
        if let ([buffer], true) = (buffers, Flaw::CancelRead.is_on()) {
            let place = buffer.part(header.part_offset..header.part_offset + payload.len());
            self.last_placement = Some(Belated::Placement(place, payload.clone()));
        }
    }

    pub(super) fn spoil_deregistration(&mut self) {
        if let Some(placement) = self
            .last_placement
            .take_if(|_| Flaw::DeregisterUnderWrite.is_on())
        {
            self.postpone(placement);
        }
    }

    /// Lets an endpoint that is about to close leave something behind.
    pub(super) fn spoil_close(&mut self, id: Id) {
        if Flaw::Teardown.is_on() {
            let nic = self.domains[self.endpoints[id].domain].nic;
            self.counters.raise(nic, "rx_drops");
        }
        let is_its_write = |it: &&Transmit| it.endpoint == id && it.header.kind == Kind::Write;
        let mut writes = self.transmits.values().filter(is_its_write);
        let left: Vec<_> = if Flaw::CancelWrite.is_on() {
            let packet = |it| {
                Some(Belated::Packet(
                    self.next_request(it).ok()?.header,
                    self.spans(it).ok()?,
                ))
            };
            writes.filter_map(packet).collect()
        } else if Flaw::CancelCompletions.is_on() {
            let entry = |write: &Transmit| Completion {
                context: write.context.map(|it| it.part(0..0)),
                flags: write.header.kind.access(),
                ..Completion::default()
            };
            let queue = self.endpoints[id].transmit_queue;
            Vec::from_iter(
                (queue.zip(writes.next()))
                    .map(|(queue, write)| Belated::Completion(queue, entry(write))),
            )
        } else {
            Vec::from_iter(
                self.last_placement
                    .take_if(|_| !Flaw::DeregisterUnderWrite.is_on()),
            )
        };
        left.into_iter().for_each(|action| self.postpone(action));
    }
}
