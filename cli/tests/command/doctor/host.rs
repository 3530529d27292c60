//! Hardware, drivers and limits that are not as they should be.

use std::fs;
use std::os::unix::fs::symlink;

use super::{Diagnosis, healthy, limit_locked_memory};
use crate::machine::{Machine, NICS};

#[test]
fn each_reason_for_refusing_efa_is_given() {
    for (settings, words) in [
        (
            &[("FI_PROVIDER", "tcp")][..],
            r#"would go over tcp: FI_PROVIDER="tcp" rules it out"#,
        ),
        (
            &[("FI_PROVIDER", "efa,tcp"), ("MULTIRAIL_INTERFACES", "lo")],
            "names other NICs",
        ),
        (
            &[("EFA_SIM_PROFILE", "p4d"), ("OFI_NCCL_PROTOCOL", "rdma")],
            "unset OFI_NCCL_PROTOCOL",
        ),
        // The provider then fails to start.
        (
            &[("EFA_SIM_DIR", "/dev/null/absent")],
            "libfabric offers none of its NICs",
        ),
    ] {
        let mut machine = healthy();
        for (name, value) in settings {
            machine.set(name, value);
        }
        Diagnosis::of(&machine).has("efa failed", words);
    }
}

#[test]
fn a_filter_that_leaves_no_provider_fails() {
    Diagnosis::of(healthy().set("FI_PROVIDER", "absent"))
        .has("plugin failed", "does not start")
        .has(
            "libfabric failed",
            r#"no provider under FI_PROVIDER="absent""#,
        )
        .has("efa failed", "rules it out");
    Diagnosis::of(Machine::installed().set("FI_PROVIDER", "absent"))
        .has("rails failed", "there are none");
}

#[test]
fn a_simulated_efa_is_not_taken_for_a_real_one() {
    let machine = healthy();
    machine.remove("sys");
    Diagnosis::of(&machine)
        .complaints(1)
        .has("efa warning", "it is simulated");
}

#[test]
fn fewer_nics_than_the_instance_type_takes_fail() {
    let machine = healthy();
    machine.write("sys/devices/virtual/dmi/id/product_name", "p5.48xlarge\n");
    Diagnosis::of(&machine).complaints(1).has(
        "nics failed",
        "found 4 EFA NICs, where a p5.48xlarge takes 32",
    );
    machine.write("sys/devices/virtual/dmi/id/product_name", "p4d.24xlarge\n");
    let diagnosis = Diagnosis::of(&machine);
    // A p4d uses the `efa` fabric, and so gets the next test's warning.
    diagnosis
        .complaints(usize::from(diagnosis.libfabric_release() < (2, 5)))
        .has("nics ok", "as a p4d.24xlarge should have");
}

#[test]
fn an_old_libfabric_is_warned_of_on_the_efa_fabric() {
    let diagnosis = Diagnosis::of(healthy().set("EFA_SIM_FABRIC", "efa"));
    match diagnosis.libfabric_release() < (2, 5) {
        true => diagnosis.complaints(2).has("efa warning", "delay an abort"),
        false => diagnosis.complaints(1).has("efa ok", "on the fabric efa,"),
    };
}

#[test]
fn it_says_whether_rails_fail_over_and_what_to_install() {
    Diagnosis::of(&healthy()).has("failover ok", "moves to the others");
    Diagnosis::of(healthy().set("MULTIRAIL_FAILOVER", "no")).has("failover ok", "is off");
    for (release, fabric) in [("1.22", "on efa with"), ("2.1", "on efa-direct with")] {
        Diagnosis::of(healthy().set("EFA_SIM_RELEASE", release))
            .has("failover warning", fabric)
            .has("failover warning", "EFA installer 1.44");
    }
}

#[test]
fn a_nic_that_libfabric_does_not_offer_fails() {
    let mut machine = healthy();
    // None of a p5's addresses is a p5en's.
    Diagnosis::of(machine.set("EFA_SIM_PROFILE", "p5en"))
        .has("nics failed", &format!("does not offer {}", NICS[0]));
}

