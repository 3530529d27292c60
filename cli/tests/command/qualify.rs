//! `multirail qualify` between two simulated hosts, which keep or break each assumption.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread::{self, JoinHandle};

use serde_json::{Value, json};

use crate::machine::Machine;
use crate::process::{Server, assert_has, run};

type Variables<'a> = &'a [(&'a str, &'a str)];

const P5EN: Variables<'_> = &[
    ("EFA_SIM_PROFILE", "p5en"),
    ("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge"),
];
const P4D: Variables<'_> = &[("EFA_SIM_PROFILE", "p4d")];
const HOPPER: Variables<'_> = &[("EFA_SIM_HIDE_GPU_WRITES", "false")];
const NOT_TESTABLE: &str = "not testable here";
/// What no experiment can reach, on any host.
const OUT_OF_REACH: [&str; 5] = [
    "dying-nic-message",
    "dying-nic-self-write",
    "leftover-completions",
    "tcp-ports",
    "trusted-peers",
];

struct Run {
    printed: String,
    report: Value,
}

/// The command on the simulated host with that `seed`.
fn host(machine: &Machine, seed: u8, words: &str, variables: Variables<'_>) -> Command {
    let mut command = machine.multirail(words);
    let folder = command
        .get_envs()
        .find(|it| it.0 == "EFA_SIM_DIR")
        .and_then(|it| it.1);
    let sysfs = Path::new(folder.unwrap()).join(format!("sys-{seed}"));
    command
        .env("MULTIRAIL_SYSFS", sysfs)
        .env("EFA_SIM_SEED", seed.to_string());
    command
        .env("EFA_SIM_COUNTERS", "true")
        .env("EFA_SIM_SILENCE_MS", "15");
    command.envs(variables.iter().copied());
    command
}

impl Run {
    #[track_caller]
    fn between(ours: Variables<'_>, theirs: Variables<'_>, flags: &str, status: i32) -> Self {
        let machine = Machine::with_efa();
        let server = Server::start(&mut host(&machine, 1, "qualify", theirs));
        let words = format!("qualify --connect {} {flags}", server.address);
        let output = host(&machine, 0, &words, ours).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{printed}");
        server.ends_with(0, "the other side has the results");
        Self {
            printed,
            report: report_of(&machine),
        }
    }

    #[track_caller]
    fn on(variables: Variables<'_>, flags: &str, status: i32) -> Self {
        Self::between(variables, variables, flags, status)
    }

    /// A busy machine can make one round miss its race, and the command then rightly says so.
    #[track_caller]
    fn until_races_are_met(variables: Variables<'_>, flags: &str) -> Self {
        let with = |rounds| Self::on(variables, &format!("{flags} --rounds {rounds}"), 0);
        let run = Some(with(1)).filter(|it| !it.printed.contains("met the race"));
        run.unwrap_or_else(|| with(30))
    }

    fn findings(&self) -> &[Value] {
        self.report["experiments"].as_array().unwrap()
    }

    fn finding(&self, name: &str) -> &Value {
        self.findings()
            .iter()
            .find(|it| it["name"] == name)
            .expect(name)
    }

    /// Checks the file and the terminal.
    #[track_caller]
    fn says(&self, name: &str, verdict: &str, evidence: &str) {
        let line = self
            .printed
            .lines()
            .find(|it| it.starts_with(&format!("{name} ")));
        assert_eq!(
            self.finding(name)["verdict"],
            verdict,
            "{name}: {}",
            self.printed
        );
        assert_has(line.expect(name), verdict);
        assert_has(line.unwrap(), evidence);
    }
}

fn report_of(machine: &Machine) -> Value {
    serde_json::from_slice(&fs::read(machine.path("multirail-qualify.json")).unwrap()).unwrap()
}

fn document(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)).unwrap()
}

/// The cells of the first table under `heading`.
fn table(document: &str, heading: &str) -> Vec<Vec<String>> {
    let lines = document.split_once(heading).expect(heading).1.lines();
    let rows = lines
        .skip_while(|it| !it.starts_with('|'))
        .take_while(|it| it.starts_with('|'));
    let cells = |row: &str| {
        row.trim_matches('|')
            .split('|')
            .map(|it| it.trim().into())
            .collect()
    };
    rows.skip(2).map(cells).collect()
}

fn quoted(cell: &str) -> Vec<String> {
    cell.split('`')
        .skip(1)
        .step_by(2)
        .map(String::from)
        .collect()
}

/// For each experiment, a test that it holds on a sound `host`, and one that it catches its flaw there.
macro_rules! experiments {
    ($($module:ident on $host:expr => $fault:literal,)*) => {
        const TESTED: &[&str] = &[$(stringify!($module),)*];
        $(mod $module {
            use super::*;

            #[test]
            fn holds() {
                assert_holds(&stringify!($module).replace('_', "-"), $host);
            }

            #[test]
            fn is_caught() {
                assert_caught(&stringify!($module).replace('_', "-"), $host, $fault);
            }
        })*
    };
}

