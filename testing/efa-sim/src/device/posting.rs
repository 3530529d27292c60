//! What happens while an operation is being posted (points 2, 5 and 9).

use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;

use super::endpoints::Receive;
use super::initiator::{State, Transmit};
use super::{Device, Filter, Id, Result, Sizes, ensure, limits};
use crate::memory::Span;
use crate::rules::broken;
use crate::settings::{Fabric, Flaw};
use crate::wire::{Blocks, Features, Header, Kind, Name};

/// `FI_ADDR_UNSPEC`.
const ANY_SOURCE: u64 = u64::MAX;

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

/// What every post has.
#[derive(Debug)]
pub(crate) struct Post {
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) slot: u64,
    /// The context, which may be at address zero. `None` for the inject calls.
    pub(crate) context: Option<Span>,
}

/// The rest of a send, a write or a read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    pub(crate) tag: Option<u64>,
    pub(crate) remote: Remote,
    pub(crate) immediate: Option<u64>,
    /// The payload is copied at once.
    pub(crate) inject: bool,
    /// `FI_MORE`.
    pub(crate) more: bool,
    /// `FI_DELIVERY_COMPLETE`.
    pub(crate) awaits_delivery: bool,
}

impl Device {
    pub(crate) fn post_receive(
        &mut self,
        id: Id,
        post: Post,
        filter: Option<Filter>,
        now: Instant,
    ) -> Result<()> {
        self.name(id)?;
        self.check_tagged(id, filter.is_some());
        let options = self.endpoints[id].options;
        self.check_buffer_count(id, "receive", &post, options.sizes.other_buffers);
        self.check_descriptors(id, &post.buffers);
        let is_directed = options.has(sys::FI_DIRECTED_RECV) && post.slot != ANY_SOURCE;
        let from = is_directed.then(|| self.resolve(id, post.slot));
        ensure(
            self.endpoints[id].receives_taken < limits::RECEIVES,
            sys::FI_EAGAIN,
        )?;
        self.endpoints[id].receives_taken += 1;
        let receive = Receive {
            context: self.hold_context(id, post.context),
            buffers: post.buffers,
            filter,
            from,
        };
        self.match_receive(id, receive, now);
        Ok(())
    }

    pub(crate) fn post(
        &mut self,
        id: Id,
        post: Post,
        request: Request,
        now: Instant,
    ) -> Result<()> {
        self.check_none_inserting(id);
        let mut header = self.header(id, &post, request)?;
        let is_on_gpu = post.buffers.iter().any(|it| self.is_on_gpu(it));
        ensure(!(request.inject && is_on_gpu), sys::FI_EOPNOTSUPP)?;
        let is_full = self.endpoints[id].transmits_taken == limits::TRANSMITS;
        let is_refused = is_full || self.random.u8(..100) < self.settings.eagain_percent;
        let is_queued = ensure(!is_refused, sys::FI_EAGAIN)
            .and_then(|()| self.await_handshake(id, &header, request, now))
            .inspect_err(|_| self.ring_doorbell(id, now))?;
        let options = self.endpoints[id].options;
        if options.fabric == Fabric::Efa && header.kind == Kind::Send {
            header.sequence = self.next_sequence(id, header.to);
        }
        let payload = || post.buffers.iter().flat_map(|it| it.span.read()).collect();
        let mut transmit = Transmit {
            state: if is_queued {
                State::AwaitingHandshake
            } else {
                State::AwaitingDoorbell
            },
            injected: request.inject.then(payload),
            buffers: post.buffers,
            context: self.hold_context(id, post.context),
            flush: self
                .begin_flush(&header)
                .filter(|_| !options.bypasses_nic_locally()),
            awaits_delivery: request.awaits_delivery
                && !request.inject
                && !Flaw::EmulatedWrite.is_on(),
            ..Transmit::new(id, header)
        };
        transmit.sample = self.sample(&transmit);
        self.transmits.insert(header.operation, transmit);
        self.endpoints[id].transmits_taken += 1;
        if !is_queued {
            self.plan(header.operation);
            self.endpoints[id].awaiting_doorbell.push(header.operation);
        }
        if !request.more {
            self.ring_doorbell(id, now);
        }
        Ok(())
    }

    fn resolve(&self, id: Id, slot: u64) -> Name {
        let vector = self.endpoints[id].vector.expect("it is enabled");
        let name = self.vectors[vector].names.get(slot as usize);
        *name.unwrap_or_else(|| broken(2, format!("address {slot} is not in the vector")))
    }

