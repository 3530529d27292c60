//! The results in Markdown, a line at a time.

use super::row::{Row, Runs};
use crate::figures::Unit;
use crate::measure::timing::median;

const TITLE_WIDTH: usize = 42;
const VALUE_WIDTH: usize = 19;
const RATIO_WIDTH: usize = 6;

fn layout(title: &str, values: &[impl AsRef<str>], ratio: &str) -> String {
    let values = values.iter().map(|it| (it.as_ref(), VALUE_WIDTH));
    let cells = values.chain([(ratio, RATIO_WIDTH)]);
    let cells = cells.map(|(text, width)| format!(" {text:width$} |"));
    format!("| {title:TITLE_WIDTH$} |{}", cells.collect::<String>())
}

pub(super) fn head(names: &[&str]) -> String {
    let head = layout("", names, "Ratio");
    let rule = head.replace(|it| it != '|', "-");
    format!("{head}\n{rule}")
}

pub(super) fn line(row: &Row, plugins: usize) -> String {
    let figure = row.figure;
    let mut values: Vec<_> = row.runs.iter().map(|it| cell(it, figure.unit)).collect();
    values.resize(plugins, String::new());
    let ratio = row.ratio().map(|it| rounded(it, 2)).unwrap_or_default();
    layout(figure.title, &values, &ratio)
}

fn cell(runs: &Runs, unit: Unit) -> String {
    let Ok(values) = runs else {
        return "cannot run".into();
    };
    let middle = median(values.clone());
    let least = values.iter().copied().fold(middle, f64::min);
    let most = values.iter().copied().fold(middle, f64::max);
    match (most - least) / 2.0 / middle * 100.0 {
        spread if values.len() > 1 && spread.is_finite() => {
            format!("{} ±{spread:.0}%", quantity(middle, unit))
        }
        _ => quantity(middle, unit),
    }
}

fn quantity(value: f64, unit: Unit) -> String {
    let (scale, suffix) = match unit {
        Unit::Nanoseconds if value < 1e3 => (1.0, " ns"),
        Unit::Nanoseconds => (1e3, " µs"),
        Unit::Kib => (1.0, " KiB"),
        Unit::PerSecond => (1e3, " k/s"),
        Unit::BytesPerSecond => (1e9, " GB/s"),
        Unit::Percent => (1.0, "%"),
        Unit::Times => (1.0, "×"),
    };
    rounded(value / scale, 3) + suffix
}

/// Rounds to `digits` significant digits, but keeps every digit before the point.
pub(super) fn rounded(value: f64, digits: i32) -> String {
    let decimals = digits - 1 - value.abs().max(1e-3).log10().floor() as i32;
    format!("{value:.*}", decimals.max(0) as usize)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::figures::Figure;

    fn cells(figure: &str, runs: Vec<Runs>) -> Vec<String> {
        let figure = Figure::named(figure).unwrap();
        let line = line(&Row { figure, runs }, 2);
        let cells = line.split_terminator('|').skip(2);
        cells.map(|it| it.trim().to_owned()).collect()
    }

    #[test]
    fn the_ratio_compares_runs_of_the_same_turn() {
        // The host doubles every time from the middle of the second turn on.
        let runs = vec![
            Ok(vec![400.0, 400.0, 800.0]),
            Ok(vec![1000.0, 2000.0, 2000.0]),
        ];
        assert_eq!(
            cells("small", runs),
            ["400 ns ±50%", "2.00 µs ±25%", "0.40"]
        );
    }

    #[test]
    fn a_relative_figure_has_no_ratio_and_nor_has_one_that_the_other_plugin_cannot_run() {
        let runs = vec![Ok(vec![1.6]), Ok(vec![2.0])];
        assert_eq!(cells("active-64", runs), ["1.60×", "2.00×", ""]);
        let runs = vec![Ok(vec![1.6]), Err(anyhow!("it hung"))];
        assert_eq!(cells("test", runs), ["1.60 ns", "cannot run", ""]);
        assert_eq!(cells("page-cpu", vec![Ok(vec![1.6])]), ["1.60 ns", "", ""]);
    }
}
