//! Registrations, and what they allow (points 3 and 4).

use libfabric_sys::bindgen as sys;

use super::{Buffer, Device, Id, Result, ensure, limits};
use crate::memory::Span;
use crate::rules::{Status, broken};
use crate::wire::Header;

/// Keeps keys clear of the small numbers that a client might ask for.
const FIRST_KEY: u64 = 0x00ef_0000;
/// A descriptor is a serial number, and below it this many bits of id.
const ID_BITS: u32 = 24;
const KNOWN_ACCESS: u32 = sys::FI_SEND
    | sys::FI_RECV
    | sys::FI_READ
    | sys::FI_WRITE
    | sys::FI_REMOTE_READ
    | sys::FI_REMOTE_WRITE;

#[derive(Debug)]
pub(super) struct Region {
    pub(super) domain: Id,
    span: Span,
    access: u32,
    descriptor: u64,
}

impl Region {
    fn reach(&self, domain: Id, access: u32, address: usize, len: usize) -> Option<Span> {
        let allowed = self.domain == domain && self.access & access != 0;
        self.span.within(address, len).filter(|_| allowed)
    }
}

#[derive(Debug)]
pub(crate) struct Registered {
    pub(crate) id: Id,
    pub(crate) key: u64,
    pub(crate) descriptor: u64,
}

impl Device {
    pub(crate) fn register(&mut self, domain: Id, span: Span, access: u64) -> Result<Registered> {
        ensure(span.len() > 0, sys::FI_EINVAL)?;
        ensure(span.is_mapped(), sys::FI_EFAULT)?;
        let nic = &mut self.nics[self.domains[domain]];
        ensure(nic.regions < limits::REGIONS, sys::FI_ENOMEM)?;
        nic.regions += 1;
        let access = match u32::try_from(access) {
            Ok(access @ 1..) if access & !KNOWN_ACCESS == 0 => access,
            // EFA says nothing of it either.
            _ => sys::FI_SEND | sys::FI_RECV,
        };
        let descriptor = self.next_serial() << ID_BITS | self.regions.vacant_key() as u64;
        let id = self.regions.insert(Region {
            domain,
            span,
            access,
            descriptor,
        });
        Ok(Registered {
            id,
            key: FIRST_KEY + id as u64,
            descriptor,
        })
    }

    /// Operations that still need the region fail when they next reach for it.
    pub(crate) fn deregister(&mut self, region: Id) -> Result<()> {
        let region = self.regions.remove(region);
        self.nics[self.domains[region.domain]].regions -= 1;
        Ok(())
    }

    fn described(&self, descriptor: u64) -> Option<&Region> {
        let region = self.regions.get(descriptor as usize % (1 << ID_BITS))?;
        (region.descriptor == descriptor).then_some(region)
    }

    /// EFA follows a descriptor as a pointer while an operation is being posted.
    pub(super) fn check_descriptor(&self, buffer: &Buffer) {
        if self.described(buffer.descriptor).is_none() {
            broken(2, "a buffer's descriptor is missing, or was closed");
        }
    }

    pub(super) fn local(&self, domain: Id, buffer: &Buffer, access: u32) -> Result<Span, Status> {
        let region = self.described(buffer.descriptor);
        let span = region.and_then(|it| it.reach(domain, access, buffer.address, buffer.len));
        span.ok_or(Status::BadLocalRegion)
    }

    pub(super) fn remote(&self, domain: Id, asked: &Header, access: u32) -> Result<Span, Status> {
        let id = asked.key.checked_sub(FIRST_KEY);
        let region = id.and_then(|id| self.regions.get(id as usize));
        let span = region.and_then(|it| it.reach(domain, access, asked.address, asked.len));
        span.ok_or(Status::BadRemoteRegion)
    }
}
