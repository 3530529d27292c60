//! One engine's endpoints and completion queue on one NIC.
//!
//! # Invariants
//!
//! 1. A token's context is in use only while the token is in flight, as the caller promises.
//! 2. Closing goes in this order: the directory, regions bound to the endpoint, the endpoints, and
//!    only then the contexts and queues. Nothing reads a queue after its endpoints are closed.
//! 3. Once the queue has been read, it is released before any endpoint opens or closes.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::hint::cold_path;
use std::net::IpAddr;
use std::sync::{Arc, PoisonError};

use multirail_core::rail::{
    self, Address, Capabilities, Completion, Confirm, Failure, Limits, Liveness, Local, Post,
    RailError, Remote, TaggedLimits, Token,
};
use multirail_core::rdma::Protocol;

use crate::directory::{Directory, Listener, Peer};
use crate::domain::Domain;
use crate::endpoints::{Bindings, closed};
use crate::gaps::BEHIND_A_GAP;
use crate::handshakes::Handshakes;
use crate::immediates::ImmediateReceives;
use crate::lock;
use crate::lookout::Lookout;
use crate::nic::Description;
use crate::ofi::{Class, Endpoint, Slot, Status, tcp};
use crate::open::{Open, Rma};
use crate::poller::Poller;
use crate::profile::Profile;
use crate::region::{BoundRegions, Region};

const MAX_TRANSMITS: usize = 2048;
/// A message that finds no receive waits in the NIC's back-off, so many peers need many.
const MAX_OFFLOADED_RECEIVES: usize = 2048;
const MAX_RECEIVES: usize = 64;
/// Under SENDRECV they carry only handshakes and credits, and the provider keeps what finds none.
const MAX_UNTAGGED_RECEIVES: usize = 4;
const MAX_TAGGED_RECEIVES: usize = 8192;

/// What is posted, which decides the endpoint.
#[derive(Clone, Copy)]
enum Work {
    Receive,
    Send(Slot),
    Rma,
}

/// One engine's way through a NIC.
///
/// On `tcp`, a transmit is [refused](Post::Refused) until its connection is made, which takes polls
/// at both ends; to an endpoint that is gone, it is refused forever.
#[derive(Debug)]
pub struct Rail {
    open: Option<Open>,
    profile: Profile,
    limits: Limits,
    tagged_limits: Option<TaggedLimits>,
    directory: Directory,
    address: Address,
    landing_address: Address,
}

impl Rail {
    pub(crate) fn open(domain: &Domain) -> Result<Self, RailError> {
        let nic = &domain.nic;
        let endpoints = if nic.profile.fences { 3 } else { 1 };
        let share = (nic.ledger.quota.as_ref())
            .map(|quota| quota.take(endpoints))
            .transpose()?;
        let opening = domain
            .opening
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let bindings = Bindings::open(domain)?;
        let stable = bindings.open_endpoint(match nic.profile.favours_control {
            true => Class::LowLatency,
            false => Class::Default,
        })?;
        drop(opening);
        let Description {
            shares_regions,
            protocol,
            ..
        } = *nic.description();
        let (landing_address, rma) = if nic.profile.fences {
            let landing = bindings.open_endpoint(Class::Default)?;
            let name = landing.name;
            let landing = Some(landing);
            let initiator = Some(bindings.open_endpoint(Class::Default)?);
            (name, Rma::Separate { landing, initiator })
        } else {
            let regions =
                (!shares_regions).then(|| BoundRegions::new(Arc::clone(&stable.endpoint)));
            (stable.name, Rma::Stable(regions))
        };
        let limits = limits(domain, &stable.endpoint);
        let tagged_limits = (protocol == Protocol::SendRecv).then(|| TaggedLimits {
            message_bytes: limits.message_bytes,
            receives: (domain.attributes.receive_depth - limits.receives)
                .min(limits.immediates)
                .min(MAX_TAGGED_RECEIVES),
            unexpected: nic.profile.unexpected_messages,
        });
        let immediate_receives = (nic.profile.immediates_consume_receives)
            .then(|| ImmediateReceives::new(domain, limits.immediates))
            .transpose()?;
        let tokens =
            limits.transmits + limits.receives + tagged_limits.map_or(0, |tagged| tagged.receives);
        let poller = Poller::new(nic, tokens, immediate_receives);
        let mut rail = Self {
            profile: nic.profile,
            limits,
            tagged_limits,
            // SAFETY: invariant 2.
            directory: unsafe { Directory::new(nic, Arc::clone(&bindings.addresses), stable.name) },
            address: stable.name,
            landing_address,
            open: Some(Open {
                rma,
                stable,
                handshakes: nic.profile.waits_for_handshakes.then(Handshakes::new),
                poller,
                bindings,
                _share: share,
            }),
        };
        rail.open.as_mut().map_or(Ok(()), Open::replenish)?;
        Ok(rail)
    }

