//! This machine's own EFA and GPUs, for `scripts/qualify`.
//!
//! The script has [`survey`] list what is on offer, one device and protocol to a line. It then runs
//! the conformance tests once for each line, which it hands back in [`OFFER`].

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::{env, thread};

use multirail_nccl_abi::PtrKind;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, Result};

use crate::buffers::Memory;
use crate::cuda;
use crate::job::Job;
use crate::setup::{Protocol, Setup};

/// Such as `protocol=RDMA device=0 fabric=efa-direct rails=4 gpu=0 memory=host,gpu-pointer`.
const OFFER: &str = "PLUGIN_TEST_OFFER";
/// The file that gets each offer after `run`, and each thing that is not offered after `skip`.
const SURVEY: &str = "PLUGIN_TEST_SURVEY";

/// Those of the offer that is being qualified, if one is.
pub(crate) fn setups() -> Option<Vec<Setup>> {
    let offer: &'static str = env::var(OFFER).ok()?.leak();
    let field = |name: &str| {
        let mut fields = offer.split(' ').filter_map(|field| field.split_once('='));
        fields.find(|(key, _)| *key == name).expect(name).1
    };
    let mut protocols = Protocol::ALL.into_iter();
    let protocol = protocols.find(|protocol| protocol.name() == field("protocol"));
    let mut setup = Setup::host(protocol.unwrap());
    setup.fabric = field("fabric");
    setup.rails = field("rails").parse().unwrap();
    setup.device = field("device").parse().unwrap();
    setup.gpu = field("gpu").parse().unwrap();
    let is_offered = |memory: &Memory| field("memory").split(',').any(|name| name == memory.name());
    let memories = Memory::ALL.into_iter().filter(is_offered);
    Some(memories.map(|memory| setup.with(memory)).collect())
}

/// True unless the offer that is being qualified lacks RMA and GIN.
pub(crate) fn offers_one_sided() -> bool {
    !env::var(OFFER).is_ok_and(|offer| offer.contains("one-sided=no"))
}

pub(crate) fn report_skipped_test() {
    // Unlike `eprintln`, this gets past the test runner's capture. One write keeps the line whole.
    let line = format!("\nSKIPPED {}\n", thread::current().name().unwrap());
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn record(line: &str) {
    let survey = File::options()
        .append(true)
        .create(true)
        .open(env::var_os(SURVEY).unwrap());
    writeln!(survey.unwrap(), "{line}").unwrap();
}

/// The word after the last `lead` in the log.
fn logged_after(log: &Capture, lead: &str) -> String {
    let lines = log.lines();
    let (_, rest) = lines
        .iter()
        .rev()
        .find_map(|line| line.text.split_once(lead))
        .expect(lead);
    rest.split(' ').next().unwrap().to_owned()
}

/// The GPU that shares the most of the PCI tree with a NIC. GPUDirect may not reach the others.
fn nearest_gpu(nic: &Path) -> Option<c_int> {
    let shared = |gpu: &c_int| {
        let link = Path::new("/sys/bus/pci/devices").join(cuda::pci_address(*gpu));
        let gpu = fs::canonicalize(link).unwrap_or_default();
        gpu.iter().zip(nic).take_while(|(a, b)| a == b).count()
    };
    (0..cuda::gpu_count()).max_by_key(shared)
}

fn describe(context: &Context, log: &Capture, device: c_int) -> Result<String> {
    let properties = context.properties(device)?;
    // A device is opened, and tells its rails, on first use.
    context.listen(device)?.close()?;
    let nic = properties.pci_path.map(|path| path.to_str().unwrap());
    let mut memories = Vec::new();
    for (memory, kind) in
        Memory::ALL
            .into_iter()
            .zip([PtrKind::HOST, PtrKind::CUDA, PtrKind::DMABUF])
    {
        match (properties.ptr_support.contains(kind), cuda::gpu_count()) {
            (true, _) => memories.push(memory.name()),
            (false, 0) => record("skip GPU memory: there is no GPU, or no CUDA driver"),
            (false, _) => record(&format!(
                "skip {} memory: there is a GPU, but the plugin does not offer it",
                memory.name()
            )),
        }
    }
    Ok(format!(
        "device={device} fabric={} rails={} gpu={} memory={}",
        logged_after(log, "fabric is "),
        logged_after(log, "Created device with "),
        nic.and_then(|nic| nearest_gpu(Path::new(nic))).unwrap_or(0),
        memories.join(","),
    ))
}

#[test]
#[ignore = "needs EFA: make qualify runs it"]
fn survey() {
    for protocol in Protocol::ALL {
        Job::of(1).on(Setup::host(protocol)).run(|rank| {
            let (log, protocol) = (Capture::all_threads(), protocol.name());
            if cuda::gpu_count() > 0 {
                cuda::Gpu::enter();
            }
            match rank.init() {
                Err(error) => record(&format!("skip {protocol}: {error}")),
                Ok(context) => {
                    let lack = rank.load().rma(None)?.init(1).map_or_else(
                        |_| {
                            record(&format!(
                                "skip RMA and GIN under {protocol}: multirail doctor says why"
                            ));
                            " one-sided=no"
                        },
                        |_| "",
                    );
                    for device in 0..context.devices()? {
                        let description = describe(&context, &log, device)?;
                        record(&format!("run protocol={protocol} {description}{lack}"));
                    }
                }
            }
            Ok(())
        });
    }
    let survey = fs::read_to_string(env::var_os(SURVEY).unwrap()).unwrap();
    assert!(
        survey.lines().any(|line| line.starts_with("run ")),
        "no EFA device was found"
    );
}
