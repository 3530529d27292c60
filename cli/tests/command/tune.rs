//! `multirail tune`, on made-up logs in the forms that nccl-tests' releases print.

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

#[test]
fn pasted_commands_lead_to_a_table_whatever_the_folders_are_called() {
    let mut machine = Machine::bare();
    let path = format!("{}:/usr/bin:/bin", machine.path("bin").display());
    machine
        .set("PATH", path)
        .set("MULTIRAIL_TUNING", "/dev/null");
    let (tests, logs) = ("it's $(touch run) `touch run`", "-my \"logs\"; touch run");
    for (name, times) in [
        ("--", DEFAULT_US),
        ("none-tree-simple", TREE_US),
        ("none-ring-simple", DEFAULT_US),
    ] {
        machine.write(&format!("model/{name}"), Run::repeats(times)[1].text());
    }
    // Like a real launcher, it reads its standard input. There is no model of NVLS, so that fails.
    write_program(
        &machine,
        "bin/launch",
        r#"[ "$1" = 'a $HOME *' ] && shift && cat && exec "$@""#,
    );
    write_program(
        &machine,
        &format!("{tests}/all_reduce_perf"),
        r#"sed "s/Pid *101/Pid $$/" "model/$MULTIRAIL_TUNING$NCCL_TUNER_PLUGIN-$NCCL_ALGO-$NCCL_PROTO""#,
    );
    let mut commands = machine.multirail("tune --commands --nodes 2 --ranks-per-node 2");
    commands.args(["--launcher", "launch 'a $HOME *'", "--tests", tests]);
    let (script, _) = run(commands.arg(format!("--log-folder={logs}")), 0);
    let script = File::open(machine.write("script", script + "echo pasted\n")).unwrap();
    let (progress, _) = run(machine.command("/bin/bash").stdin(script), 0);
    assert!(
        progress.ends_with("nvls_tree-simple-3.log\n  failed\npasted\n"),
        "{progress}"
    );
    assert!(!machine.path("run").exists());

    let (_, stderr) = run(machine.multirail("tune --").arg(logs), 0);
    assert_has(
        &stderr,
        "nvls_tree-simple-1.log, and 2 like it: no run of nccl-tests begins in it",
    );
    assert_eq!(rows(&machine), [TREE_ROW]);
}

#[test]
fn only_what_the_job_could_run_safely_is_measured() {
    let cells = |machine: &Machine, flags: &str| {
        let output = tune(machine, &format!("--commands {flags}"), 0);
        let names = output
            .lines()
            .filter_map(|line| line.strip_prefix("tune_run ")?.split(' ').next());
        Vec::from_iter(names.filter_map(|name| name.splitn(3, '-').nth(2))).join(" ")
    };
    let unordered = Machine::bare();
    for (flags, expected) in [
        (
            "--nodes 4",
            "default tree-simple ring-simple nvls_tree-simple",
        ),
        (
            "--nodes 4 --ranks-per-node 1 --collectives all_gather",
            "default ring-simple pat-simple",
        ),
        (
            "--nodes 1 --collectives ReduceScatter",
            "default ring-ll ring-ll128 ring-simple nvls-simple",
        ),
        (
            "--nodes 4 --collectives broadcast --protocols LL128,simple",
            "default ring-ll128 ring-simple",
        ),
    ] {
        assert_eq!(cells(&unordered, flags), expected, "{flags}");
    }
    assert_has(
        &tune(&unordered, "--commands --nodes 4", 0),
        "LL and LL128 are left out, since this host's NICs lack",
    );

    let mut ordered = Machine::with_efa();
    ordered.set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge");
    assert_eq!(
        cells(&ordered, "--nodes 4 --collectives allgather"),
        "default ring-ll ring-ll128 ring-simple"
    );
    ordered.set("NCCL_ALGO", "ring");
    assert_has(
        &tune(&ordered, "--commands --nodes 4", 0),
        "warning: NCCL_ALGO is set",
    );
}

