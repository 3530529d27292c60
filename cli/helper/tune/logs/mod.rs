//! Turns files of nccl-tests' output into runs that can be compared, and says which it leaves out.

mod json;
mod label;
mod output;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use multirail::tuning::{Collective, Protocol, Shape};
use multirail_cli::terminal::note;
use walkdir::WalkDir;

use self::label::Words;
use self::output::Output;
use super::SIGNATURE;
use super::cell::Cell;

const FILES_MAX: usize = 10_000;
const FILE_BYTES_MAX: u64 = 256 << 20;

pub(super) struct Run {
    pub(super) path: PathBuf,
    pub(super) collective: Collective,
    pub(super) shape: Shape,
    /// `None` is the job's default.
    pub(super) forced: Option<Cell>,
    pub(super) is_wrong: bool,
    /// By type and operation, and then by size: the times in µs.
    pub(super) times: BTreeMap<String, BTreeMap<u64, Vec<f64>>>,
}

pub(super) fn read(paths: &[PathBuf], assumed: Option<Collective>) -> Result<Vec<Run>> {
    // For each reason, the first that it applies to and how many others.
    let mut left_out = BTreeMap::<String, (String, usize)>::new();
    let mut leave_out = |what: String, why: anyhow::Error| {
        let entry = left_out.entry(format!("{why:#}"));
        entry.and_modify(|it| it.1 += 1).or_insert((what, 0));
    };
    let mut outputs = Vec::new();
    for path in files(paths)? {
        match read_file(&path) {
            Ok(found) => outputs.extend(found.into_iter().map(|output| (path.clone(), output))),
            Err(why) => leave_out(path.display().to_string(), why),
        }
    }

    // Of one run's text and JSON, keep the one that knows more of its variables.
    outputs.sort_by_key(|(_, output)| Reverse(output.variables.len()));
    let (mut runs, mut used) = (Vec::new(), Vec::<Output>::new());
    for (path, output) in outputs {
        let run = match used.iter().any(|it| it.is_same_run(&output)) {
            true => Err(anyhow!("the same run has been read already")),
            false => Run::new(&path, &output, assumed),
        };
        match run {
            Ok(run) => {
                runs.push(run);
                used.push(output);
            }
            Err(why) => leave_out(format!("a run in {}", path.display()), why),
        }
    }

    for (why, (what, others)) in left_out {
        note(match others {
            0 => format!("warning: left out {what}: {why}"),
            _ => format!("warning: left out {what}, and {others} like it: {why}"),
        });
    }
    Ok(runs)
}

/// A path that is given may be a pipe, but in a folder only files are read.
fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in paths
        .iter()
        .flat_map(|path| WalkDir::new(path).sort_by_file_name())
    {
        // As a chain of causes, the message would say the cause twice.
        let entry = entry.map_err(|error| anyhow!("{error}"))?;
        if entry.path().is_file() || (entry.depth() == 0 && !entry.path().is_dir()) {
            ensure!(
                files.len() < FILES_MAX,
                "there are more than {FILES_MAX} files"
            );
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

fn read_file(path: &Path) -> Result<Vec<Output>> {
    let mut bytes = Vec::new();
    let length = File::open(path)?
        .take(FILE_BYTES_MAX + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        length as u64 <= FILE_BYTES_MAX,
        "it is larger than the limit of {} MiB",
        FILE_BYTES_MAX >> 20
    );
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}').trim_start();
    if text.starts_with(SIGNATURE) {
        return Ok(Vec::new());
    }
    if text.starts_with('{') {
        return Ok(vec![json::read(text)?]);
    }
    let outputs = text::read(text);
    ensure!(!outputs.is_empty(), "no run of nccl-tests begins in it");
    Ok(outputs)
}

impl Run {
    fn new(path: &Path, output: &Output, assumed: Option<Collective>) -> Result<Self> {
        let name = Words::of(&path.file_name().unwrap_or_default().to_string_lossy());
        let mut run = Self {
            path: path.into(),
            collective: label::collective(output, &name, assumed)?,
            forced: label::forced(output, &name)?,
            shape: output
                .shape()
                .context("its list of ranks is missing, or has gaps")?,
            is_wrong: output.is_wrong,
            times: BTreeMap::new(),
        };
        // Whatever else is amiss with it, such a run must count against its cell.
        if run.is_wrong {
            return Ok(run);
        }
        // A small all-gather is rounded down to no bytes.
        for timing in (output.timings.iter()).filter(|it| it.bytes > 0 && it.time_us.is_normal()) {
            let by_size = run.times.entry(timing.data.clone()).or_default();
            by_size
                .entry(timing.bytes)
                .or_default()
                .push(timing.time_us);
        }
        ensure!(
            !output.lacks_algorithm,
            "NCCL lacks that algorithm or protocol on those hosts"
        );
        ensure!(
            !output.has_cpu_times,
            "it has only the CPU's times. Run it without -C"
        );
        ensure!(
            !output.is_aggregated,
            "it launched its collectives in groups. Run it without -m"
        );
        ensure!(
            run.shape.ranks > 1,
            "it has a single rank. Build nccl-tests with MPI=1, and check the launcher"
        );
        ensure!(!run.times.is_empty(), "it has no results");
        if let Some(cell) = run.forced {
            ensure!(
                output.is_checked,
                "its results were not checked. Run it with -c 1"
            );
            ensure!(
                !output.lacks_order || cell.protocol == Protocol::Simple || run.shape.nodes == 1,
                "LL and LL128 are unsafe on its NICs"
            );
        }
        Ok(run)
    }
}
