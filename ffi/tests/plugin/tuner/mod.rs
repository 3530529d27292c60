//! The tuner, called as NCCL calls it.

mod caller;

mod agreement;
mod aws;
mod loading;
mod tables;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::job::Job;
use crate::platforms::set_path;
use crate::rank::{Rank, library_path};

const AWS_FILE: &str = "libnccl-tuner-ofi.so";

/// Makes the job's variables name the plugin, as they must for NCCL to have loaded it.
fn named(job: Job) -> Job {
    job.set("NCCL_NET_PLUGIN", library_path().display())
}

fn use_table(rank: &Rank, rows: &str) -> PathBuf {
    let path = rank.folder.join(format!("table-{}.csv", rank.number));
    fs::write(&path, rows).unwrap();
    set_path("MULTIRAIL_TUNING", &path);
    path
}

/// Builds the mock tuner in the job's folder, where the loader looks on a simulated machine.
fn install_mock(rank: &Rank, name: &str, flags: &[&str]) -> PathBuf {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../testing/mock-tuner.c");
    let library = rank.folder.join(name);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source]).args(flags);
    assert!(compiler.arg("-o").arg(&library).status().unwrap().success());
    library
}