#[test]
fn bad_flags_are_refused_with_their_cause() {
    let machine = Machine::bare();
    for (words, status, expected) in [
        ("", 2, "<LOGS>"),
        ("--commands", 2, "--nodes"),
        ("logs --nodes 2", 2, "cannot be used with"),
        ("--commands --nodes 2 --repeats 2", 2, "3..=100"),
        (
            "--commands --nodes 1 --ranks-per-node 1",
            1,
            "a single rank",
        ),
        (
            "--commands --nodes 2 --min-bytes 0",
            1,
            "--min-bytes must be",
        ),
        (
            "--commands --nodes 2 --collectives alltoall",
            1,
            "expected one of broadcast,",
        ),
        (
            "--commands --nodes 2 --collectives reduce",
            1,
            "nothing to measure",
        ),
        ("--commands --nodes 2 --launcher 'mpirun", 1, "not closed"),
        ("--commands --nodes 2 --tests a=b", 1, "env would take it"),
        (
            "--commands --nodes 2 --log-folder \x1b[2J",
            1,
            "has a control character",
        ),
        ("absent", 1, "absent: No such file"),
        ("/dev/zero", 1, "larger than the limit of 256 MiB"),
    ] {
        assert_has(&tune(&machine, words, status), expected);
    }
}

#[test]
fn every_form_of_output_gives_the_same_table() {
    fn prefixed(prefix: &str, text: &str) -> String {
        text.lines()
            .map(|line| format!("{prefix}{line}\n"))
            .collect()
    }
    fn interrupted(run: Run) -> String {
        run.with_pauses()
            .replace('|', &nccl_line("Channel 00/02 : 0 1 2 3"))
    }
    type Form = fn(Run) -> String;
    let forms: [(&str, Form); _] = [
        ("2.13", Run::text),
        ("2.0", Run::old_text),
        ("1.0", Run::oldest_text),
        ("JSON", |run| run.json(&[])),
        ("JSON from Windows", |run| {
            format!("\u{feff}{:#}", run.json(&[]).parse::<Value>().unwrap()).replace('\n', "\r\n")
        }),
        ("srun --label", |run| prefixed(" 0: ", &run.text())),
        ("NCCL's log", interrupted),
        ("NCCL's log under srun", |run| {
            prefixed("0: ", &interrupted(run))
        }),
        ("Open MPI 4", |run| {
            let tag = "[1,0]<stdout>:";
            prefixed(tag, &run.with_pauses()).replace('|', tag)
        }),
        ("Open MPI 5, in colour, on a terminal", |run| {
            let prefix = "\x1b[36m(head, pid=38)\x1b[0m [prterun-a-17@1,0]<stdout>: ";
            prefixed(prefix, &interrupted(run)).replace('\n', "\r\n")
        }),
        ("-I and timestamps", |run| {
            let text = run
                .with_pauses()
                .replace("#wrong", "#wrong    i_min    i_max    i_p99    i_cv%");
            (text
                .replace("-1|", "-1")
                .replace("|\n", "|  2026-07-09 10:11:12\n"))
            .replace('|', "     1.00     3.00     2.00    12.50")
        }),
        ("NCCL_TESTS_SPLIT", |run| {
            with_line(
                &run.text(),
                "#  Rank  4 Group  1 Pid 7 on other device  0 [0x53] H200\n",
            )
        }),
        ("-d all", |run| {
            let half = "        1024           512      half     sum      -1     1.00    0.01    0.02      0     1.00    0.01    0.02      0\n";
            run.text().replace("# Out", &format!("{half}# Out"))
        }),
    ];
    for (name, form) in forms {
        let machine = measured(form);
        let output = tune(&machine, "logs", 0);
        assert_eq!(rows(&machine), [TREE_ROW], "{name}");
        assert!(
            output.contains("\n4 KiB 200.0 tree simple 150.0 25.0% 2.0% █"),
            "{name}: {output}"
        );
        assert!(!output.contains("warning"), "{name}: {output}");
    }
}

