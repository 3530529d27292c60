//! The table that it makes of logs.

use super::*;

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
