//! `multirail topo`.

use std::fs;

use serde_json::{Value, json};

use crate::machine::{Machine, topology};
use crate::process::{assert_has, run};

#[test]
fn real_machines_are_drawn_from_their_files() {
    let machine = Machine::bare();
    for (instance, summary) in [
        ("p4d.24xl", "8 GPUs, and 4 devices with 4 rails in all\n"),
        ("p5.48xl", "8 GPUs, and 8 devices with 32 rails in all\n"),
        ("p5en.48xl", "8 GPUs, and 8 devices with 16 rails in all\n"),
        (
            "p6-b200.48xl",
            "8 GPUs, and 8 devices with 8 rails in all\n",
        ),
    ] {
        let (stdout, stderr) = run(machine.multirail("topo").arg(topology(instance)), 0);
        assert!(
            stdout.ends_with(summary) && stderr.is_empty(),
            "{stdout}{stderr}"
        );
        assert_has(&stdout, "\nNUMA node 1\n");
    }
}

#[test]
fn this_host_is_drawn_with_the_devices_that_the_plugin_would_have() {
    let mut machine = Machine::with_efa();
    machine
        .set("OFI_NCCL_FORCE_NUM_RAILS", "2")
        .set("FI_PROVIDER", "efa\r");
    let (stdout, _) = run(&mut machine.multirail("topo"), 0);
    let branch = "\
│       └── Device 0, beside GPU 0000:53:00.0
│           ├── NIC 0000:4f:00.0 rdmap79s0
│           └── NIC 0000:50:00.0 rdmap80s0
";
    assert_has(&stdout, branch);
    assert_has(&stdout, "8 GPUs, and 1 device with 2 rails");

    let (stdout, stderr) = run(
        &mut machine.set("FI_PROVIDER", "absent").multirail("topo"),
        0,
    );
    assert_has(&stdout, "8 devices with 32 rails");
    assert_has(&stderr, "the plugin would not start");
}

#[test]
fn a_file_that_is_no_topology_gets_one_clear_line() {
    let machine = Machine::bare();
    let whole = fs::read(topology("p5.48xl")).unwrap();
    machine.write("cut.xml", &whole[..whole.len() / 2]);
    machine.write("empty.xml", "");
    machine.write("codes.xml", "<topology \x1b[2J");
    machine.write("nccl.xml", "<system version=\"1\"></system>");
    for (file, words) in [
        ("absent.xml", "No such file"),
        ("bin", "Is a directory"),
        ("bin/multirail", "cannot read"),
        ("cut.xml", "not a topology that hwloc can read"),
        ("empty.xml", "not a topology that hwloc can read"),
        ("codes.xml", "not a topology that hwloc can read"),
        ("nccl.xml", "a topology for NCCL"),
    ] {
        let (stdout, stderr) = run(machine.multirail("topo").arg(file), 1);
        assert_has(&stderr, words);
        assert_eq!((&*stdout, stderr.lines().count()), ("", 1), "{stderr}");
    }
}

fn of_kind<'a>(nodes: &'a Value, kind: &str) -> Vec<&'a Value> {
    let within = |node: &'a Value| match node["kind"] == kind {
        true => vec![node],
        false => of_kind(&node["children"], kind),
    };
    nodes.as_array().unwrap().iter().flat_map(within).collect()
}

#[test]
fn a_script_gets_the_tree_as_json_and_is_told_if_the_plugin_would_not_start() {
    let mut machine = Machine::with_efa();
    let topo = |machine: &Machine| -> Value {
        serde_json::from_str(&run(&mut machine.multirail("topo --json"), 0).0).unwrap()
    };
    let all = topo(&machine);
    let figures = ["gpus", "devices", "rails", "error"].map(|name| &all[name]);
    assert_eq!(json!(figures), json!([8, 1, 4, null]));
    assert_eq!(of_kind(&all["tree"], "gpu").len(), 8);
    let device = of_kind(&all["tree"], "device")[0];
    assert_eq!(device["gpu"], "0000:53:00.0");
    let nic =
        json!({"kind": "nic", "address": "0000:4f:00.0", "name": "rdmap79s0", "children": []});
    assert_eq!(device["children"][0], nic);

    let all = topo(machine.set("FI_PROVIDER", "absent"));
    assert_has(all["error"].as_str().unwrap(), "No eligible providers");
}