#[test]
fn a_log_counts_as_far_as_it_goes_wherever_it_is_cut() {
    let [run, ..] = Run::repeats(DEFAULT_US);
    for whole in [run.text(), run.json(&[])] {
        let machine = Machine::bare();
        for length in 0..whole.len() {
            // Another pid makes it another run.
            let text = whole[..length].replace("100", &format!("{}", 1000 + length));
            machine.write(&format!("logs/allreduce-{length}"), text);
        }
        let output = tune(&machine, "logs", 1);
        assert_has(
            &output,
            "\n1 KiB 99.5 - - - -\n4 KiB 199.0 - - - -\n16 KiB 398.0 - - - -\n",
        );
        assert_has(&output, "error: there is nothing to compare");
        assert!(!machine.path("tuning.csv").exists());
    }
}

#[test]
fn the_gain_is_charted_and_only_what_beats_the_noise_is_written() {
    let machine = measured(Run::text);
    // Ring is the fastest on average at the last two sizes, but its runs differ by as much.
    let mut ring = Run::repeats([25.0, 100.0, 320.0]);
    (ring[0].times_us, ring[2].times_us) = ([25.0, 20.0, 220.0], [25.0, 180.0, 420.0]);
    write_runs(&machine, "all_reduce.Ring.LL128", ring, Run::text);
    assert_has(
        &tune(&machine, "logs", 0),
        "allreduce on 2 nodes with 4 ranks, from 9 runs
size default µs best forced µs gain noise
1 KiB 100.0 ring ll128 25.0 75.0% 2.0% ████████████
4 KiB 200.0 tree simple 150.0 25.0% 2.0% ████
16 KiB 400.0 ring ll128 320.0 20.0% 57.7% ░░░
",
    );
    assert_eq!(
        rows(&machine),
        [
            "allreduce,1024,2048,ring,ll128,-1,2,4,-1,-1",
            "allreduce,2049,8192,tree,simple,-1,2,4,-1,-1"
        ]
    );
    assert!(on_a_terminal(machine.multirail("tune logs")).contains("\x1b[32m█"));
}

#[test]
fn a_small_gain_or_too_few_runs_write_no_row() {
    let machine = measured(Run::text);
    let steady = |times_us| {
        [1, 2, 3].map(|pid| Run {
            pid,
            times_us,
            last_wrong: 0,
        })
    };
    write_runs(&machine, "allreduce-default", steady(DEFAULT_US), Run::text);
    write_runs(
        &machine,
        "allreduce-ring-simple",
        steady([99.0, 198.0, 396.0]),
        Run::text,
    );
    // Neither a copy of a run nor its JSON is a repeat.
    let [first, ..] = Run::repeats(TREE_US);
    machine.write("logs/allreduce-tree-simple-2.log", first.text());
    machine.write(
        "logs/run.json",
        first.json(&["NCCL_ALGO=Tree", "NCCL_PROTO=Simple"]),
    );
    let output = tune(&machine, "logs", 0);
    assert_has(&output, "and 1 like it: the same run has been read already");
    assert_has(&output, "tree simple has 2 runs, and it takes 3");
    assert_has(&output, "jobs need no table");
    assert_eq!(rows(&machine), [""; 0]);
}

#[test]
fn one_wrong_result_rules_a_cell_out() {
    let wrong = Run {
        pid: 7,
        times_us: [1.0; 3],
        last_wrong: 12,
    };
    let cut_short = |text: &str, end: &str| text[..text.rfind(end).unwrap()].to_owned();
    for log in [
        cut_short(&wrong.text(), "# Out"),
        cut_short(&wrong.with_pauses().replace('|', &nccl_line("")), "# Out"),
        wrong.old_text(),
        cut_short(&wrong.json(&[]), "\"experiment_name\""),
    ] {
        let machine = measured(Run::text);
        write_runs(
            &machine,
            "allreduce-ring-ll",
            Run::repeats([2.0; 3]),
            Run::text,
        );
        machine.write("logs/allreduce-ring-ll-4.log", &log);
        assert_has(
            &tune(&machine, "logs", 0),
            "ring ll gave WRONG RESULTS in logs/allreduce-ring-ll-4.log",
        );
        assert_eq!(rows(&machine), [TREE_ROW], "{log}");
    }
}

