//! The two ends of one-sided traffic: an agent, which peers link to, and our links to theirs.

use alloc::vec::Vec;
use core::mem;

use super::end::Peer;
use super::engine::Engine;
use crate::base::{ConnectionId, Error};
use crate::conn::RequestStatus;
use crate::engine::Connection;
use crate::platform::Platform;
use crate::protocol::rma;
use crate::sync::{FallibleArc, Mutex, Ordering};
use crate::transport::AbortScope;
use crate::wire::{Handle, LINK_MESSAGE_BYTES};

/// A named party to one-sided transfers. Upkeep accepts the links that come to it, and whoever drives the
/// engine applies their signals. Such a link reaches every [`Region`](super::Region) of the engine.
///
/// Dropping it closes those links without waiting, and drops the notifications that are unread. Drop the
/// regions first. Otherwise it costs a fence, since a peer may not have heard.
#[derive(derive_more::Debug)]
#[debug("Agent({name}, {engine:?})")]
pub struct Agent<P: Platform> {
    engine: Engine<P>,
    token: u64,
    name: u32,
    /// An empty buffer, to exchange for the one that holds the notifications.
    spare: Mutex<Vec<u8>>,
}

impl<P: Platform> Engine<P> {
    /// Opens an agent, whose notifications reach peers under `name`.
    ///
    /// The first takes half of the engine's room for writes that have landed and not been polled, and
    /// receives keep the rest.
    pub fn open_agent(&self, name: u32) -> Result<Agent<P>, Error> {
        self.need_rma("an agent")?;
        if self.0.limits.packet_bytes < LINK_MESSAGE_BYTES {
            return Err(Error::Unsupported(
                "a rail's messages are too short for an agent",
            ));
        }
        let agent = Agent {
            engine: self.clone(),
            token: self.0.control.secrets.draw(),
            name,
            spare: Mutex::new(Vec::new()),
        };
        self.0.control.listeners.open(agent.token, true)?;
        let outcome = self.0.lock().open_agent(agent.token);
        outcome.map(|()| agent)
    }
}

impl<P: Platform> Agent<P> {
    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine<P> {
        &self.engine
    }

    /// What a peer passes to [`link`](Self::link).
    pub fn handle(&self) -> Handle {
        self.engine.handle(self.token)
    }

    /// A link to the agent with `handle`, which may be this one. It sends nothing until its first transfer.
    pub fn link(&self, handle: &Handle) -> Result<Link<P>, Error> {
        let (engine, device) = (&self.engine, &self.engine.0.device);
        if handle.protocol() != device.protocol_id {
            return Err(device
                .options
                .mismatch(device.protocol_id, handle.protocol()));
        }
        let home = engine.0.control.next_home.fetch_add(1, Ordering::Relaxed) as u8;
        let mut conn =
            engine.new_conn(engine.route_to_listener(handle, home)?, self.name.into())?;
        conn.link(handle.token(), home);
        let (id, status) = (conn.id(), conn.status().clone());
        let peer = Peer::new(conn.route().peer().clone(), conn.route().host());
        let connection = Connection::initiator(conn)?;
        // Not left to a later poll, since a transfer cannot be told to come again.
        let peers = engine.0.control.routes.peer_count();
        engine.0.lock().install(connection, peers);
        Ok(Link {
            engine: engine.clone(),
            id,
            status,
            peer,
        })
    }

    /// Gives `take` the sender's name and the bytes of each notification that has been applied, oldest first.
    /// It does not poll, and finds none while another thread drives the engine.
    ///
    /// Once 1 MiB of them are unread, further ones wait, and in the end so do their senders' transfers.
    pub fn take_notifications(&self, mut take: impl FnMut(u32, &[u8])) {
        let Some(mut batch) = self.spare.try_lock().map(|mut it| mem::take(&mut *it)) else {
            return;
        };
        if let Some(mut driver) = self.engine.0.try_lock() {
            driver.rma().inboxes.take(self.token, &mut batch);
        }
        rma::notifications(&batch).for_each(|(from, bytes)| take(from, bytes));
        batch.clear();
        if let Some(mut spare) = self.spare.try_lock() {
            mem::swap(&mut *spare, &mut batch);
        }
    }
}

impl<P: Platform> Drop for Agent<P> {
    fn drop(&mut self) {
        self.engine.0.control.listeners.close(self.token);
        self.engine.0.lock().close_agent(self.token);
        self.engine.run_jobs();
    }
}

/// Carries transfers to a peer's agent. Any number of [`Queue`](super::Queue)s may share it.
///
/// A link that has failed stays so, and a new one to the same or another handle takes its place. Dropping
/// it aborts its transfers, just as dropping a [`Sender`](super::Sender) does.
#[derive(derive_more::Debug)]
#[debug("Link({peer:?})")]
pub struct Link<P: Platform> {
    pub(super) engine: Engine<P>,
    pub(super) id: ConnectionId,
    status: FallibleArc<RequestStatus>,
    peer: Peer,
}

impl<P: Platform> Link<P> {
    /// The engine of the other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The error that has failed it, if one has. A peer is watched only while a transfer waits for it, and one
    /// that has closed in good order fails only the transfers that it did not have.
    pub fn check(&self) -> Result<(), Error> {
        self.status.check()
    }
}

impl<P: Platform> Drop for Link<P> {
    fn drop(&mut self) {
        let was_busy = self.engine.0.lock().abort_link(self.id);
        if was_busy {
            self.engine.end_transmits(&AbortScope::Connection(self.id));
            self.engine.0.lock().close_link(self.id);
        }
        self.engine.run_jobs();
    }
}