    /// The regions bound to its endpoint, if it has only one.
    pub(crate) fn bound_regions(&self) -> Option<Arc<BoundRegions>> {
        match &self.open.as_ref()?.rma {
            Rma::Stable(regions) => regions.clone(),
            Rma::Separate { .. } => None,
        }
    }

    /// Our own IP address and where `peer` listens, if they are sockets.
    fn path_to<'a>(&self, peer: &'a Peer) -> Option<(IpAddr, &'a Listener)> {
        let listener = peer.listener.as_deref()?;
        Some((tcp::socket_address(&self.address)?.ip(), listener))
    }

    #[inline(always)]
    fn post(
        &mut self,
        work: Work,
        call: &'static str,
        token: Token,
        post: impl FnOnce(&Endpoint, *mut c_void) -> Status,
    ) -> Result<Post, RailError> {
        let Some(open) = &mut self.open else {
            cold_path();
            return Err(closed(call));
        };
        let (from, addressee) = match (work, &open.rma) {
            (Work::Send(to), _) => (Some(&open.stable), to),
            (Work::Rma, Rma::Separate { initiator, .. }) => (initiator.as_ref(), Slot::NONE),
            _ => (Some(&open.stable), Slot::NONE),
        };
        let Some(from) = from else {
            let reason = "the NIC has opened no endpoint in place of one that was closed";
            return open.post_failed(token, RailError::new(call, libc::ENODEV, reason));
        };
        if (open.poller.gaps.as_mut()).is_some_and(|gaps| !gaps.admit(token, addressee)) {
            return open.post_failed(token, BEHIND_A_GAP);
        }
        match post(&from.endpoint, open.poller.contexts.get(token.0)) {
            Status::ACCEPTED => {
                if let Some(gaps) = &mut open.poller.gaps
                    && addressee != Slot::NONE
                    && self.tagged_limits.is_none()
                {
                    gaps.keep_in_order(token);
                }
                Ok(Post::Accepted)
            }
            Status::AGAIN => {
                cold_path();
                Ok(Post::Refused)
            }
            status => open.post_failed(token, status.error(call)),
        }
    }

    /// Returns [`Status::ACCEPTED`] unless an operation on `target` must wait for a handshake.
    ///
    /// # Safety
    ///
    /// `peer` came from this rail's directory.
    #[inline(always)]
    unsafe fn shake_hands(&mut self, peer: &Peer, target: Remote) -> Status {
        match &mut self.open {
            Some(Open {
                handshakes: Some(handshakes),
                stable,
                ..
            }) if !peer.is_own => {
                // SAFETY: the caller's promise.
                unsafe { handshakes.ensure(peer.slot, &stable.endpoint, target) }
            }
            _ => Status::ACCEPTED,
        }
    }
}

/// Shares out the completion queue so that it cannot overrun.
fn limits(domain: &Domain, endpoint: &Endpoint) -> Limits {
    let (attributes, depth) = (&domain.attributes, domain.queue_depth);
    let transmits = attributes.transmit_depth.min(MAX_TRANSMITS).min(depth / 4);
    let receives = match domain.nic.description().protocol {
        Protocol::SendRecv => MAX_UNTAGGED_RECEIVES,
        _ if domain.nic.profile.is_offloaded => MAX_OFFLOADED_RECEIVES,
        _ => MAX_RECEIVES,
    };
    let receives = attributes.receive_depth.min(receives).min(depth / 4);
    // A completion has 32 bits for the length.
    let bytes = |limit: Option<usize>| limit.unwrap_or(attributes.message_bytes).min(u32::MAX as _);
    Limits {
        message_bytes: bytes(endpoint.message_bytes()),
        write_bytes: bytes(endpoint.write_bytes()),
        transmits,
        receives,
        immediates: depth - transmits - receives,
    }
}

// SAFETY: libfabric lets go of a buffer when its operation completes or its endpoint closes, and
// cuts a message to its receive. It reports an immediate after the data, and a write that asks for
// delivery (or needs not, by `Profile`) once it is placed. A closed endpoint takes no more
// writes, and queues no more completions.
unsafe impl rail::Rail for Rail {
    type Region = Region;
    type Directory = Directory;

    #[inline]
    fn limits(&self) -> Limits {
        self.limits
    }

    fn directory(&self) -> Directory {
        self.directory.clone()
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.can_fence = self.profile.fences;
        capabilities.resolves_concurrently = !self.profile.insert_races_data_path;
        capabilities.is_offloaded = self.profile.is_offloaded;
        capabilities.has_slow_posts = !self.profile.sends_confirm_delivery;
        capabilities.tagged = self.tagged_limits;
        capabilities
    }

    fn address(&self) -> Address {
        self.address
    }

    fn landing_address(&self) -> Address {
        self.landing_address
    }

    #[inline(always)]
    unsafe fn post_receive(
        &mut self,
        buffer: Local<'_, Region>,
        token: Token,
    ) -> Result<Post, RailError> {
        // SAFETY: the caller's promise, and invariant 1.
        self.post(
            Work::Receive,
            "fi_recv",
            token,
            #[inline(always)]
            |endpoint, context| unsafe { endpoint.receive(Region::buffer(buffer), context) },
        )
    }