#[test]
fn runs_that_would_mislead_are_left_out_with_their_reason() {
    let plugins_log = |name, value| {
        let mut machine = Machine::bare();
        let mut bench = machine
            .set(name, value)
            .multirail("bench -v --sizes 8 --iterations 1");
        run(&mut bench, 0).1
    };
    let fast = Run::repeats([2.0; 3]);
    let check = |name: &str, form: &dyn Fn(Run) -> String, reason: &str| {
        let machine = measured(Run::text);
        write_runs(&machine, name, fast, form);
        assert_has(
            &tune(&machine, "logs", 0),
            &format!("and 2 like it: {reason}"),
        );
        assert_eq!(rows(&machine), [TREE_ROW], "{reason}");
    };
    let name = "allreduce-ring-ll";
    for (old, new, reason) in [
        ("0.02      0", "0.02    N/A", "its results were not checked"),
        ("     time ", "  cputime ", "it has only the CPU's times"),
        (
            "agg iters: 1",
            "agg iters: 4",
            "it launched its collectives in groups",
        ),
        (
            "Rank  2",
            "...",
            "its list of ranks is missing, or has gaps",
        ),
        (
            "# nThread",
            "# Collective test starting: alltoall_perf\n# nThread",
            "NCCL asks no tuner about",
        ),
    ] {
        check(name, &|run| run.text().replace(old, new), reason);
    }
    for (line, reason) in [
        (
            plugins_log("NCCL_PROTO", "LL"),
            "LL and LL128 are unsafe on its NICs",
        ),
        (
            plugins_log("MULTIRAIL_TUNING", "/dev/null"),
            "it followed a table",
        ),
        (
            nccl_line("NCCL_ALGO set by environment to Tree"),
            "its name says ring, but it ran with NCCL_ALGO=tree",
        ),
        (
            nccl_line("NCCL_ALGO set by environment to ^Tree"),
            "NCCL_ALGO=^Tree is not a single choice",
        ),
        (
            nccl_line("No algorithm/protocol available for function AllReduce"),
            "NCCL lacks that algorithm",
        ),
        (
            nccl_line("comm 0x5 rank 0 nRanks 1 nNodes 1 localRanks 1"),
            "it has a single rank",
        ),
    ] {
        check(name, &|run| with_line(&run.text(), &line), reason);
    }
    check(
        name,
        &|run| run.old_text().replace("# Out of", ""),
        "its results were not checked",
    );
    check(
        name,
        &|run| run.json(&["MULTIRAIL_TUNING=a.csv"]),
        "it followed a table",
    );
    check(
        name,
        &|_| "{\"size\": 1}".into(),
        "it is not nccl-tests' JSON",
    );
    check("allreduce-ring", &Run::text, "it forces only one of");
    check(
        "allreduce-ring-vs-tree-ll",
        &Run::text,
        "its name has both ring and tree",
    );
    check(
        "sendrecv-ring-ll",
        &Run::text,
        "NCCL asks no tuner about sendrecv",
    );
    check("ring-ll", &Run::text, "it names no collective");
}

