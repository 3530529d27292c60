//! The ratios as bars, on a logarithmic scale where better is always to the right.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::row::Row;
use super::table::rounded;

const WIDTH: i32 = 820;
const TOP: i32 = 68;
const BOTTOM: i32 = 40;
const ROW_HEIGHT: i32 = 26;
const BAR_HALF_HEIGHT: i32 = 8;
const TITLES_END: i32 = 290;
/// The room on each side of the bars, for their numbers.
const NUMBER_WIDTH: i32 = 56;

const BETTER: RGBColor = RGBColor(0x1f, 0x6f, 0xc5);
const WORSE: RGBColor = RGBColor(0xd9, 0x73, 0x0d);
const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
const GRID: RGBColor = RGBColor(0xd8, 0xde, 0xe4);

/// How many times better ours is.
fn advantage(row: &Row) -> Option<f64> {
    let ratio = row.ratio().filter(|&it| it > 0.0)?;
    Some(if row.figure.unit.is_a_rate() {
        ratio
    } else {
        ratio.recip()
    })
}

/// The SVG, unless no row has a ratio.
pub(super) fn draw(rows: &[Row], ours: &str, other: &str) -> Result<Option<String>> {
    let bars = (rows.iter()).filter_map(|row| Some((row.figure.title, advantage(row)?)));
    let bars: Vec<_> = bars.collect();
    if bars.is_empty() {
        return Ok(None);
    }
    let least = bars.iter().fold(1.0, |least, bar| bar.1.min(least));
    let most = bars.iter().fold(2.0, |most, bar| bar.1.max(most));
    let (left, right) = (TITLES_END + NUMBER_WIDTH, WIDTH - NUMBER_WIDTH - 10);
    let x_of =
        |times: f64| left + ((times / least).log(most / least) * f64::from(right - left)) as i32;
    let end = TOP + ROW_HEIGHT * bars.len() as i32;

    let mut svg = String::new();
    let size = (WIDTH as u32, (end + BOTTOM) as u32);
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    let write = |text: &str, size: i32, side, at| {
        let style = ("sans-serif", size).into_font().color(&INK);
        area.draw_text(text, &style.pos(Pos::new(side, VPos::Center)), at)
    };
    // A background of its own keeps it readable on any page.
    area.fill(&WHITE)?;
    let title = format!("How many times better {ours} is than {other}");
    write(&title, 20, HPos::Left, (16, 22))?;
    let note = "tcp is on loopback. All else is on a simulated EFA device, not on EFA hardware.";
    write(note, 16, HPos::Left, (16, 46))?;

    let ticks = (-3..=4).flat_map(|power| [1.0, 3.0].map(|it| it * 10f64.powi(power)));
    for tick in ticks.filter(|it| (least..=most).contains(it)) {
        let (x, colour) = (x_of(tick), if tick == 1.0 { INK } else { GRID });
        area.draw(&PathElement::new([(x, TOP), (x, end)], colour))?;
        write(&(rounded(tick, 1) + "×"), 16, HPos::Center, (x, end + 16))?;
    }
    let middles = (TOP + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT as usize);
    for (&(title, times), y) in bars.iter().zip(middles) {
        let (colour, side, gap) = match times >= 1.0 {
            true => (BETTER, HPos::Left, 6),
            false => (WORSE, HPos::Right, -6),
        };
        let (base, tip) = (x_of(1.0), x_of(times));
        let corners = [(base, y - BAR_HALF_HEIGHT), (tip, y + BAR_HALF_HEIGHT)];
        area.draw(&Rectangle::new(corners, colour.filled()))?;
        write(title, 16, HPos::Right, (TITLES_END, y))?;
        write(&(rounded(times, 2) + "×"), 16, side, (tip + gap, y))?;
    }
    area.present()?;
    drop(area);
    Ok(Some(svg))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figures::Figure;

    #[test]
    fn less_time_and_more_bandwidth_are_both_better() {
        let rows = ["small", "tcp-bandwidth", "idle"].map(|name| Row {
            figure: Figure::named(name).unwrap(),
            runs: vec![Ok(vec![1.0]), Ok(vec![4.0])],
        });
        assert_eq!(
            rows.each_ref().map(advantage),
            [Some(4.0), Some(0.25), None]
        );
        let svg = draw(&rows, "ours", "a <rival>").unwrap().unwrap();
        for text in ["4.0×", "0.25×", "a &lt;rival&gt;", "simulated"] {
            assert!(svg.contains(text), "{text}: {svg}");
        }
        assert_eq!(draw(&rows[2..], "ours", "theirs").unwrap(), None);
    }
}
