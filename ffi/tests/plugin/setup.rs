//! The matrix: each network, protocol and kind of memory on which a job can run.

use std::ffi::c_int;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fmt, iter};

use multirail::config::SETTINGS;

use crate::buffers::Memory;
use crate::host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Rdma,
    SendRecv,
}

impl Protocol {
    pub(crate) const ALL: [Self; 2] = [Self::Rdma, Self::SendRecv];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rdma => "RDMA",
            Self::SendRecv => "SENDRECV",
        }
    }
}

/// Whose NICs carry the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Machine {
    Loopback,
    /// Each of two ranks is a host, with veth links to the other.
    Namespace,
    Simulated {
        profile: &'static str,
        /// A file in `runtime/tests/topologies`.
        topology: &'static str,
    },
    /// This machine's own `efa` provider, in the environment that the user has set.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setup {
    name: &'static str,
    machine: Machine,
    settings: &'static [Setting],
    /// What the plugin should then choose.
    pub(crate) fabric: &'static str,
    pub(crate) protocol: Protocol,
    pub(crate) rails: usize,
    /// What the job's connections and buffers use.
    pub(crate) device: c_int,
    pub(crate) gpu: c_int,
    pub(crate) memory: Memory,
}

type Setting = (&'static str, &'static str);

const RDMA: Setting = ("OFI_NCCL_PROTOCOL", "RDMA");
const SENDRECV: Setting = ("OFI_NCCL_PROTOCOL", "SENDRECV");
const ONLY_EFA: Setting = ("EFA_SIM_FABRIC", "efa");
const SOLICITED: Setting = ("EFA_SIM_UNSOLICITED_WRITES", "false");
const OLD_LIBFABRIC: Setting = ("EFA_SIM_RELEASE", "1.22");
const LIBFABRIC_2_1: Setting = ("EFA_SIM_RELEASE", "2.1");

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
    pub(crate) const VETH: Self = Self {
        name: "veth",
        machine: Machine::Namespace,
        settings: &[("MULTIRAIL_INTERFACES", "veth0,veth1,veth2,veth3")],
        ..Self::TCP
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
    pub(crate) const P5_SOLICITED: Self = Self {
        name: "p5-solicited",
        settings: &[SOLICITED],
        ..Self::P5
    };
    /// Its `efa-direct` takes one endpoint for each address vector.
    pub(crate) const P5_2_1: Self = Self {
        name: "p5-2.1",
        settings: &[LIBFABRIC_2_1],
        ..Self::P5
    };
    pub(crate) const P5EN: Self = Self {
        name: "p5en",
        machine: Machine::Simulated {
            profile: "p5en",
            topology: "p5en.48xl-topo.xml",
        },
        rails: 2,
        ..Self::P5
    };

    pub(crate) const TCP_SENDRECV: Self = Self {
        name: "tcp",
        settings: &[SENDRECV],
        protocol: Protocol::SendRecv,
        rails: 1,
        ..Self::TCP
    };
    /// Here the `efa` fabric is all there is.
    pub(crate) const P5_EFA: Self = Self {
        settings: &[ONLY_EFA],
        fabric: "efa",
        ..Self::P5
    };
    pub(crate) const P5_OLD: Self = Self {
        name: "p5-1.22",
        settings: &[OLD_LIBFABRIC],
        ..Self::P5_EFA
    };
    pub(crate) const P5_SENDRECV: Self = Self {
        settings: &[SENDRECV],
        protocol: Protocol::SendRecv,
        rails: 1,
        device: 2,
        ..Self::P5_EFA
    };
    /// Nothing names the protocol: the plugin must find that these NICs cannot write.
    pub(crate) const P4D: Self = Self {
        name: "p4d",
        machine: Machine::Simulated {
            profile: "p4d",
            topology: "p4d.24xl-topo.xml",
        },
        settings: &[],
        device: 0,
        ..Self::P5_SENDRECV
    };
    pub(crate) const P4D_OLD: Self = Self {
        name: "p4d-1.22",
        settings: &[OLD_LIBFABRIC],
        ..Self::P4D
    };

    /// One for each pair of fabric and protocol.
    const PRINCIPAL: &[Self] = &[
        Self::TCP,
        Self::TCP_SENDRECV,
        Self::P5,
        Self::P5_EFA,
        Self::P4D,
    ];
    const VARIANTS: &[Self] = &[
        Self {
            name: "tcp",
            settings: &[],
            rails: 1,
            ..Self::TCP
        },
        Self::P5_SOLICITED,
        Self {
            name: "p5-solicited",
            settings: &[SOLICITED, ONLY_EFA],
            ..Self::P5_EFA
        },
        Self::P5_SENDRECV,
        Self::P5EN,
        Self::P5_2_1,
        Self::P5_OLD,
        Self::P4D_OLD,
    ];

    /// Whether its rails can fence.
    pub(crate) fn fences(&self) -> bool {
        self.protocol == Protocol::Rdma
            && self.fabric != "efa"
            && !self.settings.contains(&LIBFABRIC_2_1)
    }

    /// Whether NCCL gets RMA and GIN.
    pub(crate) fn has_one_sided(&self) -> bool {
        self.protocol == Protocol::Rdma && host::offers_one_sided()
    }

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

    /// While a host is being qualified, its setups take the place of the matrix.
    pub(crate) fn those(wanted: impl Fn(&Self) -> bool) -> Vec<Self> {
        if let Some(mut setups) = host::setups() {
            setups.retain(wanted);
            if setups.is_empty() {
                host::report_skipped_test();
            }
            return setups;
        }
        let networks = Self::PRINCIPAL.iter().chain(Self::VARIANTS);
        let setups: Vec<_> = networks
            .flat_map(Self::with_each_memory)
            .filter(wanted)
            .collect();
        assert!(!setups.is_empty(), "no setup suits this test");
        setups
    }

    /// The first device of this machine's own EFA. The caller fills in what it has found out.
    pub(crate) fn host(protocol: Protocol) -> Self {
        Self {
            name: "host",
            machine: Machine::Host,
            settings: match protocol {
                Protocol::Rdma => &[RDMA],
                Protocol::SendRecv => &[SENDRECV],
            },
            protocol,
            ..Self::P5_EFA
        }
    }

    pub(crate) fn with_rails(self, rails: usize) -> Self {
        let settings: &[_] = match rails {
            2 => &[("OFI_NCCL_FORCE_NUM_RAILS", "2")],
            3 => &[("OFI_NCCL_FORCE_NUM_RAILS", "3")],
            _ => unimplemented!("{rails} rails"),
        };
        Self {
            settings,
            rails,
            ..self
        }
    }

    pub(crate) const fn with(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    fn with_each_memory(&self) -> impl Iterator<Item = Self> {
        let memories = Memory::ALL.map(|memory| self.with(memory)).into_iter();
        memories.filter(|setup| setup.is_simulated() || setup.memory == Memory::Host)
    }

    pub(crate) fn is_principal(&self) -> bool {
        !Self::VARIANTS.contains(&self.with(Memory::Host))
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
            Machine::Loopback | Machine::Namespace => "tcp",
            _ => "efa",
        }
    }

    /// Sets the environment of a rank. `folder` has the simulator under the names that load it.
    pub(crate) fn prepare(&self, command: &mut Command, folder: &Path) {
        let foreign: &[_] = match self.machine {
            Machine::Host => &["NCCL_", "OFI_NCCL_"],
            _ => &["EFA_SIM_", "FI_", "HWLOC_", "NCCL_", "OFI_NCCL_"],
        };
        for (name, _) in env::vars_os() {
            if (foreign.iter()).any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            {
                command.env_remove(name);
            }
        }
        for setting in SETTINGS
            .iter()
            .filter(|it| it.name.starts_with("MULTIRAIL_"))
        {
            command.env_remove(setting.name);
        }
        if self.machine != Machine::Host {
            // The outcome must not depend on whether this machine has a real GPU.
            command.env("CUDA_VISIBLE_DEVICES", "");
            // Nor on whether it is on EC2.
            command.env("OFI_NCCL_PLATFORM", "Default");
        }
        match self.machine {
            Machine::Loopback => _ = command.env("FI_TCP_IFACE", "lo"),
            Machine::Simulated { profile, topology } => {
                let topologies =
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/tests/topologies");
                let libraries = env::var_os("LD_LIBRARY_PATH");
                let libraries = iter::once(folder.to_owned())
                    .chain(libraries.iter().flat_map(env::split_paths));
                command
                    .env("FI_PROVIDER_PATH", format!("@{}", folder.display()))
                    .env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap())
                    .env("HWLOC_XMLFILE", topologies.join(topology))
                    .env("EFA_SIM_DIR", folder)
                    .env("MULTIRAIL_SYSFS", folder.join("sys-0"))
                    .env("EFA_SIM_PROFILE", profile);
            }
            Machine::Namespace | Machine::Host => {}
        }
        command
            .env("TMPDIR", folder)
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
        write!(f, "{name} {fabric} {} {}", protocol.name(), memory.name())
    }
}
