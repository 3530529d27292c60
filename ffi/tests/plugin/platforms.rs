//! What the instance type and the machine's layout make of the devices, on simulated EFA.

use std::collections::HashSet;
use std::ffi::c_int;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{PtrKind, ResultCode};

use crate::job::Job;
use crate::rank::Rank;
use crate::raw::{assert_logged, assert_refused};
use crate::setup::Setup;
use crate::traffic::assert_usable;

/// One rank that takes itself to be on that instance type.
pub(crate) fn on_ec2(setup: Setup, instance_type: &str) -> Job {
    let job = Job::of(1).on(setup).set("OFI_NCCL_PLATFORM", "");
    job.set("FI_PROVIDER", "")
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", instance_type)
}

/// Sets a variable that depends on the job's folder, before the plugin is loaded.
pub(crate) fn set_path(variable: &str, path: &Path) {
    // SAFETY: the only other thread is the test runner's, which waits.
    unsafe { env::set_var(variable, path) };
}

/// Gives the rank its machine's tree, less the lines that `is_hidden` picks and what is inside them.
fn hide_from_topology(rank: &Rank, is_hidden: impl Fn(&str) -> bool) {
    let whole = fs::read_to_string(env::var_os("HWLOC_XMLFILE").unwrap()).unwrap();
    let indent = |line: &str| line.len() - line.trim_start().len();
    let (mut lines, mut kept) = (whole.lines(), String::new());
    while let Some(line) = lines.next() {
        match is_hidden(line) {
            true => _ = lines.find(|end| indent(end) == indent(line)),
            false => kept.extend([line, "\n"]),
        }
    }
    let file = rank.folder.join("hwloc.xml");
    fs::write(&file, kept).unwrap();
    set_path("HWLOC_XMLFILE", &file);
}

fn nccl_variables() -> String {
    let ours =
        env::vars().filter(|(name, _)| name.starts_with("NCCL_") && name != "NCCL_TOPO_FILE");
    let mut ours: Vec<_> = (ours.map(|(name, value)| format!("{}={value}", &name[5..]))).collect();
    ours.sort_unstable();
    ours.join(" ")
}

/// The rest of each line that has `lead`.
fn after(log: &Capture, lead: &str) -> Vec<String> {
    let lines = log.lines();
    let rests = lines.iter().filter_map(|line| line.text.split_once(lead));
    rests.map(|(_, rest)| rest.to_owned()).collect()
}

#[test]
fn each_instance_type_gets_its_layout_its_properties_and_nccls_defaults() {
    const BUFFERS: &str = "P2P_NET_CHUNKSIZE=524288";
    const HOPPER: &str = "NET_FORCE_FLUSH=0 NVLSTREE_MAX_CHUNKSIZE=524288 NVLS_CHUNKSIZE=524288";
    for (setup, instance_type, layout, told, variables) in [
        (
            Setup::P4D,
            "p4d.24xlarge",
            "rdmap16s27, beside GPU 0000:10:1c.0",
            (c"rdmap16s27", "0000:10:1b.0", 100_000, 75.0),
            format!("BUFFSIZE=8388608 {BUFFERS} PROTO=simple"),
        ),
        (
            Setup::P5,
            "p5.48xlarge",
            "rdmap79s0, rdmap80s0, rdmap81s0, rdmap82s0, beside GPU 0000:53:00.0",
            (c"rdmap79s0", "0000:4f:00.0", 400_000, 75.0),
            format!("BUFFSIZE=8388608 {HOPPER} {BUFFERS}"),
        ),
        (
            Setup::P5EN,
            "p5en.48xlarge",
            "rdmap85s0, rdmap86s0, beside GPU 0000:59:00.0",
            (c"rdmap85s0", "0000:55:00.0", 400_000, 35.0),
            format!("BUFFSIZE=8388608 NETDEVS_POLICY=max:1 {HOPPER} {BUFFERS}"),
        ),
    ] {
        on_ec2(setup, instance_type).run(|rank| {
            let log = Capture::all_threads();
            let context = rank.init()?;
            assert_eq!(after(&log, " has rails "), [layout]);
            assert_eq!(after(&log, "transport protocol "), [setup.protocol.name()]);
            let device = context.properties(0)?;
            let path = device.pci_path.unwrap().to_str().unwrap();
            let (_, address) = path.rsplit_once('/').unwrap();
            assert_eq!(
                (device.name, address, device.speed_mbps, device.latency_us),
                told
            );
            assert_eq!((nccl_variables(), log.warnings()), (variables, vec![]));
            assert_usable(&context)
        });
    }
}