#[test]
fn a_nic_without_its_driver_fails() {
    let machine = healthy();
    machine.remove(&format!("sys/bus/pci/devices/{}/infiniband_verbs", NICS[2]));
    Diagnosis::of(&machine).complaints(1).has(
        "device-files failed",
        &format!("no device for {} sudo modprobe", NICS[2]),
    );
}

#[test]
fn device_files_that_do_not_open_fail_unless_some_do() {
    let mut machine = healthy();
    // Even root cannot write to a folder.
    fs::create_dir(machine.place("dev/infiniband/uverbs1")).unwrap();
    Diagnosis::of(&machine)
        .complaints(1)
        .has("device-files warning", "1 of 4");
    machine.remove("dev");
    Diagnosis::of(machine.set("FI_PROVIDER", "tcp"))
        .has("device-files failed", "uverbs0: No such file")
        .has("efa failed", "no NIC's device file can be opened");
}

#[test]
fn a_low_limit_on_locked_memory_fails_unless_a_capability_lifts_it() {
    let machine = healthy();
    limit_locked_memory(&machine, "8589934592");
    Diagnosis::of(&machine)
        .complaints(0)
        .has("locked-memory ok", "8 GiB");

    symlink("/proc/self/limits", machine.place("proc/self/limits")).unwrap();
    for (capabilities, heading) in [
        ("00000000a80425fb", "locked-memory failed"),
        ("0000000000004000", "locked-memory warning"),
    ] {
        machine.write("proc/self/status", format!("CapEff:\t{capabilities}\n"));
        Diagnosis::by(
            machine
                .command("/bin/sh")
                .args(["-c", "ulimit -l 64 && bin/multirail doctor --json"]),
        )
        .complaints(1)
        .has(heading, "limited to 64 KiB");
    }
}

#[test]
fn gpudirect_and_dmabuf_are_told_apart_from_their_absence() {
    let mut machine = healthy();
    Diagnosis::of(machine.set("EFA_SIM_GPU", "peermem"))
        .complaints(0)
        .has("gpudirect ok", "without dmabuf");
    Diagnosis::of(machine.set("EFA_SIM_GPU", "copies"))
        .has("gpudirect warning", "does not reach GPU memory");
    Diagnosis::of(machine.set("FI_PROVIDER", "tcp"))
        .has("gpudirect warning", "use NICs that reach GPU memory");
    // This instance type requires GPUDirect.
    machine
        .set("FI_PROVIDER", "efa")
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge");
    Diagnosis::of(&machine).has("gpudirect failed", "does not reach GPU memory");
}

#[test]
fn a_gpu_without_a_cuda_driver_fails() {
    let machine = healthy();
    machine.write("lib/multirail/libcuda.so.1", "text");
    Diagnosis::of(&machine)
        .complaints(1)
        .has("gpudirect failed", "for want of CUDA");
    machine.remove("sys/bus/pci/devices/0000:53:00.0");
    Diagnosis::of(&machine)
        .complaints(0)
        .has("gpudirect skipped", "no NVIDIA GPU");
}

#[test]
fn a_dead_rail_is_named() {
    let mut machine = healthy();
    for cut in ["2:0:requests:both:self", "2:0:requests:both:self:silent"] {
        machine.set("EFA_SIM_CUT", cut);
        Diagnosis::by(&mut machine.multirail("doctor --json --timeout 12s"))
            .has("rails failed", "rdmap81s0 cannot carry data to itself")
            .has("plugin ok", "");
    }
}

#[test]
fn an_instance_type_without_gpudirect_is_told_so_and_nothing_is_to_be_installed() {
    for name in ["g5.48xlarge", "g6e.12xlarge"] {
        let mut machine = healthy();
        machine.set("OFI_NCCL_FORCE_PRODUCT_NAME", name);
        let diagnosis = Diagnosis::of(machine.set("EFA_SIM_GPU", "copies"));
        diagnosis
            .has("gpudirect skipped", &format!("a {name} has no GPUDirect"))
            .advises_none_of(&["modprobe", "driver", "GDRCopy"]);
    }
}
