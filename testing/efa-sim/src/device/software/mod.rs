//! What the `efa` fabric adds in software, and so does only while a client polls (point 8).
//!
//! The NIC puts the provider's packets in an inbox. A short message is one such packet. A long one
//! is a request to send (RTS), a grant once it is matched, the data, and an end. An emulated write
//! is queued part by part.

mod handshakes;
mod matching;

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::time::Instant;

use self::handshakes::Peer;
pub(crate) use self::matching::Filter;
use self::matching::Matched;
use super::initiator::{State, Transmit};
use super::parts::Part;
use super::{Device, Id, Result, limits};
use crate::rules::Status;
use crate::settings::{Fabric, Release};
use crate::wire::{Header, Kind, Name, Packet};

/// One endpoint's state in that software.
#[derive(Debug, Default)]
pub(super) struct Software {
    /// The inbox has no buffers until the first poll.
    has_buffers: bool,
    inbox: VecDeque<Packet>,
    peers: HashMap<Name, Peer>,
    /// The operations that wait for a handshake.
    queued: Vec<u64>,
    /// The operations that found their receiver not ready.
    pub(super) refused: Vec<u64>,
    unexpected: VecDeque<Packet>,
    /// Long messages on their way in, by sender and its number for the operation.
    matched: HashMap<(Name, u64), Matched>,
}

impl Software {
    pub(super) fn knows(&self, peer: &Name) -> bool {
        self.peers.contains_key(peer)
    }

    pub(super) fn accept(&mut self, packet: &Packet) -> Result<(), Status> {
        if !self.has_buffers || self.inbox.len() == limits::RECEIVES {
            return Err(Status::ReceiverNotReady);
        }
        self.inbox.push_back(packet.clone());
        Ok(())
    }

    /// Returns how many receives are lost with the peer.
    pub(super) fn forget(&mut self, peer: &Name) -> usize {
        self.peers.remove(peer);
        self.unexpected.retain(|it| it.header.from != *peer);
        (self.matched.extract_if(|(from, _), _| from == peer)).count()
    }
}

impl Device {
    /// Lets the provider work for the endpoints of a queue.
    pub(super) fn progress_queue(&mut self, queue: Id, now: Instant) {
        let endpoints = self.endpoints.iter().filter(|(_, it)| {
            it.options.fabric == Fabric::Efa
                && it.name.is_some()
                && it.queues().any(|id| id == queue)
        });
        let endpoints: Vec<_> = endpoints.map(|(id, _)| id).collect();
        // An old release gives buffers only to the endpoints that a queue has at its first read.
        let was_read = mem::replace(&mut self.queues[queue].was_read, true);
        let serves_all = !was_read || self.settings.release != Release::V1_22;
        for id in endpoints {
            self.check_none_inserting(id);
            self.endpoints[id].software.has_buffers |= serves_all;
            self.progress(id, now);
        }
    }

    fn progress(&mut self, id: Id, now: Instant) {
        let software = &mut self.endpoints[id].software;
        let (inbox, refused) = (
            mem::take(&mut software.inbox),
            mem::take(&mut software.refused),
        );
        for operation in refused {
            self.resume(operation, now + super::initiator::NOT_READY_BACKOFF);
        }
        let queue = self.endpoints[id].receive_queue.expect("it is enabled");
        let earlier = self.queues[queue].entries.len();
        let mut messages = Vec::new();
        for packet in inbox {
            self.take_in(id, packet, &mut messages, now);
        }
        if !self.endpoints[id].options.matches_in_order {
            self.random.shuffle(&mut messages);
        }
        for message in messages {
            self.match_message(id, message, now);
        }
        // Even in-order matching promises no order of completions.
        if self.queues[queue].entries.len() > earlier + 1 {
            let entries = self.queues[queue].entries.make_contiguous();
            self.random.shuffle(&mut entries[earlier..]);
        }
    }

    /// Adds to `messages` those that may now be matched.
    fn take_in(&mut self, id: Id, packet: Packet, messages: &mut Vec<Packet>, now: Instant) {
        let header = packet.header;
        self.send_handshake_once(id, header.from, now);
        match header.kind {
            Kind::Eager | Kind::Rts if self.is_zero_copy(id) => {
                self.report_internal(id, Status::ZeroCopyMismatch);
            }
            Kind::Eager | Kind::Rts => self.put_in_sequence(id, packet, messages),
            Kind::End => self.end_message(id, &header, Status::Success),
            Kind::Write => {
                if self.place_write(id, &packet).is_err() && header.part_offset == 0 {
                    self.report_internal(id, Status::BadEmulatedWrite);
                }
            }
            Kind::Immediate if self.write_target(id, &header).is_err() && header.emulated => {}
            Kind::Immediate => self.announce_write(id, &header, None),
            Kind::Sync => self.send_control(id, Kind::Grant, &header, now),
            Kind::Grant => self.take_grant(header.subject, now),
            Kind::Handshake => self.take_handshake(id, &header, now),
            Kind::Trigger => {}
            Kind::Send | Kind::Read | Kind::Data => unreachable!("the NIC serves these itself"),
        }
    }

    fn take_grant(&mut self, operation: u64, now: Instant) {
        match self.transmits.get_mut(&operation) {
            Some(transmit) if transmit.state == State::AwaitingGrant => {
                self.next_part(operation, now);
                self.has_new_work = true;
            }
            // The grant has overtaken the reply of the peer's NIC.
            Some(transmit) => transmit.is_granted = true,
            None => {}
        }
    }

    /// Hands the NIC an operation that the provider has kept.
    fn resume(&mut self, operation: u64, time: Instant) {
        if let Some(transmit) = self.transmits.get(&operation) {
            if transmit.injected.is_none() {
                self.check_still_registered(&transmit.buffers);
            }
            self.start(operation, time);
        }
    }

    /// Sends a packet of the provider's own, about the operation that `cause` came with.
    fn send_control(&mut self, id: Id, kind: Kind, cause: &Header, now: Instant) {
        let header = Header {
            kind,
            subject: cause.operation,
            ..self.blank_header(id, cause.from)
        };
        let mut transmit = Transmit::new(id, header);
        transmit.parts.push(Part { kind, bytes: 0..0 });
        self.transmits.insert(header.operation, transmit);
        self.start(header.operation, now);
    }

    pub(super) fn fail_control(&mut self, id: Id, header: &Header, status: Status) {
        match header.kind {
            // Operations that wait for this peer's handshake now never end.
            Kind::Trigger => self.report_internal(id, status),
            Kind::Handshake
                if self.settings.release < Release::V2_4 && status != Status::PeerGone =>
            {
                self.report_internal(id, status)
            }
            Kind::Grant => {
                let rts = Header {
                    from: header.to,
                    operation: header.subject,
                    ..*header
                };
                self.end_message(id, &rts, status);
            }
            _ => {}
        }
    }

    /// Polls as a closing endpoint does, and returns the operations that it still waits for.
    pub(super) fn drain(&mut self, id: Id, now: Instant) -> impl Iterator<Item = &Transmit> {
        let endpoint = &self.endpoints[id];
        let waits = endpoint.options.fabric == Fabric::Efa && endpoint.name.is_some();
        let waits_for_all = self.settings.release == Release::V1_22;
        if waits && waits_for_all {
            self.progress(id, now);
        }
        self.transmits.values().filter(move |it| {
            let is_awaited = match it.state {
                State::AwaitingHandshake | State::AwaitingGrant => false,
                State::Refused => waits_for_all,
                _ => waits_for_all || it.header.kind == Kind::Grant,
            };
            waits && it.endpoint == id && is_awaited
        })
    }
}
