//! A cluster's table, as a CSV file.

use std::fmt;
use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use siphasher::sip::SipHasher13;

use super::columns::{COLUMNS, Layout};
use super::row::Row;

/// Rows in the order of their precedence. It displays as a CSV file, which NCCL's example tuner
/// reads too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// Each with its line in the file.
    rows: Vec<(u32, Row)>,
}

/// A line that is not a valid row.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct BadRow {
    /// Counted from 1.
    pub line: u32,
    /// What is wrong with it.
    pub cause: String,
}

/// Why a file cannot be used as a table.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    /// The system's error.
    #[error("the tuning table {0:?} cannot be read: {1}")]
    Unreadable(PathBuf, io::Error),
    /// It is longer than [`Table::MAX_BYTES`].
    #[error("the tuning table {0:?} is larger than the limit of {limit} MiB", limit = Table::MAX_BYTES >> 20)]
    TooLarge(PathBuf),
    /// Its first bad row.
    #[error("the tuning table {0:?}, {1}")]
    BadRow(PathBuf, BadRow),
}

impl Table {
    /// The most rows in a table.
    pub const MAX_ROWS: usize = 10_000;
    /// The length of the longest file.
    pub const MAX_BYTES: u64 = 4 << 20;
    /// The width of a [`digest`](Self::digest).
    pub const DIGEST_BITS: u32 = 24;

    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self, TableError> {
        let mut bytes = Vec::new();
        let length = File::open(path)
            .and_then(|file| file.take(Self::MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| TableError::Unreadable(path.into(), error))?;
        if length as u64 > Self::MAX_BYTES {
            return Err(TableError::TooLarge(path.into()));
        }
        Self::parse(&bytes).map_err(|row| TableError::BadRow(path.into(), row))
    }

    /// Reads a file's contents.
    pub fn parse(bytes: &[u8]) -> Result<Self, BadRow> {
        let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
        let (mut rows, mut layout) = (Vec::new(), Layout::standard());
        for (line, text) in (1..).zip(text.split(['\n', '\r'])) {
            let bad = |cause| BadRow { line, cause };
            let record = record(text);
            let mut fields = Vec::from_iter(&record);
            while fields.pop_if(|last| last.is_empty()).is_some() {}
            if fields.is_empty() {
                continue;
            }
            if let Some(header) = Layout::of_header(&fields).map_err(bad)? {
                layout = header;
                continue;
            }
            if rows.len() == Self::MAX_ROWS {
                return Err(bad(format!("a table has at most {} rows", Self::MAX_ROWS)));
            }
            rows.push((
                line,
                layout.arrange(&fields).and_then(Row::parse).map_err(bad)?,
            ));
        }
        Ok(Self { rows })
    }

    /// Tells tables apart by their rows, however those are written. It is never 0.
    pub fn digest(&self) -> u32 {
        let mut hasher = SipHasher13::new();
        hasher.write(self.to_string().as_bytes());
        ((hasher.finish() >> (u64::BITS - Self::DIGEST_BITS)) as u32).max(1)
    }

    /// The rows, each with its line in the file.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (u32, &Row)> {
        self.rows.iter().map(|(line, row)| (*line, row))
    }
}

/// One line's fields, without its comment. No field has a line break, so a stray quote spoils one line.
fn record(line: &str) -> csv::StringRecord {
    // A spreadsheet's `#N/A` is no comment.
    let line = line.split(" #").next().unwrap_or_default();
    let start = line.trim_start_matches(['\u{feff}', ' ', '"', '\t']);
    // Making a reader takes microseconds, and a file may have millions of empty lines.
    if start.starts_with('#') || !start.contains(|it| !" \",;\t".contains(it)) {
        return csv::StringRecord::new();
    }
    // Where the comma is the decimal mark, spreadsheets write semicolons.
    let delimiter = [b';', b',', b'\t']
        .into_iter()
        .max_by_key(|&it| line.matches(char::from(it)).count());
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter.unwrap_or(b','))
        .trim(csv::Trim::All)
        .from_reader(line.as_bytes());
    reader.records().flatten().next().unwrap_or_default()
}

/// Numbers the rows by the lines on which they are displayed.
impl FromIterator<Row> for Table {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        Self {
            rows: (2..).zip(rows).collect(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# {}", COLUMNS.join(","))?;
        self.rows().try_for_each(|(_, row)| writeln!(f, "{row}"))
    }
}
