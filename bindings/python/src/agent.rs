//! The runtime, its agents and their peers.

use std::iter;
use std::time::Duration;

use multirail::config::Config;
use multirail::transfer;
use pyo3::prelude::*;

use crate::batch::{Batch, Index, Region, RemoteRegion};
use crate::error::{Failure, Result};
use crate::request::{Outcome, Request, State};
use crate::slot::Slot;

/// The fields of `multirail.Device`.
type Device = (String, usize, u32, Option<String>);

#[pyclass(frozen)]
pub(crate) struct Runtime(Slot<multirail::Runtime>);

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python<'_>) -> Result<Self> {
        // Python changes the environment under the GIL.
        let config = Config::from_env().map_err(|it| Failure("BadArgument", it.to_string()))?;
        py.detach(|| Ok(Self(Slot::new(multirail::Runtime::new(config)?))))
    }

    fn devices(&self) -> Result<Vec<Device>> {
        self.0.with(|runtime| {
            let devices = runtime.devices().iter().map(|it| {
                let gpu = it.nearest_gpu.map(|it| it.to_string());
                (it.name.clone(), it.rails.len(), it.speed_mbps, gpu)
            });
            Ok(devices.collect())
        })
    }

    fn device_near_gpu(&self, ordinal: u32) -> Result<usize> {
        self.0.with(|it| Ok(it.device_near_gpu(ordinal)?))
    }

    fn device_near_memory(&self, address: usize) -> Result<usize> {
        self.0.with(|it| Ok(it.device_near_memory(address)?))
    }

    fn agent(&self, py: Python<'_>, device: usize, name: &str) -> Result<Agent> {
        let agent = py.detach(|| self.0.with(|it| Ok(it.agent(device, name)?)))?;
        Ok(Agent {
            address: agent.address(),
            agent: Slot::new(agent),
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

#[pyclass(frozen)]
pub(crate) struct Agent {
    agent: Slot<transfer::Agent>,
    #[pyo3(get)]
    address: Vec<u8>,
}

#[pymethods]
impl Agent {
    #[allow(unsafe_code)]
    fn register(
        &self,
        py: Python<'_>,
        start: usize,
        len: usize,
        page_bytes: usize,
        owner: Py<PyAny>,
    ) -> Result<Region> {
        let register = |agent: &transfer::Agent| {
            // SAFETY: `owner` keeps the memory allocated, by the protocol through which it gave the
            // address or by the caller's word, and the region keeps `owner`. No Rust reference is made to it.
            let region = unsafe { agent.register_raw(start, len, page_bytes, owner) }?;
            Ok(Region::new(region))
        };
        py.detach(|| self.agent.with(register))
    }

    fn add_peer(&self, py: Python<'_>, address: &[u8]) -> Result<Peer> {
        let peer = py.detach(|| self.agent.with(|it| Ok(it.add_peer(address)?)))?;
        Ok(Peer {
            name: peer.name().into(),
            peer: Slot::new(peer),
        })
    }

    fn remove_peer(&self, py: Python<'_>, name: &str) -> Result<bool> {
        py.detach(|| self.agent.with(|it| Ok(it.remove_peer(name))))
    }

    fn notification(&self) -> Result<Request> {
        (self.agent).with(|it| Ok(Request::new(State::Notification(it.notification()))))
    }

    /// Has any notification that `request` has taken come next, to that request or another.
    fn put_back(&self, py: Python<'_>, request: &Request) {
        // An agent that has closed has nobody left to give it to.
        _ = py.detach(|| self.agent.with(|it| request.put_back(it)));
    }

    fn notifications(&self, py: Python<'_>) -> Result<Vec<Outcome>> {
        py.detach(|| {
            self.agent.with(|agent| {
                // An error after the first would lose those before it. It comes again at the next call.
                let first = agent.try_notification()?;
                let all = iter::successors(first, |_| agent.try_notification().ok()?);
                Ok(all.map(Outcome::Notification).collect())
            })
        })
    }

    fn close(&self, py: Python<'_>) {
        self.agent.close(py);
    }
}

#[pyclass(frozen, weakref)]
pub(crate) struct Peer {
    peer: Slot<transfer::Peer>,
    #[pyo3(get)]
    name: String,
}

#[pymethods]
impl Peer {
    fn region(&self, descriptor: &[u8]) -> Result<RemoteRegion> {
        self.peer
            .with(|it| Ok(RemoteRegion(it.region(descriptor)?)))
    }

    fn start(
        &self,
        batch: PyRef<'_, Batch>,
        is_read: bool,
        notify: Option<&[u8]>,
        signal: Option<(PyRef<'_, RemoteRegion>, Index, u64)>,
        timeout: Option<f64>,
    ) -> Result<Request> {
        let (py, mut own) = (batch.py(), batch.0.clone());
        drop(batch);
        if let Some(bytes) = notify {
            own.notify(bytes)?;
        }
        if let Some((remote, offset, add)) = signal {
            own.signal(&remote.0, offset.0, add)?;
        }
        if let Some(seconds) = timeout {
            own.timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        }
        let start = if is_read {
            transfer::Peer::read
        } else {
            transfer::Peer::write
        };
        let transfer = py.detach(|| self.peer.with(|it| Ok(start(it, &own))))?;
        Ok(Request::new(State::Transfer(transfer)))
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            self.peer.with(|it| {
                it.cancel();
                Ok(())
            })
        })
    }

    fn close(&self, py: Python<'_>) {
        self.peer.close(py);
    }
}
