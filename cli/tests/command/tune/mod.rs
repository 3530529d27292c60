//! `multirail tune`, on made-up logs in the forms that nccl-tests' releases print.

mod commands;
mod explain;
mod logs;

use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use multirail::tuning::Table;
use serde_json::{Value, json};

use crate::machine::Machine;
use crate::process::{assert_has, on_a_terminal, run};

const SIZES: [u64; 3] = [1024, 4096, 16384];
const DEFAULT_US: [f64; 3] = [100.0, 200.0, 400.0];
/// Faster than the default at the first two sizes.
const TREE_US: [f64; 3] = [50.0, 150.0, 500.0];
const TREE_ROW: &str = "allreduce,1024,8192,tree,simple,-1,2,4,-1,-1";
/// The second host is named as Docker names them, so its name can pass for a number.
const HOSTS: [&str; 4] = ["ip-10-0-0-1", "ip-10-0-0-1", "5e17c0ffee42", "5e17c0ffee42"];

/// One run on two hosts with two ranks each.
#[derive(Clone, Copy)]
struct Run {
    pid: u32,
    times_us: [f64; 3],
    /// What the check of the last size gives.
    last_wrong: u32,
}

impl Run {
    /// Three runs that are 0.5% apart.
    fn repeats(times_us: [f64; 3]) -> [Self; 3] {
        [0, 1, 2].map(|repeat| Self {
            pid: 100 + repeat,
            times_us: times_us.map(|time| time * (0.995 + 0.005 * f64::from(repeat))),
            last_wrong: 0,
        })
    }

    fn rows(self) -> impl Iterator<Item = (u64, f64, u32)> {
        (0..3).map(move |at| (SIZES[at], self.times_us[at], [0, 0, self.last_wrong][at]))
    }

    /// As from release 2.13. Each `|` is where a row's printing pauses for a measurement.
    fn with_pauses(self) -> String {
        let mut text = "# nThread 1 nGpus 1 minBytes 1024 maxBytes 16384 step: 4(factor) warmup iters: 5 iters: 20 agg iters: 1 validation: 1 graph: 0\n#\n# Using devices\n".to_owned();
        for (rank, host) in HOSTS.iter().enumerate() {
            let pid = self.pid;
            _ = writeln!(
                text,
                "#  Rank {rank:2} Group  0 Pid {pid:6} on {host} device  0 [0000:53:00] NVIDIA H200"
            );
        }
        text += "#\n#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong\n";
        for (size, time, wrong) in self.rows() {
            let (count, figures) = (size / 4, format!("  {time:7.2}    0.01    0.02"));
            _ = writeln!(
                text,
                "{size:12}  {count:12}     float     sum      -1|{figures}      0|{figures}  {wrong:5}|"
            );
        }
        let verdict = if self.last_wrong == 0 {
            "0 OK"
        } else {
            "1 FAILED"
        };
        text + &format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : 0.02 \n#\n")
    }

    fn text(self) -> String {
        self.with_pauses().replace('|', "")
    }

    /// As from release 2.0 to 2.12, with a rounding error in place of a count.
    fn old_text(self) -> String {
        (self
            .text()
            .replace(" Group  0", "")
            .replace(" agg iters: 1", ""))
        .replace("    root", "")
        .replace("#wrong", "error")
        .replace("sum      -1", "sum")
        .replace("0.02      0", "0.02  2e-07")
    }

    /// As from release 1.0, in milliseconds.
    fn oldest_text(self) -> String {
        let mut text = "nThread 1 nGpus 1 minBytes 1024 maxBytes 16384 step: 4(factor) warmup iters: 5 iters: 20 validation: 1 \n".to_owned();
        for (rank, host) in HOSTS.iter().enumerate() {
            _ = writeln!(
                text,
                "#   Rank {rank:2} on {host} device  0 [0x53] Tesla V100"
            );
        }
        text += "#      bytes             N    type      op     time  algbw  busbw      res     time  algbw  busbw      res\n";
        for (size, time, _) in self.rows() {
            let figures = format!("  {:7.3}   0.01   0.02    1e-07", time / 1e3);
            _ = writeln!(
                text,
                "{size:12}  {:12}   float     sum{figures}{figures}",
                size / 4
            );
        }
        text + " Out of bounds values : 0 OK\n"
    }

    /// With two GPUs for each process.
    fn json(self, env: &[&str]) -> String {
        let results = self.rows().map(|(size, time, wrong)| {
            let figures = |wrong| format!(r#"{{"time":{time:.6},"bus_bw":0.02,"nwrong":{wrong}.000000}}"#);
            let (first, second) = (figures(0), figures(wrong));
            format!(r#"{{"size":{size},"type":"float","redop":"sum","out_of_place":{first},"in_place":{second},"experiment_name":""}}"#)
        });
        let results = Vec::from_iter(results).join(",");
        let devices = [0, 2].map(
            |rank| json!({"rank": rank, "group": 0, "pid": self.pid, "hostname": HOSTS[rank]}),
        );
        let config =
            json!({"nthreads": 1, "ngpus": 2, "aggregated_iterations": 1, "devices": devices});
        format!(
            r#"{{"version":3,"args":["\/opt\/all_reduce_perf"],"env":{env:?},"config":{config},"results":[{results}],"errors":[""]}}"#
        )
    }
}

fn nccl_line(message: &str) -> String {
    format!("{}:7:9 [0] NCCL INFO {message}\n", HOSTS[2])
}

/// Puts a line where NCCL's own come: after the list of ranks.
fn with_line(text: &str, line: &str) -> String {
    text.replace("#\n#       size", &format!("{line}#\n#       size"))
}

fn write_runs(machine: &Machine, name: &str, runs: [Run; 3], form: impl Fn(Run) -> String) {
    for (number, run) in runs.into_iter().enumerate() {
        machine.write(&format!("logs/{name}-{number}.log"), form(run));
    }
}

/// A host with the logs of the default's runs and of the tree's.
fn measured(form: impl Fn(Run) -> String) -> Machine {
    let machine = Machine::bare();
    write_runs(
        &machine,
        "allreduce-default",
        Run::repeats(DEFAULT_US),
        &form,
    );
    write_runs(
        &machine,
        "allreduce-tree-simple",
        Run::repeats(TREE_US),
        &form,
    );
    machine
}

/// Standard output and standard error, with one space between columns.
fn tune(machine: &Machine, words: &str, status: i32) -> String {
    let (stdout, stderr) = run(&mut machine.multirail(&format!("tune {words}")), status);
    let lines = stdout.lines().chain(stderr.lines());
    lines
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n")
        .collect()
}

/// The written table, as the plugin reads it.
fn rows(machine: &Machine) -> Vec<String> {
    let table = Table::read(&machine.path("tuning.csv")).unwrap();
    table.rows().map(|(_, row)| row.to_string()).collect()
}

fn write_program(machine: &Machine, name: &str, script: &str) {
    let path = machine.write(name, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}
