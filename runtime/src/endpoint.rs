//! An open device, and how connections are made on it.

use std::sync::{Arc, Mutex};

use crate::runtime::Tenancy;
use crate::{Buffer, Error, Handle, Receiver, Request, Sender, TransferError, lock, raw};

/// Endpoints on every rail of one device, made by [`Runtime::open`](crate::Runtime::open).
///
/// Its buffers work with its own connections only. It may be used from any threads, but is fastest
/// when one thread tests all its requests, so open one for each such thread.
///
/// Clones are the same endpoint. It closes once they, and its listeners, connections and requests,
/// have been dropped.
#[derive(Clone, Debug)]
pub struct Endpoint(pub(crate) Arc<Tenancy>);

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
        Buffer::new(self, len)
    }

    /// Starts to listen. Peers need its [`handle`](Listener::handle).
    pub fn listen(&self) -> Result<Listener, Error> {
        Ok(Listener {
            raw: Arc::new(Mutex::new(self.0.engine.listen()?)),
            endpoint: self.clone(),
        })
    }

    /// Connects to a listener, which may be this endpoint's own. It is done once that has accepted.
    pub fn connect(&self, handle: &Handle) -> Request<Sender> {
        let mut connecting = self.0.connect(handle, raw::ConnectOptions::default());
        let endpoint = self.clone();
        Request::new(self, move || {
            let sender = connecting.as_mut().map_err(|error| *error)?.poll()?;
            Ok(sender.map(|sender| Sender::new(&endpoint, sender)))
        })
    }

    /// Drives every rail once. Only the target of one-sided operations on `tcp` gains by it.
    pub fn progress(&self) {
        self.0.engine.progress();
    }

    /// As [`Runtime::repeat`](crate::Runtime::repeat).
    pub(crate) fn repeat(&self, chore: impl FnMut() -> bool + Send + 'static) {
        self.0.runtime().repeat(chore);
    }
}

/// Accepts any number of connections. Once it and its requests are dropped, it refuses the rest.
#[derive(Debug)]
pub struct Listener {
    raw: Arc<Mutex<raw::Listener>>,
    endpoint: Endpoint,
}

impl Listener {
    /// What a peer passes to [`Endpoint::connect`]. [`Handle::to_bytes`] makes it fit to be carried
    /// there. Whoever has it can connect.
    pub fn handle(&self) -> Handle {
        lock(&self.raw).handle()
    }

    /// Accepts the next connection. That goes ahead whether or not the request is being tested, and
    /// dropping the request closes a connection that it has already accepted.
    pub fn accept(&self) -> Request<Receiver> {
        let (raw, outcome) = (Some(Arc::clone(&self.raw)), None);
        let accepting = Arc::new(Mutex::new(Accepting { raw, outcome }));
        let (endpoint, for_upkeep) = (self.endpoint.clone(), Arc::downgrade(&accepting));
        self.endpoint.repeat(move || {
            for_upkeep
                .upgrade()
                .is_some_and(|accepting| lock(&accepting).is_pending())
        });
        Request::new(&self.endpoint, move || {
            let mut accepting = lock(&accepting);
            if accepting.is_pending() {
                return Ok(None);
            }
            Ok(accepting
                .outcome
                .take()
                .transpose()?
                .map(|receiver| Receiver::new(&endpoint, receiver)))
        })
    }
}

struct Accepting {
    /// Given up once there is an outcome, so that there is never a second.
    raw: Option<Arc<Mutex<raw::Listener>>>,
    outcome: Option<Result<raw::Receiver, TransferError>>,
}

impl Accepting {
    fn is_pending(&mut self) -> bool {
        if let Some(outcome) = self
            .raw
            .as_ref()
            .and_then(|raw| lock(raw).accept().transpose())
        {
            (self.raw, self.outcome) = (None, Some(outcome));
        }
        self.raw.is_some()
    }
}