    /// The start of a new operation's header.
    pub(super) fn blank_header(&mut self, id: Id, to: Name) -> Header {
        Header {
            operation: self.next_serial(),
            from: self.endpoints[id].name.expect("it is enabled"),
            to,
            features: Features {
                unsolicited_writes: self.endpoints[id].options.unsolicited_writes,
                zero_copy: self.is_zero_copy(id),
            },
            ..Header::default()
        }
    }

    fn header(&mut self, id: Id, post: &Post, request: Request) -> Result<Header> {
        self.name(id)?;
        self.check_tagged(id, request.tag.is_some());
        let options = self.endpoints[id].options;
        let blocks = match request.kind {
            Kind::Write if options.write_order => Blocks::OrderedAndOnce,
            Kind::Write if self.settings.profile.keeps_write_order => Blocks::Ordered,
            Kind::Write => Blocks::Torn,
            _ if options.message_order => Blocks::OrderedAndOnce,
            _ => Blocks::Torn,
        };
        Ok(Header {
            kind: request.kind,
            key: request.remote.key,
            address: request.remote.address as usize,
            len: self.checked_len(id, post, request),
            tag: request.tag.unwrap_or(0),
            is_tagged: request.tag.is_some(),
            immediate: request.immediate.unwrap_or(0) as u32,
            has_immediate: request.immediate.is_some(),
            blocks,
            ..self.blank_header(id, self.resolve(id, post.slot))
        })
    }

    fn check_tagged(&self, id: Id, is_tagged: bool) {
        if is_tagged && !self.endpoints[id].options.has(sys::FI_TAGGED) {
            broken(1, "a tagged call was made without FI_TAGGED");
        }
    }

    fn check_buffer_count(&self, id: Id, what: &str, post: &Post, most: usize) {
        let least = usize::from(self.endpoints[id].options.fabric == Fabric::Direct);
        if !(least..=most).contains(&post.buffers.len()) {
            broken(2, format!("a {what} has {} buffers", post.buffers.len()));
        }
    }

    /// EFA only asserts these limits, so a release build of it would go on.
    fn checked_len(&self, id: Id, post: &Post, request: Request) -> usize {
        let (options, kind) = (self.endpoints[id].options, request.kind);
        // A limit that only an option has lowered does not bind the NIC.
        let mut it = if self.settings.strict {
            options.sizes
        } else {
            Sizes::of(options.fabric)
        };
        if self.is_zero_copy(id) {
            it.message_bytes = it.message_bytes.min(limits::PACKET_BYTES);
        }
        let (buffers_max, bytes_max, inject_bytes_max) = match (kind, request.tag) {
            (Kind::Send, None) => (it.send_buffers, it.message_bytes, it.inject_message_bytes),
            (Kind::Send, Some(_)) => (it.send_buffers, it.tagged_bytes, it.inject_tagged_bytes),
            (Kind::Write, _) => (it.other_buffers, it.rma_bytes, it.inject_rma_bytes),
            _ => (it.other_buffers, it.rma_bytes, 0),
        };
        self.check_buffer_count(id, &format!("{kind:?}"), post, buffers_max);
        let bytes_max = match request.inject {
            true if inject_bytes_max == 0 => broken(2, format!("a {kind:?} cannot be injected")),
            true => inject_bytes_max,
            false => bytes_max,
        };
        let len = (post.buffers.iter()).fold(0, |len, it| it.span.len().saturating_add(len));
        if len > bytes_max {
            broken(2, format!("a {kind:?} of {len} bytes exceeds {bytes_max}"));
        }
        if !request.inject {
            self.check_descriptors(id, &post.buffers);
        }
        len
    }

    fn ring_doorbell(&mut self, id: Id, now: Instant) {
        for operation in std::mem::take(&mut self.endpoints[id].awaiting_doorbell) {
            self.start(operation, now);
        }
    }

    /// Hands an operation to the NIC. Jitter is what reorders operations.
    pub(super) fn start(&mut self, operation: u64, now: Instant) {
        let jitter = self.jitter();
        if let Some(transmit) = self.transmits.get_mut(&operation) {
            let mut delay = Duration::from_micros(self.settings.delay_us.of(transmit.nic()));
            if Flaw::LowLatency.is_on() && self.endpoints[transmit.endpoint].options.is_low_latency
            {
                delay += 20 * self.settings.silence;
            }
            transmit.state = State::Ready(now + delay + jitter);
            self.has_new_work = true;
        }
    }
}
