//! `multirail check`, with a process for each host.
//!
//! The tests give `--min-bandwidth`, far below a healthy rail's rate under any load, so that they do
//! not depend on timing. The comparison with the median has unit tests.

mod members;
mod namespaces;
mod p5s;

use std::io::{self, BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{self, Child, ChildStderr, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const WORKLOAD: &str = "--size 16K --time 1ms --min-bandwidth 0.0004";

/// A loopback address that no other test has, so that all can use the usual port.
fn own_address() -> Ipv4Addr {
    static TAKEN: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = process::id().to_be_bytes();
    Ipv4Addr::new(127, TAKEN.fetch_add(1, Ordering::Relaxed), high, low)
}

/// One host's `multirail check`, which is killed when dropped.
struct Host {
    process: Child,
    stderr: BufReader<ChildStderr>,
}

impl Host {
    fn start(command: &mut Command) -> Self {
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        Self { process, stderr }
    }

    #[track_caller]
    fn await_note(&mut self, expected: &str) {
        let mut lines = (&mut self.stderr).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains(expected)), "no {expected:?}");
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Its standard output and standard error.
    #[track_caller]
    fn ends_with(&mut self, status: i32) -> (String, String) {
        let stdout = io::read_to_string(self.process.stdout.take().unwrap()).unwrap();
        let stderr = io::read_to_string(&mut self.stderr).unwrap();
        let code = self.process.wait().unwrap().code();
        assert_eq!(code, Some(status), "{stdout}{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    fn report(&mut self, status: i32) -> Value {
        let (stdout, stderr) = self.ends_with(status);
        serde_json::from_str(&stdout).expect(&stderr)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// `RANK lost` for each host that is, and `RANK NIC STATUS` for each other host's rail that is not
/// good.
fn faults(report: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    for host in report["hosts"].as_array().unwrap() {
        let rank = &host["rank"];
        if host["lost"].is_string() {
            faults.push(format!("{rank} lost"));
            continue;
        }
        let rails = host["rails"].as_array().unwrap();
        assert!(!rails.is_empty(), "{host}");
        let bad = rails.iter().filter(|rail| rail["status"] != "ok");
        faults.extend(
            bad.map(|it| format!("{rank} {} {}", it["nic"], it["status"]).replace('"', "")),
        );
    }
    faults
}
