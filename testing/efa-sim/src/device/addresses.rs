//! Address vectors (point 13).

use libfabric_sys::bindgen as sys;
use slab::Slab;

use super::{Completion, Device, Id, Result, ensure};
use crate::settings::Flaw;
use crate::wire::Name;

#[derive(Debug)]
pub(super) struct AddressVector {
    pub(super) domain: Id,
    pub(super) names: Slab<Name>,
}

impl AddressVector {
    fn slot_of(&self, name: &Name) -> Option<usize> {
        let mut names = self.names.iter();
        names.find_map(|(slot, known)| (known == name).then_some(slot))
    }
}

impl Device {
    pub(crate) fn open_vector(&mut self, domain: Id) -> Id {
        let names = Slab::new();
        self.vectors.insert(AddressVector { domain, names })
    }

    pub(crate) fn close_vector(&mut self, vector: Id) -> Result<()> {
        let is_bound = (self.endpoints.iter()).any(|(_, it)| it.vector == Some(vector));
        ensure(!is_bound, sys::FI_EBUSY)?;
        self.vectors.remove(vector);
        Ok(())
    }

    /// A NIC knows no address vectors, only a handle for each GID that a protection domain uses (point 11).
    pub(super) fn has_address_handle(&self, endpoint: Id, of: &Name) -> bool {
        let endpoint = &self.endpoints[endpoint];
        let vectors =
            self.vectors
                .iter()
                .filter(|&(id, it)| match Flaw::EmptyAddressVector.is_on() {
                    true => endpoint.vector == Some(id),
                    false => it.domain == endpoint.domain,
                });
        let mut names = vectors.flat_map(|(_, vector)| &vector.names);
        names
            .any(|(_, name)| name == of || (name.gid() == of.gid() && !Flaw::AddressHandle.is_on()))
    }

    /// The sender's slot, for `FI_SOURCE`. EFA looks it up as the completion is read, by GID and
    /// queue pair alone, so the address of a closed endpoint stands for its successor too.
    pub(super) fn source_of(&self, completion: &Completion) -> Option<usize> {
        let (endpoint, from) = (&self.endpoints[completion.endpoint?], completion.from?);
        let vector = (endpoint.vector).filter(|_| endpoint.options.has(sys::FI_SOURCE))?;
        let vector = &self.vectors[vector];
        let is_alike = |it: &Name| (it.gid(), it.queue_pair) == (from.gid(), from.queue_pair);
        let alike = || (vector.names.iter()).find_map(|(slot, it)| is_alike(it).then_some(slot));
        vector.slot_of(&from).or_else(alike)
    }

    /// Returns the slot of `name`, unless its GID is empty. Inserting a name twice takes no second
    /// reference.
    pub(crate) fn insert_address(&mut self, vector: Id, name: Name) -> Option<usize> {
        let vector = &mut self.vectors[vector];
        (name.host != 0)
            .then(|| (vector.slot_of(&name)).unwrap_or_else(|| vector.names.insert(name)))
    }

    /// Operations bound for that address end without a completion, and `efa` forgets the peer.
    pub(crate) fn remove_address(&mut self, vector: Id, slot: usize) -> Result<()> {
        let name = self.vectors[vector].names.try_remove(slot);
        let name = name.ok_or(sys::FI_EINVAL)?;
        let endpoints = &self.endpoints;
        let dropped = self.transmits.extract_if(.., |_, transmit| {
            transmit.header.to == name && endpoints[transmit.endpoint].vector == Some(vector)
        });
        for (_, transmit) in dropped.collect::<Vec<_>>() {
            self.endpoints[transmit.endpoint].transmits_taken -=
                usize::from(!transmit.header.kind.is_control());
            self.forget_context(transmit.context);
        }
        for (_, endpoint) in self
            .endpoints
            .iter_mut()
            .filter(|(_, it)| it.vector == Some(vector))
        {
            endpoint.receives_taken -= endpoint.software.forget(&name);
        }
        Ok(())
    }
}
