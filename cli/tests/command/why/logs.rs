//! Logs as launchers write them, and as they are damaged.

use std::io::Write;
use std::process::Stdio;

use multirail_telemetry::tag::{Kind, Tag};
use multirail_telemetry::{Identity, Process};
use serde_json::{Value, json};

use super::causes;
use crate::machine::Machine;
use crate::process::{assert_has, on_a_terminal, run};

fn answer(machine: &Machine, log: impl AsRef<[u8]>) -> Value {
    machine.write("one.log", log);
    serde_json::from_str(&run(&mut machine.multirail("why --json one.log"), 0).0).unwrap()
}

/// `logs` are the real ones of a ring that waits for rank 2.
pub(super) fn assert_that_launchers_change_nothing(machine: &Machine, logs: [String; 4]) {
    let plain = answer(machine, logs.concat());
    assert_eq!(plain["warnings"], json!([]));
    let launchers: [fn(usize, &str) -> String; 10] = [
        |rank, line| format!("{rank:2}: {line}\n"),
        |rank, line| format!("[1,{rank}]<stderr>:{line}\n"),
        |rank, line| format!("[default{rank}]:[rank{rank}]: {line}\r\n"),
        |rank, line| format!("[pod/train-{rank}/main] 2027-01-01T07:00:00.123456789Z {line}\n"),
        |rank, line| format!("\x1b[36m(Worker pid={rank}, ip=10.0.0.1)\x1b[0m {line}\n"),
        |_, line| {
            format!(
                "{}\n",
                json!({"log": format!("{line}\n"), "stream": "stderr"})
            )
        },
        |_, line| format!("\r 50%|█████     | 5/10 [00:01<00:01]{line}"),
        |_, line| format!("\0\0\0{line}\n{line}\n"),
        |_, line| format!("{}\n", line.replace(' ', "\u{a0}")),
        // These reports straddle the parts in which a long line is read.
        |rank, line| format!("{}{line}\n", "x".repeat((64 << 10) - 100 * (1 + rank))),
    ];
    for (index, launcher) in launchers.into_iter().enumerate() {
        let lines = logs.iter().enumerate().rev();
        let lines = lines.flat_map(|(rank, log)| log.lines().map(move |it| launcher(rank, it)));
        assert_eq!(
            answer(machine, String::from_iter(lines)),
            plain,
            "launcher {index}"
        );
    }

    // Rank 0 then seems to wait for nobody, and the answer must warn of that.
    let (first, rest) = logs[0].split_at(logs[0].find(" peer_pid=").unwrap());
    let others = logs[1..].concat();
    for log in [[first, &others, rest].concat(), [&others, first].concat()] {
        let torn = answer(machine, log);
        assert_eq!(
            causes(&torn["jobs"][0]),
            json!([["rank", [0], [1]], ["rank", [2], [3]]])
        );
        assert_has(&torn["warnings"].to_string(), "1 report could not be read");
    }
    for (words, with, warning) in [
        (
            "last events",
            "\x1b[32m [repeated 2x across cluster]\x1b[0m",
            "RAY_DEDUP_LOGS=0",
        ),
        (
            "NET/OFI ",
            "NET/OFI Hid 3 warnings like this: ",
            "MULTIRAIL_LIMIT_WARNINGS",
        ),
    ] {
        let found = answer(machine, logs.concat().replace(words, with));
        assert_eq!(found["jobs"], plain["jobs"]);
        assert_has(&found["warnings"].to_string(), warning);
    }
}

/// A line in which one rank speaks of another, in that minute. Each has a host of its own.
fn line(kind: Kind, [rank, peer]: [u32; 2], minute: u64) -> String {
    let process = |rank| Process {
        rank: Some(rank),
        host: format!("h{rank}"),
        pid: Some(100),
    };
    let from = Identity {
        process: process(rank),
        ..Identity::default()
    };
    let mut tag = Tag::new(kind, from);
    (tag.peer, tag.id) = (Some(process(peer)), Some(peer.to_string()));
    (tag.time_ms, tag.waited_ms) = (minute * 60_000, Some(60_000));
    format!("{tag}\n")
}