fn assert_holds(name: &str, host: Variables<'_>) {
    Run::until_races_are_met(host, &format!("--only {name}")).says(name, "held", "");
}

fn assert_caught(name: &str, host: Variables<'_>, fault: &str) {
    let flawed = [host, &[("EFA_SIM_BREAK", name)]].concat();
    // That assumption is that the hosts are alike.
    let ours = if name == "emulated-read" {
        host
    } else {
        &flawed
    };
    let rounds = if name == "low-latency" { 1 } else { 20 };
    let run = Run::between(
        ours,
        &flawed,
        &format!("--only {name} --rounds {rounds}"),
        1,
    );
    run.says(name, "broken", fault);
    assert_has(
        &run.printed,
        run.finding(name)["if_broken"].as_str().unwrap(),
    );
}

experiments! {
    write_after_immediate on &[] => "immediate, in round",
    write_after_success on P5EN => "bytes landed after their write had succeeded",
    write_placed on &[] => "succeeded before its bytes were in place",
    write_order on P5EN => "landed before its start",
    emulated_write on P4D => "succeeded before the provider had placed it",
    emulated_read on P4D => "the peer's does not",
    self_write on &[] => "succeeded without its bytes",
    close_under_write on &[] => "bytes landed after the close",
    deregister_under_write on &[] => "bytes landed after the close",
    cancel_write on &[] => "bytes that were stored after the close",
    cancel_read on &[] => "bytes landed after the close",
    cancel_self_write on &[] => "bytes landed after the close",
    cancel_completions on &[] => "came after the queue was emptied",
    reused_queue_pair on &[] => "took a write that was meant for a closed one",
    address_handle on &[] => "provider error 14",
    empty_address_vector on &[("EFA_SIM_RELEASE", "2.1")] => "provider error 14",
    missing_queue_pair on &[] => "0xffff succeeded",
    late_receiver on &[] => "failed because its receive was late",
    // The simulated delay outweighs the machine's own.
    low_latency on &[("EFA_SIM_DELAY_US", "80000"), ("EFA_SIM_MBPS", "200")] => "in the default class",
    teardown on &[] => "raised an error counter",
    buffer_ids on &[] => "gave a buffer id twice",
    flush_by_read on &[] => "stale bytes after the read",
    flush_by_peer_read on &[] => "stale bytes after the read",
    gdrcopy_order on HOPPER => "saw a signal before its data",
    host_window on &[] => "may not store",
}

#[test]
fn a_race_that_was_not_met_is_not_held() {
    // This GPU is never stale, and a p5 places no write twice.
    let names = ["flush-by-read", "flush-by-peer-read", "write-after-success"];
    let flags = format!("--only {} --rounds 1", names.join(","));
    let run = Run::on(HOPPER, &flags, 0);
    for name in names {
        run.says(name, NOT_TESTABLE, "no round of 1 met the race");
    }
}

#[test]
fn a_nic_without_writes_is_flushed_after_its_reads() {
    assert_holds("flush-by-read", P4D);
    assert_caught("flush-by-read", P4D, "stale bytes after the read");
}

#[test]
fn rails_that_cannot_fence_are_closed_whole() {
    let names = ["close-under-write", "cancel-read", "reused-queue-pair"];
    for host in [("EFA_SIM_RELEASE", "2.1"), ("EFA_SIM_FABRIC", "efa")] {
        let run = Run::until_races_are_met(&[host], &format!("--only {}", names.join(",")));
        names
            .into_iter()
            .for_each(|name| run.says(name, "held", ""));
    }
}

#[test]
fn counters_are_noted_before_and_after_on_both_hosts() {
    let run = Run::on(&[], "--only deregister-under-write --rounds 1", 0);
    let errors = |counters: &Value| [0, 1].map(|side| counters[side]["rdma_write_wr_err"].as_u64());
    assert_eq!(errors(&run.report["counters_before"]), [Some(0), Some(0)]);
    let [ours, theirs] = errors(&run.report["counters_after"]);
    assert!(ours == Some(0) && theirs > Some(0), "{}", run.printed);
    assert_eq!(
        errors(&run.findings()[0]["counters_raised"]),
        [None, theirs]
    );
    assert_has(
        &run.printed,
        &format!("rdma_write_wr_err rose by {} at the peer", theirs.unwrap()),
    );
    assert_has(&run.printed, "This was the simulator");
    assert_eq!(run.report["hosts"][1]["variables"]["EFA_SIM_SEED"], "1");
}

