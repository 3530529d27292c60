//! `multirail top`.

mod frame;
mod interval;
mod json;

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use console::{Term, truncate_str};
use humantime::format_duration;

use self::interval::Interval;
use super::{Process, ProcessFilter};
use crate::terminal::{self, FAINT, paint};
use crate::units::{counted, parse_duration};

const EXAMPLES: &str = "\
Examples:
  multirail top                           live, until Ctrl-C
  multirail top 12345 12346               only those processes
  multirail top --count 60 --interval 5s  five minutes' worth, for a file
  multirail top --json                    one picture, for a script";

/// Show the traffic and the rails of running processes, live
///
/// What is wrong comes first. Rates and times are those since the last picture. A process brings
/// its figures up to date once a second.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: ProcessFilter,

    /// The time between pictures
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    interval: Duration,

    /// Print this many whole pictures, one below another [default: 1, unless drawn on a terminal]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Print each picture as one line of JSON
    #[arg(long)]
    json: bool,
}

/// Draws until it is interrupted, or as often as was asked.
pub fn run(args: &Args) -> Result<()> {
    let screen = Term::buffered_stdout();
    let mut intervals = advance(Vec::new(), args.filter.find_all()?);
    let count = args.count.or((args.json || !screen.is_term()).then_some(1));
    if count.is_none() {
        screen.clear_screen()?;
    }
    for picture in 0..count.unwrap_or(u64::MAX) {
        if count.is_none() {
            fill(&screen, frame::draw(&intervals), args.interval)?;
        }
        thread::sleep(args.interval);
        intervals = advance(intervals, args.filter.find()?);
        if args.json {
            terminal::print_json(json::describe(&intervals))?;
        } else if count.is_some() {
            let gap = if picture == 0 { "" } else { "\n" };
            terminal::print(format_args!("{gap}{}", frame::draw(&intervals).join("\n")))?;
        }
    }
    Ok(())
}

/// Pairs each process with its most recent earlier report.
fn advance(intervals: Vec<Interval>, processes: Vec<Process>) -> Vec<Interval> {
    let mut known: HashMap<_, _> = intervals.into_iter().map(|it| (it.now.id, it)).collect();
    let pair = |now: Process| Interval {
        before: known
            .remove(&now.id)
            .and_then(|last| match last.now.confirmed_at {
                at if at < now.confirmed_at && last.now.unreadable.is_none() => Some(last.now),
                _ => last.before,
            }),
        now,
    };
    processes.into_iter().map(pair).collect()
}

/// Replaces what is on the screen by as much of `lines` as fits, and a footer.
fn fill(screen: &Term, mut lines: Vec<String>, interval: Duration) -> Result<()> {
    let (height, width) = screen.size();
    // The footer and the cursor take a row each.
    let room = usize::from(height).saturating_sub(2).max(1);
    let mut footer = format!("Every {}. Ctrl-C quits.", format_duration(interval));
    if lines.len() > room {
        let hidden = counted(lines.drain(room..).count(), "more line");
        footer += &format!(" {hidden}: --count 1 prints all.");
    }
    lines.push(paint(FAINT, footer));
    // Clearing the whole screen would flicker, and put each picture in the scrollback.
    screen.move_cursor_to(0, 0)?;
    for line in lines {
        screen.clear_line()?;
        screen.flush()?;
        terminal::print(truncate_str(&line, width.into(), "…"))?;
    }
    screen.clear_to_end_of_screen()?;
    Ok(screen.flush()?)
}