#[test]
fn only_the_waits_of_the_last_hang_count() {
    use Kind::*;
    let machine = Machine::bare();
    let waits_for_2 = |waiting: &[u32]| json!([["rank", [2], waiting]]);
    for (case, lines, expected) in [
        (
            "a stall that is over",
            [
                (Resumed, [2, 1], 2),
                (PeerStall, [2, 1], 1),
                (PeerStall, [1, 2], 3),
            ],
            waits_for_2(&[1]),
        ),
        (
            "an old stall that a new one leads to, and one that none does",
            [
                (PeerStall, [1, 2], 1),
                (PeerStall, [7, 8], 1),
                (PeerStall, [0, 1], 30),
            ],
            waits_for_2(&[0, 1]),
        ),
        (
            "a stall from before its process was started again",
            [
                (PeerStall, [2, 1], 1),
                (Started, [2, 2], 5),
                (PeerStall, [1, 2], 6),
            ],
            waits_for_2(&[1]),
        ),
        (
            "the losses after a watchdog's kill",
            [
                (PeerStall, [1, 2], 1),
                (Lost, [2, 1], 10),
                (Lost, [1, 0], 10),
            ],
            waits_for_2(&[1]),
        ),
        (
            "a cycle that has a way out",
            [
                (PeerStall, [0, 1], 1),
                (PeerStall, [1, 0], 1),
                (PathStall, [1, 2], 1),
            ],
            waits_for_2(&[0, 1]),
        ),
        (
            "stuck traffic with a peer that speaks",
            [
                (PeerStall, [0, 1], 1),
                (PeerStall, [2, 1], 1),
                (PathStall, [1, 2], 1),
            ],
            json!([["path", [], [0, 1, 2]]]),
        ),
    ] {
        let log = String::from_iter(lines.map(|(kind, ranks, minute)| line(kind, ranks, minute)));
        assert_eq!(
            causes(&answer(&machine, log)["jobs"][0]),
            expected,
            "{case}"
        );
    }
}

#[test]
fn of_a_hosts_devices_only_the_one_at_fault_is_named() {
    let line = |kind, nic: &str| {
        let (mut tag, _) = Tag::parse(line(kind, [0, 1], 1).as_bytes()).unwrap();
        (tag.rail, tag.nic) = (Some(1), Some(nic.into()));
        format!("{tag}\n")
    };
    let log = line(Kind::NicDown, "eth5") + &line(Kind::RailDown, "eth1");
    let found = &answer(&Machine::bare(), log)["jobs"][0]["rails_down"];
    assert_eq!(found[0]["name"], "NIC eth5 (rail 1) on h0");
}

#[test]
fn a_log_may_be_far_larger_than_memory_and_a_chain_very_long() {
    let machine = Machine::bare();
    let mut why = machine.command("/bin/sh");
    why.args(["-c", "ulimit -d 65536 && exec bin/multirail why -"]);
    let mut why = why
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut log, noise) = (why.stdin.take().unwrap(), vec![0xfe; 1 << 20]);
    for rank in 0..8192 {
        log.write_all(line(Kind::PeerStall, [rank, rank + 1], 1).as_bytes())
            .unwrap();
    }
    (0..96).for_each(|_| log.write_all(&noise).unwrap());
    drop(log);
    let text = String::from_utf8(why.wait_with_output().unwrap().stdout).unwrap();
    assert_has(&text, "8192 ranks wait for rank 8192 ");
    assert_has(&text, "Ranks that wait: 0-8191\n");
}

#[test]
fn text_from_a_log_stays_text() {
    let machine = Machine::bare();
    let stall = line(Kind::PeerStall, [0, 1], 1);
    machine.write(
        "log",
        format!("Stall on \x1b[2J: cut\n\x1b]0;a\x07\u{202e} {stall}"),
    );
    let screen = on_a_terminal(machine.multirail("why log"));
    for words in [
        r"it is on \u{1b}[2J.",
        r"From rank 0: \u{1b}]0;a\u{7}\u{202e}",
    ] {
        assert!(screen.contains(words), "{screen:?}");
    }
}

#[test]
fn a_nic_that_reaches_a_peer_again_is_not_blamed() {
    let machine = Machine::bare();
    for (up_at, blamed) in [(1, 1), (3, 0)] {
        let log = line(Kind::NicDown, [0, 1], 2) + &line(Kind::RailUp, [0, 1], up_at);
        let answer = answer(&machine, log);
        let rails_down = answer["jobs"][0]["rails_down"].as_array().unwrap();
        assert_eq!(rails_down.len(), blamed, "{answer}");
    }
}

#[test]
fn a_file_in_a_folder_that_is_no_log_gets_a_warning() {
    let machine = Machine::bare();
    machine.write("job/checkpoint.pt", b"PK\x03\x04");
    machine.write("job/log", line(Kind::PeerStall, [1, 2], 1));
    let (stdout, _) = run(&mut machine.multirail("why --json job"), 0);
    let answer: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(causes(&answer["jobs"][0]), json!([["rank", [2], [1]]]));
    assert_has(&answer["warnings"].to_string(), "job/checkpoint.pt");
}

#[test]
fn a_log_that_says_nothing_is_an_error_with_its_cause() {
    let machine = Machine::bare();
    machine.write("quiet", "loss 0.5\n");
    machine.write("log.gz", b"\x1f\x8b\x08");
    for (words, error) in [
        ("quiet", "It takes NCCL_DEBUG=WARN"),
        (
            "log.gz",
            "cannot read log.gz: it is not plain text. Try `zcat",
        ),
        ("absent", "cannot read absent: No such file"),
        ("--job 5 quiet", "no report of job 5"),
    ] {
        assert_has(
            &run(&mut machine.multirail(&format!("why {words}")), 1).1,
            error,
        );
    }
}
