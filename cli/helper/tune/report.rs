//! Shows a comparison as a table, with a bar chart of the gain beside it.

use anyhow::Result;
use multirail_cli::terminal::{FAINT, GOOD, HEADING, escape, note, paint, print};
use multirail_cli::tune::REPEATS_MIN;
use multirail_cli::units::{counted, format_bytes};

use super::cell::Cell;
use super::comparison::{Candidate, Comparison, Size};
use super::job::title;

pub(super) const LEGEND: &str = "\
Gain is the share of the default's time that is saved.
█ is in the table, and ░ is within the noise.";

const HEADINGS: [&str; 6] = ["size", "default µs", "best forced", "µs", "gain", "noise"];
/// The length of the largest gain's bar.
const BAR_COLUMNS: f64 = 12.0;

pub(super) fn show(comparison: &Comparison<'_>) -> Result<()> {
    let title = title(comparison.collective, comparison.shape);
    let runs = counted(comparison.runs.values().sum(), "run");
    let data = comparison.data.map(|data| format!(" of {data}"));
    print(format_args!(
        "{}, from {runs}{}",
        paint(HEADING, &title),
        escape(&data.unwrap_or_default())
    ))?;
    warn(comparison);
    if !comparison.sizes.is_empty() {
        print(paint(HEADING, align(HEADINGS.map(String::from))))?;
    }
    let gains = comparison.sizes.iter().filter_map(|size| size.best);
    let largest_gain = gains.map(|best| best.gain).fold(0.0, f64::max);
    for size in &comparison.sizes {
        let bar = size.best.and_then(|best| bar(best, largest_gain));
        let line = format!("{} {}", align(cells(size)), bar.unwrap_or_default());
        print(line.trim_end())?;
    }
    print("")
}

fn warn(comparison: &Comparison<'_>) {
    let name = |cell: Option<Cell>| cell.map_or("the default".into(), |cell| cell.to_string());
    for (&cell, path) in &comparison.wrong {
        note(format_args!(
            "warning: {} gave WRONG RESULTS in {}, so none of its runs count",
            name(cell),
            path.display()
        ));
    }
    if !comparison.runs.contains_key(&None) {
        note("warning: there is no default run to compare with");
    }
    for (&cell, &count) in &comparison.runs {
        if count < REPEATS_MIN as usize {
            note(format_args!(
                "warning: {} has {}, and it takes {REPEATS_MIN} to tell gain from noise",
                name(cell),
                counted(count, "run")
            ));
        }
    }
}

fn cells(size: &Size) -> [String; 6] {
    let best = |show: fn(Candidate) -> String| size.best.map_or("-".into(), show);
    [
        format_bytes(size.bytes as usize),
        format!("{:.1}", size.default_us),
        best(|it| it.cell.to_string()),
        best(|it| format!("{:.1}", it.time_us)),
        best(|it| format!("{:.1}%", it.gain * 100.0)),
        best(|it| format!("{:.1}%", it.noise * 100.0)),
    ]
}

fn align([size, default, cell, time, gain, noise]: [String; 6]) -> String {
    format!("{size:>12} {default:>10}  {cell:16} {time:>9} {gain:>7} {noise:>6}")
}

fn bar(best: Candidate, largest_gain: f64) -> Option<String> {
    let columns = (best.gain / largest_gain * BAR_COLUMNS).round() as usize;
    match best.wins() {
        true => Some(paint(GOOD, "█".repeat(columns.max(1)))),
        false => (columns > 0).then(|| paint(FAINT, "░".repeat(columns))),
    }
}