#[test]
fn the_users_values_win_over_the_platforms_and_blank_ones_do_not() {
    let job = on_ec2(Setup::P5_SENDRECV, "p5.48xlarge").set("OFI_NCCL_NET_LATENCY", 9);
    let job = job.set("NCCL_BUFFSIZE", 1).set("NCCL_NVLS_CHUNKSIZE", " ");
    job.run(|rank| {
        let context = rank.init()?;
        assert_eq!(context.devices()?, 4);
        assert_eq!(context.properties(0)?.latency_us, 9.0);
        let variables = nccl_variables();
        assert!(variables.starts_with("BUFFSIZE=1 NET_"), "{variables}");
        assert!(
            variables.contains("288 NVLS_CHUNKSIZE=524288 P2P"),
            "{variables}"
        );
        Ok(())
    });
}

#[test]
fn the_instance_type_is_read_from_the_machine_which_need_not_have_one() {
    for (name, protocol, buffer) in [
        ("p5.4xlarge", "SENDRECV", None),
        ("", "RDMA", None),
        ("p5.48xlarge", "RDMA", Some("8388608")),
    ] {
        on_ec2(Setup::P5, "").case(name).run(|rank| {
            let dmi = rank.folder.join("sys-0/devices/virtual/dmi/id");
            fs::create_dir_all(&dmi).unwrap();
            fs::write(dmi.join("sys_vendor"), "Amazon EC2\n").unwrap();
            if !name.is_empty() {
                fs::write(dmi.join("product_name"), format!("{name}\n")).unwrap();
            }
            let log = Capture::all_threads();
            assert_eq!(rank.init()?.properties(0)?.latency_us, 75.0);
            assert_eq!(after(&log, "transport protocol "), [protocol]);
            assert_eq!(env::var("NCCL_BUFFSIZE").ok().as_deref(), buffer);
            Ok(())
        });
    }
}

#[test]
fn hosts_agree_on_the_order_of_their_rails() {
    for seed in 1..=6 {
        let job = Job::of(1).on(Setup::P5).set("EFA_SIM_SEED", seed);
        job.run(|rank| {
            let sysfs = rank.folder.join(format!("sys-{seed}"));
            set_path("MULTIRAIL_SYSFS", &sysfs);
            let log = Capture::all_threads();
            rank.init()?;
            let card_and_index = |nic| {
                let guid =
                    fs::read_to_string(sysfs.join(format!("class/infiniband/{nic}/node_guid")));
                guid.unwrap().trim().rsplit_once(':').unwrap().1.to_owned()
            };
            let rails = after(&log, " has rails ").remove(0);
            let rails: Vec<_> = rails.split(", ").take(4).map(card_and_index).collect();
            assert_eq!(rails, ["0100", "0101", "0200", "0201"]);
            Ok(())
        });
    }
}

#[test]
fn a_machine_that_hides_its_gpus_its_nics_or_its_sysfs_starts() {
    for (hidden, devices) in [
        ("[10de:", 4),
        ("0000:50:00.0", 2),
        ("\"PCIDev\"", 4),
        ("sysfs", 1),
    ] {
        let job = on_ec2(Setup::P5, "p5.48xlarge").case(hidden);
        job.run(|rank| {
            hide_from_topology(rank, |line| line.contains(hidden));
            if hidden == "sysfs" {
                set_path("MULTIRAIL_SYSFS", &rank.folder.join("nothing"));
            }
            let context = rank.init()?;
            assert_eq!(context.devices()?, devices);
            let speed = |device| context.properties(device).unwrap().speed_mbps;
            assert_eq!((0..devices).map(speed).sum::<c_int>(), 400_000);
            assert_usable(&context)
        });
    }
}

#[test]
fn nics_with_no_gpu_on_their_switch_are_skipped_unless_that_is_all() {
    for (hidden, rails) in [("0000:50:00.0", 3), ("[10de:", 4)] {
        let job = on_ec2(Setup::P5, "p6e-gb200.36xlarge").case(hidden);
        job.run(|rank| {
            hide_from_topology(rank, |line| line.contains(hidden));
            let log = Capture::all_threads();
            rank.init()?;
            assert_eq!(after(&log, "NIC group ").len(), rails);
            assert_eq!(after(&log, "Skipping rdmap80s0").len(), 4 - rails);
            Ok(())
        });
    }
}

