//! `multirail bench --each-rail`, between two hosts of one simulated EFA.

use std::io::Write;
use std::net::TcpStream;

use multirail_mock_plugin::library_path;
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::process::{Server, assert_has, run};

const WORKLOAD: &str = "--each-rail --sizes 8,64K --iterations 8";

/// The client's output. Load can make a healthy rail seem slow, so the exit status is not checked.
fn between(machine: &Machine, server_setting: [&str; 2], client_flags: &str) -> (String, String) {
    let [name, value] = server_setting;
    let server = Server::start(machine.multirail("bench").env(name, value));
    let words = format!(
        "bench {WORKLOAD} --connect {} {client_flags}",
        server.address
    );
    let output = machine.multirail(&words).output().unwrap();
    server.ends_with(0, "the other side has each rail's results");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let complains = ["SLOW", "FAILED", "\"slow\": true", "\"error\": \""]
        .iter()
        .any(|word| stdout.contains(word));
    assert_eq!(
        output.status.code(),
        Some(complains.into()),
        "{stdout}{stderr}"
    );
    (stdout, stderr)
}

#[test]
fn a_slow_rail_is_pointed_out() {
    let mut machine = Machine::with_efa();
    // Its stream takes a second, and the others' a few milliseconds.
    machine.set("EFA_SIM_MBPS", "0,0,4,0");
    let (stdout, _) = between(&machine, ["EFA_SIM_MBPS", "0"], "");
    assert_has(&stdout, "GB/s at 64 KiB");
    assert_has(
        &stdout,
        "SLOW rail 2 of device 0 (rdmap81s0 to rdmap81s0): ",
    );
}

#[test]
fn a_rail_that_is_slow_only_from_the_peer_is_pointed_out() {
    let (stdout, _) = between(&Machine::with_efa(), ["EFA_SIM_MBPS", "0,16,0"], "");
    let line = stdout.lines().find(|line| line.starts_with("SLOW rail 1 "));
    assert_has(line.expect(&stdout), "bandwidth from the peer");
}

#[test]
fn a_run_that_fails_over_names_the_dead_rail_and_fails() {
    let machine = Machine::with_efa();
    let mut server = machine.multirail("bench");
    let server = Server::start(server.env("EFA_SIM_CUT", "1:0:requests:both"));
    let address = &server.address;
    let words = format!("bench --json --sizes 1M --iterations 8 --connect {address}");
    // Slow links make the run outlast the probes that find the rail dead.
    let (stdout, stderr) = run(machine.multirail(&words).env("EFA_SIM_MBPS", "16"), 1);
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_has(report["rails_down"][0].as_str().unwrap(), "rail 1 to ");
    assert_eq!(report["results"][0]["streamed_messages"], 8);
    assert_has(&stderr, "error: the run went on without a dead rail");
}

#[test]
fn a_dead_rail_is_named_and_the_rest_are_measured() {
    let (stdout, _) = between(
        &Machine::with_efa(),
        ["EFA_SIM_CUT", "1:0:requests:both"],
        "--json --timeout 5s",
    );
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let rails = report["rails"].as_array().unwrap();
    let summary = rails.iter().map(|rail| {
        let sizes = Vec::from_iter(
            rail["results"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| &row["size_bytes"]),
        );
        json!([
            rail["device"],
            rail["rail"],
            rail["nic"],
            rail["peer_nic"],
            rail["error"].is_string(),
            sizes
        ])
    });
    let expected = (0..4).map(|rail| {
        let (nic, sizes) = (
            format!("rdmap{}s0", 79 + rail),
            if rail == 1 { vec![] } else { vec![8, 65536] },
        );
        json!([0, rail, nic, nic, rail == 1, sizes])
    });
    assert_eq!(
        Vec::from_iter(summary),
        Vec::from_iter(expected),
        "{stdout}"
    );
}

#[test]
fn rails_pair_up_by_place_and_the_rest_are_told_of() {
    let (stdout, stderr) = between(
        &Machine::with_efa(),
        ["MULTIRAIL_INTERFACES", "rdmap82s0"],
        "",
    );
    assert_has(&stdout, "0     0  rdmap79s0       rdmap82s0");
    assert_has(&stdout, "no other rail to compare");
    assert_has(&stderr, "this side has 4 rails and the peer has 1");
}

#[test]
fn one_host_measures_every_device_or_the_one_that_is_named() {
    let mut machine = Machine::with_efa();
    // Each NIC is then a device.
    machine.set("OFI_NCCL_PROTOCOL", "sendrecv");
    for (flag, expected) in [("", json!([0, 1, 2, 3])), ("--device 2", json!([2]))] {
        let output = machine
            .multirail(&format!("bench {WORKLOAD} --json {flag}"))
            .output()
            .unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let rails = report["rails"].as_array().unwrap().iter();
        let measured = rails
            .filter(|rail| rail["error"].is_null())
            .map(|rail| rail["device"].clone());
        assert_eq!(Value::from_iter(measured), expected, "{report}");
    }
}

#[test]
fn another_plugin_is_refused_on_either_side() {
    let machine = Machine::installed();
    let refusal = "only multirail's plugin can be run rail by rail";
    assert_has(
        &run(
            machine
                .multirail("bench --each-rail --plugin")
                .arg(library_path()),
            1,
        )
        .1,
        refusal,
    );

    let server = Server::start(machine.multirail("bench --plugin").arg(library_path()));
    let words = format!("bench --each-rail --connect {}", server.address);
    assert_has(&run(&mut machine.multirail(&words), 1).1, refusal);
    server.ends_with(1, refusal);
}

#[test]
fn a_server_runs_only_on_rails_that_it_listed() {
    let machine = Machine::installed();
    let server = Server::start(&mut machine.multirail("bench"));
    let mut client = TcpStream::connect(&server.address).unwrap();
    writeln!(
        client,
        "multirail bench protocol 3\n\"EachRail\"\n{}",
        json!({"RailBegins": "other"})
    )
    .unwrap();
    server.ends_with(1, "out of turn");
}
