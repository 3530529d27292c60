//! The receives that immediates consume under `FI_RX_CQ_DATA`. The protocol never sees them.
//!
//! # Invariants
//!
//! 1. An index is in `idle` only while no endpoint has its context, and no unread completion names it.
//! 2. The rail closes its RMA target before it drops this.
//!
//! # Evidence
//!
//! `ofi::tests::immediates_never_run_out_of_receives_even_across_a_fence`.
#![allow(unsafe_code)]

use std::ffi::c_void;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{Access, Post};

use crate::error::Result;
use crate::mr::{Region, Registrar};
use crate::ofi::{Contexts, Endpoint, FiAddr, Op, Request};

/// Running out of receives only makes writers wait, and each poll posts more.
const MAX_RECEIVES: usize = 2048;
/// No byte is meant to land in these receives, but a NIC wants a buffer all the same.
const BUFFER_BYTES: usize = 64;

/// The buffer has pages of its own, whatever their size, as a forked child may lose registered pages.
#[repr(C, align(65536))]
struct Pages([u8; 65536]);

/// Keeps an RMA target supplied with receives.
#[derive(Debug)]
pub(super) struct ImmediateReceives {
    region: Region,
    pages: Vec<std::mem::MaybeUninit<Pages>>,
    contexts: Contexts,
    count: u16,
    idle: Vec<u16>,
    /// The queue may still hold completions of a replaced endpoint's receives.
    draining: bool,
}

impl ImmediateReceives {
    /// For a rail whose completion queue has room for that many `immediates`.
    pub(super) fn new(registrar: &Registrar, immediates: usize) -> Result<Self> {
        let depth = registrar.nic.description().receive_depth;
        let count = immediates.min(depth).min(MAX_RECEIVES) as u16;
        let mut pages = Box::new_uninit_slice(1).into_vec();
        let start = pages.as_mut_ptr().expose_provenance();
        let memory = Memory::new(start, BUFFER_BYTES, MemoryKind::Host);
        Ok(Self {
            // SAFETY: the pages are mapped, and are dropped after the region.
            region: unsafe { registrar.register(&memory, Access::Local) }?,
            pages,
            contexts: Contexts::new(count.into()),
            count,
            idle: (0..count).collect(),
            draining: false,
        })
    }

    /// Takes back the receive whose completion has `context`. Returns whether it was one of these.
    pub(super) fn reclaim(&mut self, context: *mut c_void) -> bool {
        let index = self.contexts.index_of(context);
        if !self.draining {
            self.idle.extend(index);
        }
        index.is_some()
    }

    /// Notes that the RMA target was closed, with receives that may or may not complete.
    pub(super) fn target_closed(&mut self) {
        self.idle.clear();
        self.draining = true;
    }

    /// Notes that the completion queue was found empty.
    pub(super) fn queue_drained(&mut self) {
        if std::mem::take(&mut self.draining) {
            self.idle.extend(0..self.count);
        }
    }

    /// Posts as many idle receives as `target` takes.
    pub(super) fn replenish(&mut self, target: &Endpoint) -> Result<()> {
        while let Some(&index) = self.idle.last() {
            let request = Request {
                op: Op::Receive,
                peer: FiAddr::NONE,
                address: self.pages.as_ptr().addr(),
                len: BUFFER_BYTES,
                descriptor: self.region.descriptor,
                context: self.contexts.get(index),
            };
            // SAFETY: invariants 1 and 2. The receives share one buffer, which nothing reads.
            match unsafe { target.post(request) }? {
                Post::Accepted => self.idle.pop(),
                Post::Refused => break,
            };
        }
        Ok(())
    }
}
