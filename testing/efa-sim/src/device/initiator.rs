//! Carries posted operations through, one packet of each at a time (points 6, 10, 14 and 16).

use std::collections::HashMap;
use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;
use multirail_core::sim::faults::Loss;

use super::parts::Part;
use super::{Buffer, Completion, Device, Id, Options, Result};
use crate::cuts::Direction;
use crate::gpu::{self, Flush};
use crate::hosts::Host;
use crate::memory::{Span, gather, scatter};
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Flaw, Release};
use crate::wire::{Header, Kind, Packet};

/// The most unanswered packets to one host. This bounds what we buffer for a stopped peer.
const WINDOW: usize = 32;
/// How much of a source strict mode compares: enough to cover what `free` overwrites.
const SAMPLE_BYTES: usize = 256;
pub(super) const NOT_READY_BACKOFF: Duration = Duration::from_micros(500);

#[derive(Debug)]
pub(super) struct Transmit {
    pub(super) endpoint: Id,
    pub(super) header: Header,
    /// What is left to do, last first.
    pub(super) parts: Vec<Part>,
    pub(super) state: State,
    pub(super) buffers: Vec<Buffer>,
    pub(super) injected: Option<Vec<u8>>,
    /// In strict mode, the first bytes of its source when it was posted.
    pub(super) sample: Option<Vec<u8>>,
    pub(super) context: Option<Span>,
    pub(super) flush: Option<Flush>,
    pub(super) awaits_delivery: bool,
    pub(super) is_granted: bool,
    /// Its current packet has found the receiver not ready.
    pub(super) was_refused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    AwaitingDoorbell,
    /// Its next packet may queue for the link at that time.
    Ready(Instant),
    /// The link will have carried that packet by then.
    Leaving(Instant),
    AwaitingReply,
    /// Its path is dead, and it gives up at that time.
    Unanswered(Instant),
    /// Its path is silent, and it waits for that to be mended.
    Hung(Loss),
    /// This state and those below end only when the client polls `efa`.
    AwaitingHandshake,
    AwaitingGrant,
    Refused,
}

impl Transmit {
    pub(super) fn new(endpoint: Id, header: Header) -> Self {
        Self {
            endpoint,
            header,
            parts: Vec::new(),
            state: State::AwaitingDoorbell,
            buffers: Vec::new(),
            injected: None,
            sample: None,
            context: None,
            flush: None,
            awaits_delivery: false,
            is_granted: false,
            was_refused: false,
        }
    }

    pub(super) fn nic(&self) -> usize {
        self.header.from.nic as usize
    }

    fn part(&self) -> &Part {
        self.parts.last().expect("it ends with its last part")
    }

    /// When it next acts, unless it is waiting for a reply, a doorbell or a poll.
    fn due(&self, unanswered: &HashMap<Host, usize>) -> Option<Instant> {
        // A probe must not wait behind what a stopped peer leaves unanswered.
        let has_room =
            unanswered.get(&self.header.to.host) < Some(&WINDOW) || self.header.is_probe();
        match self.state {
            State::Ready(time) | State::Unanswered(time) => Some(time),
            State::Leaving(time) => has_room.then_some(time),
            _ => None,
        }
    }
}

