//! What happens while an operation is being posted (points 2, 5 and 9).

use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;

use super::endpoints::Receive;
use super::initiator::{State, Transmit};
use super::{Device, Id, Result, ensure, limits, parts};
use crate::memory::Span;
use crate::rules::broken;
use crate::wire::{Header, Kind};

/// Local memory as the client names it, not yet checked against its registration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) span: Span,
    pub(crate) descriptor: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u64,
}

/// A send, a write or a read.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) buffers: Vec<Buffer>,
    /// The payload is copied at once.
    pub(crate) inject: bool,
    pub(crate) slot: u64,
    pub(crate) remote: Remote,
    pub(crate) immediate: Option<u64>,
    pub(crate) context: Option<Span>,
    /// `FI_MORE`.
    pub(crate) more: bool,
}

impl Device {
    pub(crate) fn post_receive(
        &mut self,
        endpoint: Id,
        buffers: &[Buffer],
        context: Option<Span>,
    ) -> Result<()> {
        self.name(endpoint)?;
        let &[buffer] = buffers else {
            broken(2, format!("a receive has {} buffers", buffers.len()));
        };
        self.check_descriptor(&buffer);
        let taken = self.endpoints[endpoint].receives_taken;
        ensure(taken < limits::RECEIVES, sys::FI_EAGAIN)?;
        self.hold_context(context);
        let endpoint = &mut self.endpoints[endpoint];
        endpoint.receives_taken += 1;
        endpoint.receives.push_back(Receive { buffer, context });
        Ok(())
    }

    pub(crate) fn post(&mut self, id: Id, request: Request, now: Instant) -> Result<()> {
        let header = self.header(id, &request)?;
        let is_on_gpu = request.buffers.iter().any(|it| self.is_on_gpu(it));
        ensure(!(request.inject && is_on_gpu), sys::FI_EOPNOTSUPP)?;
        let is_full = self.endpoints[id].transmits_taken == limits::TRANSMITS;
        if is_full || self.chance.u8(..100) < self.settings.eagain_percent {
            self.ring(id, now);
            return Err(sys::FI_EAGAIN);
        }
        self.hold_context(request.context);
        let payload = || {
            request
                .buffers
                .iter()
                .flat_map(|it| it.span.read())
                .collect()
        };
        let transmit = Transmit {
            header,
            parts: parts::plan(&header, &mut self.chance),
            state: State::Unrung,
            injected: request.inject.then(payload),
            buffers: request.buffers,
            flush: self.begin_flush(&header),
            context: request.context,
        };
        self.transmits.insert(header.operation, transmit);
        self.endpoints[id].transmits_taken += 1;
        self.endpoints[id].unrung.push(header.operation);
        if !request.more {
            self.ring(id, now);
        }
        Ok(())
    }

    fn header(&mut self, id: Id, request: &Request) -> Result<Header> {
        let (from, len) = (self.name(id)?, self.checked_len(request));
        let operation = self.next_serial();
        let endpoint = &self.endpoints[id];
        let vector = &self.vectors[endpoint.vector.ok_or(sys::FI_ENOAV)?];
        let Some(&to) = vector.names.get(request.slot as usize) else {
            broken(2, format!("address {} is not in the vector", request.slot));
        };
        Ok(Header {
            from,
            to,
            operation,
            kind: request.kind,
            key: request.remote.key,
            address: request.remote.address as usize,
            len,
            immediate: request.immediate.unwrap_or(0) as u32,
            has_immediate: request.immediate.is_some(),
            unsolicited_writes: endpoint.unsolicited_writes,
            block_order: endpoint.block_order,
            ..Header::default()
        })
    }

    /// EFA only asserts these limits, so a release build of it would go on.
    fn checked_len(&self, request: &Request) -> usize {
        let (kind, count) = (request.kind, request.buffers.len());
        let (counts, bytes_max) = match (kind, request.inject) {
            (Kind::Send, false) => (1..=limits::SEND_BUFFERS, limits::MESSAGE_BYTES),
            (Kind::Send, true) => (1..=limits::SEND_BUFFERS, limits::INJECT_BYTES),
            (_, false) => (1..=1, limits::RMA_BYTES),
            (_, true) => broken(2, "RMA cannot be injected"),
        };
        if !counts.contains(&count) {
            broken(2, format!("a {kind:?} has {count} buffers"));
        }
        let len =
            (request.buffers.iter()).fold(0, |len, buffer| buffer.span.len().saturating_add(len));
        if len > bytes_max {
            broken(2, format!("a {kind:?} of {len} bytes exceeds {bytes_max}"));
        }
        if !request.inject {
            (request.buffers.iter()).for_each(|buffer| self.check_descriptor(buffer));
        }
        len
    }

    /// Starts what has been posted. Jitter is what reorders operations.
    fn ring(&mut self, endpoint: Id, now: Instant) {
        for operation in self.endpoints[endpoint].unrung.drain(..) {
            if let Some(transmit) = self.transmits.get_mut(&operation) {
                let delay_us = self.settings.delay_us.of(transmit.nic());
                let jitter_us = self.chance.u64(..=u64::from(self.settings.jitter_us));
                let due = now + Duration::from_micros(delay_us + jitter_us);
                transmit.state = State::Ready(due);
            }
        }
    }
}
