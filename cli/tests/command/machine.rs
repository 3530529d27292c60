//! A made-up host in a folder: an installation, a simulated EFA, and the kernel's files.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

pub(crate) const PLUGIN: &str = "lib/libnccl-net-multirail.so";
/// The PCI addresses of the simulated p5's NICs.
pub(crate) const NICS: [&str; 4] = [
    "0000:4f:00.0",
    "0000:50:00.0",
    "0000:51:00.0",
    "0000:52:00.0",
];

pub(crate) fn topology(instance: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("../runtime/tests/topologies/{instance}-topo.xml"))
}

/// A library that cargo built for this test.
fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

pub(crate) struct Machine {
    folder: TempDir,
    /// Sockets need a short path.
    simulator: TempDir,
    variables: BTreeMap<&'static str, OsString>,
}

impl Machine {
    /// A host with the two programs, as after `cargo install`, and only loopback.
    pub(crate) fn bare() -> Self {
        let mut machine = Self {
            folder: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            simulator: tempfile::tempdir().unwrap(),
            variables: BTreeMap::new(),
        };
        // A program looks for the helper and the plugin beside its real path, so a symbolic link
        // would not do.
        fs::hard_link(
            env!("CARGO_BIN_EXE_multirail"),
            machine.place("bin/multirail"),
        )
        .unwrap();
        fs::hard_link(
            env!("CARGO_BIN_EXE_multirail-helper"),
            machine.place("bin/multirail-helper"),
        )
        .unwrap();
        let mut libraries = vec![machine.path("lib/multirail")];
        libraries.extend(
            env::var_os("LD_LIBRARY_PATH")
                .iter()
                .flat_map(env::split_paths),
        );
        machine.set("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap());
        let root = machine.path("");
        machine
            .set("HOME", &root)
            .set("_MULTIRAIL_DOCTOR_ROOT", &root);
        machine
            .set("MULTIRAIL_SYSFS", root.join("sys"))
            .set("TMPDIR", &root);
        machine.set("PATH", root.join("bin"));
        machine.set("FI_PROVIDER", "tcp").set("FI_TCP_IFACE", "lo");
        machine
    }

    /// A host that also has the plugin.
    pub(crate) fn installed() -> Self {
        let machine = Self::bare();
        for name in [
            PLUGIN,
            "lib/multirail/libnccl-net.so",
            "lib/multirail/libnccl-net-multirail.so",
        ] {
            symlink(built("libnccl_net_multirail.so"), machine.place(name)).unwrap();
        }
        machine
    }

    /// A host that also has one GPU of a p5, and that GPU's four NICs.
    pub(crate) fn with_efa() -> Self {
        let mut machine = Self::installed();
        for name in [
            "providers/libefa-fi.so",
            "lib/multirail/libcuda.so.1",
            "lib/multirail/libgdrapi.so.2",
        ] {
            symlink(built("libefa_sim.so"), machine.place(name)).unwrap();
        }
        let providers = format!("@{}", machine.path("providers").display());
        let simulator = machine.simulator.path().to_owned();
        machine
            .set("FI_PROVIDER", "efa")
            .set("FI_PROVIDER_PATH", providers);
        machine
            .set("EFA_SIM_DIR", simulator)
            .set("HWLOC_XMLFILE", topology("p5.48xl"));

        for (index, address) in NICS.iter().enumerate() {
            machine.add_pci(address, ["0x1d0f", "0xefa1", "0x020000"]);
            machine.write(
                &format!("sys/bus/pci/devices/{address}/infiniband_verbs/uverbs{index}/dev"),
                "",
            );
            machine.write(&format!("dev/infiniband/uverbs{index}"), "");
        }
        machine.add_pci("0000:53:00.0", ["0x10de", "0x2330", "0x030200"]);
        // An ENA and an NVSwitch, which are neither EFA nor a GPU.
        machine.add_pci("0000:00:05.0", ["0x1d0f", "0xec20", "0x020000"]);
        machine.add_pci("0000:cf:00.0", ["0x10de", "0x22a3", "0x068000"]);
        machine
    }

    fn add_pci(&self, address: &str, values: [&str; 3]) {
        for (name, value) in ["vendor", "device", "class"].into_iter().zip(values) {
            self.write(
                &format!("sys/bus/pci/devices/{address}/{name}"),
                format!("{value}\n"),
            );
        }
    }

    pub(crate) fn simulator_folder(&self) -> &Path {
        self.simulator.path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The path for a new file, with its folder made and nothing in its way.
    pub(crate) fn place(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        path
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.place(name);
        fs::write(&path, contents).unwrap();
        path
    }

    pub(crate) fn remove(&self, name: &str) {
        let path = self.path(name);
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .unwrap();
    }

    /// Makes a shared library from C.
    pub(crate) fn compile(&self, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (source, library) = (self.write("source.c", source), self.place(name));
        let mut compiler = Command::new("cc");
        compiler
            .current_dir(self.path(""))
            .args(["-shared", "-fPIC", "-w", "-o"]);
        assert!(
            compiler
                .args([&library, &source])
                .args(flags)
                .status()
                .unwrap()
                .success()
        );
        library
    }

    /// Installs the stand-in for AWS's tuner where the loader finds it.
    pub(crate) fn add_mock_tuner(&self, name: &str) {
        let source = include_str!("../../../testing/mock-tuner.c");
        self.compile(&format!("lib/multirail/{name}"), source, &[]);
    }

    pub(crate) fn set(&mut self, name: &'static str, value: impl AsRef<OsStr>) -> &mut Self {
        self.variables.insert(name, value.as_ref().into());
        self
    }

    pub(crate) fn unset(&mut self, name: &str) -> &mut Self {
        self.variables.remove(name);
        self
    }

    /// `multirail` with these words, and no variables but this machine's.
    pub(crate) fn multirail(&self, words: &str) -> Command {
        let mut command = self.command(self.path("bin/multirail"));
        command.args(words.split_whitespace());
        command
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(&self.variables)
            .current_dir(self.path(""));
        command
    }
}
