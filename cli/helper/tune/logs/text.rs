//! Reads what nccl-tests prints, from release 1.0 on.
//!
//! A launcher puts its prefix in front of each line, so no pattern here starts at a line's start.
//! A row is printed in pieces, with a measurement between them, so other output can break it up.

use std::sync::LazyLock;

use multirail::tuning::Shape;
use regex::{Captures, Regex};

use super::output::{Output, Rank, Timing};

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
    )*};
}

patterns! {
    /// Open MPI's `--tag-output`, which also stands between the pieces of a row.
    TAG = r"\[[^\[\]\s]+\]<std(?:out|err)>:";
    /// From the process's id on. The host's name before it may be stuck to a row's last field.
    NCCL_LINE = r":\d+:\d+ \[\d+\] .*?NCCL (?:INFO|WARN) ";
    VARIABLE = r"(NCCL_ALGO|NCCL_PROTO) set by environment to (\S+)";
    SHAPE = r"comm \S+ rank \d+ nRanks (\d+) nNodes (\d+) ";

    PROGRAM = r"Collective test starting: (\S+)";
    START = r"nThread\s+\d+\s+nGpus\s+\d+\s(?:.*agg\s+iters:\s+(\d+))?";
    RANK = r"Rank\s+(\d+)\s+(?:Group\s+(-?\d+)\s+)?(?:Pid\s+(\d+)\s+)?on\s+(\S+)\s+device\s";
    HEADER = r"(size\s+count|bytes\s+N)\s+type\s+(?:(?:red)?op\s+)?(root\s+)?(cpu)?time\s+algbw\s+busbw\s+(\S+)(\s+i_min)?";
    FOOTER = r"Out\s+of\s+bounds\s+values\s*:\s*(\d+)";

    /// The size, count, type and operation.
    ROW = concat!(
        r"(?:^|[\s:\]])(\d+)\s+\d+\s+(u?int\d*|char|half|float|double|bfloat16|f8e4m3|f8e5m2)",
        r"(?:\s+(sum|prod|max|min|avg|mulsum))?(?:\s+none)?",
    );
    ROOT = r"^\s+-?\d+";
    /// The time, two bandwidths and the check. The statistics of `-I` are four numbers too.
    FIGURES = r"(?:^|\s)(\d[\d.]*(?:e\+\d+)?)(?:\s+\d[\d.e+]*){2}\s+(N/A|-?nan|inf|\d)\S*";
}

/// From the plugin's own messages.
const HAS_TABLE: &str = "Tuning: table ";
const LACKS_ORDER: &str = "lets NCCL use LL or LL128, whose results can be wrong";

/// What the header says of the rows.
#[derive(Clone, Copy)]
struct Columns {
    /// Release 1.0 prints milliseconds.
    unit_us: f64,
    has_root: bool,
    /// Before release 2.13 the check is the largest rounding error, and only the footer judges it.
    counts_wrong: bool,
    has_statistics: bool,
}

struct OpenRow {
    data: String,
    bytes: u64,
    /// How many sets of four figures it has had.
    sets: usize,
}

#[derive(Default)]
struct Reader {
    output: Output,
    columns: Option<Columns>,
    row: Option<OpenRow>,
    /// Whether a row has given a rounding error.
    awaits_footer: bool,
}

/// A file may hold several runs, one after the other.
pub(super) fn read(text: &str) -> Vec<Output> {
    let (mut runs, mut program) = (Vec::<Reader>::new(), None);
    for line in text.split(['\n', '\r']) {
        let line = console::strip_ansi_codes(line);
        let line = TAG.replace_all(&line, " ");
        let (own, message) = match NCCL_LINE.find(&line) {
            Some(found) => (&line[..found.start()], &line[found.end()..]),
            None => (&*line, ""),
        };
        if let Some(found) = PROGRAM.captures(own) {
            program = Some(found[1].to_owned());
        } else if let Some(found) = START.captures(own) {
            let mut reader = Reader::default();
            reader.output.program = program.take();
            reader.output.is_aggregated = number::<u32>(&found, 1) > Some(1);
            runs.push(reader);
        } else if let Some(reader) = runs.last_mut() {
            reader.read_own(own);
            reader.read_nccl(message);
            reader.output.has_table |= line.contains(HAS_TABLE);
            reader.output.lacks_order |= line.contains(LACKS_ORDER);
        }
    }
    runs.into_iter().map(|reader| reader.output).collect()
}

impl Reader {
    fn read_nccl(&mut self, message: &str) {
        let output = &mut self.output;
        if let Some(found) = VARIABLE.captures(message) {
            output.variables.insert(found[1].into(), found[2].into());
        } else if let Some(found) = SHAPE.captures(message) {
            let shape = number(&found, 1).zip(number(&found, 2));
            output.logged_shape = shape.map(|(ranks, nodes)| Shape { nodes, ranks });
        }
        output.lacks_algorithm |= message.contains("algorithm/protocol available");
    }

    fn read_own(&mut self, line: &str) {
        if let Some(found) = RANK.captures(line) {
            let rank = Rank {
                group: number(&found, 2).unwrap_or(0),
                pid: number(&found, 3),
                host: found[4].into(),
            };
            (self.output.ranks).extend(number(&found, 1).map(|number| (number, rank)));
        } else if let Some(found) = HEADER.captures(line) {
            self.output.has_cpu_times = found.get(3).is_some();
            self.columns = Some(Columns {
                unit_us: if found[1].starts_with("bytes") {
                    1e3
                } else {
                    1.0
                },
                has_root: found.get(2).is_some(),
                counts_wrong: &found[4] == "#wrong",
                has_statistics: found.get(5).is_some(),
            });
        } else if let Some(found) = FOOTER.captures(line) {
            self.output.is_wrong |= &found[1] != "0";
            self.output.is_checked |= self.awaits_footer;
            self.columns = None;
        } else if let Some(columns) = self.columns {
            self.read_row(line, columns);
        }
    }

    fn read_row(&mut self, mut line: &str, columns: Columns) {
        if let Some(found) = ROW.captures(line) {
            let operation = found.get(3).map_or("none", |it| it.as_str());
            self.row = number(&found, 1).map(|bytes| OpenRow {
                data: format!("{} {operation}", &found[2]),
                bytes,
                sets: 0,
            });
            line = &line[found.get_match().end()..];
            let root = ROOT.find(line).filter(|_| columns.has_root);
            line = &line[root.map_or(0, |root| root.end())..];
        }
        let Some(row) = &mut self.row else { return };
        let stride = if columns.has_statistics { 2 } else { 1 };
        for found in FIGURES.captures_iter(line).take(2 * stride - row.sets) {
            row.sets += 1;
            if (row.sets - 1) % stride != 0 {
                continue;
            }
            match &found[2] {
                "N/A" => {}
                _ if !columns.counts_wrong => self.awaits_footer = true,
                "0" => self.output.is_checked = true,
                _ => self.output.is_wrong = true,
            }
            let timing = number(&found, 1).map(|time: f64| Timing {
                data: row.data.clone(),
                bytes: row.bytes,
                time_us: time * columns.unit_us,
            });
            self.output.timings.extend(timing);
        }
    }
}

fn number<T: std::str::FromStr>(found: &Captures<'_>, group: usize) -> Option<T> {
    found.get(group)?.as_str().parse().ok()
}
