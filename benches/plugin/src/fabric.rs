//! The environment that puts a worker on a fabric.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

const TOPOLOGY: &str = include_str!("../../../runtime/tests/topologies/p5.48xl-topo.xml");

/// The folder of the libraries that only one-sided operations are given.
const RMA_LIBRARIES: &str = "rma";

pub(crate) const EVEN_MBPS: [u32; 4] = [100_000; 4];
pub(crate) const UNEVEN_MBPS: [u32; 4] = [100_000, 25_000, 100_000, 100_000];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    /// The four NICs beside one GPU of a p5, on the instant simulator.
    Efa,
    EfaSendRecv,
    /// The same NICs, with links of [`EVEN_MBPS`] and a delay of 10 µs.
    EvenEfa,
    /// That, with links of [`UNEVEN_MBPS`].
    UnevenEfa,
    /// The same NICs for one-sided operations, with GDRCopy and a Hopper GPU, which needs no flush.
    Rma,
    /// That, where every operation and every completion has a delay of 10 µs.
    DelayedRma,
    /// That, with the links of [`Self::UnevenEfa`].
    UnevenRma,
    /// Loopback, with the protocol that the plugin chooses.
    Tcp,
}

/// The full path of a library: the one `given`, or else `name` beside this program.
pub(crate) fn library(given: Option<&Path>, name: &str) -> Result<PathBuf> {
    let beside = env::current_exe()?.with_file_name(name);
    let path = given.unwrap_or(&beside);
    fs::canonicalize(path).with_context(|| format!("cannot find {}", path.display()))
}

/// A folder with all that the simulated p5 needs.
pub(crate) struct Fixture {
    folder: TempDir,
    pub(crate) simulator: PathBuf,
    /// Whether workers can be given a `/sys/class` of their own.
    pub(crate) has_namespaces: bool,
}

impl Fixture {
    pub(crate) fn new(simulator: Option<&Path>) -> Result<Self> {
        let mut fixture = Self {
            folder: TempDir::new()?,
            simulator: library(simulator, "libefa_sim.so")?,
            has_namespaces: false,
        };
        symlink(&fixture.simulator, fixture.path("libefa-fi.so"))?;
        symlink(&fixture.simulator, fixture.path("libcuda.so.1"))?;
        fs::create_dir(fixture.path(RMA_LIBRARIES))?;
        for name in ["libgdrapi.so", "libgdrapi.so.2", "libcudart.so"] {
            symlink(&fixture.simulator, fixture.path(RMA_LIBRARIES).join(name))?;
        }
        // Without libxml2, hwloc refuses comments.
        let parts = TOPOLOGY
            .split("<!--")
            .map(|it| it.split_once("-->").map_or(it, |it| it.1.trim_start()));
        fs::write(fixture.path("topology.xml"), parts.collect::<String>())?;
        fs::create_dir_all(fixture.path("sys-0/class"))?;
        let trial = fixture.in_namespace("true".as_ref()).output();
        fixture.has_namespaces = trial.is_ok_and(|it| it.status.success());
        Ok(fixture)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs `program` with the simulated `/sys/class`, since some plugins read GUIDs only from
    /// there.
    fn in_namespace(&self, program: &OsStr) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c"]);
        command.arg(r#"mount --bind "$0" /sys/class && exec "$@""#);
        command.arg(self.path("sys-0/class")).arg(program);
        command
    }

    pub(crate) fn command(&self, fabric: Fabric, program: &OsStr) -> Command {
        let mut command = match fabric != Fabric::Tcp && self.has_namespaces {
            true => self.in_namespace(program),
            false => Command::new(program),
        };
        match fabric {
            Fabric::Tcp => {
                command.env("FI_PROVIDER", "tcp").env("FI_TCP_IFACE", "lo");
                command.env("OFI_NCCL_EXCLUDE_TCP_IF", "none");
                command.env("OFI_NCCL_PLATFORM", "Default");
            }
            _ => self.simulate(&mut command, fabric),
        }
        command
    }

    fn simulate(&self, command: &mut Command, fabric: Fabric) {
        use Fabric::{DelayedRma, EfaSendRecv, EvenEfa, Rma, UnevenEfa, UnevenRma};
        let folder = self.folder.path();
        let mut libraries = folder.as_os_str().to_owned();
        if matches!(fabric, Rma | DelayedRma | UnevenRma) {
            libraries.extend([":".as_ref(), self.path(RMA_LIBRARIES).as_os_str()]);
            command.env("EFA_SIM_HIDE_GPU_WRITES", "false");
        }
        let speeds = match fabric {
            EvenEfa => Some(EVEN_MBPS),
            UnevenEfa | UnevenRma => Some(UNEVEN_MBPS),
            _ => None,
        };
        if let Some(speeds) = speeds {
            command.env("EFA_SIM_MBPS", speeds.map(|it| it.to_string()).join(","));
        }
        if speeds.is_some() || fabric == DelayedRma {
            command.env("EFA_SIM_DELAY_US", "10");
        }
        let protocol = if fabric == EfaSendRecv {
            "SENDRECV"
        } else {
            "RDMA"
        };
        if let Some(others) = env::var_os("LD_LIBRARY_PATH") {
            libraries.extend([":".as_ref(), &*others]);
        }
        command
            .env("LD_LIBRARY_PATH", libraries)
            .env("FI_PROVIDER", "efa")
            // The @ makes libfabric prefer this provider to a built-in efa.
            .env("FI_PROVIDER_PATH", format!("@{}", folder.display()))
            .env("EFA_SIM_DIR", folder)
            .env("EFA_SIM_INSTANT", "true")
            .env("HWLOC_XMLFILE", self.path("topology.xml"))
            .env("MULTIRAIL_SYSFS", self.path("sys-0"))
            .env("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge")
            .env("OFI_NCCL_PROTOCOL", protocol)
            // Otherwise plugins write a topology file, from PCI links that the simulator does not
            // have.
            .env("NCCL_TOPO_FILE", "/dev/null");
    }
}
