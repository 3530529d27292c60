//! The comparison, on debug builds. Nothing here looks at how large a figure is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

fn ours() -> PathBuf {
    built("libnccl_net_multirail.so")
}

/// Returns whether it succeeded, and its output.
fn compare(plugin: &Path, arguments: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plugin-bench"));
    command.args(["compare", "--runs", "1"]).args(arguments);
    command.arg("--plugin").arg(plugin);
    command.arg("--simulator").arg(built("libefa_sim.so"));
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.success(), text.unwrap())
}

/// The table's column, without its head.
fn column(output: &str, index: usize) -> Vec<&str> {
    let cells = output.lines().filter_map(|it| it.split('|').nth(index + 1));
    cells.skip(2).map(str::trim).collect()
}

#[test]
fn every_figure_is_taken() {
    let (is_ok, output) = compare(&ours(), &["--timeout", "10min"]);
    assert!(is_ok, "{output}");
    let values = column(&output, 1);
    assert_eq!(values.len(), 42, "{output}");
    let is_number = |cell: &&str| cell.starts_with(|it: char| it.is_ascii_digit());
    assert!(values.iter().all(is_number), "{output}");
}

#[test]
fn two_plugins_give_a_ratio_and_a_chart() {
    let folder = tempfile::tempdir().unwrap();
    let (other, chart) = (ours(), folder.path().join("chart.svg"));
    let [other, chart] = [&other, &chart].map(|it| it.to_str().unwrap());
    let arguments = [
        "memory",
        "--timeout",
        "10min",
        "--other",
        other,
        "--chart",
        chart,
    ];
    let (is_ok, output) = compare(&ours(), &arguments);
    assert!(is_ok, "{output}");
    assert!(column(&output, 3)[0].parse::<f64>().is_ok(), "{output}");
    assert!(fs::read_to_string(chart).unwrap().contains("Memory per"));
}

#[test]
fn another_plugin_that_fails_is_shown_with_its_reason() {
    let other = built("libefa_sim.so");
    let other = other.to_str().unwrap();
    let (is_ok, output) = compare(&ours(), &["hit", "--timeout", "10min", "--other", other]);
    assert!(is_ok, "{output}");
    assert_eq!(column(&output, 2), ["cannot run"], "{output}");
    assert!(output.contains("is not an NCCL net plugin"), "{output}");
}

#[test]
fn a_plugin_that_hangs_is_ended() {
    let folder = tempfile::tempdir().unwrap();
    // Loading a pipe waits for a writer.
    let pipe = folder.path().join("plugin.so");
    assert!(
        Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let (is_ok, output) = compare(&pipe, &["small", "tcp-rate", "--timeout", "100ms"]);
    assert!(!is_ok, "{output}");
    assert_eq!(
        output.matches("had not ended in 100ms").count(),
        2,
        "{output}"
    );
}
