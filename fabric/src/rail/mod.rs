//! One engine's endpoints and completion queue on one NIC.
//!
//! # Invariants
//!
//! 1. Each token has its own context, which is in use only while the token is in flight.
//! 2. Closing goes in this order: the address table, regions bound to the endpoint, the endpoints,
//!    and only then the queues and contexts. Nothing reads a queue after its endpoints are closed.
//! 3. Once the completion queue has been read, it is unlocked before any endpoint opens or closes.
//!
//! # Evidence
//!
//! | Promise | Test |
//! | --- | --- |
//! | Invariant 3 holds. | `ofi::tests::an_error_that_locks_the_queue_is_taken_before_endpoints_change` |
//! | A write, or a send with `Confirm::Delivered`, succeeds only once the peer has it. | `traffic::on_tcp_writes_and_confirmed_sends_wait_for_the_peer` |
//! | A receive writes only inside its buffer. | `traffic::on_tcp_a_long_message_fails_its_receive_and_stays_inside_it` |
//! | After `fence` or `close`, a half-received write places no more bytes. | `fencing::on_tcp_a_fence_stops_*`, `fencing::on_tcp_closing_stops_*` |
//! | After `cancel_rma`, no write or read touches its local bytes, and its context is free once the queue is empty. Messages are not disturbed. | `fencing::on_tcp_a_cancelled_*`; on simulated EFA, `cancelling::*` |
#![allow(unsafe_code)]

mod endpoints;
mod immediates;
mod limits;
mod operations;

use std::hint::cold_path;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{
    self, Address, Capabilities, Completion, Confirm, Failure, Limits, Liveness, Local, Post,
    Remote, Token,
};

use self::endpoints::Endpoints;
use self::immediates::ImmediateReceives;
use self::operations::Operations;
use crate::av::{AddressTable, Peer};
use crate::error::{RailError, Result, closed};
use crate::mr::{BoundRegions, Region, Registrar};
use crate::ofi::Op;

/// One engine's endpoints and queues on a NIC.
///
/// On `tcp`, a transmit is [refused](Post::Refused) until its connection is made, which takes polls
/// at both ends; to an endpoint that is gone, it is refused forever.
#[derive(Debug)]
pub struct Rail {
    /// `None` once the rail is closed.
    open: Option<Operations>,
    /// Set under `FI_MR_ENDPOINT`.
    bound_regions: Option<BoundRegions>,
    addresses: AddressTable,
    capabilities: Capabilities,
    limits: Limits,
    message_address: Address,
    target_address: Address,
}

impl Rail {
    /// Opens a rail on the domain of `registrar`, with a completion queue of `depth` entries.
    pub(crate) fn open(registrar: &Registrar, depth: usize) -> Result<Self> {
        let endpoints = Endpoints::open(registrar, depth)?;
        let profile = &registrar.nic.profile;
        let (message, queues) = (&endpoints.message, Arc::clone(&endpoints.queues));
        let (limits, tagged) = limits::of(&registrar.nic, &message.raw, depth);
        let mut capabilities = profile.capabilities;
        capabilities.tagged = tagged;
        let immediate_receives = (profile.nic.immediates_consume_receives)
            .then(|| ImmediateReceives::new(registrar, limits.immediates))
            .transpose()?;
        let tokens = limits.transmits + limits.receives + tagged.map_or(0, |it| it.receives);
        let mut rail = Self {
            bound_regions: registrar.bound.clone().inspect(|it| it.open(message)),
            // SAFETY: invariant 2.
            addresses: unsafe { AddressTable::new(profile, queues, message.name) },
            capabilities,
            limits,
            message_address: message.name,
            target_address: endpoints.target.as_ref().unwrap_or(message).name,
            open: Some(Operations::new(endpoints, tokens, immediate_receives)),
        };
        // A failure here drops the rail, which closes its parts in order.
        rail.open.as_mut().map_or(Ok(()), Operations::replenish)?;
        Ok(rail)
    }

    /// Whether EFA's provider carries this rail's writes as messages, and whether its reads.
    #[doc(hidden)]
    pub fn emulates_rma(&self) -> (bool, bool) {
        let is_on = |option| {
            let message = self.open.as_ref().map(|open| &open.endpoints.message.raw);
            message.and_then(|it| it.option::<u8>(option)) > Some(0)
        };
        (
            is_on(sys::FI_OPT_EFA_EMULATED_WRITE),
            is_on(sys::FI_OPT_EFA_EMULATED_READ),
        )
    }

    /// The rail's operations, or the error of `call` on a closed rail.
    fn ops(&mut self, call: &'static str) -> Result<&mut Operations> {
        self.open.as_mut().ok_or_else(|| closed(call))
    }

    /// Prepares to close an RMA endpoint for `call`, if the rail has any.
    fn prepare(&mut self, call: &'static str) -> Result<&mut Operations> {
        let open = self.open.as_mut().ok_or_else(|| closed(call))?;
        if !self.capabilities.can_fence {
            let reason = "the rail has only one endpoint, which cannot be replaced";
            return Err(RailError::new(call, libc::EOPNOTSUPP, reason));
        }
        open.unlock_queue();
        Ok(open)
    }
}