#[test]
fn what_a_host_lacks_is_not_testable_and_the_documents_list_every_experiment() {
    let lacking = [
        P4D,
        &[("EFA_SIM_GPU", "none"), ("EFA_SIM_COUNTERS", "false")],
    ]
    .concat();
    let run = Run::until_races_are_met(&lacking, "");
    let text = |finding: &Value, field: &str| finding[field].as_str().unwrap().to_owned();
    let held = run
        .findings()
        .iter()
        .filter(|it| it["verdict"] != NOT_TESTABLE);
    let held: Vec<_> = held.map(|it| text(it, "name")).collect();
    assert_eq!(
        held,
        ["emulated-write", "emulated-read", "cancel-read"],
        "{}",
        run.printed
    );
    run.says("close-under-write", NOT_TESTABLE, "no RDMA write");
    run.says("flush-by-read", NOT_TESTABLE, "reaches no GPU");
    run.says("teardown", NOT_TESTABLE, "does not show its NIC's counters");

    let names: BTreeSet<_> = run.findings().iter().map(|it| text(it, "name")).collect();
    let tested = TESTED.iter().chain(&OUT_OF_REACH);
    assert_eq!(
        tested
            .map(|it| it.replace('_', "-"))
            .collect::<BTreeSet<_>>(),
        names
    );

    let manual = document("docs/qualify.md");
    let rows = |heading| {
        table(&manual, heading)
            .into_iter()
            .map(|row| (quoted(&row[0]).remove(0), row))
    };
    let (assumed, others) = (rows("## The assumptions"), rows("## Other experiments"));
    let mut in_safety = BTreeSet::new();
    for row in table(&document("SAFETY.md"), "## What is assumed of the hardware") {
        assert!(!quoted(&row[2]).is_empty(), "no experiment for: {}", row[0]);
        in_safety.extend(quoted(&row[2]));
    }
    let mut described: Vec<_> = assumed.collect();
    assert_eq!(
        described
            .iter()
            .map(|it| it.0.clone())
            .collect::<BTreeSet<_>>(),
        in_safety
    );
    described.extend(others);
    assert_eq!(
        described
            .iter()
            .map(|it| it.0.clone())
            .collect::<BTreeSet<_>>(),
        names
    );

    let settings = document("docs/configuration.md");
    for (name, row) in described {
        let advice = text(run.finding(&name), "if_broken");
        assert_eq!(row[2].replace('`', ""), advice, "{name}");
        let switches = advice
            .split(' ')
            .filter_map(|word| Some(word.split_once('=')?.0));
        for switch in switches.filter(|it| !it.starts_with("NCCL_")) {
            assert_has(&settings, &format!("\n| `{switch}` |"));
        }
    }
}

#[test]
fn a_dead_path_fails_the_run_and_breaks_no_assumption() {
    let run = Run::on(
        &[("EFA_SIM_CUT", "0:0:requests:both")],
        "--only write-placed,close-under-write",
        1,
    );
    run.says("write-placed", NOT_TESTABLE, "the experiment failed");
    assert_has(
        &run.printed,
        "2 of the experiments could not be carried out",
    );
}

#[test]
fn a_call_that_never_returns_is_named_in_the_file() {
    // This release's close waits for its writes, and the link needs minutes for them.
    let slow = [
        ("EFA_SIM_RELEASE", "1.22"),
        ("EFA_SIM_MBPS", "20"),
        ("EFA_SIM_SILENCE_MS", "1000"),
    ];
    let machine = Machine::with_efa();
    let server = Server::start(&mut host(&machine, 1, "qualify", &slow));
    let words = format!(
        "qualify --connect {} --timeout 1s --only cancel-self-write",
        server.address
    );
    let (_, stderr) = run(&mut host(&machine, 0, &words, &slow), 1);
    assert_has(
        &stderr,
        "the run ended in cancel-self-write: a call never returned",
    );
    assert_eq!(report_of(&machine)["unfinished"], "cancel-self-write");
    server.ends_with(1, "lost the peer");
}

#[test]
fn bad_input_is_named() {
    let machine = Machine::with_efa();
    let fails = |machine: &Machine, words: &str, status, expected| {
        assert_has(&run(&mut machine.multirail(words), status).1, expected);
    };
    fails(&machine, "qualify", 2, "--listen");
    let connect = "qualify --connect 127.0.0.1:0";
    fails(
        &machine,
        &format!("{connect} --only order"),
        1,
        "no experiment is named \"order\"",
    );
    fails(
        &machine,
        &format!("{connect} -o absent/file"),
        1,
        "cannot write absent/file",
    );
    fails(&Machine::bare(), connect, 1, "only EFA can be qualified");
}

#[test]
fn a_peer_that_falls_silent_is_given_up() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let words = format!(
        "qualify --timeout 200ms --connect {}",
        listener.local_addr().unwrap()
    );
    let peer = thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        socket
            .write_all(b"\"multirail qualify protocol 1\"\n")
            .unwrap();
        socket
    });
    assert_has(
        &run(&mut Machine::with_efa().multirail(&words), 1).1,
        "silent for 200ms",
    );
    drop(peer.join());
}

