//! A window: memory that every rank of a group has registered, with each rank's descriptor.
//!
//! A rank whose registration fails says so in place of its descriptor, and the call then fails on
//! every rank. So all of them retry, as NCCL does once for a dmabuf, or none is left waiting.
//!
//! # Evidence
//!
//! `a_registration_that_fails_on_one_rank_fails_on_all_and_can_be_tried_again`.

use std::sync::Mutex;

use crate::error::TransferError;
use crate::gpu::{GpuCounters, GpuDirect};
use crate::lock::lock;
use crate::nccl::failure::{Cause, Failure, Result};
use crate::nccl::memory::{memory_to_register, not_on_gpu};
use crate::raw::{DmaBuf, ExportOptions, Memory, MemoryKind, Region, Registration, RemoteRegion};

/// What a rank sends if it could not register. One that registers no bytes sends nothing.
const FAILED: &[u8] = b"failed";

/// This rank's part of a window, as NCCL describes it.
#[derive(Clone, Copy)]
pub struct WindowSpec {
    /// The address of its first byte.
    pub start: usize,
    /// How many bytes it has.
    pub len: usize,
    /// Whether CUDA allocated it. Parts of it may be in host memory all the same.
    pub is_cuda: bool,
    /// Set if it is to be registered through a dmabuf.
    pub dmabuf: Option<DmaBuf>,
    /// Whether it is meant for signals. Any other window may hold some too.
    pub is_for_signals: bool,
    /// Whether nothing but signals will write to it.
    pub is_never_reset: bool,
}

/// This rank's part of a window, once it is exported.
pub(super) struct Local {
    region: Region,
    /// Declared last, so that memory is unmapped by whoever deregisters, and never by a data call.
    _counters: Option<GpuCounters>,
}

impl Local {
    /// Returns `None` if there are no bytes. `gpu` is given if the memory is CUDA's.
    pub(super) fn export(
        spec: WindowSpec,
        gpu: Option<GpuDirect>,
        register: impl FnOnce(Memory) -> Result<Registration>,
    ) -> Result<Option<Self>> {
        let WindowSpec { start, len, .. } = spec;
        let Some(mut memory) = memory_to_register(start, len, None, spec.dmabuf)? else {
            return Ok(None);
        };
        let (mut options, mut counters) = (ExportOptions::default(), None);
        if let Some(gpu) = gpu {
            let addresses = start..start.saturating_add(len);
            let allocations = gpu
                .allocations(&addresses)
                .ok_or_else(|| not_on_gpu(start))?;
            memory.allocation = gpu
                .hash_allocations(&memory)
                .ok_or_else(|| not_on_gpu(start))?;
            if let Some(ordinal) = allocations.iter().find_map(|it| it.gpu) {
                memory.kind = MemoryKind::Cuda(ordinal);
                options.needs_flush = gpu.needs_flush(ordinal);
                counters = match GpuCounters::new(&addresses, &allocations, spec.is_never_reset) {
                    Ok(counters) => Some(counters),
                    Err(error) if spec.is_for_signals => return Err(Cause::Map(error).into()),
                    Err(error) => {
                        let cause = Cause::Map(error);
                        multirail_telemetry::warn!("A window can hold no signals, as {cause}");
                        None
                    }
                };
            }
        }
        options.counters = counters.clone().map(|it| Box::new(it) as _);
        Ok(Some(Self {
            region: register(memory)?.export(options)?,
            _counters: counters,
        }))
    }

    /// What to tell the other ranks.
    pub(super) fn message(local: &Result<Option<Self>>) -> Vec<u8> {
        match local {
            Ok(Some(local)) => local.region.descriptor().to_bytes().into(),
            Ok(None) => Vec::new(),
            Err(_) => FAILED.into(),
        }
    }
}

/// The descriptor of a region of ours, which outlasts the region.
pub(super) struct OwnDescriptor(RemoteRegion);

impl AsRef<RemoteRegion> for OwnDescriptor {
    #[inline(always)]
    fn as_ref(&self) -> &RemoteRegion {
        &self.0
    }
}

/// What NCCL's memory handle stands for. Data calls read only its descriptors, which never change.
pub struct Window {
    own: Option<OwnDescriptor>,
    /// By rank.
    remotes: Box<[Option<RemoteRegion>]>,
    local: Mutex<Option<Local>>,
}

impl Window {
    /// Reads each rank's [message](Local::message).
    pub(super) fn new(local: Option<Local>, messages: &[Vec<u8>]) -> Result<Self> {
        let read = |(rank, message): (u32, &Vec<u8>)| match message.as_slice().try_into() {
            Ok(bytes) => (RemoteRegion::from_bytes(bytes).map(Some))
                .map_err(|error| Failure::of_rank(rank, None, error.into())),
            Err(_) if message.is_empty() => Ok(None),
            Err(_) => Err(Cause::NotRegistered(rank).into()),
        };
        let remotes = (0..).zip(messages).map(read).collect::<Result<_>>()?;
        Ok(Self {
            own: local
                .as_ref()
                .map(|it| OwnDescriptor(it.region.descriptor())),
            remotes,
            local: Mutex::new(local),
        })
    }

    /// Withdraws this rank's part. Its memory may then be freed, and requests that name it fail.
    pub(super) fn withdraw(&self) {
        let local = lock(&self.local).take();
        drop(local);
    }

    /// This rank's part, of which `len` bytes at `offset` are wanted.
    #[inline(always)]
    pub(super) fn local(&self, offset: u64, len: usize) -> Result<&OwnDescriptor, TransferError> {
        self.own.as_ref().ok_or(outside_empty(offset, len))
    }

    /// Likewise for the part of `rank`.
    #[inline(always)]
    pub(super) fn remote(
        &self,
        rank: u32,
        offset: u64,
        len: usize,
    ) -> Result<&RemoteRegion, TransferError> {
        let region = self.remotes.get(rank as usize).and_then(Option::as_ref);
        region.ok_or(outside_empty(offset, len))
    }
}

#[inline(always)]
fn outside_empty(offset: u64, len: usize) -> TransferError {
    TransferError::OutsideRegion {
        offset,
        len,
        size: 0,
    }
}