// SAFETY: libfabric lets go of a buffer when its operation completes or its endpoint closes, and
// cuts a message to its receive. It reports an immediate after the data, and a write that asks for
// delivery (or needs not, on EFA) once it is placed. A closed endpoint takes no more writes, and
// queues no more completions.
unsafe impl rail::Rail for Rail {
    type Region = Region;
    type Directory = AddressTable;

    fn limits(&self) -> Limits {
        self.limits
    }

    fn directory(&self) -> AddressTable {
        self.addresses.clone()
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn address(&self) -> Address {
        self.message_address
    }

    fn landing_address(&self) -> Address {
        self.target_address
    }

    /// `fi_efa(7)` asks that a target's address vector hold the initiator. `tcp` has no such need.
    fn initiator_address(&self) -> Option<Address> {
        let initiator = self.open.as_ref()?.endpoints.initiator.as_ref()?;
        Some(initiator.name)
            .filter(|&it| self.capabilities.is_offloaded && it != self.message_address)
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, buffer: Local<'_, Region>, token: Token) -> Result<Post> {
        let op = Op::Receive;
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, None, buffer, token) }
    }

    unsafe fn post_receive_with_more(
        &mut self,
        buffer: Local<'_, Region>,
        token: Token,
    ) -> Result<Post> {
        // `FI_MORE` saves a doorbell only on offloaded NICs.
        let op = match self.capabilities.is_offloaded {
            true => Op::ReceiveWithMore,
            false => Op::Receive,
        };
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, None, buffer, token) }
    }

    #[inline(always)]
    unsafe fn post_send(
        &mut self,
        to: &Peer,
        message: Local<'_, Region>,
        confirm: Confirm,
        token: Token,
    ) -> Result<Post> {
        let op = Op::Send(confirm);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, Some(to), message, token) }
    }

    #[inline(always)]
    unsafe fn post_write(
        &mut self,
        to: &Peer,
        source: Local<'_, Region>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let op = Op::Write(target, immediate);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, Some(to), source, token) }
    }

    unsafe fn post_gathered_write(
        &mut self,
        to: &Peer,
        segments: &[(Local<'_, Region>, Remote)],
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { (self.ops("fi_write")?).post_gathered_write(to, segments, immediate, token) }
    }

    #[inline(always)]
    unsafe fn post_control_write(
        &mut self,
        to: &Peer,
        source: Local<'_, Region>,
        target: Remote,
        token: Token,
    ) -> Result<Post> {
        let op = Op::ControlWrite(target);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, Some(to), source, token) }
    }

    unsafe fn post_read(
        &mut self,
        from: &Peer,
        buffer: Local<'_, Region>,
        source: Remote,
        token: Token,
    ) -> Result<Post> {
        let op = Op::Read(source);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, Some(from), buffer, token) }
    }

    #[inline(always)]
    unsafe fn post_tagged_receive(
        &mut self,
        buffer: Local<'_, Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post> {
        let op = Op::TaggedReceive(tag);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, None, buffer, token) }
    }

    #[inline(always)]
    unsafe fn post_tagged_send(
        &mut self,
        to: &Peer,
        message: Local<'_, Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post> {
        let op = Op::TaggedSend(tag);
        // SAFETY: the caller's promise.
        unsafe { self.ops(op.call())?.post(op, Some(to), message, token) }
    }

    fn cancel_tagged_receive(&mut self, token: Token) {
        if let Some(open) = &mut self.open {
            open.cancel_receive(token);
        }
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        let Some(open) = &mut self.open else {
            cold_path();
            return Ok(0);
        };
        match open.poll_quickly(completions) {
            Some(filled) => Ok(filled),
            None => open.poll(completions),
        }
    }

    fn check(&mut self) -> Result<()> {
        let Some(open) = &mut self.open else {
            return Ok(());
        };
        if open.endpoints.initiator.is_none() {
            open.unlock_queue();
        }
        open.endpoints.check()
    }

    fn fence(&mut self) -> Result<()> {
        let open = self.prepare("fence")?;
        open.forget_immediate_receives();
        self.target_address = open.endpoints.replace_target()?;
        Ok(())
    }

    fn close_rma_target(&mut self) -> bool {
        let Ok(open) = self.prepare("fence") else {
            return self.open.is_none();
        };
        open.forget_immediate_receives();
        open.endpoints.target = None;
        true
    }

    fn cancel_rma(&mut self) -> Result<()> {
        self.prepare("cancel")?.endpoints.replace_initiator();
        Ok(())
    }

    fn abort_path(&mut self, to: &Peer) {
        to.path.iter().for_each(|path| path.abort());
    }

    fn probe_host(&mut self, to: &Peer) -> Liveness {
        (to.path.as_ref()).map_or(Liveness::Unknown, |path| path.probe_host())
    }

    fn stop_host_probe(&mut self, to: &Peer) {
        to.path.iter().for_each(|path| path.stop_host_probe());
    }

    fn close(&mut self) {
        self.addresses.close();
        self.open.iter_mut().for_each(Operations::unlock_queue);
        self.bound_regions.iter().for_each(BoundRegions::close);
        self.open = None;
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        rail::Rail::close(self);
    }
}
