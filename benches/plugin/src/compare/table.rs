//! The results in Markdown, a line at a time.

use super::row::{Row, Runs};
use crate::figures::{Target, Unit};
use crate::measure::timing::median;

const TITLE_WIDTH: usize = 42;
const VALUE_WIDTH: usize = 19;
const VERDICT_WIDTHS: [usize; 3] = [6, 7, 3];

fn layout(title: &str, values: &[impl AsRef<str>], verdict: [&str; 3]) -> String {
    let values = values.iter().map(|it| (it.as_ref(), VALUE_WIDTH));
    let cells = values.chain(verdict.into_iter().zip(VERDICT_WIDTHS));
    let cells = cells.map(|(text, width)| format!(" {text:width$} |"));
    format!("| {title:TITLE_WIDTH$} |{}", cells.collect::<String>())
}

pub(super) fn head(names: &[&str]) -> String {
    let head = layout("", names, ["Ratio", "Target", "Met"]);
    let rule = head.replace(|it| it != '|', "-");
    format!("{head}\n{rule}")
}

pub(super) fn line(row: &Row) -> String {
    let figure = row.figure;
    let values: Vec<_> = row.runs.iter().map(|it| cell(it, figure.unit)).collect();
    let ratio = row.ratio().map(|it| rounded(it, 2)).unwrap_or_default();
    let (sign, bound) = match figure.target {
        Target::AtMost(bound) => ('≤', bound),
        Target::AtLeast(bound) => ('≥', bound),
    };
    let suffix = match figure.unit {
        Unit::Percent => "%",
        Unit::Times => "×",
        _ => "",
    };
    let met = (row.meets_target()).map_or("", |is_met| if is_met { "yes" } else { "no" });
    let target = format!("{sign} {bound}{suffix}");
    layout(figure.title, &values, [&ratio, &target, met])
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
        let line = line(&Row { figure, runs });
        let cells = line.split_terminator('|').skip(2);
        cells.map(|it| it.trim().to_owned()).collect()
    }

    #[test]
    fn the_ratio_of_the_medians_is_judged_in_the_figures_direction() {
        let runs = || vec![Ok(vec![600.0, 400.0, 500.0]), Ok(vec![1000.0, 1500.0])];
        assert_eq!(
            cells("small", runs()),
            ["500 ns ±20%", "1.25 µs ±20%", "0.40", "≤ 0.5", "yes"]
        );
        assert_eq!(cells("tcp-rate", runs())[2..], ["0.40", "≥ 1", "no"]);
    }

    #[test]
    fn without_the_other_plugin_only_a_relative_figure_is_judged() {
        let runs = || vec![Ok(vec![1.6]), Err(anyhow!("it hung"))];
        assert_eq!(
            cells("active-64", runs()),
            ["1.60×", "cannot run", "", "≤ 1.5×", "no"]
        );
        assert_eq!(cells("test", runs())[2..], ["", "≤ 0.6", ""]);
    }
}
