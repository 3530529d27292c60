//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.
//!
//! # Evidence
//!
//! What an abort leaves open ends with its context or thread:
//! `before_v11_a_hundred_aborts_while_connecting_leave_nothing` and
//! `a_failed_connect_leaves_no_endpoint_though_nothing_is_closed`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use multirail_core::rdma::Handle;

use super::comm::{Comm, Connection};
use super::connects::Connects;
use super::failure::{Cause, Code, Failure, Result};
use super::memory::require_gpudirect;
use super::objects::Objects;
use super::plugin::Plugin;
use super::protocols::Protocols;
use super::terms::{self, Terms};
use crate::error::TransferError;
use crate::gpu::GpuDirect;
use crate::raw::{ConnectOptions, Context, Engine, Listener};

/// The state of one context, or before ABI v11 of one thread.
pub struct Session {
    objects: Objects,
    connects: Connects,
    terms: Terms,
    /// The same for every device.
    gpu: Option<GpuDirect>,
    /// Whether a connect or an accept has failed. It publishes no other data, so it is relaxed.
    has_failed_to_connect: AtomicBool,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(super) fn new(plugin: Arc<Plugin>, protocols: Protocols) -> Arc<Self> {
        Arc::new(Self {
            objects: Objects::default(),
            connects: Connects::default(),
            terms: Terms::new(protocols, &plugin.tuning),
            gpu: plugin.runtime.devices()[0].gpu,
            has_failed_to_connect: AtomicBool::new(false),
            context: plugin.runtime.context(),
            plugin,
        })
    }

    pub(super) fn plugin(&self) -> &Arc<Plugin> {
        &self.plugin
    }

    /// The communicators and memory handles that it owns.
    #[inline]
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// How the devices reach GPU memory. Fails if they do not.
    #[inline]
    pub fn gpudirect(&self) -> Result<GpuDirect> {
        require_gpudirect(self.gpu)
    }

    /// Starts or polls the connection to the listener with `handle`.
    pub fn connect(&self, device: usize, handle: [u8; Handle::LEN]) -> Result<Option<Comm>> {
        let start = || {
            let handle = Handle::from_bytes(&handle).map_err(TransferError::from)?;
            let mut options = ConnectOptions::default();
            (options.is_tentative, options.private_data) = (true, self.terms.0);
            Ok(self.engine(device)?.connect_with(&handle, options)?)
        };
        let outcome = (self.connects).poll(&self.context, (device, handle), start);
        let sender = outcome.inspect_err(|_| self.note_failed_connect())?;
        let comm = sender.map(|it| self.new_comm(it.peer_private_data(), Connection::Send(it)));
        comm.transpose()
    }

    pub(super) fn listen(&self, device: usize) -> Result<Listener> {
        Ok(self.engine(device)?.listen_with(self.terms.0)?)
    }

    pub(super) fn accept(&self, listener: &mut Listener) -> Result<Option<Comm>> {
        let receiver = listener.accept().map_err(|error| {
            self.note_failed_connect();
            Failure::of_connection(error, listener.failed_peer())
        })?;
        let comm =
            receiver.map(|it| self.new_comm(it.peer_private_data(), Connection::Receive(it)));
        comm.transpose()
    }

    /// Whether NCCL may still use its communicators. After a connection has failed to open, NCCL's
    /// clean-up stops at that one, and the rest stay open for good.
    pub(super) fn is_in_use(&self) -> bool {
        self.objects.has_comms() && !self.has_failed_to_connect.load(Ordering::Relaxed)
    }

    /// Drops what NCCL never closes after an abort, all of which would keep the engines open.
    pub(super) fn drop_abandoned(&self) {
        self.connects.clear();
        self.objects.drop_unusable_memory();
        if !self.is_in_use() {
            self.context.close_engines();
        }
    }

    /// The engine on `device`. One that has closed is replaced, and the spare must not keep it.
    fn engine(&self, device: usize) -> Result<Engine> {
        self.objects.drop_spare();
        Ok(self.context.engine(device)?)
    }

    /// Fails if the peer's private data shows that its NCCL would choose differently.
    fn new_comm(&self, private_data: u64, connection: Connection) -> Result<Comm> {
        let theirs = Terms(private_data);
        // A peer that uses the Rust API sends no private data.
        if theirs == self.terms || private_data == 0 {
            let forbids_ll = self
                .plugin
                .tuning
                .low_latency
                .forbids_ll(self.terms.protocols());
            return Ok(Comm::new(connection, self.gpu, forbids_ll));
        }
        self.note_failed_connect();
        let (here, peer) = (connection.engine().host(), connection.peer());
        let text = terms::disagreement((here, self.terms), (peer.host(), theirs));
        let cause = match peer.claim_failure() {
            true => Cause::Usage(text),
            false => Cause::Logged(Code::InvalidUsage),
        };
        Err(cause.into())
    }

    fn note_failed_connect(&self) {
        self.has_failed_to_connect.store(true, Ordering::Relaxed);
    }
}
