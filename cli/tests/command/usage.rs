//! Help, completions, colour and progress, and the programs by themselves.

use multirail_mock_plugin::library_path;

use crate::machine::Machine;
use crate::process::{assert_has, on_a_terminal, run};

const SUBCOMMANDS: [&str; 12] = [
    "doctor",
    "check",
    "topo",
    "config",
    "bench",
    "qualify",
    "tune",
    "why",
    "top",
    "metrics",
    "trace",
    "completions",
];

#[test]
fn the_examples_in_each_help_are_accepted() {
    let machine = Machine::bare();
    for subcommand in SUBCOMMANDS.into_iter().chain([""]) {
        let (help, _) = run(&mut machine.multirail(&format!("{subcommand} --help")), 0);
        let examples = help.split_once("Examples:").expect(subcommand).1.lines();
        let examples: Vec<_> = examples
            .filter_map(|line| {
                line.split_once("multirail ")?
                    .1
                    .split("  ")
                    .next()?
                    .split([')', '|'])
                    .next()
            })
            .collect();
        assert!(examples.len() >= 2, "{help}");
        for example in examples {
            // The words before it are checked first, and nothing is run.
            run(&mut machine.multirail(&format!("{example} --help")), 0);
        }
    }
}

#[test]
fn bash_completes_subcommands_and_flags() {
    let machine = Machine::bare();
    let script = r#"source <(bin/multirail completions bash); COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _multirail multirail "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    for (words, expected) in [
        ("multirail do", "doctor\n"),
        ("multirail bench --l", "--listen\n"),
    ] {
        let mut bash = machine.command("/bin/bash");
        assert_eq!(
            run(bash.args(["-c", script, "bash"]).args(words.split(' ')), 0).0,
            expected
        );
    }
}

#[test]
fn colour_and_progress_are_only_for_a_terminal() {
    let machine = Machine::installed();
    let bench = || {
        let mut command = machine.multirail("bench --sizes 8 --iterations 8 --plugin");
        command.arg(library_path());
        command
    };
    let (progress, red) = ("bouncing messages of 8 B", "\x1b[31m");
    let screen = on_a_terminal(bench());
    assert!(
        screen.contains(progress) && screen.contains("\x1b[1m"),
        "{screen:?}"
    );
    let (stdout, stderr) = run(&mut bench(), 0);
    assert_has(&stdout, "8 B");
    assert_eq!(stderr, "");

    let doctor = || machine.multirail("doctor --nccl absent");
    assert!(on_a_terminal(doctor()).contains(red));
    assert_has(&run(doctor().env("TERM", "xterm"), 1).0, "FAIL");
    let mut plain = doctor();
    plain.env("NO_COLOR", "1");
    assert!(!on_a_terminal(plain).contains(red));
}

#[test]
fn a_plugin_that_does_not_start_leaves_the_telling_to_the_benchmark() {
    let (_, stderr) = run(
        &mut Machine::installed()
            .set("FI_PROVIDER", "absent")
            .multirail("bench"),
        1,
    );
    assert_has(&stderr, "error: init returned");
    assert!(
        !stderr.lines().any(|line| line.starts_with("multirail: ")),
        "{stderr}"
    );
}

#[test]
fn without_a_library_the_helpers_own_plugin_is_measured() {
    let machine = Machine::bare();
    for (flags, expected) in [
        ("", "Plugin Libfabric, ABI v12"),
        ("--abi 6", "ABI v6"),
        ("--each-rail", "0  lo "),
    ] {
        let words = format!("bench --sizes 8,64K --iterations 4 {flags}");
        assert_has(&run(&mut machine.multirail(&words), 0).0, expected);
    }
    machine.remove("bin/multirail-helper");
    assert_has(
        &run(&mut machine.multirail("bench"), 1).1,
        "multirail-helper, which is part of multirail",
    );
}
