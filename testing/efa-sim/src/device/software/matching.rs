//! How `efa` pairs messages with receives, and fills them (points 6, 10 and 16).

use std::time::Instant;

use libfabric_sys::bindgen as sys;

use crate::device::endpoints::Receive;
use crate::device::{Completion, Device, Id, Result, ensure};
use crate::memory::scatter;
use crate::rules::Status;
use crate::settings::Fabric;
use crate::wire::{Header, Kind, Name, Packet};

/// The tags that a receive takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
}

impl Filter {
    pub(crate) fn takes(self, tag: u64) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
    }
}

#[derive(Debug)]
pub(super) struct Matched {
    receive: Receive,
    message: Header,
    /// Why its bytes could not be placed.
    status: Status,
}

impl Receive {
    fn takes(&self, message: &Header) -> bool {
        let takes_tag = match self.filter {
            Some(filter) => message.is_tagged && filter.takes(message.tag),
            None => !message.is_tagged,
        };
        takes_tag && self.from.is_none_or(|from| from == message.from)
    }
}

fn key(message: &Header) -> (Name, u64) {
    (message.from, message.operation)
}

impl Device {
    pub(super) fn match_message(&mut self, id: Id, message: Packet, now: Instant) {
        let endpoint = &mut self.endpoints[id];
        let index = (endpoint.receives.iter()).position(|it| it.takes(&message.header));
        match index.and_then(|index| endpoint.receives.remove(index)) {
            Some(receive) => self.begin_message(id, receive, &message, now),
            None => endpoint.software.unexpected.push_back(message),
        }
    }

    pub(in crate::device) fn match_receive(&mut self, id: Id, receive: Receive, now: Instant) {
        let endpoint = &mut self.endpoints[id];
        let unexpected = &mut endpoint.software.unexpected;
        let index = unexpected.iter().position(|it| receive.takes(&it.header));
        match index.and_then(|index| unexpected.remove(index)) {
            Some(message) => self.begin_message(id, receive, &message, now),
            None => endpoint.receives.push_back(receive),
        }
    }

    fn begin_message(&mut self, id: Id, receive: Receive, packet: &Packet, now: Instant) {
        let message = packet.header;
        let matched = Matched {
            receive,
            message,
            status: Status::Success,
        };
        (self.endpoints[id].software.matched).insert(key(&message), matched);
        self.place_data(id, packet);
        match message.kind {
            Kind::Rts => self.send_control(id, Kind::Grant, &message, now),
            _ => self.end_message(id, &message, Status::Success),
        }
    }

    /// Bytes beyond the receive are dropped, and their sender never knows.
    pub(in crate::device) fn place_data(&mut self, id: Id, Packet { header, payload }: &Packet) {
        let endpoint = &self.endpoints[id];
        let Some(matched) = endpoint.software.matched.get(&key(header)) else {
            return;
        };
        self.check_still_registered(&matched.receive.buffers);
        match self.local(endpoint.domain, &matched.receive.buffers, sys::FI_RECV) {
            Ok(room) => scatter(
                &room,
                header.part_offset,
                payload,
                header.blocks.are_ordered(),
            ),
            Err(status) => {
                let matched = self.endpoints[id].software.matched.entry(key(header));
                matched.and_modify(|matched| matched.status = status);
            }
        }
    }

    pub(super) fn end_message(&mut self, id: Id, cause: &Header, status: Status) {
        let Some(matched) = self.endpoints[id].software.matched.remove(&key(cause)) else {
            return;
        };
        let mut entry = matched.receive.completion(id, &matched.message);
        let room = matched.receive.buffers.iter().map(|it| it.span.len()).sum();
        entry.overflow = entry.len.saturating_sub(room);
        entry.status = match (status, matched.status) {
            (Status::Success, Status::Success) if entry.overflow > 0 => Status::Truncated,
            (Status::Success, status) | (status, _) => status,
        };
        self.complete(entry);
    }

    /// Only a receive that has not been matched can be cancelled, but the call never says so.
    pub(crate) fn cancel(&mut self, id: Id, context: usize) -> Result<()> {
        ensure(
            self.endpoints[id].options.fabric == Fabric::Efa,
            sys::FI_ENOSYS,
        )?;
        ensure(!self.is_zero_copy(id), sys::FI_EOPNOTSUPP)?;
        let receives = &mut self.endpoints[id].receives;
        let is_meant = |it: &Receive| it.context.is_some_and(|it| it.address() == context);
        let index = receives.iter().position(is_meant);
        if let Some(receive) = index.and_then(|index| receives.remove(index)) {
            self.complete(Completion {
                tag: receive.filter.map_or(0, |filter| filter.tag),
                status: Status::Cancelled,
                ..receive.completion(id, &Header::default())
            });
        }
        Ok(())
    }
}
