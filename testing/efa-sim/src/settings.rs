//! What is simulated, as the `EFA_SIM_*` variables say. `README.md` describes each.

use std::env::{self, VarError};
use std::ffi::CStr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use crate::cuts::Cut;

/// Lets a setting name these constants or variants of a type.
macro_rules! named {
    ($type:ident { $($name:literal => $value:ident,)* }) => {
        impl FromStr for $type {
            type Err = ();

            fn from_str(name: &str) -> Result<Self, ()> {
                match name {
                    $($name => Ok(Self::$value),)*
                    _ => Err(()),
                }
            }
        }
    };
}

/// The NICs beside the first GPU of an instance type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    pub(crate) nics: usize,
    first_pci_bus: u8,
    pub(crate) pci_slot: u8,
    pub(crate) pci_device_id: u16,
    pub(crate) link_gbps: usize,
    /// Without RDMA write there is no `efa-direct`, and `efa` emulates writes.
    pub(crate) has_rdma_write: bool,
    /// Whether it grants order and single delivery within aligned 128-byte blocks.
    pub(crate) grants_block_order: bool,
    /// Whether its writes keep that order unasked, though they are placed twice.
    pub(crate) keeps_write_order: bool,
}

impl Profile {
    const P4D: Self = Self {
        nics: 1,
        first_pci_bus: 0x10,
        pci_slot: 0x1b,
        pci_device_id: 0xefa0,
        link_gbps: 100,
        has_rdma_write: false,
        grants_block_order: false,
        keeps_write_order: false,
    };
    const P5: Self = Self {
        nics: 4,
        first_pci_bus: 0x4f,
        pci_slot: 0,
        pci_device_id: 0xefa1,
        link_gbps: 100,
        has_rdma_write: true,
        grants_block_order: true,
        keeps_write_order: false,
    };
    const P5EN: Self = Self {
        nics: 2,
        first_pci_bus: 0x55,
        pci_device_id: 0xefa2,
        link_gbps: 200,
        grants_block_order: false,
        keeps_write_order: true,
        ..Self::P5
    };

    pub(crate) fn pci_bus(&self, nic: usize) -> u8 {
        self.first_pci_bus + nic as u8
    }

    pub(crate) fn nic_name(&self, nic: usize) -> String {
        format!("rdmap{}s{}", self.pci_bus(nic), self.pci_slot)
    }
}

named!(Profile {
    "p4d" => P4D,
    "p5" => P5,
    "p5en" => P5EN,
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    Efa,
    Direct,
}

impl Fabric {
    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::Efa => c"efa",
            Self::Direct => c"efa-direct",
        }
    }
}

/// The fabrics that may be offered, best first.
#[derive(Debug)]
struct Fabrics(&'static [Fabric]);

impl Fabrics {
    const EFA: Self = Self(&[Fabric::Efa]);
    const DIRECT: Self = Self(&[Fabric::Direct]);
    const BOTH: Self = Self(&[Fabric::Direct, Fabric::Efa]);
}

named!(Fabrics {
    "efa" => EFA,
    "efa-direct" => DIRECT,
    "both" => BOTH,
});

/// The release of libfabric whose provider is imitated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V1_22,
    V2_1,
    V2_4,
    V2_6,
}

named!(Release {
    "1.22" => V1_22,
    "2.1" => V2_1,
    "2.4" => V2_4,
    "2.6" => V2_6,
});

/// An assumption of multirail's that is made false. Each has the name of its experiment in `multirail qualify`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    WriteAfterImmediate,
    WriteAfterSuccess,
    WritePlaced,
    WriteOrder,
    EmulatedWrite,
    EmulatedRead,
    SelfWrite,
    CloseUnderWrite,
    DeregisterUnderWrite,
    CancelWrite,
    CancelRead,
    CancelSelfWrite,
    CancelCompletions,
    ReusedQueuePair,
    AddressHandle,
    EmptyAddressVector,
    MissingQueuePair,
    LateReceiver,
    LowLatency,
    Teardown,
    BufferIds,
    FlushByRead,
    FlushByPeerRead,
    GdrcopyOrder,
    HostWindow,
}

