//! One NCCL context: its engines, its connects under way, and all that it has given to NCCL.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use multirail::raw::{Connecting, Context, Engine, Sender};
use multirail::{Handle, TransferError};

use crate::fault::Result;
use crate::lock;
use crate::objects::Objects;
use crate::plugin::Plugin;

pub(crate) struct Session {
    pub(crate) objects: Objects,
    /// By device and listener. NCCL polls with the same handle until it has a connection.
    connecting: Mutex<BTreeMap<(usize, [u8; Handle::LEN]), Connecting>>,
    context: Context,
    plugin: Arc<Plugin>,
}

impl Session {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Arc<Self> {
        let context = plugin.runtime.context();
        Arc::new(Self {
            objects: Objects::default(),
            connecting: Mutex::default(),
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

    /// Starts or polls the connection to `handle`.
    pub(crate) fn connect(
        &self,
        device: usize,
        handle: [u8; Handle::LEN],
    ) -> Result<Option<Sender>> {
        let under_way = lock(&self.connecting).remove(&(device, handle));
        let mut connecting = match under_way {
            Some(connecting) => connecting,
            None => {
                let handle = Handle::from_bytes(&handle).map_err(TransferError::from)?;
                self.renewing_context().connect(device, &handle)?
            }
        };
        let sender = connecting.poll()?;
        if sender.is_none() {
            lock(&self.connecting).insert((device, handle), connecting);
        }
        Ok(sender)
    }
}