#[test]
fn a_log_can_say_for_itself_what_was_forced_and_how_many_nodes_nccl_saw() {
    let machine = Machine::bare();
    let log = |times, algorithm: &str| {
        let lines = [
            "comm 0x5 rank 0 nRanks 4 nNodes 1 localRanks 4 localRank 0 MNNVL 1",
            "NCCL_PROTO set by environment to simple",
            algorithm,
        ];
        let lines = lines.map(nccl_line).concat();
        Run::repeats(times)
            .map(|run| with_line(&run.text(), &lines))
            .concat()
    };
    let forced = log(TREE_US, "NCCL_ALGO set by environment to NVLSTree");
    machine.write("slurm-17.out", log(DEFAULT_US, "") + &forced);
    tune(&machine, "slurm-17.out --assume allreduce", 0);
    assert_eq!(
        rows(&machine),
        ["allreduce,1024,8192,nvls_tree,simple,-1,1,4,-1,-1"]
    );
}

#[test]
fn an_all_gathers_size_is_its_whole_buffer_and_a_row_keeps_near_what_was_measured() {
    let machine = Machine::bare();
    // The count is one rank's share, and the last size is far from the others.
    let form = |run: Run| {
        (run.text().replace("sum", "").replace("   256 ", "    64 "))
            .replace("       16384  ", "  1073741824  ")
    };
    write_runs(&machine, "all_gather_perf", Run::repeats(DEFAULT_US), form);
    write_runs(
        &machine,
        "all_gather_perf_pat",
        Run::repeats([50.0; 3]),
        form,
    );
    tune(&machine, "logs", 0);
    assert_eq!(
        rows(&machine),
        [
            "allgather,1024,8192,pat,simple,-1,2,4,-1,-1",
            "allgather,536870913,1073741824,pat,simple,-1,2,4,-1,-1"
        ]
    );
}

#[test]
fn only_an_earlier_result_is_overwritten() {
    let machine = measured(Run::text);
    for _ in 0..2 {
        assert!(!tune(&machine, "logs --output logs/table.csv", 0).contains("warning"));
    }
    let by_hand = "allreduce,0,-1,ring,simple,-1,-1,-1,-1,-1";
    machine.write("tuning.csv", by_hand);
    assert_has(
        &tune(&machine, "logs", 1),
        "multirail tune did not write it",
    );
    assert_eq!(rows(&machine), [by_hand]);
}

#[test]
fn each_size_is_explained_by_the_first_source_that_has_a_usable_choice() {
    let mut machine = Machine::bare();
    let table = "allreduce,0,64K,tree,ll,-1,-1,-1\nallreduce,0,32K,nvls_tree,simple,4,4,32";
    machine.write("table.csv", table);
    machine
        .set("MULTIRAIL_TUNING", "table.csv")
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge");
    machine.add_mock_tuner("libnccl-tuner-ofi.so");
    let check = |machine: &Machine, nodes: u32, first: &str, second: &str| {
        let words =
            format!("--explain all_reduce --nodes {nodes} --min-bytes 32K --max-bytes 100K");
        let output = tune(machine, &words, 0);
        assert!(
            output.ends_with(&format!("from\n32 KiB {first}\n64 KiB {second}\n")),
            "{output}"
        );
    };
    let (ll, aws) = ("tree ll - the table, line 1", "tree simple 12 AWS's tuner");
    check(&machine, 1, ll, ll);
    // LL cannot cross `tcp`.
    check(&machine, 4, "nvls_tree simple 4 the table, line 2", aws);
    check(&machine, 2, "- simple - NCCL", "- simple - NCCL");
    check(
        machine.set("NCCL_ALGO", "ring;AllReduce:^NVLSTree;reduce:ring"),
        4,
        aws,
        aws,
    );
    check(
        machine.set("NCCL_ALGO", "Ring"),
        1,
        "- - - NCCL",
        "- - - NCCL",
    );

    let explain = "--explain allreduce --nodes 4";
    machine.write("table.csv", "allreduce,0");
    assert_has(&tune(&machine, explain, 1), "\"table.csv\", line 1");
    let output = tune(machine.set("NCCL_TUNER_PLUGIN", "none"), explain, 0);
    assert_has(&output, "MULTIRAIL_TUNING=\"table.csv\" has no effect");
}
