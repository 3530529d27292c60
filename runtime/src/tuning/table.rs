//! A cluster's table, as a CSV file.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::row::{COLUMNS, Row};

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
        // With one kind of line end, and one after the last record, the reader counts lines rightly.
        let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
        let text = text.replace('\r', "\n") + "\n";
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .comment(Some(b'#'))
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let (mut rows, mut record) = (Vec::new(), csv::StringRecord::new());
        while reader.read_record(&mut record).expect("any text is CSV") {
            let line = reader.position().line() as u32 - 1;
            let mut fields = Vec::from_iter(&record);
            while fields.pop_if(|last| last.is_empty()).is_some() {}
            if fields.first().is_none_or(|first| first.starts_with('#')) {
                continue;
            }
            let row = match rows.len() {
                Self::MAX_ROWS => Err(format!("a table has at most {} rows", Self::MAX_ROWS)),
                _ => Row::parse(&fields),
            };
            rows.push((line, row.map_err(|cause| BadRow { line, cause })?));
        }
        Ok(Self { rows })
    }

    /// The rows, each with its line in the file.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = (u32, &Row)> {
        self.rows.iter().map(|(line, row)| (*line, row))
    }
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
