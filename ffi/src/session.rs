//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use multirail::raw::{ConnectOptions, Context, Listener, Sender};
use multirail::{Handle, TransferError};
use multirail_nccl_abi::ResultCode;

use crate::comm::End;
use crate::connects::Connects;
use crate::fault::{Cause, Result};
use crate::listeners;
use crate::objects::Objects;
use crate::plugin::Plugin;
use crate::protocols::{Disagreement, Protocols};

pub(crate) struct Session {
    pub(crate) objects: Objects,
    connects: Connects,
    protocols: Protocols,
    /// Whether a connect or an accept has failed. It orders nothing.
    has_failed_to_connect: AtomicBool,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(crate) fn new(plugin: Arc<Plugin>, protocols: Protocols) -> Arc<Self> {
        let context = plugin.runtime.context();
        Arc::new(Self {
            objects: Objects::default(),
            connects: Connects::default(),
            protocols,
            has_failed_to_connect: AtomicBool::new(false),
            context,
            plugin,
        })
    }

    pub(crate) fn plugin(&self) -> &Arc<Plugin> {
        &self.plugin
    }

    pub(crate) fn listen(&self, device: usize) -> Result<Listener> {
        let engine = self.renewing_context().engine(device)?;
        Ok(engine.listen_with(self.protocols.0)?)
    }

    /// Fails if the peer of a new connection would choose other protocols.
    pub(crate) fn check_agreement(&self, end: &End) -> Result {
        let theirs = Protocols(end.peer_private_data());
        // A peer that uses the Rust API gives none.
        if theirs == self.protocols || theirs.0 == 0 {
            return Ok(());
        }
        self.note_failed_connect();
        let (ours, peer) = ((end.engine().host(), self.protocols), end.peer());
        Err(match peer.claim_failure() {
            true => Cause::Disagreement(Disagreement([ours, (peer.host(), theirs)])),
            false => Cause::Known(ResultCode::INVALID_USAGE),
        }
        .into())
    }

    /// The context, for a call that replaces its engine if that has closed.
    fn renewing_context(&self) -> &Context {
        self.objects.release_spare();
        &self.context
    }

    pub(crate) fn note_failed_connect(&self) {
        self.has_failed_to_connect.store(true, Ordering::Relaxed);
    }

    /// Whether NCCL may still use its communicators. After a connection has failed to open, NCCL's
    /// clean-up stops at that one, and the rest stay open for good.
    pub(crate) fn is_in_use(&self) -> bool {
        self.objects.has_comms() && !self.has_failed_to_connect.load(Ordering::Relaxed)
    }

    /// Drops what an abort leaves behind, and NCCL never closes. Each would keep the engines open.
    pub(crate) fn release_abandoned(&self) {
        listeners::close_all_of(self);
        self.connects.clear();
        self.objects.release_orphans();
        if !self.is_in_use() {
            self.context.close_engines();
        }
    }

    /// Starts or polls the connection to `handle`.
    pub(crate) fn connect(
        &self,
        device: usize,
        handle: [u8; Handle::LEN],
    ) -> Result<Option<Sender>> {
        let start = || {
            let handle = Handle::from_bytes(&handle).map_err(TransferError::from)?;
            let mut options = ConnectOptions::default();
            (options.is_tentative, options.private_data) = (true, self.protocols.0);
            Ok((self.renewing_context().engine(device)?).connect_with(&handle, options)?)
        };
        let outcome = (self.connects).poll(&self.plugin.runtime, (device, handle), start);
        outcome.inspect_err(|_| self.note_failed_connect())
    }
}
