//! One user's engines.

use std::sync::{Arc, Mutex};

use crate::raw::Engine;
use crate::runtime::Tenancy;
use crate::{Error, Runtime, lock};

/// An engine on each device that is asked for. Give each thread that moves data its own context.
///
/// Dropping it closes its engines, which fails any connections that are left on them.
#[derive(Debug)]
pub struct Context {
    /// By device.
    engines: Mutex<Vec<Option<Arc<Tenancy>>>>,
    runtime: Runtime,
}

impl Context {
    pub(crate) fn new(runtime: Runtime) -> Self {
        Self {
            engines: Mutex::new(vec![None; runtime.devices().len()]),
            runtime,
        }
    }

    /// This context's engine on `device`. It is opened on first use, and again after it has
    /// [closed](Engine::is_closed).
    pub fn engine(&self, device: usize) -> Result<Engine, Error> {
        Ok(self.tenancy(device)?.engine.clone())
    }

    /// Closes its engines now, as dropping it would.
    pub fn close_engines(&self) {
        let engines = Vec::from_iter(lock(&self.engines).iter_mut().filter_map(Option::take));
        drop(engines);
    }

    fn tenancy(&self, device: usize) -> Result<Arc<Tenancy>, Error> {
        self.runtime.device(device)?;
        let place = &mut lock(&self.engines)[device];
        let tenancy = match place.take().filter(|tenancy| !tenancy.engine.is_closed()) {
            Some(tenancy) => tenancy,
            None => self.runtime.lease_engine(device)?,
        };
        Ok(Arc::clone(place.insert(tenancy)))
    }
}
