//! `multirail config`.

use multirail::config::SETTINGS;
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::process::{assert_has, run};

/// The output, with one space between columns.
fn config(machine: &Machine, flags: &str, status: i32) -> String {
    let (stdout, _) = run(&mut machine.multirail(&format!("config {flags}")), status);
    let lines = stdout
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n");
    lines.collect()
}

#[test]
fn each_value_is_shown_with_its_source() {
    let mut machine = Machine::bare();
    let file = machine.write(
        ".nccl.conf",
        "OFI_NCCL_CQ_SIZE=4K\nMULTIRAIL_FAILOVER=yes\n",
    );
    machine.set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge");
    machine
        .set("MULTIRAIL_FAILOVER", " Off\r")
        .set("NCCL_BUFFSIZE", "4194304");
    let output = config(&machine, "", 0);
    for line in [
        "Platform: p5en.48xlarge",
        "MULTIRAIL_FAILOVER Off environment",
        &format!("OFI_NCCL_CQ_SIZE 4K {}", file.display()),
        "OFI_NCCL_NET_LATENCY 35 platform",
        "OFI_NCCL_MIN_STRIPE_SIZE 128K default",
        "MULTIRAIL_INTERFACES - default",
        "NCCL_BUFFSIZE 4194304 environment",
        "NCCL_P2P_NET_CHUNKSIZE 524288 platform",
    ] {
        assert!(
            output.lines().any(|it| it == line),
            "no {line:?} in {output}"
        );
    }
}

#[test]
fn every_setting_is_explained_on_request() {
    let output = config(&Machine::bare(), "--verbose", 0);
    for setting in SETTINGS {
        let entry = output
            .split_once(&format!("\n{} ", setting.name))
            .expect(setting.name)
            .1;
        assert_eq!(
            entry.lines().nth(2),
            Some(&*format!("Takes {}.", setting.allowed()))
        );
    }
}

#[test]
fn all_bad_values_and_vain_names_are_told_as_plain_text() {
    let mut machine = Machine::bare();
    machine
        .set("OFI_NCCL_PROTOCL", "rdma")
        .set("OFI_NCCL_CQ_READ_COUNT", "4");
    let output = config(&machine, "", 0);
    assert_has(&output, "did you mean OFI_NCCL_PROTOCOL?");
    assert_has(&output, "note: OFI_NCCL_CQ_READ_COUNT has no effect");

    machine
        .set("OFI_NCCL_CQ_SIZE", "\x1b[2J")
        .set("MULTIRAIL_FAILOVER", "maybe");
    let output = config(&machine, "", 1);
    assert_has(&output, r"OFI_NCCL_CQ_SIZE \u{1b}[2J environment");
    assert_eq!(output.matches("\nerror: ").count(), 2, "{output}");
}

#[test]
fn the_tuning_is_told_with_what_is_done_about_the_protocols() {
    let machine = Machine::bare();
    let output = config(&machine, "", 0);
    assert_has(
        &output,
        "\nTuning: NCCL's own choice.\nNCCL_PROTO is left alone",
    );

    // These variables are not in the command's own environment.
    machine.write(
        ".nccl.conf",
        "MULTIRAIL_TUNING=table.csv\nOFI_NCCL_FORCE_PRODUCT_NAME=p5.48xlarge\nNCCL_PROTO=LL\n",
    );
    assert_has(
        &config(&machine, "", 1),
        "error: the tuning table \"table.csv\" cannot be read",
    );
    machine.write("table.csv", "allreduce,0,8,ring,ll,-1,-1,-1");
    machine.add_mock_tuner("libnccl-tuner-ofi.so");
    let output = config(&machine, "", 0);
    assert_has(&output, "(1 row in \"table.csv\"), then AWS's tuner");
    assert_has(&output, "NCCL_PROTO is yours, and is followed, though");
}

#[test]
fn a_script_gets_the_same_as_json() {
    let mut machine = Machine::bare();
    let file = machine.write(".nccl.conf", "OFI_NCCL_CQ_SIZE=4K\n");
    machine
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge")
        .set("OFI_NCCL_PROTOCL", "rdma")
        .set("MULTIRAIL_FAILOVER", "\u{9b}2J\u{1f600}");
    let (text, _) = run(&mut machine.multirail("config --json"), 1);
    assert!(text.is_ascii(), "{text}");
    let all: Value = serde_json::from_str(&text).unwrap();
    let settings = all["settings"].as_object().unwrap();
    assert_eq!(settings.len(), SETTINGS.len());
    for (name, value, from, file) in [
        ("OFI_NCCL_CQ_SIZE", Some("4K"), "file", file.to_str()),
        (
            "MULTIRAIL_FAILOVER",
            Some("\u{9b}2J\u{1f600}"),
            "environment",
            None,
        ),
        ("OFI_NCCL_NET_LATENCY", Some("35"), "platform", None),
        ("MULTIRAIL_INTERFACES", None, "default", None),
    ] {
        assert_eq!(
            settings[name],
            json!({"value": value, "from": from, "file": file})
        );
    }
    assert_eq!(all["ok"], false);
    assert_eq!(all["instance_type"], "p5en.48xlarge");
    assert_eq!(all["nccl_variables"]["NCCL_BUFFSIZE"]["value"], "8388608");
    assert_has(all["warnings"][0].as_str().unwrap(), "did you mean");
    assert_has(all["errors"][0].as_str().unwrap(), "MULTIRAIL_FAILOVER=");
}
