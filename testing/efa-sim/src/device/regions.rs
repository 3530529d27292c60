//! Registrations, and what they allow (points 3, 4 and 17).

use libfabric_sys::bindgen as sys;

use super::{Buffer, Device, Id, Result, ensure};
use crate::gpu::{self, Export};
use crate::memory::Span;
use crate::quotas::Resource;
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Flaw, GpuAccess};
use crate::wire::Header;

const DMABUF_API: u32 = 1 << 16 | 20;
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
    fn allowed_span(&self, domain: Id, access: u32, address: usize, len: usize) -> Option<Span> {
        let allowed = self.domain == domain && self.access & access != 0;
        self.span.within(address, len).filter(|_| allowed)
    }
}

/// What a client asks to have registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub(crate) span: Span,
    pub(crate) access: u64,
    /// The device, with `FI_HMEM_CUDA`.
    pub(crate) gpu: Option<gpu::Ordinal>,
    /// With `FI_MR_DMABUF`: the pages behind the descriptor, and where in them `span` starts.
    pub(crate) dmabuf: Option<(Export, usize)>,
}

#[derive(Debug)]
pub(crate) struct Registered {
    pub(crate) id: Id,
    pub(crate) key: u64,
    pub(crate) descriptor: u64,
}

impl Device {
    pub(crate) fn register(&mut self, domain: Id, asked: Registration) -> Result<Registered> {
        let span = self.pin(domain, asked)?;
        if !self.settings.instant {
            self.take_quota(domain, Resource::Region)?;
        }
        if self.needs_dont_fork(span) {
            self.dont_fork.add(span);
        }
        let access = match u32::try_from(asked.access) {
            Ok(access @ 1..) if access & !KNOWN_ACCESS == 0 => access,
            // EFA too falls back to these rights without an error.
            _ => sys::FI_SEND | sys::FI_RECV,
        };
        // aws-ofi-nccl sends and receives with only these rights, which EFA does not tell apart.
        let has = |right| u32::from(access & right != 0);
        let access =
            access | (has(sys::FI_WRITE) * sys::FI_SEND) | (has(sys::FI_READ) * sys::FI_RECV);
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

    /// Finds the memory behind a registration.
    fn pin(&self, domain: Id, asked: Registration) -> Result<Span> {
        let (domain, settings, span) = (self.domains[domain], self.settings.gpu, asked.span);
        let is_known = asked.dmabuf.is_none() || domain.api_version >= DMABUF_API;
        ensure(is_known, sys::FI_EBADFLAGS)?;
        let has_cuda = settings.access != GpuAccess::None;
        ensure(asked.gpu.is_none() || has_cuda, sys::FI_ENOSYS)?;
        ensure(span.len() > 0, sys::FI_EINVAL)?;
        // Without `FI_HMEM`, EFA takes all memory for the host's. So does the instant path, which
        // lets a client that insists on a GPU run with a CUDA stub that allocates on the host.
        let knows_gpus = domain.knows_gpus && !self.settings.instant;
        let Some(device) = asked.gpu.filter(|_| knows_gpus) else {
            // That path copies nothing of the pretend GPU's memory, so it needs no pin.
            let is_undeclared = asked.gpu.is_none() || !self.settings.instant;
            let is_gpus =
                (asked.dmabuf.is_some() || gpu::is_gpu_address(span.address())) && is_undeclared;
            // The system call would count as the client's time.
            let is_mapped = || self.settings.instant || span.is_mapped();
            return ensure(!is_gpus && is_mapped(), sys::FI_EFAULT).map(|()| span);
        };
        let (pin, gpu_address) = match asked.dmabuf {
            Some((export, offset)) => {
                let fits = offset.saturating_add(span.len()) <= export.len;
                ensure(fits, sys::FI_EINVAL)?;
                (export.pin, export.address + offset)
            }
            None => {
                ensure(settings.access.by_address(), sys::FI_EFAULT)?;
                let pin = gpu::memory().pin(span.address(), span.len());
                (pin.ok_or(sys::FI_EFAULT)?, span.address())
            }
        };
        ensure(pin.device == device, sys::FI_EINVAL)?;
        let hidden_by =
            (settings.hides_writes && settings.access.is_direct()).then_some(domain.nic);
        Ok(span.onto_gpu(pin, gpu_address, hidden_by))
    }

    /// Operations that still need the region fail when they next reach for it.
    pub(crate) fn deregister(&mut self, region: Id) -> Result<()> {
        self.spoil_deregistration();
        let region = self.regions.remove(region);
        if self.needs_dont_fork(region.span) {
            self.dont_fork.remove(region.span);
        }
        if !self.settings.instant {
            self.give_quota_back(region.domain, Resource::Region);
        }
        Ok(())
    }

    fn needs_dont_fork(&self, registered: Span) -> bool {
        self.settings.is_fork_safe && registered.gpu().is_none()
    }

    fn described(&self, descriptor: u64) -> Option<&Region> {
        let region = self.regions.get(descriptor as usize % (1 << ID_BITS))?;
        (region.descriptor == descriptor).then_some(region)
    }

    pub(super) fn is_on_gpu(&self, buffer: &Buffer) -> bool {
        (self.described(buffer.descriptor)).is_some_and(|region| region.span.gpu().is_some())
    }

    /// What an operation will flush, if it is a read by a NIC of GPU memory through itself.
    pub(super) fn begin_flush(&self, operation: &Header) -> Option<gpu::Flush> {
        let source = self.keyed(operation.key).filter(|_| {
            operation.is_self_read() && operation.len > 0 && !Flaw::FlushByRead.is_on()
        })?;
        Some(gpu::memory().begin_flush(source.span.gpu()?, operation.from.nic as usize))
    }

    fn keyed(&self, key: u64) -> Option<&Region> {
        self.regions.get(key.checked_sub(FIRST_KEY)? as usize)
    }

    /// EFA follows a descriptor as a pointer while an operation is being posted.
    pub(super) fn check_descriptors(&self, endpoint: Id, buffers: &[Buffer]) {
        let domain = self.domains[self.endpoints[endpoint].domain];
        for buffer in buffers {
            let is_empty = domain.fabric == Fabric::Efa && buffer.span.len() == 0;
            let does_without = buffer.descriptor == 0 && (is_empty || !domain.needs_descriptors);
            if !does_without && self.described(buffer.descriptor).is_none() {
                broken(2, "a buffer's descriptor is missing, or was closed");
            }
        }
    }

    /// `efa` follows a descriptor again whenever its software resumes the operation.
    pub(super) fn check_still_registered(&self, buffers: &[Buffer]) {
        let is_closed = |it: &Buffer| it.descriptor != 0 && self.described(it.descriptor).is_none();
        if buffers.iter().any(is_closed) {
            broken(
                16,
                "a registration was closed under an operation that efa still held",
            );
        }
    }

    pub(super) fn local(
        &self,
        domain: Id,
        buffers: &[Buffer],
        access: u32,
    ) -> Result<Vec<Span>, Status> {
        let allowed_span = |&Buffer { span, descriptor }| match descriptor {
            0 => Some(span),
            _ => (self.described(descriptor)?).allowed_span(
                domain,
                access,
                span.address(),
                span.len(),
            ),
        };
        let spans: Option<_> = buffers.iter().map(allowed_span).collect();
        spans.ok_or(Status::BadLocalRegion)
    }

    pub(super) fn remote(&self, domain: Id, asked: &Header, access: u32) -> Result<Span, Status> {
        let region = self.keyed(asked.key);
        let span = region.and_then(|it| it.allowed_span(domain, access, asked.address, asked.len));
        span.ok_or(Status::BadRemoteRegion)
    }
}
