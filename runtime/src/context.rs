//! A context: one engine on each device, for one thread that moves data.

use std::sync::{Arc, Mutex};

use multirail_core::rdma::Engine;

use crate::devices::{Devices, EngineLease};
use crate::error::Error;
use crate::lock::lock;
use crate::system::System;

type Open = fn(&Arc<Devices>, usize) -> Result<Arc<EngineLease>, Error>;

/// An engine on each device that is asked for. Give each thread that moves data its own context.
///
/// Dropping it closes its engines, which fails any connections that are left on them.
#[derive(Debug)]
pub struct Context {
    /// By device.
    engines: Mutex<Vec<Option<Arc<EngineLease>>>>,
    devices: Arc<Devices>,
    open: Open,
}

impl Context {
    pub(crate) fn new(devices: Arc<Devices>, open: Open) -> Self {
        Self {
            engines: Mutex::new(vec![None; devices.inventory.devices.len()]),
            devices,
            open,
        }
    }

    /// This context's engine on `device`. It is opened on first use, and again after it has
    /// [closed](Engine::is_closed).
    pub fn engine(&self, device: usize) -> Result<Engine<System>, Error> {
        Ok(self.lease(device)?.engine.clone())
    }

    /// As [`EngineLease::on_upkeep`], for its engine on `device`. Without one, `callback` is dropped.
    pub(crate) fn on_upkeep(&self, device: usize, callback: impl FnMut() -> bool + Send + 'static) {
        if let Some(lease) = &lock(&self.engines)[device] {
            lease.on_upkeep(callback);
        }
    }

    /// Closes its engines now, as dropping it would.
    pub(crate) fn close_engines(&self) {
        let engines = Vec::from_iter(lock(&self.engines).iter_mut().filter_map(Option::take));
        drop(engines);
    }

    fn lease(&self, device: usize) -> Result<Arc<EngineLease>, Error> {
        self.devices.spec(device)?;
        let place = &mut lock(&self.engines)[device];
        let lease = match place.take().filter(|lease| !lease.engine.is_closed()) {
            Some(lease) => lease,
            None => (self.open)(&self.devices, device)?,
        };
        Ok(Arc::clone(place.insert(lease)))
    }
}
