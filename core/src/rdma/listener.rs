//! The listening side of a handshake. Nothing here waits for the peer: the caller polls.

use super::backlog::Backlog;
use super::end::{End, Peer};
use super::engine::Engine;
use super::receiver::Receiver;
use crate::base::Error;
use crate::platform::Platform;
use crate::sync::FallibleArc;
use crate::wire::{Connect, Handle};

const ACCEPT_FAILURES_MAX: u8 = 8;

/// Accepts any number of connections. Dropping it refuses those that are still waiting.
#[derive(derive_more::Debug)]
#[debug("Listener({engine:?})")]
pub struct Listener<P: Platform> {
    engine: Engine<P>,
    token: u64,
    private_data: u64,
    backlog: FallibleArc<Backlog>,
    /// A connection whose acceptance has yet to leave, or to be confirmed.
    accepting: Option<Receiver<P>>,
    failed_peer: Option<Peer>,
}

impl<P: Platform> Engine<P> {
    /// Starts to listen. Peers need its [`handle`](Listener::handle).
    pub fn listen(&self) -> Result<Listener<P>, Error> {
        self.listen_with(0)
    }

    /// As [`listen`](Self::listen). Peers read `private_data` from
    /// [`Sender::peer_private_data`](super::Sender::peer_private_data).
    pub fn listen_with(&self, private_data: u64) -> Result<Listener<P>, Error> {
        let token = self.0.control.secrets.draw();
        Ok(Listener {
            backlog: self.0.control.listeners.open(token, false)?,
            engine: self.clone(),
            token,
            private_data,
            accepting: None,
            failed_peer: None,
        })
    }

    /// The handle of the listener or the agent that has `token`.
    pub(super) fn handle(&self, token: u64) -> Handle {
        let (protocol, addresses) = (self.0.device.protocol_id, &self.0.control.addresses);
        Handle::new(token, protocol, addresses, self.host())
    }
}

impl<P: Platform> Listener<P> {
    /// What a peer passes to [`Engine::connect`].
    pub fn handle(&self) -> Handle {
        self.engine.handle(self.token)
    }

    /// Returns the receiving end of the next connection, if one is ready.
    ///
    /// After an error the listener still works. The connect that could not be served is tried again
    /// by later calls, and refused after 8 failures. If even a refusal finds no memory, only this
    /// end gets an error. A peer that speaks another protocol causes one [`Error::Mismatch`].
    pub fn accept(&mut self) -> Result<Option<Receiver<P>>, Error> {
        self.failed_peer = None;
        if self.accepting.is_none() {
            self.engine.run_jobs();
            self.accepting = self.start_next()?;
        }
        let Some(mut receiver) = self.accepting.take() else {
            return Ok(None);
        };
        let is_open = receiver.end.poll_open();
        if is_open.inspect_err(|_| self.failed_peer = Some(receiver.peer().clone()))? {
            return Ok(Some(receiver));
        }
        self.accepting = Some(receiver);
        Ok(None)
    }

    /// The peer of the connection that failed the last [`accept`](Self::accept), if one did.
    pub fn failed_peer(&self) -> Option<&Peer> {
        self.failed_peer.as_ref()
    }

    fn start_next(&self) -> Result<Option<Receiver<P>>, Error> {
        let device = &self.engine.0.device;
        if self.engine.is_closed() {
            return Err(Error::EngineClosed);
        }
        self.backlog
            .check(|theirs| device.options.mismatch(device.protocol_id, theirs))?;
        let Some(mut waiting) = self.backlog.pop() else {
            return Ok(None);
        };
        let connect = waiting.connect;
        self.start(&connect).map(Some).inspect_err(|_| {
            waiting.failures += 1;
            if waiting.failures == ACCEPT_FAILURES_MAX || !self.backlog.push(waiting) {
                _ = self.engine.refuse(&connect);
            }
        })
    }

    fn start(&self, connect: &Connect) -> Result<Receiver<P>, Error> {
        let engine = &self.engine;
        let route = engine.route_to_sender(connect)?;
        engine.compare_rails(&connect.engine);
        let mut conn = engine.new_conn(route, self.private_data)?;
        conn.accept(connect);
        let flushes = conn.open_flush_queue()?;
        let end = End::install(engine, engine.new_receiver(conn)?, connect.home);
        Ok(Receiver::new(end, flushes))
    }
}

impl<P: Platform> Drop for Listener<P> {
    fn drop(&mut self) {
        self.engine.0.control.listeners.close(self.token);
        while let Some(waiting) = self.backlog.pop() {
            _ = self.engine.refuse(&waiting.connect);
        }
    }
}