named!(Flaw {
    "write-after-immediate" => WriteAfterImmediate,
    "write-after-success" => WriteAfterSuccess,
    "write-placed" => WritePlaced,
    "write-order" => WriteOrder,
    "emulated-write" => EmulatedWrite,
    "emulated-read" => EmulatedRead,
    "self-write" => SelfWrite,
    "close-under-write" => CloseUnderWrite,
    "deregister-under-write" => DeregisterUnderWrite,
    "cancel-write" => CancelWrite,
    "cancel-read" => CancelRead,
    "cancel-self-write" => CancelSelfWrite,
    "cancel-completions" => CancelCompletions,
    "reused-queue-pair" => ReusedQueuePair,
    "address-handle" => AddressHandle,
    "empty-address-vector" => EmptyAddressVector,
    "missing-queue-pair" => MissingQueuePair,
    "late-receiver" => LateReceiver,
    "low-latency" => LowLatency,
    "teardown" => Teardown,
    "buffer-ids" => BufferIds,
    "flush-by-read" => FlushByRead,
    "flush-by-peer-read" => FlushByPeerRead,
    "gdrcopy-order" => GdrcopyOrder,
    "host-window" => HostWindow,
});

impl Flaw {
    fn from_environment() -> Result<Option<Self>, String> {
        read("BREAK")
    }

    /// Reading the settings has already refused a bad value.
    pub(crate) fn is_on(self) -> bool {
        static FLAW: LazyLock<Option<Flaw>> = LazyLock::new(|| Flaw::from_environment().ok()?);
        *FLAW == Some(self)
    }
}

/// Values separated by commas.
#[derive(Debug)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let values: Result<_, _> = text.split(',').map(str::parse).collect();
        values.map(Self)
    }
}

/// A number for each NIC. The last serves for the rest.
type PerNic = List<u32>;

impl PerNic {
    pub(crate) fn of(&self, nic: usize) -> u64 {
        let value = self.0.get(nic).or(self.0.last());
        value.map_or(0, |&value| value.into())
    }
}

/// How NICs reach GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuAccess {
    None,
    /// Only by CUDA calls, which `efa` makes.
    Copies,
    Peermem,
    Dmabuf,
    Both,
}

impl GpuAccess {
    /// Whether there is GPUDirect.
    pub(crate) fn is_direct(self) -> bool {
        matches!(self, Self::Peermem | Self::Dmabuf | Self::Both)
    }

    pub(crate) fn by_address(self) -> bool {
        !matches!(self, Self::None | Self::Dmabuf)
    }

    pub(crate) fn by_dmabuf(self) -> bool {
        matches!(self, Self::Dmabuf | Self::Both)
    }
}

named!(GpuAccess {
    "none" => None,
    "copies" => Copies,
    "peermem" => Peermem,
    "dmabuf" => Dmabuf,
    "both" => Both,
});

/// The settings that the pretend driver reads, with or without the provider.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GpuSettings {
    pub(crate) access: GpuAccess,
    pub(crate) hides_writes: bool,
}

impl GpuSettings {
    pub(crate) fn from_environment() -> Result<Self, String> {
        Flaw::from_environment()?;
        Ok(Self {
            access: read("GPU")?.unwrap_or(GpuAccess::Both),
            hides_writes: read("HIDE_GPU_WRITES")?.unwrap_or(true) || Flaw::GdrcopyOrder.is_on(),
        })
    }
}

/// Whether GPU memory is a real GPU's, under the real driver.
pub(crate) fn is_gpu_real() -> Result<bool, String> {
    Ok(read("REAL_GPU")?.unwrap_or(false))
}

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) u8, pub(crate) u8);

impl FromStr for Version {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (major, minor) = text.split_once('.').ok_or(())?;
        Ok(Self(
            major.parse().map_err(drop)?,
            minor.parse().map_err(drop)?,
        ))
    }
}

/// The versions of the pretend GDRCopy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GdrcopySettings {
    pub(crate) library: Version,
    /// `None` if it is not loaded.
    pub(crate) driver: Option<Version>,
}

