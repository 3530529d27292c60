//! Writing for people, without panicking on a closed stream or obeying foreign control codes.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::sync::OnceLock;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// A failure that needs no message from this process.
#[derive(Debug)]
pub struct Silent(pub &'static str);

impl Display for Silent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Silent {}

/// The style of a success.
pub const GOOD: Style = AnsiColor::Green.on_default();
/// The style of a warning.
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
/// The style of a failure.
pub const BAD: Style = AnsiColor::Red.on_default().bold();
/// For headings, and what else should stand out.
pub const HEADING: Style = Style::new().bold();
/// For what matters less.
pub const FAINT: Style = Style::new().dimmed();

const PROGRESS_STEPS: u64 = 1000;
const PROGRESS_REDRAW_INTERVAL: Duration = Duration::from_millis(250);

/// It draws on standard error, and only if that is a terminal.
static PROGRESS: OnceLock<ProgressBar> = OnceLock::new();

/// Escapes `text` and styles it. [`print()`] drops the style unless it writes to a terminal.
pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{}{style:#}", escape(&text.to_string()))
}

/// Writes a line of results to standard output.
pub fn print(line: impl Display) -> Result<()> {
    match above_progress(|| writeln!(anstream::stdout(), "{line}")) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            Err(Silent("its output was closed").into())
        }
        written => written.context("cannot write the results"),
    }
}

/// Prints JSON text in ASCII alone, since JSON lets some control codes through to a terminal.
pub fn print_json(json: impl Display) -> Result<()> {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    print(String::from_iter(
        json.to_string().encode_utf16().map(escaped),
    ))
}

/// Writes an escaped line to standard error, in one piece, since a peer may share the stream.
pub fn note(line: impl Display) {
    let line = format!("{}\n", escape(&line.to_string()));
    let _ = above_progress(|| io::stderr().write_all(line.as_bytes()));
}

/// Shows which share of the work is done, and what is going on, below all other output.
pub(crate) fn show_progress(share: f64, activity: impl Display) {
    let bar = PROGRESS.get_or_init(|| {
        let style =
            ProgressStyle::with_template("[{bar:20}] {percent:>3}% {elapsed:>3} {wide_msg}");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = ProgressBar::new(PROGRESS_STEPS).with_style(style);
        if !bar.is_hidden() {
            bar.enable_steady_tick(PROGRESS_REDRAW_INTERVAL);
        }
        bar
    });
    bar.set_position((share * PROGRESS_STEPS as f64) as u64);
    bar.set_message(escape(&activity.to_string()));
}

pub(crate) fn end_progress() {
    if let Some(bar) = PROGRESS.get() {
        bar.finish_and_clear();
    }
}

fn above_progress<T>(write: impl FnOnce() -> T) -> T {
    match PROGRESS.get() {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Spells out whatever could move the cursor, start a line or reorder text.
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_are_spelt_out() {
        assert_eq!(
            escape("a\n\x1b[2J\u{9b}\u{202e}"),
            r"a\n\u{1b}[2J\u{9b}\u{202e}"
        );
    }

    #[test]
    fn plain_and_escaped_text_stay_as_they_are() {
        let text = r#"it's "größer" \u{1b}"#;
        assert_eq!(escape(text), text);
    }
}
