//! The findings, as lines that appear one by one or as JSON at the end.

use std::io;

use anyhow::{Result, ensure};
use serde::Serialize;
use terminal_size::{Width, terminal_size_of};
use textwrap::{Options, WordSplitter};

use crate::terminal::{self, BAD, DOUBTFUL, FAINT, GOOD, HEADING, Silent, escape, paint, print};
use crate::units::counted;

const STATUS_WIDTH: usize = 5;
const CHECK_WIDTH: usize = 14;
const INDENT: usize = STATUS_WIDTH + CHECK_WIDTH + 2;
const FIX: &str = "Fix: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Skipped,
    Warning,
    Failed,
}

/// One line of a check. A warning or a failure always has a fix.
#[derive(Debug, Serialize)]
pub(super) struct Finding {
    status: Status,
    message: String,
    fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(message: impl Into<String>) -> Self {
        Self::new(Status::Ok, message.into(), None)
    }

    pub(super) fn skipped(message: impl Into<String>) -> Self {
        Self::new(Status::Skipped, message.into(), None)
    }

    /// A job would run, though perhaps not as meant.
    pub(super) fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Status::Warning, message.into(), Some(fix.into()))
    }

    /// A job would fail, crawl or give wrong results.
    pub(super) fn failed(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Status::Failed, message.into(), Some(fix.into()))
    }

    fn new(status: Status, message: String, fix: Option<String>) -> Self {
        Self {
            status,
            message,
            fix,
        }
    }

    /// Replaces the fix of a warning or a failure, if `better` finds one for its message.
    pub(super) fn with_fix_from(mut self, better: impl FnOnce(&str) -> Option<String>) -> Self {
        self.fix = self.fix.map(|fix| better(&self.message).unwrap_or(fix));
        self
    }

    /// Turns a failure into a warning.
    pub(super) fn into_warning(self) -> Self {
        match self.status {
            Status::Failed => Self {
                status: Status::Warning,
                ..self
            },
            _ => self,
        }
    }
}

/// Scripts rely on the field names here and in [`Finding`]: add, but never rename.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    ok: bool,
    checks: Vec<Line>,
    #[serde(skip)]
    json: bool,
}

#[derive(Debug, Serialize)]
struct Line {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Report {
    pub(super) fn new(json: bool) -> Self {
        Self {
            ok: true,
            checks: Vec::new(),
            json,
        }
    }

    pub(super) fn add(
        &mut self,
        check: &'static str,
        findings: impl IntoIterator<Item = Finding>,
    ) -> Result<()> {
        for mut finding in findings {
            // JSON would let some control codes through to a terminal.
            finding.message = escape(&finding.message);
            finding.fix = finding.fix.as_deref().map(escape);
            self.ok &= finding.status != Status::Failed;
            let line = Line { check, finding };
            if !self.json {
                line.print()?;
            }
            self.checks.push(line);
        }
        Ok(())
    }

    /// Sums up, and is an error if a check failed.
    pub(super) fn finish(self) -> Result<()> {
        terminal::end_progress();
        if self.json {
            print(serde_json::to_string_pretty(&self)?)?;
        } else {
            let count = |status| {
                self.checks
                    .iter()
                    .filter(|line| line.finding.status == status)
                    .count()
            };
            let (failures, warnings) = (
                counted(count(Status::Failed), "failure"),
                counted(count(Status::Warning), "warning"),
            );
            let style = if self.ok { GOOD } else { BAD };
            print(format_args!(
                "\n{}",
                paint(style, format_args!("{failures}, {warnings}."))
            ))?;
        }
        ensure!(self.ok, Silent("a check failed"));
        Ok(())
    }
}

impl Line {
    fn print(&self) -> Result<()> {
        let Finding {
            status,
            message,
            fix,
        } = &self.finding;
        let (style, word) = match status {
            Status::Ok => (GOOD, "ok"),
            Status::Skipped => (FAINT, "skip"),
            Status::Warning => (DOUBTFUL, "warn"),
            Status::Failed => (BAD, "FAIL"),
        };
        let status = paint(style, format_args!("{word:STATUS_WIDTH$}"));
        print(format_args!(
            "{status} {:CHECK_WIDTH$} {}",
            self.check,
            wrap(message, INDENT)
        ))?;
        let Some(fix) = fix else { return Ok(()) };
        // A command must stay on one line, to be copied.
        let fix = if fix.starts_with("export ") {
            fix.clone()
        } else {
            wrap(fix, INDENT + FIX.len())
        };
        print(format_args!("{:INDENT$}{}{fix}", "", paint(HEADING, FIX)))
    }
}

/// Fits text that starts at column `indent` to the terminal. A log keeps a line per finding.
fn wrap(text: &str, indent: usize) -> String {
    match terminal_size_of(io::stdout()) {
        Some((Width(columns), _)) if usize::from(columns) > 2 * indent => {
            let options = Options::new(usize::from(columns) - indent).break_words(false);
            let lines = textwrap::wrap(text, options.word_splitter(WordSplitter::NoHyphenation));
            lines.join(&format!("\n{:indent$}", ""))
        }
        _ => text.into(),
    }
}
