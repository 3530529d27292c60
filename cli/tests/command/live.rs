//! `top`, `metrics` and `trace`, beside processes that run, stop, crash, fork or lie.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use multirail_telemetry::{Publisher, RailMetrics, Report};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::machine::Machine;
use crate::process::{assert_has, on_a_terminal, run, skip, start_on_a_terminal};

/// A process that lasts until it is dropped.
struct Job(Child);

impl Job {
    /// Returns a benchmark over four rails once it has received something, with its metrics.
    fn start(machine: &Machine) -> (Self, String) {
        let mut bench = machine.multirail("bench --sizes 1M --time 1h");
        bench.env("OFI_NCCL_FORCE_NUM_RAILS", "4");
        let job = Self(
            bench
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let is_busy = |text: &str| {
            values(text, "receives_total")
                .iter()
                .any(|&count| count > 0.0)
        };
        let text = job.metrics_once(machine, is_busy);
        (job, text)
    }

    fn metrics_once(&self, machine: &Machine, wanted: impl Fn(&str) -> bool) -> String {
        let mut tries = (0..1200).map(|_| {
            thread::sleep(Duration::from_millis(100));
            let output = machine
                .multirail(&format!("metrics {}", self.0.id()))
                .output();
            String::from_utf8(output.unwrap().stdout).unwrap()
        });
        tries
            .find(|text| wanted(text))
            .expect("it never showed that")
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn values(text: &str, name: &str) -> Vec<f64> {
    let lines = text
        .lines()
        .filter(|line| line.starts_with(&format!("multirail_{name}{{")));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect()
}

fn assert_promtool_passes(arguments: [&str; 2], input: impl Into<Stdio>, files: &[&Path]) {
    let fetched = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.deps/promtool"));
    let program = if fetched.exists() {
        fetched
    } else {
        Path::new("promtool")
    };
    let mut promtool = Command::new(program);
    match promtool.args(arguments).args(files).stdin(input).output() {
        Ok(output) => assert!(output.status.success(), "{output:?}"),
        Err(error) => skip(&format!("promtool {}: {error}", arguments.join(" "))),
    }
}

fn assert_promtool_accepts(machine: &Machine, text: &str) {
    let page = fs::File::open(machine.write("metrics.prom", text)).unwrap();
    assert_promtool_passes(["check", "metrics"], page, &[]);
}

#[test]
fn the_alerts_fire_when_they_should_and_use_only_metrics_that_exist() {
    let cli = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (rules, cases) = (cli.join("../docs/alerts.yml"), cli.join("tests/alerts.yml"));
    assert_promtool_passes(["check", "rules"], Stdio::null(), &[&rules]);
    assert_promtool_passes(["test", "rules"], Stdio::null(), &[&cases]);

    // Another test holds this page to what `metrics` prints.
    let page = include_str!("../../../docs/monitoring.md");
    let rules = fs::read_to_string(rules).unwrap();
    let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    for name in words.filter(|word| word.starts_with("multirail_")) {
        assert_has(page, &format!("`{name}`"));
    }
}

#[test]
fn a_running_job_shows_in_all_three() {
    let machine = Machine::installed();
    let (job, metrics) = Job::start(&machine);
    let id = job.0.id();
    assert_promtool_accepts(&machine, &metrics);
    assert_has(
        &metrics,
        &format!("multirail_rail_up{{pid=\"{id}\",device=\"0\",rail=\"3\",nic=\"lo\"}} 1\n"),
    );
    assert!(
        values(&metrics, "rail_received_bytes_total")
            .iter()
            .sum::<f64>()
            >= 1_048_576.0
    );
    assert!(values(&metrics, "receive_latency_seconds_count")[0] > 0.0);
    assert!(values(&metrics, "mr_cache_misses_total")[0] > 0.0);

    let (top, _) = run(&mut machine.multirail("top --interval 0.1"), 0);
    let rows = top
        .lines()
        .filter(|line| line.trim_start().starts_with(&format!("{id} ")));
    assert_eq!(rows.count(), 1 + 4, "{top}");
    assert_has(&top, "FAILOVERS");

    let words = format!("top --json --interval 0.1 --count 2 {id}");
    let (pictures, _) = run(&mut machine.multirail(&words), 0);
    assert_eq!(pictures.lines().count(), 2, "{pictures}");
    let last: Value = serde_json::from_str(pictures.lines().last().unwrap()).unwrap();
    assert_eq!(last["processes"][0]["pid"], id);
    assert_eq!(
        last["processes"][0]["devices"][0]["rails"][3]["state"],
        "up"
    );

    let (trace, _) = run(&mut machine.multirail(&format!("trace {id}")), 0);
    let trace: Value = serde_json::from_str(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(
        events
            .iter()
            .any(|it| it["ph"] == "e" && it["name"] == "receive")
    );
}

#[test]
fn on_a_terminal_top_redraws_in_place_and_trace_refuses() {
    let machine = Machine::bare();
    let (top, screen) = start_on_a_terminal(machine.multirail("top --interval 10ms"));
    let _top = Job(top);
    let (mut screen, mut text) = (BufReader::new(screen), String::new());
    while text.matches("Every 10ms. Ctrl-C quits.").count() < 3 {
        assert_ne!(screen.read_line(&mut text).unwrap(), 0, "{text:?}");
    }
    let [clear, home] = ["\x1b[2J", "\x1b[1;1H"].map(|code| text.matches(code).count());
    assert_eq!((clear, home), (1, 3), "{text:?}");

    let refusal = on_a_terminal(machine.multirail("trace"));
    assert!(refusal.contains("add `> trace.json`"), "{refusal}");
}

#[test]
fn the_docs_list_every_metric_and_no_other() {
    let machine = Machine::installed();
    let (_job, metrics) = Job::start(&machine);
    let page = include_str!("../../../docs/monitoring.md");
    let quoted = page
        .split('`')
        .filter(|word| word.starts_with("multirail_") && !word.contains(' '));
    let mut documented: Vec<_> = quoted.collect();
    let types = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "));
    let mut printed: Vec<_> = types.filter_map(|line| line.split(' ').next()).collect();
    printed.extend(["multirail_path_down", "multirail_rail_fault"]);
    for names in [&mut documented, &mut printed] {
        names.sort_unstable();
        names.dedup();
    }
    assert_eq!(documented, printed);
}

#[test]
fn a_stopped_process_is_called_so_and_a_killed_one_leaves_nothing() {
    let machine = Machine::installed();
    let (job, _) = Job::start(&machine);
    let id = job.0.id();
    kill_process(Pid::from_child(&job.0), Signal::STOP).unwrap();
    job.metrics_once(&machine, |text| values(text, "report_age_seconds")[0] > 3.0);
    let (top, _) = run(
        &mut machine.multirail(&format!("top --interval 0.1 {id}")),
        0,
    );
    assert_has(&top, &format!("process {id} is stopped or stuck"));

    // As a forked child would, this keeps the file open.
    let descriptors = fs::read_dir(format!("/proc/{id}/fd"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let is_report = |path: &_| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("multirail-report"))
    };
    let file = fs::File::open(descriptors.into_iter().find(is_report).unwrap()).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let heir = Job(Command::new("sleep")
        .arg("1000")
        .stdin(file)
        .spawn()
        .unwrap());
    let assert_unknown = |id: u32| {
        for command in ["metrics", "top", "trace"] {
            let (_, stderr) = run(&mut machine.multirail(&format!("{command} {id}")), 1);
            assert_has(
                &stderr,
                &format!("process {id} has ended, is not running multirail"),
            );
        }
    };
    assert_unknown(heir.0.id());
    drop(job);
    [id, heir.0.id()].into_iter().for_each(assert_unknown);
}

#[test]
fn another_user_sees_nothing() {
    if !rustix::process::geteuid().is_root() {
        return skip("the test of another user's view, which needs root");
    }
    let machine = Machine::installed();
    let _job = Job::start(&machine);
    // The other user then needs no access to the folders above the program.
    let program = fs::File::open(machine.path("bin/multirail")).unwrap();
    let mut metrics = Command::new("/proc/self/fd/0");
    let (text, _) = run(
        metrics
            .arg("metrics")
            .stdin(program)
            .uid(54321)
            .current_dir("/"),
        0,
    );
    assert!(text.ends_with("\nmultirail_processes 0\n"), "{text}");
    assert_promtool_accepts(&machine, &text);
}

#[test]
fn names_stay_text_in_labels_and_on_the_terminal() {
    const NAME: &str = "a\"} 1\n\\\x1b[2J\u{202e}";
    let (mut report, mut rail) = (Report::default(), RailMetrics::default());
    (rail.peers_down, rail.hosts_down) = (1, vec![NAME.into()]);
    let metrics = &mut report.device(0, &[NAME.into()]).metrics;
    (metrics.peers, metrics.stalled, metrics.rails) = (2, 1, vec![rail]);
    let mut publisher = Publisher::new().unwrap();
    publisher.publish(&report).unwrap();

    let (machine, id) = (Machine::bare(), std::process::id());
    let (text, _) = run(&mut machine.multirail(&format!("metrics {id}")), 0);
    assert_has(&text, r#",peer="a\"} 1\\n\\\\u{1b}[2J\\u{202e}"} 1"#);
    assert_promtool_accepts(&machine, &text);
    let (top, _) = run(
        &mut machine.multirail(&format!("top --interval 0.1 {id}")),
        0,
    );
    assert_has(
        &top,
        r#"rail 0 is down to 1 of 2 peers, on a"} 1\n\\u{1b}[2J\u{202e}"#,
    );
    assert_has(&top, "1 stalled connection.");
    assert_has(&top, " partly\n");
    let words = format!("top --json --interval 0.1 {id}");
    let (text, _) = run(&mut machine.multirail(&words), 0);
    let picture: Value = serde_json::from_str(&text).unwrap();
    let rail = &picture["processes"][0]["devices"][0]["rails"][0];
    assert!(
        text.is_ascii() && rail["nic"] == NAME && rail["state"] == "partly",
        "{text}"
    );
}

/// Becomes a process with more reports than a user may have, if it is asked to.
fn exceed_the_quota_if_asked() {
    if env::var_os("HOARD").is_none() {
        return;
    }
    let mut report = Report::default();
    (0..256).for_each(|number| _ = report.device(number, &[]));
    let mut publishers = [(); 8].map(|()| Publisher::new().unwrap());
    for publisher in &mut publishers {
        publisher.publish(&report).unwrap();
    }
    eprintln!("ready");
    loop {
        thread::park();
    }
}

#[test]
fn a_user_with_too_many_reports_hides_only_their_own() {
    exceed_the_quota_if_asked();
    if !rustix::process::geteuid().is_root() {
        return skip("the test of another user's reports, which needs root");
    }
    let mut hoarder = Job(Command::new("/proc/self/exe")
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env("HOARD", "")
        .uid(54322)
        .current_dir("/")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap());
    let mut lines = BufReader::new(hoarder.0.stderr.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");

    let machine = Machine::installed();
    let (job, _) = Job::start(&machine);
    let (theirs, ours) = (hoarder.0.id(), job.0.id());
    let (text, stderr) = run(&mut machine.multirail("metrics"), 0);
    if fs::read_link(format!("/proc/{theirs}/fd/0")).is_err() {
        return skip("the test of another user's reports, which needs CAP_SYS_PTRACE");
    }
    assert_has(
        &stderr,
        &format!("process {theirs} cannot be read: its user has more than 2048"),
    );
    assert_has(&text, &format!("multirail_rail_up{{pid=\"{ours}\""));
}
