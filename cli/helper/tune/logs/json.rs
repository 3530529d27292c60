//! Reads the file that nccl-tests writes with `-J`, from release 2.17.3 on.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::output::{Output, Rank, Timing};

const RANKS_MAX: usize = 1 << 20;

#[derive(Deserialize)]
struct Document {
    args: Vec<String>,
    env: Vec<String>,
    config: Config,
    #[serde(default)]
    results: Vec<Record>,
    out_of_bounds: Option<OutOfBounds>,
}

#[derive(Deserialize)]
struct Config {
    nthreads: u8,
    ngpus: u8,
    aggregated_iterations: u32,
    /// There is one for each process, however many GPUs that has.
    devices: Vec<Process>,
}

#[derive(Deserialize)]
struct Process {
    group: i32,
    pid: u32,
    hostname: String,
}

#[derive(Deserialize)]
struct Record {
    size: u64,
    r#type: String,
    redop: String,
    out_of_place: Option<Figures>,
    in_place: Option<Figures>,
}

#[derive(Deserialize)]
struct Figures {
    /// With `-C` there is a `cpu_time` instead.
    time: Option<f64>,
    nwrong: Option<f64>,
}

#[derive(Deserialize)]
struct OutOfBounds {
    count: u64,
}

pub(super) fn read(text: &str) -> Result<Output> {
    let document: Document = match serde_json::from_str(text) {
        Err(error) if error.is_eof() => parse_start(text).context("it ends before its results")?,
        parsed => parsed.context("it is not nccl-tests' JSON")?,
    };
    let config = &document.config;
    let per_process = usize::from(config.nthreads) * usize::from(config.ngpus);
    ensure!(
        per_process * config.devices.len() <= RANKS_MAX,
        "it has more than {RANKS_MAX} ranks"
    );
    let ranks = config.devices.iter().flat_map(|process| {
        let rank = Rank {
            group: process.group,
            pid: Some(process.pid),
            host: process.hostname.clone(),
        };
        std::iter::repeat_n(rank, per_process)
    });
    let variables = document.env.iter().filter_map(|it| it.split_once('='));
    let mut output = Output {
        program: document.args.into_iter().next(),
        variables: (variables.map(|(name, value)| (name.into(), value.into()))).collect(),
        ranks: (0..).zip(ranks).collect(),
        is_aggregated: config.aggregated_iterations > 1,
        is_wrong: document.out_of_bounds.is_some_and(|it| it.count > 0),
        ..Output::default()
    };
    for record in &document.results {
        for figures in record.out_of_place.iter().chain(&record.in_place) {
            output.is_checked |= figures.nwrong.is_some();
            output.is_wrong |= figures.nwrong.is_some_and(|count| count > 0.0);
            output.has_cpu_times |= figures.time.is_none();
            output.timings.extend(figures.time.map(|time_us| Timing {
                data: format!("{} {}", record.r#type, record.redop),
                bytes: record.size,
                time_us,
            }));
        }
    }
    Ok(output)
}

/// Parses a file that was cut short, as far as its last whole object.
fn parse_start(text: &str) -> Option<Document> {
    let start = &text[..=text.rfind('}')?];
    // That object is a result's figures, a result, or a field of the document.
    let mut closed = ["}]}", "]}", "}"].iter().map(|end| format!("{start}{end}"));
    closed.find_map(|text| serde_json::from_str(&text).ok())
}
