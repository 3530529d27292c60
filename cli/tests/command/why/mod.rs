//! `multirail why`, on what the real plugin says in jobs that hang.

mod job;
mod logs;

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use self::job::{Job, if_a_rank};
use crate::machine::Machine;
use crate::process::{assert_has, run, skip};

fn ranks(processes: &Value) -> Value {
    let processes = processes.as_array().into_iter().flatten();
    processes.map(|it| it["rank"].clone()).collect()
}

/// The kind of each cause, its ranks, and those that wait for it.
fn causes(job: &Value) -> Value {
    let causes = job["causes"].as_array().into_iter().flatten();
    let summary = |it: &Value| json!([it["kind"], ranks(&it["processes"]), ranks(&it["waiting"])]);
    causes.map(summary).collect()
}

fn advice(job: &Value) -> &str {
    job["causes"][0]["advice"].as_str().unwrap_or_default()
}

fn can_name_hosts() -> bool {
    let unshare = std::process::Command::new("unshare")
        .args(["--uts", "true"])
        .output();
    let can = unshare.is_ok_and(|output| output.status.success());
    if !can {
        skip("a test of `why` between hosts, which needs root and `unshare`");
    }
    can
}

#[test]
fn a_stopped_rank_is_named_until_it_goes_on() {
    if_a_rank(|rank| rank.pass_round(Some(2)));
    let machine = Machine::installed();
    let job = Job::start(&machine, 4, 4);
    job.await_logs(&[0, 1, 2, 3], "connected");
    let is_rank_2 = |job: &Value| causes(job) == json!([["rank", [2], [0, 1, 3]]]);
    let late = job.answer_from_hosts(is_rank_2);
    assert_has(advice(&late), "It is running and waits for no peer");
    let (metrics, _) = run(
        &mut machine.multirail(&format!("metrics {}", job.pid(3))),
        0,
    );
    let labels = format!(r#"pid="{}",rank="3",job_id="{}""#, job.pid(3), job.id);
    assert_has(
        &metrics,
        &format!("multirail_stalled_connections{{{labels},device=\"0\"}} 1\n"),
    );

    job.signal(2, Signal::STOP);
    job.answer_from_hosts(|job| is_rank_2(job) && advice(job).starts_with("It is stopped"));
    job.answer_from_logs(is_rank_2);
    let (text, _) = run(&mut machine.multirail("why logs"), 0);
    assert_has(
        &text,
        &format!("3 ranks wait for rank 2 (process {} on ", job.pid(2)),
    );
    assert_has(&text, "Ranks that wait: 0-1, 3\n  From rank 3: Stall on ");
    let (here, _) = run(&mut machine.multirail(&format!("why --job {}", job.id)), 0);
    assert_has(&here, "3 ranks wait for rank 2 ");
    logs::assert_that_launchers_change_nothing(&machine, [0, 1, 2, 3].map(|it| job.log(it)));

    machine.write("go", "");
    job.signal(2, Signal::CONT);
    job.answer_from_logs(|job| job["causes"] == json!([]));
    job.answer_from_hosts(|job| job["causes"] == json!([]));
}

#[test]
fn a_cycle_is_given_in_order() {
    if_a_rank(|rank| rank.pass_round(None));
    let machine = Machine::installed();
    let job = Job::start(&machine, 3, 3);
    let is_cycle = |job: &Value| causes(job) == json!([["cycle", [0, 1, 2], []]]);
    for answer in [
        job.answer_from_logs(is_cycle),
        job.answer_from_hosts(is_cycle),
    ] {
        let steps = answer["causes"][0]["name"].as_str().unwrap().split(" -> ");
        let steps = Vec::from_iter(steps.map(|name| &name[..6]));
        assert_eq!(steps, ["rank 0", "rank 2", "rank 1", "rank 0"]);
    }
}

#[test]
fn a_rank_that_never_starts_is_missed() {
    if_a_rank(|rank| rank.connect(1, false).map(drop));
    let mut machine = Machine::installed();
    machine.set("NCCL_DEBUG", "INFO");
    let job = Job::start(&machine, 2, 3);
    let is_rank_2 = |job: &Value| job["absent_ranks"] == json!([2]);
    job.answer_from_logs(is_rank_2);
    job.answer_from_hosts(is_rank_2);
    let (text, _) = run(&mut machine.multirail("why logs"), 0);
    assert_has(&text, "Nothing is known of 1 rank: 2\n");
}

#[test]
fn a_rank_that_never_accepts_is_found_by_its_host() {
    if_a_rank(|rank| rank.connect(1, rank.number != 1).map(drop));
    if !can_name_hosts() {
        return;
    }
    let machine = Machine::installed();
    let job = Job::start(&machine, 2, 2);
    job.answer_from_logs(|job| job["causes"][0]["name"] == "a process on host-1");
    job.answer_from_hosts(|job| causes(job) == json!([["rank", [1], [0]]]));
}

#[test]
fn a_killed_rank_is_named() {
    if_a_rank(|rank| rank.stream_with_all());
    let machine = Machine::with_efa();
    let job = Job::start(&machine, 2, 2);
    job.await_logs(&[0, 1], "streaming");
    job.signal(1, Signal::KILL);
    job.await_logs(&[0], "[multirail lost ");
    job.answer_from_logs(|job| causes(job) == json!([["rank", [1], [0]]]));
}

/// Starts simulated p5s that all stream to each other, and then cuts rank 1's second NIC.
fn with_a_dead_nic<'a>(machine: &'a Machine, size: usize, how: &str) -> Job<'a> {
    let job = Job::start(machine, size, size);
    job.await_logs(&Vec::from_iter(0..size), "streaming");
    let folder = machine.simulator_folder();
    fs::write(folder.join("draft"), format!("1:0:requests:{how}")).unwrap();
    fs::rename(
        folder.join("draft"),
        folder.join(format!("cuts-{}", job.pid(1))),
    )
    .unwrap();
    job
}

