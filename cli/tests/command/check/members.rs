//! Who takes part: hosts that are absent, hang, die, or belong to another job. The rail is loopback.

use std::net::Ipv4Addr;
use std::process::Command;

use rustix::process::Signal;

use super::{Host, WORKLOAD, faults, own_address};
use crate::machine::Machine;
use crate::process::assert_has;

struct Job {
    machine: Machine,
    address: Ipv4Addr,
    size: usize,
}

impl Job {
    fn of(size: usize, mut machine: Machine) -> Self {
        machine.set("MULTIRAIL_CHECK_SECRET", "sesame");
        let address = own_address();
        Self {
            machine,
            address,
            size,
        }
    }

    /// As a pod of an indexed Kubernetes job.
    fn command(&self, rank: usize, flags: &str) -> Command {
        let hosts = vec![self.address.to_string(); self.size].join(",");
        let words = format!(
            "check {WORKLOAD} --bind {} --hosts {hosts} --name pod{rank} {flags}",
            self.address
        );
        let mut command = self.machine.multirail(&words);
        command.env("JOB_COMPLETION_INDEX", rank.to_string());
        command
    }

    fn start<const N: usize>(&self, ranks: [usize; N], flags: &str) -> [Host; N] {
        ranks.map(|rank| Host::start(&mut self.command(rank, flags)))
    }
}

#[test]
fn healthy_hosts_pass_and_keep_a_stranger_out() {
    let job = Job::of(2, Machine::installed());
    let [mut first] = job.start([0], "--wait 1h");
    let mut stranger = Host::start(job.command(1, "").env("MULTIRAIL_CHECK_SECRET", "barley"));
    assert_has(&stranger.ends_with(1).1, "it belongs to another job");

    let mut second = Host::start(
        job.command(1, "")
            .args(["--json"])
            .env("NCCL_HOSTID", "its own"),
    );
    let (stdout, stderr) = first.ends_with(0);
    assert_has(&stdout, "Measured 2 NICs, in host memory.");
    assert_has(&stdout, "All 2 hosts passed.");
    assert_has(&stderr, "0 of 2 NICs are good; measuring 1 pair");
    assert_eq!(second.ends_with(0), (String::new(), String::new()));
}

#[test]
fn a_rank_0_that_nobody_joins_blames_nobody() {
    let [mut first] = Job::of(3, Machine::installed()).start([0], "--wait 100ms");
    let (stdout, stderr) = first.ends_with(1);
    assert_eq!(stdout, "");
    assert_has(&stderr, "error: no other host joined on port 7472");
}

#[test]
fn a_host_that_is_absent_or_hangs_is_named_and_the_rest_are_measured() {
    let job = Job::of(4, Machine::installed());
    let [mut first, mut second, hanging] = job.start([0, 1, 3], "--json --wait 3s --timeout 6s");
    first.await_note("running doctor on 3 hosts");
    hanging.signal(Signal::STOP);
    let report = first.report(1);
    assert_eq!(faults(&report), ["2 lost", "3 lost"], "{report:#}");
    assert_eq!(report["hosts"][2]["lost"], "it did not join within 3s");
    assert_eq!(
        report["hosts"][3]["lost"],
        "it hangs, or its network is down"
    );
    second.ends_with(1);

    let mut woken = hanging;
    woken.signal(Signal::CONT);
    assert_eq!(woken.ends_with(1).0, "");
}

#[test]
fn rank_1_takes_over_if_rank_0_dies() {
    // As after `cargo install`, the runs use the helper's own plugin.
    let job = Job::of(3, Machine::bare());
    let [mut first, mut second, mut third] = job.start([0, 1, 2], "--json");
    first.await_note("running doctor");
    drop(first);
    let report = second.report(1);
    assert_eq!(faults(&report), ["0 lost"], "{report:#}");
    assert_eq!(third.ends_with(1).0, "");
}

#[test]
fn rank_1_takes_over_if_rank_0_is_absent_and_names_stay_text() {
    let job = Job::of(3, Machine::installed());
    let [mut second] = job.start([1], "--wait 3s");
    let _third = Host::start(job.command(2, "").env("NCCL_ALGO", "ring\x1b[2J"));
    let (stdout, _) = second.ends_with(1);
    assert_has(
        &stdout,
        &format!("LOST     {}: cannot reach its port 7472", job.address),
    );
    assert_has(
        &stdout,
        r#"DIFFERS  pod2: NCCL_ALGO is "ring\u{1b}[2J", but absent on 1 other host"#,
    );
    assert_has(&stdout, "Measured 2 NICs");
    assert!(!stdout.contains("sesame"));
}
