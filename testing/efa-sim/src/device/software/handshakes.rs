//! What `efa` knows of its peers, and how that picks an operation's protocol (points 8, 9, 13).

use std::collections::BTreeMap;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use crate::device::parts::{self, Protocol};
use crate::device::{Device, Id, Request, Result, ensure, limits};
use crate::rules::Status;
use crate::settings::{Fabric, Release};
use crate::wire::{Features, Header, Kind, Name, Packet};

const QUEUED_MAX: usize = 16;
/// What a packet has left beside the provider's largest header.
const EAGER_BYTES: usize = limits::PACKET_BYTES - 192;

#[derive(Debug, Default)]
pub(super) struct Peer {
    was_triggered: bool,
    was_sent_handshake: bool,
    /// What its handshake said, once that has come.
    features: Option<Features>,
    messages_sent: u64,
    messages_taken: u64,
    /// The messages that have overtaken another, by sequence number.
    early: BTreeMap<u64, Packet>,
}

impl Device {
    fn peer(&mut self, id: Id, name: Name) -> &mut Peer {
        self.endpoints[id].software.peers.entry(name).or_default()
    }

    pub(in crate::device) fn has_handshake(&self, id: Id, name: &Name) -> bool {
        let peer = self.endpoints[id].software.peers.get(name);
        peer.is_some_and(|peer| peer.features.is_some())
    }

    /// Whether a new operation must wait for a handshake, which this triggers. Fails if it
    /// cannot be queued.
    pub(in crate::device) fn await_handshake(
        &mut self,
        id: Id,
        header: &Header,
        request: Request,
        now: Instant,
    ) -> Result<bool> {
        let options = self.endpoints[id].options;
        // Every peer is taken to know the plain protocols for messages, however long.
        let is_plain = header.kind == Kind::Send && !request.awaits_delivery;
        if options.fabric == Fabric::Direct
            || options.homogeneous_peers
            || header.to == header.from
            || (is_plain && !self.is_zero_copy(id))
            || self.has_handshake(id, &header.to)
        {
            return Ok(false);
        }
        if !std::mem::replace(&mut self.peer(id, header.to).was_triggered, true) {
            self.send_unprompted(id, Kind::Trigger, header.to, now);
        }
        let queued = &mut self.endpoints[id].software.queued;
        queued.retain(|operation| self.transmits.contains_key(operation));
        ensure(!request.inject && queued.len() < QUEUED_MAX, sys::FI_EAGAIN)?;
        queued.push(header.operation);
        Ok(true)
    }

    /// Any first packet from a peer is answered with a handshake.
    pub(super) fn send_handshake_once(&mut self, id: Id, peer: Name, now: Instant) {
        if !std::mem::replace(&mut self.peer(id, peer).was_sent_handshake, true) {
            self.send_unprompted(id, Kind::Handshake, peer, now);
        }
    }

    fn send_unprompted(&mut self, id: Id, kind: Kind, peer: Name, now: Instant) {
        let cause = Header {
            from: peer,
            ..Header::default()
        };
        self.send_control(id, kind, &cause, now);
    }

    pub(super) fn take_handshake(&mut self, id: Id, handshake: &Header, now: Instant) {
        self.peer(id, handshake.from).features = Some(handshake.features);
        let queued = &mut self.endpoints[id].software.queued;
        let released = queued.extract_if(.., |operation| {
            (self.transmits.get(operation)).is_some_and(|it| it.header.to == handshake.from)
        });
        for operation in released.collect::<Vec<_>>() {
            self.plan(operation);
            self.resume(operation, now);
        }
    }

    /// Numbers a message as it is posted. The count starts again if the peer's address is removed.
    pub(in crate::device) fn next_sequence(&mut self, id: Id, peer: Name) -> u64 {
        let sent = &mut self.peer(id, peer).messages_sent;
        std::mem::replace(sent, *sent + 1)
    }

    /// `efa` restores order whether or not it was asked to, so a gap stalls all that follows.
    pub(super) fn put_in_sequence(&mut self, id: Id, message: Packet, ready: &mut Vec<Packet>) {
        let peer = self.peer(id, message.header.from);
        if message.header.sequence < peer.messages_taken {
            return self.report_internal(id, Status::SequenceRepeated);
        }
        peer.early.insert(message.header.sequence, message);
        while let Some(next) = peer.early.remove(&peer.messages_taken) {
            peer.messages_taken += 1;
            ready.push(next);
        }
    }

    /// Cuts an operation into packets, now that enough is known of its peer.
    pub(in crate::device) fn plan(&mut self, operation: u64) {
        let transmit = &self.transmits[&operation];
        let protocol = self.protocol(
            transmit.endpoint,
            &transmit.header,
            transmit.awaits_delivery,
        );
        let transmit = self
            .transmits
            .get_mut(&operation)
            .expect("it was just found");
        transmit.header.emulated = matches!(protocol, Protocol::Emulated { .. });
        transmit.parts = parts::plan(
            &transmit.header,
            protocol,
            self.settings.whole_bytes,
            &mut self.random,
        );
    }

    fn protocol(&self, id: Id, header: &Header, awaits_delivery: bool) -> Protocol {
        let (endpoint, ours) = (&self.endpoints[id], header.features);
        let peer = endpoint.software.peers.get(&header.to);
        let assumed = Features {
            zero_copy: ours.zero_copy && header.to == header.from,
            ..ours
        };
        let theirs = peer.and_then(|peer| peer.features).unwrap_or(assumed);
        let emulates_mismatch = self.settings.release != Release::V1_22
            && !endpoint.options.homogeneous_peers
            && header.has_immediate
            && theirs.unsolicited_writes != ours.unsolicited_writes;
        match header.kind {
            _ if endpoint.options.fabric == Fabric::Direct => Protocol::Nic,
            Kind::Send if theirs.zero_copy => Protocol::Nic,
            Kind::Send if header.len <= EAGER_BYTES && !awaits_delivery => Protocol::Eager,
            Kind::Send => Protocol::Long,
            Kind::Write if emulates_mismatch || !self.settings.profile.has_rdma_write => {
                Protocol::Emulated { awaits_delivery }
            }
            _ => Protocol::Nic,
        }
    }
}
