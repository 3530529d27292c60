//! `multirail bench` from the outside, against the mock plugin and on loopback.
//!
//! A local peer shares its parent's standard error, so every run that is read to its end also shows
//! that no peer was left behind.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use multirail_mock_plugin::{Fault, library_path};
use serde_json::{Value, json};

use crate::process::{Server, assert_has, run};

const GREETING: &str = "multirail bench protocol 3\n";

fn bench(fault: Fault, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_multirail"));
    command.arg("bench").arg("--plugin").arg(library_path());
    command
        .arg(format!("--device={}", fault.device()))
        .args(flags.split_whitespace());
    command
}

fn listen(fault: Fault, flags: &str) -> Server {
    Server::start(&mut bench(fault, flags))
}

#[test]
fn the_table_has_a_heading_and_an_aligned_row_per_size() {
    let (stdout, stderr) = run(
        &mut bench(Fault::None, "--sizes 0,13,4K,1MiB --time 20ms"),
        0,
    );
    let [heading, table, _footnote] = stdout.split("\n\n").collect::<Vec<_>>()[..] else {
        panic!("{stdout}");
    };
    assert_eq!(heading, "Plugin Mock, ABI v11, device 0 (unix)");
    let sizes: Vec<_> = table.lines().map(|line| line[..12].trim()).collect();
    assert_eq!(sizes, ["size", "0 B", "13 B", "4 KiB", "1 MiB"]);
    assert!(
        table.lines().all(|line| line.chars().count() == 64),
        "{table}"
    );
    assert_eq!(stderr, "");
}

#[test]
fn json_has_the_documented_fields() {
    // More iterations than one batch holds.
    let flags = "--json --abi 6 --sizes 100 --window 3 --iterations 4100";
    let (stdout, _) = run(&mut bench(Fault::None, flags), 0);
    let mut report: Value = serde_json::from_str(&stdout).unwrap();
    let row = report["results"][0].as_object_mut().unwrap();
    let [median, p99, rate, bandwidth] = [
        "latency_median_us",
        "latency_p99_us",
        "messages_per_second",
        "bytes_per_second",
    ]
    .map(|field| row.remove(field).unwrap().as_f64().unwrap());
    assert!(0.0 < median && median <= p99);
    assert_eq!((bandwidth / rate).round(), 100.0);
    let row =
        json!({"size_bytes": 100, "round_trips": 4100, "window": 3, "streamed_messages": 4100});
    let expected = json!({
        "plugin": "Mock", "abi_version": 6, "device": 0, "device_name": "unix", "results": [row],
        "rails_down": [],
    });
    assert_eq!(report, expected);
}

#[test]
fn verbose_shows_the_info_lines_of_both_sides() {
    let (_, stderr) = run(&mut bench(Fault::None, "-v --sizes 8 --iterations 1"), 0);
    for expected in [
        "INFO the mock has started",
        "peer: INFO the mock has stopped",
    ] {
        assert!(stderr.lines().any(|line| line == expected), "{stderr}");
    }
}

#[test]
fn each_fault_of_a_plugin_is_named() {
    for (fault, expected) in [
        (
            Fault::Corrupt,
            "wrong data in message 2, of 1001 B: byte 1000 is",
        ),
        (
            Fault::Stale,
            "wrong data in message 2, of 1001 B: byte 0 is",
        ),
        (Fault::Overrun, "byte 1001, past the end, was overwritten"),
        (Fault::Miscount, "reported 1000 bytes for a message of 1001"),
        (
            Fault::Fail,
            r"test returned ncclSystemError: the cable is cut\u{1b}[2J",
        ),
        (Fault::Die, "the peer died with exit status: 42"),
    ] {
        let (stdout, stderr) = run(&mut bench(fault, "--sizes 1001 --json"), 1);
        assert_has(&stderr, expected);
        assert_eq!(
            (&*stdout, stderr.matches("error: ").count()),
            ("", 1),
            "{stderr}"
        );
    }
}

#[test]
fn damage_to_a_stream_is_caught() {
    // The two round trips come first, so the third message is the first of the stream.
    let flags = "--sizes 8 --window 1 --iterations 1";
    let (_, stderr) = run(&mut bench(Fault::Corrupt, flags), 1);
    assert_has(&stderr, "wrong data in message 2");
}

#[test]
fn a_plugin_that_hangs_is_given_up_on() {
    for fault in [Fault::Stall, Fault::Block] {
        let (_, stderr) = run(&mut bench(fault, "--sizes 8 --timeout 1s"), 1);
        assert_has(&stderr, "no progress for 1s while");
    }
}

