//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.

use std::sync::Arc;

use multirail::raw::{ConnectOptions, Context, Engine, Sender};
use multirail::{Handle, TransferError};

use crate::connects::Connects;
use crate::fault::Result;
use crate::listeners;
use crate::objects::Objects;
use crate::plugin::Plugin;

pub(crate) struct Session {
    pub(crate) objects: Objects,
    connects: Connects,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Arc<Self> {
        let context = plugin.runtime.context();
        Arc::new(Self {
            objects: Objects::default(),
            connects: Connects::default(),
            context,
            plugin,
        })
    }

    pub(crate) fn plugin(&self) -> &Arc<Plugin> {
        &self.plugin
    }

    pub(crate) fn engine(&self, device: usize) -> Result<Engine> {
        Ok(self.renewing_context().engine(device)?)
    }

    /// The context, for a call that replaces its engine if that has closed.
    fn renewing_context(&self) -> &Context {
        self.objects.release_spares();
        &self.context
    }

    /// Drops what an abort leaves behind, and NCCL never closes. Each would keep the engines open.
    pub(crate) fn release_abandoned(&self) {
        listeners::close_all_of(self);
        self.connects.clear();
        self.objects.release_orphans();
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
            options.is_tentative = true;
            Ok((self.renewing_context()).connect_with(device, &handle, options)?)
        };
        (self.connects).poll(&self.plugin.runtime, (device, handle), start)
    }
}
