//! What the whole process shares: the runtime, and what NCCL is told of its devices.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, Weak};
use std::{mem, process};

use multirail::config::{Note, Protocol, Report};
use multirail::gpu::GpuDirect;
use multirail::topology::HostHash;
use multirail::{MAX_CONNECTIONS, MAX_GROUP, Runtime};
use multirail_nccl_abi::{MemberDevices, Properties, PtrKind};

use crate::fault::{self, Cause, Fault, Result};
use crate::protocols::Protocols;
use crate::{environment, lock, steering};

static STATE: Mutex<State> = Mutex::new(State {
    current: Weak::new(),
    pinned: None,
});

struct State {
    /// Alive while any session is, so that the last `finalize` leaves nothing behind.
    current: Weak<Plugin>,
    /// Before ABI v11 there is no `finalize`, so the plugin is kept for good.
    pinned: Option<Arc<Plugin>>,
}

pub(crate) struct Plugin {
    pub(crate) runtime: Runtime,
    /// As they were at the first `init`.
    pub(crate) protocols: Protocols,
    process: u32,
}

impl Plugin {
    /// The plugin, started if need be. `pin` keeps it until the process ends.
    pub(crate) fn start(pin: bool, hash: HostHash) -> Result<Arc<Self>> {
        let mut state = lock(&STATE);
        let plugin = match state.current.upgrade() {
            Some(plugin) if !plugin.is_inherited() => plugin,
            inherited => {
                mem::forget((inherited, state.pinned.take()));
                Arc::new(Self::new().inspect_err(|_| steering::offer_topology(None))?)
            }
        };
        // NCCL reads the file for each communicator, and a cleaner may have removed it meanwhile.
        steering::offer_topology(plugin.runtime.nccl_topology(hash).as_deref());
        state.current = Arc::downgrade(&plugin);
        if pin {
            state.pinned = Some(Arc::clone(&plugin));
        }
        Ok(plugin)
    }

    fn new() -> Result<Self> {
        log::info!(
            "Initializing multirail {}, a replacement for aws-ofi-nccl",
            env!("CARGO_PKG_VERSION")
        );
        fault::read_abort_setting()?;
        let report = Report::from_env();
        log_findings(&report);
        let mut config = report.config()?;
        config.closes_together = true;
        // NCCL's bootstrap, if it goes through the plugin, has other tags.
        config.tags_are_ranks = environment::get("NCCL_OOB_NET_ENABLE").is_none_or(|it| it == "0");
        steering::prepare_libfabric();
        let runtime = Runtime::new(config)?;
        steering::tune_nccl(&report, &runtime);
        Ok(Self {
            runtime,
            protocols: Protocols::from_env(),
            process: process::id(),
        })
    }

    pub(crate) fn current() -> Result<Arc<Self>> {
        lock(&STATE)
            .current
            .upgrade()
            .ok_or_else(|| Fault::from(Cause::NotInitialised))
    }

    /// Whether this is a forked child's copy. It has no upkeep thread, and its endpoints are the
    /// parent's, so it must be neither used nor closed.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// How the devices reach GPU memory, which is the same for all.
    pub(crate) fn gpu(&self) -> Option<GpuDirect> {
        self.runtime.devices()[0].gpu
    }

    pub(crate) fn properties(&self, device: c_int) -> Result<Properties<'static>> {
        let (spec, config) = (
            self.runtime.device(device_number(device)?)?,
            self.runtime.config(),
        );
        let mut pointers = PtrKind::HOST;
        pointers.set(PtrKind::CUDA, spec.gpu.is_some());
        pointers.set(PtrKind::DMABUF, spec.gpu.is_some_and(|gpu| gpu.dmabuf));
        let max_recvs = match spec.protocol {
            Protocol::Rdma => MAX_GROUP as c_int,
            _ => 1,
        };
        Ok(Properties {
            name: intern(spec.name.as_bytes()),
            pci_path: spec
                .pci_path
                .as_ref()
                .map(|path| intern(path.as_os_str().as_bytes())),
            guid: spec.guid,
            ptr_support: pointers,
            // NCCL 2.20 to 2.23 would send whole user buffers and count on a shorter receive to cut
            // them, which a tagged receive does not.
            reg_is_global: spec.global_registrations && spec.protocol == Protocol::Rdma,
            speed_mbps: spec.speed_mbps.try_into().unwrap_or(c_int::MAX),
            port: spec.port.into(),
            latency_us: config.net_latency_us.unwrap_or(0.0),
            max_comms: MAX_CONNECTIONS as c_int,
            max_recvs,
            members: MemberDevices::new(&[device]),
            ..Properties::default()
        })
    }
}

fn log_findings(report: &Report) {
    for note in &report.notes {
        match note {
            Note::Misspelt { .. } => multirail_telemetry::warn!("{note}"),
            _ => log::info!("{note}"),
        }
    }
    if let Some(instance) = &report.instance {
        let name = instance.instance_type.as_deref();
        log::info!("Running on {} platform", name.unwrap_or("an unnamed EC2"));
    }
}

pub(crate) fn device_number(device: c_int) -> Result<usize> {
    device
        .try_into()
        .map_err(|_| Fault::from(Cause::Range("the device number", device.into())))
}

/// NCCL keeps the strings of a device's properties for as long as it likes.
fn intern(text: &[u8]) -> &'static CStr {
    static KNOWN: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let (text, mut known) = (CString::new(text).unwrap_or_default(), lock(&KNOWN));
    known.get(&*text).copied().unwrap_or_else(|| {
        let leaked = &*Box::leak(text.into_boxed_c_str());
        known.insert(leaked);
        leaked
    })
}
