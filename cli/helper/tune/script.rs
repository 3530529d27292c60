//! `--commands`: a shell script that runs nccl-tests with each algorithm and protocol.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use multirail::tuning::{Collective, Protocol, Shape};
use multirail_cli::terminal::{escape, note, print};
use multirail_cli::tune::Script;

use super::cell::Cell;
use super::job::{Job, parse_name};

/// A new table replaces the old one, so no run may follow that. An empty value also overrides
/// `nccl.conf`. NCCL's log says how many nodes it counts, and what was forced.
const FOR_EVERY_RUN: &str = "MULTIRAIL_TUNING= NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV";

pub(super) fn run(job: &Job, flags: &Script) -> Result<()> {
    let launcher = launcher(job.shape, flags.launcher.as_deref())?;
    // With `./` in front, no folder can be taken for an option.
    let folder = Path::new(".").join(&flags.log_folder);
    let folder = quote(&folder.to_string_lossy())?.into_owned();
    let runs = runs(job, flags)?;
    let repeats = Vec::from_iter((1..=flags.repeats).map(|number| number.to_string())).join(" ");
    let (min_bytes, max_bytes) = (job.min_bytes, job.max_bytes);

    // The variables go through `env`, since mpirun passes on none by itself. A launcher would read
    // the rest of a pasted script from standard input. Repeats are the outer loop, so that a slow
    // spell of the cluster shows as noise.
    print(format_args!(
        r#"mkdir -p {folder}
tune_run() {{
  tune_log={folder}/$1-$tune_repeat.log
  shift
  printf '%s\n' "$tune_log"
  {launcher} \
    env {FOR_EVERY_RUN} \
    "$@" -b {min_bytes} -e {max_bytes} -f 2 -g 1 -w 5 -n 20 -c 1 </dev/null >"$tune_log" 2>&1 || echo '  failed'
}}
for tune_repeat in {repeats}; do
  tune_run {}
done"#,
        runs.join("\n  tune_run ")
    ))?;

    for name in ["NCCL_ALGO", "NCCL_PROTO"] {
        if job.environment.get(name).is_some_and(|it| !it.is_empty()) {
            note(format_args!(
                "warning: {name} is set, and no table can choose what it excludes. Unset it, for these runs and for jobs"
            ));
        }
    }
    note(format_args!(
        "note: make these {} runs in the job's environment, and then run: multirail tune {folder}",
        runs.len() * flags.repeats as usize
    ));
    Ok(())
}

/// For each run: its log's name, its variables and its program.
fn runs(job: &Job, flags: &Script) -> Result<Vec<String>> {
    let collectives = flags.collectives.iter().map(|name| parse_name(name));
    let collectives: BTreeSet<Collective> = collectives.collect::<Result<_>>()?;
    let protocols = protocols(job, &flags.protocols)?;
    let Shape { nodes, ranks } = job.shape;
    let mut runs = Vec::new();
    for collective in collectives.into_iter().rev() {
        let offered = Cell::offered(collective, job.shape);
        let cells = Vec::from_iter(offered.filter(|cell| protocols.contains(&cell.protocol)));
        if flags.protocols.is_empty() && cells.len() < 2 {
            note(format_args!(
                "note: {collective} is left out, since this job has only one way to run it"
            ));
            continue;
        }
        let program = program(collective, flags.tests.as_deref())?;
        let name = format!("{collective}-{nodes}x{}", ranks / nodes);
        runs.push(format!("{name}-default {program}"));
        // AWS's tuner would set channels that a table's row does not.
        runs.extend(cells.iter().map(|Cell { algorithm, protocol }| {
            let for_nccl = algorithm.name().replace('_', "");
            format!(
                "{name}-{algorithm}-{protocol} NCCL_TUNER_PLUGIN=none NCCL_ALGO={for_nccl} NCCL_PROTO={protocol} {program}"
            )
        }));
    }
    ensure!(!runs.is_empty(), "there is nothing to measure");
    Ok(runs)
}

fn protocols(job: &Job, names: &[String]) -> Result<Vec<Protocol>> {
    if !names.is_empty() {
        return names.iter().map(|name| parse_name(name)).collect();
    }
    if job.shape.nodes == 1 {
        return Ok(Protocol::ALL.into());
    }
    let why = match job.devices() {
        Ok(devices) if devices.iter().all(|it| it.carries_ll) => return Ok(Protocol::ALL.into()),
        Ok(_) => "this host's NICs lack the order that they need".into(),
        Err(error) => format!("the plugin would not start on this host ({error})"),
    };
    note(format_args!(
        "note: LL and LL128 are left out, since {why}. If the job's hosts differ, run this on one of them"
    ));
    Ok(vec![Protocol::Simple])
}

fn launcher(shape: Shape, typed: Option<&str>) -> Result<String> {
    let Some(typed) = typed else {
        let (nodes, per_node) = (shape.nodes, shape.ranks / shape.nodes);
        return Ok(format!(
            "srun --mpi=pmix --cpu-bind=none --nodes={nodes} --ntasks={} --ntasks-per-node={per_node}",
            shape.ranks
        ));
    };
    let words = shlex::split(typed).context("--launcher has a quote that is not closed")?;
    ensure!(!words.is_empty(), "--launcher is empty");
    let words = words.iter().map(|word| quote(word));
    Ok(words.collect::<Result<Vec<_>>>()?.join(" "))
}

fn program(collective: Collective, folder: Option<&str>) -> Result<String> {
    let name = match collective {
        Collective::Broadcast => "broadcast_perf",
        Collective::Reduce => "reduce_perf",
        Collective::AllGather => "all_gather_perf",
        Collective::ReduceScatter => "reduce_scatter_perf",
        Collective::AllReduce => "all_reduce_perf",
    };
    let path = Path::new(folder.unwrap_or_default()).join(name);
    let path = path.to_string_lossy();
    ensure!(
        !path.contains('='),
        "--tests has a =, so env would take it for a variable. Put that folder on the PATH instead"
    );
    Ok(quote(&path)?.into())
}

/// No quoting protects a terminal from a control code that is pasted into it.
fn quote(word: &str) -> Result<Cow<'_, str>> {
    ensure!(escape(word) == word, "{word:?} has a control character");
    Ok(shlex::try_quote(word)?)
}
