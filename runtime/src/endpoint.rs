//! An open device, and how connections are made on it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use multirail_core::rdma::Handle;

use crate::buffer::Buffer;
use crate::connection::{Receiver, Sender};
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::handshake::{self, Outcome};
use crate::lock::lock;
use crate::raw;
use crate::request::Request;

/// Endpoints on every rail of one device, made by [`Runtime::open`](crate::Runtime::open).
///
/// Its buffers work with its own connections only. It may be used from any threads, but is fastest
/// when one thread tests all its requests, so open one for each such thread.
///
/// Clones are the same endpoint. It closes once they, and its listeners, connections and requests,
/// have been dropped.
#[derive(Clone, Debug)]
pub struct Endpoint(pub(crate) Arc<EngineLease>);

impl Endpoint {
    /// How many rails it has.
    pub fn rails(&self) -> usize {
        self.0.engine.rails()
    }

    /// Whether it has had to close, as when a rail broke. All its connections have then failed, and
    /// new ones need a new endpoint.
    pub fn is_closed(&self) -> bool {
        self.0.engine.is_closed()
    }

    /// Maps `len` zeroed bytes, and registers them on every rail. That is slow: reuse buffers, or
    /// [split](Buffer::split_off) a large one.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        Buffer::new(&self.0, len)
    }

    /// Starts to listen. Peers need its [`handle`](Listener::handle).
    pub fn listen(&self) -> Result<Listener, Error> {
        Ok(Listener {
            queue: Arc::new(Mutex::new(AcceptQueue {
                raw: self.0.engine.listen()?,
                unclaimed: VecDeque::new(),
            })),
            lease: Arc::clone(&self.0),
        })
    }

    /// Connects to a listener, which may be this endpoint's own. It is done once that has accepted.
    ///
    /// If the request is dropped before then, no `accept` sees it, so it is safe to connect again.
    pub fn connect(&self, handle: &Handle) -> Request<Sender> {
        let mut options = raw::ConnectOptions::default();
        options.is_tentative = true;
        let mut connecting = self.0.engine.connect_with(handle, options);
        let poll = move || match &mut connecting {
            Ok(connecting) => connecting.poll().transpose(),
            Err(error) => Some(Err(*error)),
        };
        handshake::start(&self.0, poll, Sender::new, drop)
    }

    /// Drives every rail once. This helps only on `tcp`, at the target of one-sided operations.
    pub fn progress(&self) {
        self.0.engine.progress();
    }
}

/// Accepts any number of connections. Once it and its requests are dropped, it refuses the rest.
#[derive(Debug)]
pub struct Listener {
    queue: Arc<Mutex<AcceptQueue>>,
    lease: Arc<EngineLease>,
}

impl Listener {
    /// What a peer passes to [`Endpoint::connect`]. Send it there as [`Handle::to_bytes`]. Whoever
    /// has it can connect.
    pub fn handle(&self) -> Handle {
        lock(&self.queue).raw.handle()
    }

    /// Accepts the next connection. That goes ahead whether or not the request is being tested. If
    /// the request is dropped, a connection that it has accepted goes to the next `accept`.
    pub fn accept(&self) -> Request<Receiver> {
        let (queue, weak) = (Arc::clone(&self.queue), Arc::downgrade(&self.queue));
        let lease = Arc::clone(&self.lease);
        let give_back = move |outcome| {
            if let Some(queue) = weak.upgrade() {
                lock(&queue).unclaimed.push_back(outcome);
                lease.wake_requests();
            }
        };
        let poll = move || lock(&queue).next();
        handshake::start(&self.lease, poll, Receiver::new, give_back)
    }
}

#[derive(Debug)]
struct AcceptQueue {
    raw: raw::Listener,
    /// The connections that were accepted for requests that have since been dropped.
    unclaimed: VecDeque<Outcome<raw::Receiver>>,
}

impl AcceptQueue {
    fn next(&mut self) -> Option<Outcome<raw::Receiver>> {
        use TransferError::{PeerAborted, PeerClosed};
        self.unclaimed
            .pop_front()
            .or_else(|| match self.raw.accept() {
                // That peer has dropped its connect.
                Err(PeerAborted | PeerClosed) => None,
                outcome => outcome.transpose(),
            })
    }
}