#[test]
fn what_the_plugin_lacks_is_explained() {
    for (flags, expected) in [
        ("--abi 12", "does not export ABI v12"),
        ("--abi v6 --window 9", "ABI v6 allows a window of 1 to 8"),
    ] {
        assert_has(&run(&mut bench(Fault::None, flags), 1).1, expected);
    }
    let mock = library_path();
    for (plugin, expected) in [
        (mock.to_str().unwrap(), "there is no device 99"),
        (
            "/no/such/plugin.so",
            "cannot load the plugin: /no/such/plugin.so",
        ),
        ("libm.so.6", "is not an NCCL net plugin"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_multirail"));
        command.args(["bench", "--device=99", "--plugin", plugin]);
        assert_has(&run(&mut command, 1).1, expected);
    }
}

#[test]
fn bad_flags_are_usage_errors() {
    for (flags, expected) in [
        ("--sizes 8,lots", "such as 8, 4K or 1MiB"),
        ("--sizes 2G", "at most 1 GiB"),
        ("--window 0", "1..=32"),
        ("--abi 5", "from 6 to 12"),
        ("--time 1s --iterations 1", "cannot be used with"),
        ("--listen 127.0.0.1:0 --sizes 8", "cannot be used with"),
        (
            "--listen 127.0.0.1:0 --connect 127.0.0.1:0",
            "cannot be used with",
        ),
    ] {
        assert_has(&run(&mut bench(Fault::None, flags), 2).1, expected);
    }
}

#[test]
fn a_closed_output_ends_the_run_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let (_, stderr) = run(
        bench(Fault::None, "--sizes 8 --time 200ms").stdout(writer),
        1,
    );
    assert_eq!(stderr, "");
}

#[test]
fn a_client_and_a_server_may_use_different_versions() {
    let server = listen(Fault::None, "--abi 6");
    let flags = format!("--connect {} --sizes 8,64K --iterations 20", server.address);
    assert_has(&run(&mut bench(Fault::None, &flags), 0).0, "64 KiB");
    server.ends_with(0, "every byte arrived intact");
}

#[test]
fn a_server_hears_of_damage_at_the_client() {
    let server = listen(Fault::None, "");
    let (_, stderr) = run(
        &mut bench(
            Fault::Corrupt,
            &format!("--connect {} --sizes 8", server.address),
        ),
        1,
    );
    assert_has(&stderr, "error: wrong data");
    server.ends_with(1, "the peer failed: wrong data");
}

#[test]
fn a_server_refuses_a_bad_client() {
    let plan = |bytes: u64| {
        format!(
            "{GREETING}{}\n",
            json!({"Plan": {"buffer_bytes": bytes, "window": 1}})
        )
    };
    for (input, expected) in [
        ("GET / HTTP/1.1\r\n".into(), "not multirail bench"),
        (format!("{GREETING}\"Checked\"\n"), "out of turn"),
        (
            format!("{GREETING}{}\n", json!({"Failed": "\x1b[2J"})),
            r"the peer failed: \u{1b}[2J",
        ),
        (plan(u64::MAX), "too much memory"),
        (plan(128) + "{\"Handle\":[1]}\n", "garbled handle"),
    ] {
        let server = listen(Fault::None, "");
        let mut client = TcpStream::connect(&server.address).unwrap();
        client.write_all(input.as_bytes()).unwrap();
        server.ends_with(1, expected);
    }
}

#[test]
fn a_server_gives_up_on_a_client_that_is_silent_or_gone() {
    let server = listen(Fault::None, "--timeout 1s");
    let _silent = TcpStream::connect(&server.address).unwrap();
    server.ends_with(1, "no progress for 1s while waiting for the peer's plan");

    let server = listen(Fault::None, "");
    drop(TcpStream::connect(&server.address).unwrap());
    server.ends_with(1, "lost the peer");
}

#[test]
fn a_client_gives_up_on_a_server_that_is_silent_or_absent() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--connect {} --timeout 1s", silent.local_addr().unwrap());
    assert_has(
        &run(&mut bench(Fault::None, &flags), 1).1,
        "no progress for 1s",
    );

    // Nothing can listen on port 0.
    let (_, stderr) = run(
        &mut bench(Fault::None, "--connect 127.0.0.1:0 --timeout 1s"),
        1,
    );
    assert_has(&stderr, "cannot connect to 127.0.0.1:0");
}

#[test]
fn the_local_peer_leaves_when_its_parent_is_killed() {
    let mut command = bench(Fault::None, "-v --sizes 8 --time 1h --timeout 1h");
    let mut parent = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = BufReader::new(parent.stderr.take().unwrap());
    let started = stderr
        .by_ref()
        .lines()
        .any(|line| line.unwrap().starts_with("peer: "));
    parent.kill().unwrap();
    parent.wait().unwrap();
    assert!(started);
    assert!(!io::read_to_string(stderr).unwrap().contains("panicked"));
}
