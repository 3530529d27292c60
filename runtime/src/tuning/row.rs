//! One row of a table, in the format of NCCL's example tuner.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::cells::Choice;
use super::columns::COLUMNS;
use super::names::{Collective, UnknownName};

/// NCCL's `MAXCHANNELS`.
const MAX_CHANNELS: u32 = 64;
/// NCCL counts in `int`.
const MAX_COUNT: u32 = i32::MAX as u32;

/// A choice, and the collectives that it is for. `None` matches any value, and is written as -1.
///
/// It displays as a line of CSV.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// Their kind.
    pub collective: Collective,
    /// Their sizes.
    pub bytes: RangeInclusive<u64>,
    /// How to run them.
    pub choice: Choice,
    /// The communicator's hosts.
    pub nodes: Option<u32>,
    /// The communicator's ranks.
    pub ranks: Option<u32>,
    /// How many of them NCCL has grouped.
    pub pipe_ops: Option<u32>,
    /// Whether their buffers are registered.
    pub registered: Option<bool>,
}

impl Row {
    /// Reads a record's fields, or says what is wrong with them.
    pub(super) fn parse(fields: [&str; COLUMNS.len()]) -> Result<Self, String> {
        let field = |column: usize| Field {
            column: COLUMNS[column],
            text: fields[column],
        };
        let row = Self {
            collective: field(0).name()?,
            bytes: field(1).size(0)?..=field(2).size(u64::MAX)?,
            choice: Choice {
                algorithm: field(3).name()?,
                protocol: field(4).name()?,
                channels: field(5).count(0..=MAX_CHANNELS)?.filter(|&it| it != 0),
            },
            nodes: field(6).count(1..=MAX_COUNT)?,
            ranks: field(7).count(1..=MAX_COUNT)?,
            pipe_ops: field(8).optional_count(1..=MAX_COUNT)?,
            registered: field(9).optional_count(0..=1)?.map(|it| it == 1),
        };
        if row.bytes.is_empty() {
            let (least, most) = row.bytes.into_inner();
            return Err(format!("min_bytes {least} is more than max_bytes {most}"));
        }
        if let Some((nodes, ranks)) = row.nodes.zip(row.ranks).filter(|it| it.0 > it.1) {
            return Err(format!(
                "nNodes {nodes} is more than nRanks {ranks}, which counts the ranks of all nodes"
            ));
        }
        Ok(row)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Choice {
            algorithm,
            protocol,
            channels,
        } = self.choice;
        let (collective, least) = (self.collective, self.bytes.start());
        // A spreadsheet would round the largest number. NCCL's example reads -1 as that number too.
        match self.bytes.end() {
            &u64::MAX => write!(f, "{collective},{least},-1,{algorithm},{protocol}")?,
            most => write!(f, "{collective},{least},{most},{algorithm},{protocol}")?,
        }
        let registered = self.registered.map(u32::from);
        let counts = [channels, self.nodes, self.ranks, self.pipe_ops, registered];
        (counts.into_iter()).try_for_each(|count| write!(f, ",{}", count.map_or(-1, i64::from)))
    }
}

struct Field<'a> {
    column: &'static str,
    text: &'a str,
}

impl Field<'_> {
    fn name<T: FromStr<Err = UnknownName>>(&self) -> Result<T, String> {
        self.text.parse().map_err(|unknown| self.invalid(unknown))
    }

    /// Without what a spreadsheet adds to a whole number, as in `65,536` and `8.0`.
    fn number(&self) -> String {
        let whole = [".0", ".00"]
            .iter()
            .find_map(|it| self.text.strip_suffix(it));
        let groups = Vec::from_iter(whole.unwrap_or(self.text).split(','));
        match groups[1..].iter().all(|group| group.len() == 3) {
            true => groups.concat(),
            false => self.text.into(),
        }
    }

    /// Takes -1 for `unbounded`.
    fn size(&self, unbounded: u64) -> Result<u64, String> {
        let size = match &*self.number() {
            "-1" => Some(unbounded),
            // An exponent is a spreadsheet's rounding, and 1.500 may be a fraction or not.
            text if text.contains(['.', ',', '+']) => None,
            text => (parse_size::Config::new().with_binary().parse_size(text)).ok(),
        };
        size.ok_or_else(|| self.invalid("expected a whole number of bytes, such as 65536 or 64K"))
    }

    fn count(&self, range: RangeInclusive<u32>) -> Result<Option<u32>, String> {
        let text = self.number();
        match text.parse() {
            _ if text == "-1" => Ok(None),
            Ok(count) if range.contains(&count) => Ok(Some(count)),
            _ => Err(self.invalid(format_args!(
                "expected -1, or a whole number from {} to {}",
                range.start(),
                range.end()
            ))),
        }
    }

    fn optional_count(&self, range: RangeInclusive<u32>) -> Result<Option<u32>, String> {
        match self.text {
            "" => Ok(None),
            _ => self.count(range),
        }
    }

    fn invalid(&self, expected: impl fmt::Display) -> String {
        let start: String = self.text.chars().take(40).collect();
        format!("{} {start:?} is not valid: {expected}", self.column)
    }
}