fn is_that_nic(findings: &Value) -> bool {
    let nics = &findings[0]["nics"];
    findings[1].is_null()
        && nics[1].is_null()
        && nics[0]["host"] == "host-1"
        && nics[0]["rail"] == 1
}

#[test]
fn a_dead_nic_that_hangs_the_job_is_named() {
    if_a_rank(|rank| rank.stream_with_all());
    if !can_name_hosts() {
        return;
    }
    let mut machine = Machine::with_efa();
    // There a silent path looks like a paused peer.
    machine.set("EFA_SIM_FABRIC", "efa");
    let job = with_a_dead_nic(&machine, 3, "both:silent");
    let is_nic = |job: &Value| is_that_nic(&job["causes"]) && causes(job)[0][2] == json!([0, 1, 2]);
    job.answer_from_hosts(is_nic);
    job.answer_from_logs(is_nic);
}

#[test]
fn each_end_of_a_failover_says_whose_nic_is_down() {
    if_a_rank(|rank| rank.stream_with_all());
    if !can_name_hosts() {
        return;
    }
    let machine = Machine::with_efa();
    let job = with_a_dead_nic(&machine, 3, "both");
    job.await_logs(&[1], "Our NIC rdmap80s0, rail 1 of device 0, is at fault");
    job.await_logs(
        &[0, 2],
        "does not reach host-1. The peer's NIC or the path is at fault",
    );
    for (rank, whose) in [(0, "peer"), (1, "ours")] {
        let end = format!(r#"rail="1",nic="rdmap80s0",whose="{whose}"}} 1"#);
        job.wait_for(|| {
            let (text, _) = run(
                &mut machine.multirail(&format!("metrics {}", job.pid(rank))),
                0,
            );
            text.contains(&end).then_some(()).ok_or(text)
        });
    }
    let is_nic = |job: &Value| is_that_nic(&job["rails_down"]);
    for answer in [job.answer_from_logs(is_nic), job.answer_from_hosts(is_nic)] {
        assert_eq!(
            answer["rails_down"][0]["name"],
            "NIC rdmap80s0 (rail 1) on host-1"
        );
    }
}

#[test]
fn two_hosts_alone_cannot_tell_whose_nic_is_down() {
    if_a_rank(|rank| rank.stream_with_all());
    if !can_name_hosts() {
        return;
    }
    let machine = Machine::with_efa();
    let job = with_a_dead_nic(&machine, 2, "both");
    job.await_logs(
        &[0, 1],
        "Nothing here shows yet whether our NIC or the peer's",
    );
    let answer = job.answer_from_hosts(|job| job["rails_down"][0]["reports"][1].is_object());
    assert_eq!(answer["rails_down"][0]["kind"], "path");
}
