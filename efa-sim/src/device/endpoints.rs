//! The life of an endpoint, from opening to closing (points 4, 12 and 16).

use std::collections::VecDeque;

use libfabric_sys::bindgen as sys;

use super::{Buffer, Device, Id, Result, ensure, limits};
use crate::memory::Span;
use crate::rules::broken;
use crate::wire::Name;

#[derive(Debug, Default)]
pub(super) struct Endpoint {
    pub(super) domain: Id,
    /// Set once it is enabled.
    pub(super) name: Option<Name>,
    pub(super) vector: Option<Id>,
    pub(super) transmit_queue: Option<Id>,
    pub(super) receive_queue: Option<Id>,
    /// Immediates take no receive.
    pub(super) unsolicited_writes: bool,
    pub(super) block_order: bool,
    /// Places in the work queues, which only reading a completion frees.
    pub(super) transmits_taken: usize,
    pub(super) receives_taken: usize,
    /// The operations that `FI_MORE` holds back.
    pub(super) unrung: Vec<u64>,
    pub(super) receives: VecDeque<Receive>,
}

#[derive(Debug)]
pub(super) struct Receive {
    pub(super) buffer: Buffer,
    pub(super) context: Option<Span>,
}

impl Endpoint {
    pub(super) fn queues(&self) -> impl Iterator<Item = Id> + use<> {
        self.transmit_queue.into_iter().chain(self.receive_queue)
    }
}

impl Device {
    pub(crate) fn open_endpoint(&mut self, domain: Id, unsolicited_writes: bool) -> Result<Id> {
        let domains = self.endpoints.iter().map(|(_, endpoint)| endpoint.domain);
        self.check_room(domain, domains, limits::ENDPOINTS)?;
        Ok(self.endpoints.insert(Endpoint {
            domain,
            unsolicited_writes,
            ..Endpoint::default()
        }))
    }

    fn not_yet_enabled(&mut self, endpoint: Id) -> Result<&mut Endpoint> {
        let endpoint = &mut self.endpoints[endpoint];
        ensure(endpoint.name.is_none(), sys::FI_EOPBADSTATE)?;
        Ok(endpoint)
    }

    pub(crate) fn bind_vector(&mut self, endpoint: Id, vector: Id) -> Result<()> {
        let domain = self.vectors[vector].domain;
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

    /// Asks for order and single delivery within each aligned 128-byte block of a write.
    pub(crate) fn set_block_order(&mut self, endpoint: Id, wanted: bool) -> Result<()> {
        let is_possible = self.settings.profile.grants_block_order;
        ensure(is_possible || !wanted, sys::FI_EOPNOTSUPP)?;
        self.not_yet_enabled(endpoint)?.block_order = wanted;
        Ok(())
    }

    pub(crate) fn enable(&mut self, id: Id) -> Result<()> {
        self.check_queues_unlocked(id);
        let name = Name {
            host: self.host,
            nic: self.domains[self.endpoints[id].domain].nic as u64,
            queue_pair: id as u16,
            queue_key: self.queue_keys.u32(..),
            ..Name::default()
        };
        let endpoint = self.not_yet_enabled(id)?;
        ensure(endpoint.queues().count() == 2, sys::FI_ENOCQ)?;
        ensure(endpoint.vector.is_some(), sys::FI_ENOAV)?;
        endpoint.name = Some(name);
        Ok(())
    }

    pub(crate) fn name(&self, endpoint: Id) -> Result<Name> {
        self.endpoints[endpoint].name.ok_or(sys::FI_EOPBADSTATE)
    }

    /// Discards its operations and unread completions. Packets already sent still arrive.
    pub(crate) fn close_endpoint(&mut self, id: Id) -> Result<()> {
        self.check_queues_unlocked(id);
        let endpoint = self.endpoints.remove(id);
        for queue in endpoint.queues() {
            self.discard_completions(queue, id);
        }
        let transmits = self.transmits.extract_if(.., |_, it| it.endpoint() == id);
        let contexts: Vec<_> = (transmits.map(|(_, transmit)| transmit.context))
            .chain(endpoint.receives.iter().map(|receive| receive.context))
            .collect();
        for context in contexts {
            self.forget_context(context);
        }
        Ok(())
    }

    fn check_queues_unlocked(&self, endpoint: Id) {
        let mut queues = self.endpoints[endpoint].queues();
        if queues.any(|queue| self.queues[queue].error_announced) {
            let how = "an endpoint was enabled or closed between FI_EAVAIL and fi_cq_readerr";
            broken(15, how);
        }
    }
}
