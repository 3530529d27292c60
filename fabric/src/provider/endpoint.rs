//! An enabled endpoint, and the steps that its provider needs as it opens and closes.
//!
//! Before libfabric 2.5, closing an EFA endpoint frees its queue pair number and only then clears
//! that number's table entry, which may by then belong to a new endpoint. On those releases, opening an
//! endpoint excludes closing another on the same NIC. So a fence or a cancel may wait for another thread's open or
//! close, and a close for an open. Posts and polls never take that lock.

use std::net::SocketAddr;
use std::sync::{Arc, RwLock, RwLockWriteGuard, TryLockError};
use std::thread;
use std::time::Duration;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::Address;
use multirail_core::rdma::Protocol;

use super::profile::Profile;
use super::retired_ports::RetiredPorts;
use super::tcp::{listener::Listener, sockets};
use crate::error::{RailError, Result, check};
use crate::ofi::{self, ConfirmsDelivery, Info, Queues};

/// The call that a refusal of [`ordered_blocks`](crate::Description::ordered_blocks) is reported under.
const IN_ORDER_CALL: &str = "fi_setopt(IN_ORDER_ALIGNED_128_BYTES)";

/// `FI_OPT_EFA_HOMOGENEOUS_PEERS`, which libfabric 1.22's headers lack.
const EFA_HOMOGENEOUS_PEERS: i32 = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES + 1;

/// An enabled endpoint.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) raw: ofi::Endpoint,
    pub(crate) name: Address,
    /// The list that closing adds the endpoint's port to, if peers may have learned its name.
    retires: Option<(&'static RetiredPorts, Address)>,
    /// On `tcp`, where it listens.
    socket_address: Option<SocketAddr>,
    listener: Option<Listener>,
}

impl Endpoint {
    /// Opens an endpoint on a port that late traffic cannot be meant for.
    pub(crate) fn open(profile: &Profile, queues: &Arc<Queues>, tclass: u32) -> Result<Arc<Self>> {
        let retired = &profile.nic_state.retired;
        let open = || Self::open_on_any_port(profile, queues, tclass);
        let port = |endpoint: &Self| profile.port(endpoint.name);
        let mut endpoint = retired.open_fresh(profile.avoided_ports, open, port)?;
        endpoint.retires = Some((retired, port(&endpoint)));
        Ok(Arc::new(endpoint))
    }

    fn open_on_any_port(profile: &Profile, queues: &Arc<Queues>, tclass: u32) -> Result<Self> {
        let state = profile.nic_state;
        let explain = |error| state.quota.as_ref().map_or(error, |it| it.explain(error));
        let lock = profile.close_races_open.then_some(&state.queue_pairs);
        // Only EFA confirms delivery unasked: it completes a transmit on the far device's
        // acknowledgement, and so needs no `FI_DELIVERY_COMPLETE`. But an emulated write is then only in
        // the far provider's buffers.
        let confirms_delivery = ConfirmsDelivery {
            of_sends: profile.nic.is_efa(),
            of_writes: profile.nic.is_efa() && !profile.may_emulate_writes,
        };
        let raw = ofi::Endpoint::open(queues, tclass, confirms_delivery, lock).map_err(explain)?;
        // Setting an option can make a queue pair too. On failure, this guard is dropped before `raw`.
        let _opening = lock.map(exclude_closes);
        configure(&raw, profile).map_err(explain)?;
        let name = raw.enable().map_err(explain)?;
        let socket_address = sockets::socket_address(&name).filter(|_| profile.is_tcp);
        Ok(Self {
            raw,
            name,
            retires: None,
            socket_address,
            listener: socket_address.and_then(Listener::adopt),
        })
    }

    /// Fails if peers cannot connect to it, for lack of descriptors.
    pub(crate) fn check_accepts(&self) -> Result<()> {
        self.listener.as_ref().map_or(Ok(()), Listener::check)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some((retired, port)) = self.retires {
            retired.push(port);
        }
        self.listener = None;
        if let Some(address) = self.socket_address {
            sockets::end_half_made_connections(address, || self.raw.progress());
        }
    }
}

/// Sets the options of an endpoint that is not yet enabled.
fn configure(endpoint: &ofi::Endpoint, profile: &Profile) -> Result<()> {
    let nic = &profile.nic;
    // A write through shared memory would escape both the flush and the fence. Providers that
    // do not know the option have no such path.
    let no_shared_memory = endpoint.set_option(sys::FI_OPT_SHARED_MEMORY_PERMITTED as i32, false);
    if nic.is_efa() {
        check("fi_setopt(SHARED_MEMORY_PERMITTED)", no_shared_memory)?;
        let emulated = endpoint.option::<u8>(sys::FI_OPT_EFA_EMULATED_WRITE);
        let needs_device_writes = nic.protocol == Protocol::Rdma && !profile.may_emulate_writes;
        if needs_device_writes && emulated.is_some_and(|on| on != 0) {
            let reason = "this EFA device has no RDMA write, which the RDMA protocol needs";
            return Err(RailError::new("fi_getopt", libc::EOPNOTSUPP, reason));
        }
    }
    if profile.has_homogeneous_peers {
        let status = endpoint.set_option(EFA_HOMOGENEOUS_PEERS, true);
        check("fi_setopt(HOMOGENEOUS_PEERS)", status)?;
    }
    // A provider's CUDA calls can deadlock NCCL. A provider that refuses to do without them
    // would copy GPU memory through the host.
    let no_cuda_calls = endpoint.set_option(sys::FI_OPT_CUDA_API_PERMITTED as i32, false);
    if nic.gpu_memory && no_cuda_calls != 0 {
        let reason = "the NIC cannot reach GPU memory: GPUDirect RDMA is not available";
        return Err(RailError::new("fi_setopt", libc::EOPNOTSUPP, reason));
    }
    if nic.ordered_blocks {
        let option = match nic.protocol {
            Protocol::Rdma => sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
            _ => sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
        };
        check(IN_ORDER_CALL, endpoint.set_option(option, true))?;
    }
    Ok(())
}

/// Whether `error` is the provider's answer that it cannot keep 128-byte blocks in order.
fn denies_order(error: &RailError) -> bool {
    error.call == IN_ORDER_CALL && matches!(error.code, libc::EOPNOTSUPP | libc::ENOPROTOOPT)
}

/// Whether the NIC grants [`ordered_blocks`](ofi::Description::ordered_blocks), as opening an endpoint shows.
pub(crate) fn grants_order(profile: &Profile, info: &Info) -> Result<bool> {
    let open = |ordered_blocks| {
        let mut profile = profile.clone();
        profile.nic.ordered_blocks |= ordered_blocks;
        let domain = ofi::Domain::open(info, profile.threading)?;
        let queues = Queues::open(&domain, Queues::DEFAULT_DEPTH)?;
        Endpoint::open_on_any_port(&profile, &queues, ofi::DEFAULT_CLASS).map(|_| ordered_blocks)
    };
    if !profile.nic.is_efa() && !profile.nic.gpu_memory {
        // No option can fail, so there is nothing to try.
        return Ok(false);
    }
    match open(profile.nic.is_efa()) {
        Err(error) if denies_order(&error) => open(false),
        // Any other error is passed on, as a guess could differ from the other ranks' answers.
        outcome => outcome,
    }
}

/// Takes `lock` for writing. Closes share the lock, as a close on the `efa` fabric waits for its sends.
/// This polls, since a queued writer would make every close wait behind the slowest.
fn exclude_closes(lock: &RwLock<()>) -> RwLockWriteGuard<'_, ()> {
    loop {
        match lock.try_write() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(50)),
        }
    }
}
