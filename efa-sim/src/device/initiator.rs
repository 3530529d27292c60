//! Carries posted operations through, one packet of each at a time (points 6, 10 and 14).

use std::collections::HashMap;
use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;

use super::parts::Part;
use super::{Buffer, Completion, Device, Id, Result};
use crate::gpu::Flush;
use crate::memory::Span;
use crate::rules::Status;
use crate::wire::{Header, Host, Kind, Packet};

/// The most unanswered packets to one host. It bounds what a stopped peer makes us buffer.
const WINDOW: usize = 32;
const NOT_READY_BACKOFF: Duration = Duration::from_micros(500);

#[derive(Debug)]
pub(super) struct Transmit {
    pub(super) header: Header,
    /// What is left to do, last first.
    pub(super) parts: Vec<Part>,
    pub(super) state: State,
    pub(super) buffers: Vec<Buffer>,
    pub(super) injected: Option<Vec<u8>>,
    pub(super) context: Option<Span>,
    pub(super) flush: Option<Flush>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Unrung,
    /// Its next packet may queue for the link at that time.
    Ready(Instant),
    /// The link will have carried that packet by then.
    Leaving(Instant),
    AwaitingReply,
    /// Its path is dead, and it gives up at that time.
    Unanswered(Instant),
}

impl Transmit {
    pub(super) fn endpoint(&self) -> Id {
        self.header.from.queue_pair.into()
    }

    pub(super) fn nic(&self) -> usize {
        self.header.from.nic as usize
    }

    fn part(&self) -> &Part {
        self.parts.last().expect("it ends with its last part")
    }

    /// When it next acts, unless that takes a reply or a doorbell.
    fn due(&self, unanswered: &HashMap<Host, usize>) -> Option<Instant> {
        let has_room = unanswered.get(&self.header.to.host) < Some(&WINDOW);
        match self.state {
            State::Ready(time) | State::Unanswered(time) => Some(time),
            State::Leaving(time) => has_room.then_some(time),
            State::Unrung | State::AwaitingReply => None,
        }
    }
}

impl Device {
    /// Does what is due, and returns the requests to send.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Packet> {
        self.land_stragglers(now);
        let mut unanswered = self.unanswered();
        let mut due: Vec<_> = (self.transmits.iter())
            .filter_map(|(&operation, it)| Some((it.due(&unanswered)?, operation)))
            .filter(|&(time, _)| time <= now)
            .collect();
        due.sort_unstable();
        let mut requests = Vec::new();
        for (_, operation) in due {
            self.book_link(operation, now);
            let transmit = &self.transmits[&operation];
            if transmit.due(&unanswered).is_none_or(|time| time > now) {
                continue;
            }
            match self.next_request(transmit) {
                Ok(request) => {
                    *unanswered.entry(request.header.to.host).or_default() += 1;
                    self.set_state(operation, State::AwaitingReply);
                    requests.push(request);
                }
                Err(status) => self.finish(operation, status),
            }
        }
        requests
    }

    pub(crate) fn next_work(&self) -> Option<Instant> {
        let unanswered = self.unanswered();
        let transmits = self.transmits.values().filter_map(|it| it.due(&unanswered));
        let straggler = self.stragglers.front().map(|&(time, _)| time);
        transmits.chain(straggler).min()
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
    fn book_link(&mut self, operation: u64, now: Instant) {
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
    fn next_request(&self, transmit: &Transmit) -> Result<Packet, Status> {
        if let State::Unanswered(_) = transmit.state {
            let (nic, to) = (&self.nics[transmit.nic()], transmit.header.to);
            return Err(match nic.answered_by.contains(&(to.host, to.nic)) {
                true => Status::PeerSilent,
                false => Status::PeerUnreachable,
            });
        }
        let Part { kind, bytes } = transmit.part().clone();
        let header = Header {
            kind,
            part_offset: bytes.start,
            part_len: bytes.len(),
            ..transmit.header
        };
        if let Some(payload) = transmit.injected.clone() {
            return Ok(Packet { header, payload });
        }
        let spans = self.spans(transmit)?;
        let payload = match kind {
            Kind::Send => spans.into_iter().flat_map(Span::read).collect(),
            Kind::Write => spans[0].part(bytes).read(),
            Kind::Read | Kind::Immediate => Vec::new(),
        };
        Ok(Packet { header, payload })
    }

    fn spans(&self, transmit: &Transmit) -> Result<Vec<Span>, Status> {
        let domain = self.endpoints[transmit.endpoint()].domain;
        let access = transmit.header.kind.access();
        let buffers = transmit.buffers.iter();
        buffers.map(|it| self.local(domain, it, access)).collect()
    }

    pub(crate) fn take_reply(&mut self, reply: &Packet, now: Instant) {
        let Header { operation, to, .. } = reply.header;
        let Some(transmit) = self.transmits.get(&operation) else {
            return;
        };
        if reply.header.status != Status::PeerSilent {
            let nic = &mut self.nics[transmit.nic()];
            nic.answered_by.insert((to.host, to.nic));
        }
        match reply.header.status {
            Status::Success => self.finish_part(reply, now),
            Status::ReceiverNotReady => {
                self.set_state(operation, State::Ready(now + NOT_READY_BACKOFF));
            }
            Status::PeerSilent => {
                self.set_state(operation, State::Unanswered(now + self.settings.silence));
            }
            status => self.finish(operation, status),
        }
    }

    fn finish_part(&mut self, reply: &Packet, now: Instant) {
        let operation = reply.header.operation;
        let transmit = &self.transmits[&operation];
        if transmit.header.kind == Kind::Read {
            match self.spans(transmit) {
                Ok(spans) => (spans[0].part(transmit.part().bytes.clone())).write(&reply.payload),
                Err(status) => return self.finish(operation, status),
            }
        }
        if transmit.parts.len() == 1 {
            self.finish(operation, Status::Success);
        } else if let Some(transmit) = self.transmits.get_mut(&operation) {
            transmit.parts.pop();
            transmit.state = State::Ready(now);
        }
    }

    /// Fails what awaits a reply from a process that has gone.
    pub(crate) fn lose_host(&mut self, host: Host) {
        let headers = (self.transmits.values())
            .filter(|it| it.state == State::AwaitingReply && it.header.to.host == host)
            .map(|it| it.header);
        for header in headers.collect::<Vec<_>>() {
            self.finish(header.operation, Status::PeerGone);
        }
    }

    fn set_state(&mut self, operation: u64, state: State) {
        (self.transmits.entry(operation)).and_modify(|transmit| transmit.state = state);
    }

    fn finish(&mut self, operation: u64, status: Status) {
        let Some(transmit) = self.transmits.remove(&operation) else {
            return;
        };
        let Header { kind, len, .. } = transmit.header;
        let class = match kind {
            Kind::Send => sys::FI_MSG,
            _ => sys::FI_RMA,
        };
        self.complete(Completion {
            endpoint: transmit.endpoint(),
            context: transmit.context,
            flags: class | kind.access(),
            len,
            status,
            flush: transmit.flush.filter(|_| status == Status::Success),
            ..Completion::default()
        });
    }
}
