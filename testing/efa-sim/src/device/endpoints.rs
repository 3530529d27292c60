//! The life of an endpoint, from opening to closing (points 4, 12 and 16).

use std::collections::VecDeque;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::initiator::State;
use super::software::Software;
use super::{Buffer, Completion, Device, Filter, Id, Options, Result, ensure, limits};
use crate::hosts;
use crate::memory::Span;
use crate::quotas::Resource;
use crate::rules::broken;
use crate::settings::Fabric;
use crate::settings::Release;
use crate::wire::{Header, Name};

/// The longest that a close waits, as a multiple of `EFA_SIM_SILENCE_MS`.
const CLOSE_SILENCES_MAX: u32 = 100;

#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) domain: Id,
    pub(super) options: Options,
    /// Set once it is enabled.
    pub(super) name: Option<Name>,
    pub(super) vector: Option<Id>,
    pub(super) events: Option<Id>,
    pub(super) transmit_queue: Option<Id>,
    pub(super) receive_queue: Option<Id>,
    /// The slots in use in the work queues, which only reading a completion frees.
    pub(super) transmits_taken: usize,
    pub(super) receives_taken: usize,
    /// The operations that `FI_MORE` holds back.
    pub(super) awaiting_doorbell: Vec<u64>,
    pub(super) receives: VecDeque<Receive>,
    pub(super) software: Software,
}

#[derive(Debug)]
pub(super) struct Receive {
    pub(super) buffers: Vec<Buffer>,
    pub(super) context: Option<Span>,
    pub(super) filter: Option<Filter>,
    pub(super) from: Option<Name>,
}

/// What an endpoint was enabled with.
#[derive(Debug)]
pub(crate) struct Bindings {
    pub(crate) name: Name,
    pub(crate) options: Options,
    pub(crate) vector: Id,
    pub(crate) transmit_queue: Id,
    pub(crate) receive_queue: Id,
    pub(crate) is_thread_safe: bool,
}

impl Endpoint {
    pub(super) fn queues(&self) -> impl Iterator<Item = Id> + use<> {
        self.transmit_queue.into_iter().chain(self.receive_queue)
    }
}

impl Receive {
    /// The completion of this receive, if it succeeds with `message`.
    pub(super) fn completion(&self, endpoint: Id, message: &Header) -> Completion {
        let class = self.filter.map_or(sys::FI_MSG, |_| sys::FI_TAGGED);
        let data_flag = u32::from(message.has_immediate) * sys::FI_REMOTE_CQ_DATA;
        Completion {
            endpoint: Some(endpoint),
            context: self.context,
            flags: class | sys::FI_RECV | data_flag,
            len: message.len,
            immediate: message.immediate,
            tag: message.tag,
            from: Some(message.from),
            took_receive: true,
            ..Completion::default()
        }
    }
}

impl Device {
    pub(crate) fn open_endpoint(&mut self, domain: Id, options: Options) -> Result<Id> {
        ensure(
            self.domains[domain].fabric == options.fabric,
            sys::FI_EINVAL,
        )?;
        self.take_quota(domain, Resource::Endpoint)?;
        Ok(self.endpoints.insert(Endpoint {
            domain,
            options,
            name: None,
            vector: None,
            events: None,
            transmit_queue: None,
            receive_queue: None,
            transmits_taken: 0,
            receives_taken: 0,
            awaiting_doorbell: Vec::new(),
            receives: VecDeque::new(),
            software: Software::default(),
        }))
    }

    fn not_yet_enabled(&mut self, endpoint: Id) -> Result<&mut Endpoint> {
        let endpoint = &mut self.endpoints[endpoint];
        ensure(endpoint.name.is_none(), sys::FI_EOPBADSTATE)?;
        Ok(endpoint)
    }

    pub(crate) fn bind_vector(&mut self, endpoint: Id, vector: Id) -> Result<()> {
        let domain = self.vectors[vector].domain;
        let is_taken = self
            .endpoints
            .iter()
            .any(|(_, it)| it.vector == Some(vector));
        ensure(
            !is_taken || self.settings.release >= Release::V2_4,
            sys::FI_ENOSYS,
        )?;
        let endpoint = self.not_yet_enabled(endpoint)?;
        ensure(endpoint.domain == domain, sys::FI_EINVAL)?;
        endpoint.vector = Some(vector);
        Ok(())
    }

    pub(crate) fn bind_queue(&mut self, endpoint: Id, queue: Id, flags: u64) -> Result<()> {
        let (transmit, receive) = (u64::from(sys::FI_TRANSMIT), u64::from(sys::FI_RECV));
        let is_known = flags != 0 && flags & !(transmit | receive) == 0;
        ensure(is_known, sys::FI_EBADFLAGS)?;
        let domain = self.queues[queue].domain;
        let endpoint = self.not_yet_enabled(endpoint)?;
        ensure(endpoint.domain == domain, sys::FI_EINVAL)?;
        if flags & transmit != 0 {
            endpoint.transmit_queue = Some(queue);
        }
        if flags & receive != 0 {
            endpoint.receive_queue = Some(queue);
        }
        Ok(())
    }

