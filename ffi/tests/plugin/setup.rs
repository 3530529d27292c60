//! The matrix: each network, protocol and kind of memory on which a job can run.

use std::ffi::c_int;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fmt, iter};

use crate::buffers::Memory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Rdma,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rdma => "RDMA",
        })
    }
}

/// Whose NICs carry the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Machine {
    Loopback,
    Simulated {
        profile: &'static str,
        /// A file in `runtime/tests/topologies`.
        topology: &'static str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setup {
    name: &'static str,
    machine: Machine,
    settings: &'static [(&'static str, &'static str)],
    /// What the plugin should then choose.
    pub(crate) fabric: &'static str,
    pub(crate) protocol: Protocol,
    pub(crate) rails: usize,
    /// What the job's connections and buffers use.
    pub(crate) device: c_int,
    pub(crate) gpu: c_int,
    pub(crate) memory: Memory,
}

static CURRENT: OnceLock<Setup> = OnceLock::new();

impl Setup {
    pub(crate) const TCP: Self = Self {
        name: "tcp-4-rails",
        machine: Machine::Loopback,
        settings: &[("OFI_NCCL_FORCE_NUM_RAILS", "4")],
        fabric: "tcp",
        protocol: Protocol::Rdma,
        rails: 4,
        device: 0,
        gpu: 0,
        memory: Memory::Host,
    };
    pub(crate) const P5: Self = Self {
        name: "p5",
        machine: Machine::Simulated {
            profile: "p5",
            topology: "p5.48xl-topo.xml",
        },
        settings: &[],
        fabric: "efa-direct",
        ..Self::TCP
    };
    pub(crate) const P5EN: Self = Self {
        name: "p5en",
        machine: Machine::Simulated {
            profile: "p5en",
            topology: "p5en.48xl-topo.xml",
        },
        // Its two NICs have two GPUs beside them, and so make two devices.
        rails: 1,
        device: 1,
        ..Self::P5
    };

    /// One for each pair of fabric and protocol.
    const PRINCIPAL: &[Self] = &[Self::TCP, Self::P5];
    const VARIANTS: &[Self] = &[
        Self {
            name: "tcp",
            settings: &[],
            rails: 1,
            ..Self::TCP
        },
        Self {
            name: "p5-solicited",
            settings: &[("EFA_SIM_UNSOLICITED_WRITES", "false")],
            ..Self::P5
        },
        Self::P5EN,
    ];

    /// The whole matrix.
    pub(crate) fn all() -> Vec<Self> {
        Self::those(|_| true)
    }

    /// For slow tests: each pair of fabric and protocol, in host memory.
    pub(crate) fn principal() -> Vec<Self> {
        Self::those(|setup| setup.is_principal() && setup.memory == Memory::Host)
    }

    pub(crate) fn principal_with_every_memory() -> Vec<Self> {
        Self::those(Self::is_principal)
    }

    pub(crate) fn those(wanted: impl Fn(&Self) -> bool) -> Vec<Self> {
        let networks = Self::PRINCIPAL.iter().chain(Self::VARIANTS);
        let setups: Vec<_> = networks
            .flat_map(Self::with_each_memory)
            .filter(wanted)
            .collect();
        assert!(!setups.is_empty(), "no setup suits this test");
        setups
    }

    fn with_each_memory(&self) -> impl Iterator<Item = Self> {
        let memories = &Memory::ALL[..1];
        memories.iter().map(|&memory| Self { memory, ..*self })
    }

    fn is_principal(&self) -> bool {
        Self::VARIANTS
            .iter()
            .all(|variant| variant.name != self.name)
    }

    pub(crate) fn is_simulated(&self) -> bool {
        matches!(self.machine, Machine::Simulated { .. })
    }

    /// That of this process, which must be a rank of a job.
    pub(crate) fn current() -> &'static Self {
        CURRENT.get().unwrap()
    }

    pub(crate) fn make_current(self) {
        CURRENT.set(self).unwrap();
    }

    pub(crate) fn provider(&self) -> &'static str {
        match self.machine {
            Machine::Loopback => "tcp",
            _ => "efa",
        }
    }

    /// Sets the environment of a rank. `folder` has the simulator under the names that load it.
    pub(crate) fn prepare(&self, command: &mut Command, folder: &Path) {
        let foreign: &[_] = &["EFA_SIM_", "FI_", "HWLOC_", "NCCL_", "OFI_NCCL_"];
        for (name, _) in env::vars_os() {
            if (foreign.iter()).any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        match self.machine {
            Machine::Loopback => {
                // The outcome must not depend on whether this machine has a GPU.
                command
                    .env("FI_TCP_IFACE", "lo")
                    .env("CUDA_VISIBLE_DEVICES", "");
            }
            Machine::Simulated { profile, topology } => {
                let topologies =
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/tests/topologies");
                let libraries = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
                let libraries = iter::once(folder.to_owned()).chain(env::split_paths(&libraries));
                command
                    .env("FI_PROVIDER_PATH", format!("@{}", folder.display()))
                    .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
                    .env("HWLOC_XMLFILE", topologies.join(topology))
                    .env("EFA_SIM_DIR", folder)
                    .env("EFA_SIM_PROFILE", profile);
            }
        }
        command
            .env("FI_PROVIDER", self.provider())
            .envs(self.settings.iter().copied());
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            fabric,
            protocol,
            memory,
            ..
        } = self;
        write!(f, "{name} {fabric} {protocol} {}", memory.name())
    }
}
