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

use multirail_core::rail::Address;

use super::options::{configure, denies_order};
use super::profile::Profile;
use super::retired_ports::RetiredPorts;
use super::tcp::{listener::Listener, sockets};
use crate::error::Result;
use crate::ofi::{self, Info, Queues};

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
        // Only EFA confirms delivery unasked.
        let raw = ofi::Endpoint::open(queues, tclass, profile.is_efa, lock).map_err(explain)?;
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

/// Whether the NIC grants [`ordered_blocks`](ofi::Description::ordered_blocks), as opening an endpoint shows.
pub(crate) fn grants_order(profile: &Profile, info: &Info) -> Result<bool> {
    let open = |ordered_blocks| {
        let mut profile = profile.clone();
        profile.nic.ordered_blocks |= ordered_blocks;
        let queues = Queues::open(&ofi::Domain::open(info)?, Queues::DEFAULT_DEPTH)?;
        Endpoint::open_on_any_port(&profile, &queues, ofi::DEFAULT_CLASS).map(|_| ordered_blocks)
    };
    if !profile.is_efa && !profile.nic.gpu_memory {
        // No option can fail, so there is nothing to try.
        return Ok(false);
    }
    match open(profile.is_efa) {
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