#[test]
fn the_listener_outlasts_a_stranger_and_bounds_what_a_leader_asks() {
    let machine = Machine::with_efa();
    let server = Server::start(&mut machine.multirail("qualify"));
    drop(TcpStream::connect(&server.address).unwrap());
    let mut stranger = TcpStream::connect(&server.address).unwrap();
    stranger.write_all(b"multirail bench protocol 2\n").unwrap();

    // A relay lets a real leader open a port, and then takes its place.
    let (address, relay) = relay(&server, |line| line.contains("Post"));
    let words = format!("qualify --connect {address} --only late-receiver");
    run(&mut host(&machine, 1, &words, &[]), 1);
    let (mut socket, requests) = relay.join().unwrap();
    let open: Value = serde_json::from_str(requests.last().unwrap()).unwrap();
    let mut replies = BufReader::new(socket.try_clone().unwrap()).lines();
    let mut ask = |request: &Value| {
        socket.write_all(format!("{request}\n").as_bytes()).unwrap();
        replies.next().unwrap().unwrap()
    };
    for (request, refusal) in [
        (json!({"Aim": open["Open"]}), "too many addresses"),
        (json!({"Post": ["Receive", 255]}), "too many operations"),
    ] {
        assert!((0..20).any(|_| ask(&request).contains(refusal)));
    }
    ask(&json!("Goodbye"));
    server.ends_with(0, "the peer is not multirail qualify");
}

/// Passes a leader's lines to `server` and the replies back, and drops the leader at the line that `ends`
/// it. The thread returns the connection to `server`, and the lines that it passed there.
fn relay(
    server: &Server,
    ends: impl Fn(&str) -> bool + Send + 'static,
) -> (SocketAddr, JoinHandle<(TcpStream, Vec<String>)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let follower = TcpStream::connect(&server.address).unwrap();
    let thread = thread::spawn(move || {
        let (leader, mut passed) = (listener.accept().unwrap().0, Vec::new());
        let mut replies = BufReader::new(&follower).lines().map(Result::unwrap);
        let pass = |mut to: &TcpStream, line: &str| to.write_all(format!("{line}\n").as_bytes());
        let requests = BufReader::new(&leader).lines().map(Result::unwrap);
        for request in requests.take_while(|it| !ends(it)) {
            pass(&follower, &request).unwrap();
            pass(&leader, &replies.next().unwrap()).unwrap();
            passed.push(request);
        }
        drop(replies);
        (follower, passed)
    });
    (address, thread)
}

#[test]
fn a_fault_is_reported_though_the_peer_is_then_lost() {
    let machine = Machine::with_efa();
    let flawed = [("EFA_SIM_BREAK", "self-write")];
    let server = Server::start(&mut host(&machine, 1, "qualify", &flawed));
    let (address, _relay) = relay(&server, |line| line.contains("Close"));
    let words = format!("qualify --connect {address} --only self-write");
    let (stdout, stderr) = run(&mut host(&machine, 0, &words, &flawed), 1);
    assert_has(&stdout, "0 held, 1 broken");
    assert_has(&stderr, "lost the peer");
    assert_eq!(report_of(&machine)["experiments"][0]["verdict"], "broken");
}

#[test]
fn a_run_that_meets_no_peer_keeps_the_last_results() {
    let machine = Machine::with_efa();
    fs::write(machine.path("multirail-qualify.json"), "[1]").unwrap();
    let words = "qualify --connect 127.0.0.1:0 --timeout 1ms";
    assert_has(&run(&mut machine.multirail(words), 1).1, "cannot connect");
    assert_eq!(report_of(&machine), json!([1]));
}

#[test]
fn the_secret_of_check_leaves_neither_host() {
    let run = Run::on(
        &[("MULTIRAIL_CHECK_SECRET", "sesame")],
        "--only tcp-ports",
        0,
    );
    assert_has(&run.report.to_string(), "MULTIRAIL_SYSFS");
    assert!(!run.report.to_string().contains("sesame"));
}

#[test]
fn a_path_that_dies_is_not_blamed_on_a_late_receiver() {
    let dying = [("EFA_SIM_CUT", "0:8:requests:in")];
    let run = Run::between(&dying, &[], "--only late-receiver", 1);
    run.says("late-receiver", NOT_TESTABLE, "the peer's operation failed");
}

#[test]
fn a_self_write_that_fails_shows_the_providers_error() {
    let dead = [("EFA_SIM_CUT", "0:0:requests:both:self")];
    let run = Run::on(&dead, "--only self-write", 1);
    run.says("self-write", "broken", "provider error");
}