impl Device {
    /// Does what is due, and returns the requests to send.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Packet> {
        self.recheck_if_due(now);
        self.land_late_packets(now);
        self.land_second_placements(now);
        let mut unanswered = self.unanswered();
        let mut due: Vec<_> = (self.transmits.iter())
            .filter_map(|(&operation, it)| Some((it.due(&unanswered)?, operation)))
            .filter(|&(time, _)| time <= now)
            .collect();
        due.sort_unstable();
        if !due.is_empty() {
            self.refresh_cuts();
        }
        let mut requests = self.act_belatedly(now);
        for (_, operation) in due {
            self.reserve_link(operation, now);
            let transmit = &self.transmits[&operation];
            if transmit.due(&unanswered).is_none_or(|time| time > now) {
                continue;
            }
            match self.next_request(transmit) {
                Ok(mut request) => {
                    let outage = self.cross_cuts(&request.header, Direction::Out);
                    request.header.set_outage(outage);
                    *unanswered.entry(request.header.to.host).or_default() += 1;
                    self.set_state(operation, State::AwaitingReply);
                    requests.push(request);
                }
                Err(status) => self.finish(operation, status),
            }
        }
        requests
    }

    pub(crate) fn next_work(&mut self, now: Instant) -> Option<Instant> {
        let recheck = self.schedule_recheck(now);
        let unanswered = self.unanswered();
        let transmits = self.transmits.values().filter_map(|it| it.due(&unanswered));
        let late_packet = self.late_packets.front().map(|&(time, _)| time);
        let second_placements = self
            .second_placements
            .iter()
            .map(|placement| placement.time);
        transmits
            .chain(late_packet)
            .chain(self.belated.front().map(|&(time, _)| time))
            .chain(second_placements)
            .chain(recheck)
            .min()
    }

    fn unanswered(&self) -> HashMap<Host, usize> {
        let mut counts = HashMap::new();
        for transmit in self.transmits.values() {
            if transmit.state == State::AwaitingReply {
                *counts.entry(transmit.header.to.host).or_default() += 1;
            }
        }
        counts
    }

    /// Gives a ready packet its turn on the NIC's link.
    fn reserve_link(&mut self, operation: u64, now: Instant) {
        let transmit = &self.transmits[&operation];
        if let State::Ready(_) = transmit.state {
            let bits = 8 * transmit.part().bytes.len() as u64;
            let nanos = (1000 * bits).checked_div(self.settings.mbps.of(transmit.nic()));
            let idle_at = self.nics[transmit.nic()].idle_at.get_or_insert(now);
            *idle_at = now.max(*idle_at) + Duration::from_nanos(nanos.unwrap_or(0));
            let state = State::Leaving(*idle_at);
            self.set_state(operation, state);
        }
    }

    /// The source is read only now, and anew for every packet.
    pub(super) fn next_request(&self, transmit: &Transmit) -> Result<Packet, Status> {
        if let State::Unanswered(_) = transmit.state {
            return Err(self.silence_status(transmit));
        }
        let Part { kind, bytes } = transmit.part().clone();
        let header = Header {
            kind,
            part_offset: bytes.start,
            part_len: bytes.len(),
            ..transmit.header
        };
        if let Some(payload) = &transmit.injected {
            let payload = payload[bytes].to_vec();
            return Ok(Packet { header, payload });
        }
        if kind == Kind::Data || header.emulated {
            self.check_still_registered(&transmit.buffers);
        }
        let spans = self.spans(transmit)?;
        if transmit.sample.is_some() && self.sample(transmit) != transmit.sample {
            broken(16, "a source was changed or freed before its completion");
        }
        let payload = match kind {
            Kind::Read => Vec::new(),
            _ => gather(&spans, bytes),
        };
        Ok(Packet { header, payload })
    }

    /// Copies the start of the source. Only strict mode does, because a client may mean to send
    /// whatever is there by then.
    pub(super) fn sample(&self, transmit: &Transmit) -> Option<Vec<u8>> {
        let is_lent = transmit.header.kind != Kind::Read && transmit.injected.is_none();
        let spans = (self.settings.strict && is_lent).then(|| self.spans(transmit).ok())??;
        Some(gather(&spans, 0..SAMPLE_BYTES))
    }

    fn silence_status(&self, transmit: &Transmit) -> Status {
        let (id, to) = (transmit.endpoint, transmit.header.to);
        let has_answered = self.nics[transmit.nic()]
            .answered_by
            .contains(&(to.host, to.nic));
        match (self.options(id).fabric, self.settings.release) {
            _ if !has_answered => Status::PeerUnreachable,
            (Fabric::Efa, _) if self.has_handshake(id, &to) => Status::SilentAfterHandshake,
            (Fabric::Efa, release) if release >= Release::V2_1 => Status::SilentBeforeHandshake,
            _ => Status::PeerSilent,
        }
    }

    pub(super) fn spans(&self, transmit: &Transmit) -> Result<Vec<Span>, Status> {
        let domain = self.endpoints[transmit.endpoint].domain;
        self.local(domain, &transmit.buffers, transmit.header.kind.access())
    }

    pub(crate) fn take_reply(&mut self, reply: &Packet, now: Instant) {
        let operation = reply.header.operation;
        // A probe may already have been answered on behalf of its target, while that was stopped.
        if (self.transmits.get(&operation)).is_none_or(|it| it.state != State::AwaitingReply) {
            return;
        }
        if let Some(outage) = reply.header.outage() {
            return self.lose_packet(operation, outage, now);
        }
        self.note_answer(&reply.header);
        match reply.header.status {
            Status::Success => self.finish_part(reply, now),
            Status::ReceiverNotReady if !Flaw::LateReceiver.is_on() => self.retry(operation, now),
            Status::PeerGone if Flaw::MissingQueuePair.is_on() => {
                self.finish(operation, Status::Success)
            }
            status => self.finish(operation, status),
        }
    }

    pub(super) fn note_answer(&mut self, &Header { from, to, .. }: &Header) {
        (self.nics[from.nic as usize].answered_by).insert((to.host, to.nic));
    }

    fn retry(&mut self, operation: u64, now: Instant) {
        let transmit = self.transmits.get_mut(&operation).expect("it has a reply");
        let endpoint = &mut self.endpoints[transmit.endpoint];
        transmit.was_refused = true;
        if endpoint.options.not_ready_retries == Options::RETRY_FOREVER {
            transmit.state = State::Ready(now + NOT_READY_BACKOFF);
        } else if endpoint.options.manages_resources || transmit.header.kind.is_control() {
            transmit.state = State::Refused;
            endpoint.software.refused.push(operation);
        } else {
            self.finish(operation, Status::ReceiverNotReady);
        }
    }

    fn finish_part(&mut self, reply: &Packet, now: Instant) {
        let operation = reply.header.operation;
        let transmit = &self.transmits[&operation];
        match transmit.part().kind {
            Kind::Read => match self.spans(transmit) {
                Ok(spans) => {
                    scatter(&spans, reply.header.part_offset, &reply.payload, false);
                    self.spoil_read(&spans, reply);
                }
                Err(status) => return self.finish(operation, status),
            },
            Kind::Rts | Kind::Sync if !transmit.is_granted => {
                return self.set_state(operation, State::AwaitingGrant);
            }
            _ => {}
        }
        self.next_part(operation, now);
    }

    pub(super) fn next_part(&mut self, operation: u64, now: Instant) {
        let transmit = self.transmits.get_mut(&operation).expect("it is under way");
        transmit.parts.pop();
        transmit.was_refused = false;
        transmit.state = State::Ready(now);
        if transmit.parts.is_empty() {
            self.finish(operation, Status::Success);
        }
    }

    pub(super) fn set_state(&mut self, operation: u64, state: State) {
        (self.transmits.entry(operation)).and_modify(|transmit| transmit.state = state);
    }

    /// A write that repeats a part counts as one retransmission.
    fn count(&mut self, transmit: &Transmit, status: Status) {
        let name = match (transmit.header.kind, status) {
            _ if transmit.header.emulated => return,
            (Kind::Write, Status::Success) if transmit.header.blocks.may_repeat() => "retrans_pkts",
            (_, Status::Success) => return,
            (Kind::Write, _) => "rdma_write_wr_err",
            (Kind::Read, _) => "rdma_read_wr_err",
            _ => return,
        };
        self.counters.raise(transmit.nic(), name);
    }

    pub(super) fn finish(&mut self, operation: u64, status: Status) {
        let Some(transmit) = self.transmits.remove(&operation) else {
            return;
        };
        if transmit.header.is_self_read() && status != Status::Success {
            gpu::memory().begin_settling(transmit.nic());
        } else if transmit.flush.is_some() {
            gpu::memory().end_settling(transmit.nic());
        }
        self.count(&transmit, status);
        let Header { kind, len, tag, .. } = transmit.header;
        let class = match kind {
            _ if kind.is_control() && status == Status::Success => return,
            _ if kind.is_control() => {
                return self.fail_control(transmit.endpoint, &transmit.header, status);
            }
            Kind::Send if transmit.header.is_tagged => sys::FI_TAGGED,
            Kind::Send => sys::FI_MSG,
            _ => sys::FI_RMA,
        };
        self.complete(Completion {
            endpoint: Some(transmit.endpoint),
            context: transmit.context,
            flags: class | kind.access(),
            len,
            tag,
            status,
            flush: transmit.flush.filter(|_| status == Status::Success),
            ..Completion::default()
        });
    }
}