impl GdrcopySettings {
    pub(crate) fn from_environment() -> Result<Self, String> {
        const DEFAULT: Version = Version(2, 5);
        Ok(Self {
            library: read("GDRAPI")?.unwrap_or(DEFAULT),
            driver: match read::<String>("GDRDRV")?.as_deref() {
                Some("none") => None,
                _ => Some(read("GDRDRV")?.unwrap_or(DEFAULT)),
            },
        })
    }
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) folder: PathBuf,
    /// Processes with the same number share the NICs' limits.
    pub(crate) machine: Option<u32>,
    pub(crate) profile: Profile,
    fabrics: Fabrics,
    pub(crate) release: Release,
    pub(crate) gpu: GpuSettings,
    pub(crate) unsolicited_writes: bool,
    pub(crate) strict: bool,
    /// The NICs keep error counters in sysfs.
    pub(crate) has_counters: bool,
    /// Operations end inside their posts.
    pub(crate) instant: bool,
    pub(crate) seed: u64,
    pub(crate) eagain_percent: u8,
    /// Transfers of up to this size are not torn.
    pub(crate) whole_bytes: usize,
    pub(crate) jitter_us: u32,
    pub(crate) delay_us: PerNic,
    /// Zero sets no limit.
    pub(crate) mbps: PerNic,
    pub(crate) cuts: List<Cut>,
    /// How long a sender waits on a dead path.
    pub(crate) silence: Duration,
    /// Whether forked children go without registered pages.
    pub(crate) is_fork_safe: bool,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self, String> {
        let profile = read("PROFILE")?.unwrap_or(Profile::P5);
        let instant = read("INSTANT")?.unwrap_or(false);
        Ok(Self {
            folder: read("DIR")?.ok_or("EFA_SIM_DIR must name the folder where processes meet")?,
            machine: read("MACHINE")?,
            profile,
            fabrics: read("FABRIC")?.unwrap_or(Fabrics::BOTH),
            release: read("RELEASE")?.unwrap_or(Release::V2_6),
            gpu: GpuSettings::from_environment()?,
            unsolicited_writes: read("UNSOLICITED_WRITES")?.unwrap_or(true)
                && profile.has_rdma_write
                && flag("FI_EFA_USE_UNSOLICITED_WRITE_RECV").unwrap_or(true),
            strict: read("STRICT")?.unwrap_or(false),
            has_counters: read("COUNTERS")?.unwrap_or(false),
            instant,
            seed: read("SEED")?.unwrap_or(0),
            eagain_percent: read("EAGAIN_PERCENT")?.unwrap_or(2),
            whole_bytes: read("WHOLE_BYTES")?.unwrap_or(0),
            jitter_us: read("JITTER_US")?.unwrap_or(100),
            delay_us: read("DELAY_US")?.unwrap_or(List(Vec::new())),
            mbps: read("MBPS")?.unwrap_or(List(Vec::new())),
            cuts: read("CUT")?.unwrap_or(List(Vec::new())),
            silence: Duration::from_millis(read::<u32>("SILENCE_MS")?.unwrap_or(100).into()),
            // In instant mode, the `madvise` calls would count as the client's time.
            is_fork_safe: is_fork_safe() && !instant,
        })
    }

    pub(crate) fn fabrics(&self) -> impl DoubleEndedIterator<Item = Fabric> {
        let has_direct = self.profile.has_rdma_write && self.release != Release::V1_22;
        (self.fabrics.0.iter().copied()).filter(move |&it| it == Fabric::Efa || has_direct)
    }
}

/// One of the variables that EFA's own provider reads.
fn flag(name: &str) -> Option<bool> {
    let value = env::var(name).ok()?.to_lowercase();
    Some(["1", "true", "yes", "on"].contains(&&*value))
}

fn is_fork_safe() -> bool {
    flag("FI_EFA_FORK_SAFE").unwrap_or(false)
        || ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"]
            .iter()
            .any(|name| env::var_os(name).is_some())
}

fn read<T: FromStr>(name: &str) -> Result<Option<T>, String> {
    let name = format!("EFA_SIM_{name}");
    match env::var(&name) {
        Err(VarError::NotPresent) => Ok(None),
        Err(error) => Err(format!("{name}: {error}")),
        Ok(text) => match text.parse() {
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(format!("{name} cannot be {text:?}")),
        },
    }
}