    pub(crate) fn bind_events(&mut self, endpoint: Id, events: Id) -> Result<()> {
        self.not_yet_enabled(endpoint)?.events = Some(events);
        Ok(())
    }

    pub(crate) fn options(&self, endpoint: Id) -> Options {
        self.endpoints[endpoint].options
    }

    pub(crate) fn options_to_set(&mut self, endpoint: Id) -> Result<&mut Options> {
        Ok(&mut self.not_yet_enabled(endpoint)?.options)
    }

    pub(super) fn is_zero_copy(&self, endpoint: Id) -> bool {
        self.options(endpoint).is_zero_copy(self.settings.release)
    }

    pub(crate) fn enable(&mut self, id: Id) -> Result<Bindings> {
        self.check_queues_unlocked(id);
        self.check_none_closing(id);
        let domain = self.domains[self.endpoints[id].domain];
        let (nic, is_thread_safe) = (domain.nic as u64, domain.is_thread_safe);
        let name = Name {
            host: self.host,
            nic,
            queue_pair: match self.settings.instant {
                // The instant path finds an endpoint by this number alone.
                true => id as u16,
                false => self.lowest_free_queue_pair(nic),
            },
            queue_key: self.queue_keys.u32(..),
            ..Name::default()
        };
        let endpoint = self.not_yet_enabled(id)?;
        let bindings = Bindings {
            name,
            options: endpoint.options,
            transmit_queue: endpoint.transmit_queue.ok_or(sys::FI_ENOCQ)?,
            receive_queue: endpoint.receive_queue.ok_or(sys::FI_ENOCQ)?,
            vector: endpoint.vector.ok_or(sys::FI_ENOAV)?,
            is_thread_safe,
        };
        endpoint.name = Some(name);
        Ok(bindings)
    }

    fn lowest_free_queue_pair(&self, nic: u64) -> u16 {
        let mut is_taken = [false; limits::ENDPOINTS];
        let names = self.endpoints.iter().filter_map(|(_, it)| it.name);
        for name in names.filter(|name| name.nic == nic) {
            is_taken[usize::from(name.queue_pair)] = true;
        }
        is_taken.iter().take_while(|&&it| it).count() as u16
    }

    pub(crate) fn name(&self, endpoint: Id) -> Result<Name> {
        self.endpoints[endpoint].name.ok_or(sys::FI_EOPBADSTATE)
    }

    /// Whether a close that began at `start` must go on waiting, as on `efa`.
    pub(crate) fn delays_close(&mut self, id: Id, start: Instant, now: Instant) -> bool {
        let is_overdue = now > start + CLOSE_SILENCES_MAX * self.settings.silence;
        // A stopped process cannot answer here, but its NIC would have.
        let mut awaited = (self.drain(id, now)).filter(|it| !hosts::is_stopped(it.header.to.host));
        if !is_overdue {
            return awaited.next().is_some();
        }
        if awaited.any(|it| it.was_refused || it.state == State::AwaitingDoorbell) {
            broken(
                16,
                "closing would spin for ever on a transmit that cannot end",
            );
        }
        false
    }

    /// Discards its operations and unread completions. Packets already sent to another NIC still arrive.
    pub(crate) fn close_endpoint(&mut self, id: Id) -> Result<()> {
        self.check_queues_unlocked(id);
        self.spoil_close(id);
        let endpoint = self.endpoints.remove(id);
        self.give_quota_back(endpoint.domain, Resource::Endpoint);
        for queue in endpoint.queues() {
            self.discard_completions(queue, id, endpoint.options.fabric);
        }
        let transmits = self.transmits.extract_if(.., |_, it| it.endpoint == id);
        let second_placements = self
            .second_placements
            .extract_if(.., |it| it.endpoint == id);
        let contexts: Vec<_> = (transmits.map(|(_, transmit)| transmit.context))
            .chain(endpoint.receives.iter().map(|receive| receive.context))
            .chain(second_placements.map(|placement| placement.receive.context))
            .collect();
        for context in contexts {
            self.forget_context(context);
        }
        Ok(())
    }

    fn check_queues_unlocked(&self, endpoint: Id) {
        let mut queues = self.endpoints[endpoint].queues();
        let is_direct = self.options(endpoint).fabric == Fabric::Direct;
        if is_direct && queues.any(|queue| self.queues[queue].error_announced) {
            let how = "an endpoint was enabled or closed between FI_EAVAIL and fi_cq_readerr";
            broken(15, how);
        }
    }
}
