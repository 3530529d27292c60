//! The commands that it prints, and its flags.

use super::*;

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
