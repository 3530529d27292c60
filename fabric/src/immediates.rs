//! The receives that immediates consume under `FI_RX_CQ_DATA`. The protocol never sees them.
//!
//! # Invariants
//!
//! 1. An index is in `idle` only while no endpoint has its context, and no unread completion names it.
//! 2. The rail closes its landing endpoint before it drops this.
#![allow(unsafe_code)]

use std::ffi::c_void;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{Access, Domain as _, Local, RailError};

use crate::contexts::Contexts;
use crate::domain::Domain;
use crate::ofi::{Endpoint, Status};
use crate::region::Region;

/// Running out only makes writers wait, and each poll posts more.
const MAX_RECEIVES: usize = 2048;
/// No byte is meant to land in these receives, but a NIC wants a buffer all the same.
const BUFFER_BYTES: usize = 64;

/// Whole pages of any size in use, as a forked child may lose the pages that are registered.
#[repr(C, align(65536))]
struct Pages([u8; 65536]);

/// Keeps a landing endpoint supplied with receives.
#[derive(Debug)]
pub(crate) struct ImmediateReceives {
    region: Region,
    pages: Vec<std::mem::MaybeUninit<Pages>>,
    contexts: Contexts,
    count: u16,
    idle: Vec<u16>,
    /// The queue may still hold completions of a replaced endpoint's receives.
    draining: bool,
}

impl ImmediateReceives {
    pub(crate) fn new(domain: &Domain, immediates: usize) -> Result<Self, RailError> {
        let count = immediates
            .min(domain.attributes.receive_depth)
            .min(MAX_RECEIVES) as u16;
        let mut pages = Box::new_uninit_slice(1).into_vec();
        let start = pages.as_mut_ptr().expose_provenance();
        let memory = Memory::new(start, BUFFER_BYTES, MemoryKind::Host);
        Ok(Self {
            // SAFETY: the pages are mapped, and are dropped after the region.
            region: unsafe { domain.register(&memory, Access::Local) }?,
            pages,
            contexts: Contexts::new(count.into()),
            count,
            idle: (0..count).collect(),
            draining: false,
        })
    }

    /// Takes back the receive whose completion has `context`. Returns whether it was one of these.
    pub(crate) fn consume(&mut self, context: *mut c_void) -> bool {
        let index = self.contexts.index_of(context);
        if !self.draining {
            self.idle.extend(index);
        }
        index.is_some()
    }

    /// Notes that the landing endpoint was closed, with receives that may or may not complete.
    pub(crate) fn endpoint_replaced(&mut self) {
        self.idle.clear();
        self.draining = true;
    }

    /// Notes that the completion queue was found empty.
    pub(crate) fn queue_drained(&mut self) {
        if std::mem::take(&mut self.draining) {
            self.idle.extend(0..self.count);
        }
    }

    /// Posts as many idle receives as `landing` takes.
    pub(crate) fn replenish(&mut self, landing: &Endpoint) -> Result<(), RailError> {
        let buffer = Region::buffer(Local {
            address: self.pages.as_ptr().addr(),
            len: BUFFER_BYTES,
            region: &self.region,
        });
        while let Some(&index) = self.idle.last() {
            // SAFETY: invariants 1 and 2. The receives share one buffer, which nothing reads.
            match unsafe { landing.receive(buffer, self.contexts.get(index)) } {
                Status::ACCEPTED => self.idle.pop(),
                Status::AGAIN => break,
                status => return Err(status.error("fi_recv")),
            };
        }
        Ok(())
    }
}