    #[inline(always)]
    unsafe fn post_send(
        &mut self,
        to: &Peer,
        message: Local<'_, Region>,
        confirm: Confirm,
        token: Token,
    ) -> Result<Post, RailError> {
        let await_delivery = confirm == Confirm::Delivered && !self.profile.sends_confirm_delivery;
        // SAFETY: the caller's promise, and invariant 1.
        self.post(
            Work::Send(to.slot),
            "fi_send",
            token,
            #[inline(always)]
            |endpoint, context| unsafe {
                endpoint.send(to.slot, Region::buffer(message), await_delivery, context)
            },
        )
    }

    #[inline(always)]
    unsafe fn post_write(
        &mut self,
        to: &Peer,
        source: Local<'_, Region>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        let await_delivery = !self.profile.writes_confirm_delivery;
        let source = Region::buffer(source);
        // SAFETY: the caller's promise.
        let status = unsafe { self.shake_hands(to, target) };
        if status != Status::ACCEPTED {
            return self.post(Work::Rma, "fi_write", token, |_, _| status);
        }
        // SAFETY: the caller's promise, and invariant 1.
        self.post(
            Work::Rma,
            "fi_write",
            token,
            #[inline(always)]
            |endpoint, context| unsafe {
                endpoint.write(to.slot, source, target, immediate, await_delivery, context)
            },
        )
    }

    #[inline]
    unsafe fn post_read(
        &mut self,
        from: &Peer,
        buffer: Local<'_, Region>,
        source: Remote,
        token: Token,
    ) -> Result<Post, RailError> {
        // SAFETY: the caller's promise.
        let status = unsafe { self.shake_hands(from, source) };
        if status != Status::ACCEPTED {
            return self.post(Work::Rma, "fi_read", token, |_, _| status);
        }
        // SAFETY: the caller's promise, and invariant 1.
        self.post(Work::Rma, "fi_read", token, |endpoint, context| unsafe {
            endpoint.read(from.slot, Region::buffer(buffer), source, context)
        })
    }

    #[inline(always)]
    unsafe fn post_tagged_receive(
        &mut self,
        buffer: Local<'_, Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        // SAFETY: the caller's promise, and invariant 1.
        self.post(
            Work::Receive,
            "fi_trecv",
            token,
            #[inline(always)]
            |endpoint, context| unsafe {
                endpoint.receive_tagged(Region::buffer(buffer), tag, context)
            },
        )
    }

    #[inline(always)]
    unsafe fn post_tagged_send(
        &mut self,
        to: &Peer,
        message: Local<'_, Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        let await_delivery = !self.profile.sends_confirm_delivery;
        // SAFETY: the caller's promise, and invariant 1.
        self.post(
            Work::Send(to.slot),
            "fi_tsend",
            token,
            #[inline(always)]
            |endpoint, context| unsafe {
                endpoint.send_tagged(
                    to.slot,
                    Region::buffer(message),
                    tag,
                    await_delivery,
                    context,
                )
            },
        )
    }

    fn cancel_tagged_receive(&mut self, token: Token) {
        if let Some(open) = &mut self.open {
            open.stable
                .endpoint
                .cancel(open.poller.contexts.get(token.0));
        }
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        let Some(open) = &mut self.open else {
            cold_path();
            return Ok(0);
        };
        match open.poller.poll_quickly(&open.bindings, completions) {
            Some(filled) => Ok(filled),
            None => open.poll(completions),
        }
    }

    fn check(&mut self) -> Result<(), RailError> {
        self.open.as_mut().map_or(Ok(()), Open::check)
    }

    fn fence(&mut self) -> Result<(), RailError> {
        let open = self.open.as_mut().ok_or(closed("fence"))?;
        self.landing_address = open.fence()?;
        Ok(())
    }

    fn close_rma_target(&mut self) -> bool {
        self.open.as_mut().is_none_or(Open::close_rma_target)
    }

    fn cancel_rma(&mut self) -> Result<(), RailError> {
        self.open.as_mut().ok_or(closed("cancel"))?.cancel_rma()
    }

    fn abort_path(&mut self, to: &Peer) {
        if let Some((ours, listener)) = self.path_to(to) {
            tcp::abort_path(ours, listener.address);
        }
    }

    fn probe_host(&mut self, to: &Peer) -> Liveness {
        self.path_to(to).map_or(Liveness::Unknown, |(ours, to)| {
            Lookout::probe_host(&mut lock(&to.lookout), ours, to.address)
        })
    }

    fn stop_host_probe(&mut self, to: &Peer) {
        if let Some(listener) = &to.listener {
            *lock(&listener.lookout) = None;
        }
    }

    fn close(&mut self) {
        self.directory.close();
        if let Some(open) = &mut self.open {
            open.poller.release_queue(&open.bindings);
        }
        if let Some(regions) = self.bound_regions() {
            regions.close();
        }
        self.open = None;
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        rail::Rail::close(self);
    }
}