#[test]
fn gpudirect_is_required_where_there_is_a_gpu_that_should_have_it() {
    const WAIVER: &str = "OFI_NCCL_DISABLE_GDR_REQUIRED_CHECK";
    let broken = |instance_type| on_ec2(Setup::P5, instance_type).set("EFA_SIM_GPU", "none");
    broken("p5.48xlarge").run(|rank| {
        assert_refused(ResultCode::SYSTEM_ERROR, WAIVER, || rank.init());
        assert_eq!(nccl_variables(), "", "NCCL's own transport would get them");
        Ok(())
    });
    for job in [
        broken("p5.48xlarge").set(WAIVER, "on"),
        broken("p5.48xlarge").without_cuda(),
        broken("p5.4xlarge"),
    ] {
        job.run(|rank| {
            assert_eq!(rank.init()?.properties(0)?.ptr_support, PtrKind::HOST);
            Ok(())
        });
    }
}

#[test]
fn p3dn_lists_its_nic_four_times_unless_that_would_cost_gpudirect() {
    let job = || on_ec2(Setup::P4D, "p3dn.24xlarge");
    job().set("EFA_SIM_GPU", "none").run(|rank| {
        let context = rank.init()?;
        assert_eq!(context.devices()?, 4);
        let (mut names, mut guids) = (HashSet::new(), HashSet::new());
        for device in 0..4 {
            let copy = context.properties(device)?;
            assert_eq!((copy.pci_path, copy.speed_mbps), (None, 25_000));
            assert!(names.insert(copy.name) && guids.insert(copy.guid));
            context.connect_to(&context, device, std::time::Duration::MAX)?;
        }
        Ok(())
    });
    let on_rdma = Job::of(1).set("OFI_NCCL_NIC_DUP_CONNS", 2);
    for (job, why) in [(job(), "with GPUDirect"), (on_rdma, "under RDMA")] {
        job.run(|rank| {
            let log = Capture::all_threads();
            assert_eq!((rank.init()?.devices()?, log.warnings().len()), (1, 1));
            assert_logged(&log, &format!("OFI_NCCL_NIC_DUP_CONNS has no effect {why}"));
            Ok(())
        });
    }
}

/// Loads a library that answers `ncclGetVersion`.
pub(crate) fn pretend_nccl(rank: &Rank, version: c_int) -> Library {
    let source = format!("int ncclGetVersion(int *it) {{ *it = {version}; return 0; }}");
    fs::write(rank.folder.join("nccl.c"), source).unwrap();
    // `cc` is the linker.
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-onccl.so", "nccl.c"]);
    assert!(cc.current_dir(&rank.folder).status().unwrap().success());
    let library = Some(rank.folder.join("nccl.so"));
    // SAFETY: it runs nothing as it loads.
    unsafe { Library::open(library, RTLD_NOW | RTLD_GLOBAL) }.unwrap()
}

#[test]
fn nvls_is_switched_off_for_an_nccl_that_gets_it_wrong() {
    for (version, expected) in [(21803, Some("0")), (21805, None)] {
        on_ec2(Setup::P5, "p5.48xlarge").case(version).run(|rank| {
            let _nccl = pretend_nccl(rank, version);
            rank.init()?;
            assert_eq!(env::var("NCCL_NVLS_ENABLE").ok().as_deref(), expected);
            Ok(())
        });
    }
}

#[test]
fn a_topology_that_cannot_be_read_gets_one_plain_warning() {
    for (text, words) in [
        (None, "No such file or directory (os error 2)"),
        (Some("<topology"), "`lstopo --whole-io FILE.xml` writes one"),
    ] {
        Job::of(1).on(Setup::P5).run(|rank| {
            let (file, log) = (rank.folder.join("hwloc.xml"), Capture::all_threads());
            text.inspect(|text| fs::write(&file, text).unwrap());
            set_path("HWLOC_XMLFILE", &file);
            assert_eq!(rank.init()?.devices()?, 4);
            let [warning] = log.warnings().try_into().unwrap();
            let is_plain = warning.contains(&format!("{file:?}")) && warning.ends_with(words);
            assert!(is_plain, "{warning}");
            Ok(())
        });
    }
}
