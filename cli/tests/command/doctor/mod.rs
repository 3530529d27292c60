//! `multirail doctor`. Each test breaks one thing on a healthy machine.

mod causes;
mod host;
mod interfaces;
mod libraries;
mod one_sided;
mod tuning;
mod variables;

use std::process::Command;

use serde_json::Value;

use crate::machine::Machine;
use crate::process::{assert_has, run};

const NCCL: &str = "lib/multirail/libnccl.so.2";

/// A library with the constants by which doctor knows NCCL.
fn add_nccl(machine: &Machine, name: &str, release: &str, abis: impl IntoIterator<Item = u8>) {
    let symbols: String = abis
        .into_iter()
        .map(|abi| format!(", \"ncclNetPlugin_v{abi}\""))
        .collect();
    let gin = if release >= "2.28.7" {
        "NCCL_GIN_TYPE"
    } else {
        ""
    };
    let source = format!(
        "const char *texts[] = {{\"NCCL version %s\", \"NCCL version {release}+cuda12.9\", \"{gin}\"{symbols}}};"
    );
    machine.compile(name, &source, &[]);
}

fn limit_locked_memory(machine: &Machine, limit: &str) {
    machine.write(
        "proc/self/limits",
        format!("Max locked memory    {limit}    {limit}    bytes\n"),
    );
}

fn healthy() -> Machine {
    let mut machine = Machine::with_efa();
    add_nccl(&machine, NCCL, "2.27.5", 6..=10);
    limit_locked_memory(&machine, "unlimited");
    machine.set("NCCL_NET", "Libfabric");
    machine
}

struct Diagnosis(Vec<Value>);

impl Diagnosis {
    fn of(machine: &Machine) -> Self {
        Self::by(&mut machine.multirail("doctor --json --timeout 3min"))
    }

    /// Also checks what holds for every report.
    fn by(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let report: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let lines = report["checks"].as_array().unwrap().clone();
        let failed = lines.iter().any(|line| line["status"] == "failed");
        assert_eq!(
            (&report["ok"], output.status.code()),
            (&Value::Bool(!failed), Some(failed.into()))
        );
        for line in &lines {
            let needs_fix = line["status"] == "failed" || line["status"] == "warning";
            assert_eq!(line["fix"].is_string(), needs_fix, "{line}");
        }
        Self(lines)
    }

    /// Asserts that a line has this `check status`, and `words` in its message or fix.
    #[track_caller]
    fn has(&self, heading: &str, words: &str) -> &Self {
        let lines: Vec<_> = self
            .0
            .iter()
            .map(|line| {
                ["check", "status", "message", "fix"]
                    .map(|field| line[field].as_str().unwrap_or(""))
                    .join(" ")
            })
            .collect();
        let found = lines
            .iter()
            .any(|line| line.starts_with(heading) && line.contains(words));
        assert!(found, "no {heading} with {words:?} in {lines:#?}");
        self
    }

    /// Asserts that no fix has any of these `words`.
    #[track_caller]
    fn advises_none_of(&self, words: &[&str]) -> &Self {
        for fix in self.0.iter().filter_map(|line| line["fix"].as_str()) {
            assert!(!words.iter().any(|it| fix.contains(it)), "{:#?}", self.0);
        }
        self
    }

    fn libfabric_release(&self) -> (u16, u16) {
        let mut messages = self.0.iter().filter_map(|line| line["message"].as_str());
        let (_, rest) = messages
            .find_map(|it| it.split_once(" is libfabric "))
            .unwrap();
        let mut numbers = rest.split(['.', ';']).map(|it| it.parse().unwrap());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }

    /// Asserts that this many lines are warnings or failures.
    #[track_caller]
    fn complaints(&self, count: usize) -> &Self {
        let complaints: Vec<_> = self
            .0
            .iter()
            .filter(|line| line["fix"].is_string())
            .collect();
        assert_eq!(complaints.len(), count, "{complaints:#?}");
        self
    }
}

#[test]
fn it_needs_no_room_for_files() {
    let machine = Machine::installed();
    let failed_under = |limit| {
        let script = format!("ulimit -f {limit}; exec multirail doctor --json --timeout 3min");
        let Diagnosis(lines) = Diagnosis::by(machine.command("/bin/sh").args(["-c", &script]));
        let failures = lines.iter().filter(|line| line["status"] == "failed");
        Vec::from_iter(failures.map(|line| line["check"].clone()))
    };
    assert_eq!(failed_under("0"), failed_under("$(ulimit -f)"));
}

#[test]
fn a_healthy_host_passes_every_check() {
    Diagnosis::of(&healthy())
        .complaints(0)
        .has("plugin ok", "lib/multirail/libnccl-net.so is multirail")
        .has("nccl ok", "would call the plugin through ABI v10")
        .has("libfabric ok", "providers on offer: efa")
        .has("efa ok", "efa-direct, with the RDMA protocol")
        .has("nics skipped", "found 4 EFA NICs")
        .has("device-files ok", "opened 4")
        .has("locked-memory ok", "unlimited")
        .has("gpudirect ok", "on, with dmabuf")
        .has("one-sided ok", "through GDRCopy")
        .has("variables ok", "none conflicts")
        .has("rails ok", "4 NICs, in 1 device");
}

#[test]
fn a_host_without_efa_is_only_warned() {
    let mut machine = Machine::installed();
    add_nccl(&machine, NCCL, "2.27.5", 6..=10);
    limit_locked_memory(&machine, "65536");
    Diagnosis::of(machine.set("NCCL_NET", "libfabric"))
        .complaints(1)
        .has("efa warning", "no EFA, so traffic would go over tcp")
        .has("locked-memory skipped", "64 KiB")
        .has("one-sided ok", "in host memory")
        .has("rails ok", "1 NIC");
}

#[test]
fn people_get_a_line_per_check_and_outside_text_stays_text() {
    let mut machine = healthy();
    machine.set("NCCL_NET_PLUGIN", "\x1b[2J\nok");
    let (stdout, stderr) = run(&mut machine.multirail("doctor"), 1);
    assert_has(&stdout, r"finds no \u{1b}[2J\nok or ");
    let starts: Vec<_> = stdout
        .lines()
        .map(|line| line.split_whitespace().next().unwrap_or(""))
        .collect();
    assert_eq!(starts[..4], ["FAIL", "Fix:", "skip", "ok"]);
    assert!(stdout.ends_with("\n\n1 failure, 0 warnings.\n"), "{stdout}");
    assert_eq!(stderr, "");
}
