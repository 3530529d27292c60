//! A table's columns, and where a header puts them.

use super::names::letters;

/// As NCCL names and orders them.
pub(super) const COLUMNS: [&str; 10] = [
    "collective_type",
    "min_bytes",
    "max_bytes",
    "algorithm",
    "protocol",
    "channels",
    "nNodes",
    "nRanks",
    "numPipeOps",
    "regBuff",
];
/// What each column's name has in it, however a header spells it.
const KEYWORDS: [&str; COLUMNS.len()] = [
    "coll", "minbytes", "maxbytes", "algo", "proto", "channels", "nodes", "ranks", "pipe", "regbuf",
];
/// The rest may be left out.
const REQUIRED: usize = 8;

/// Each column's place in a record.
pub(super) struct Layout {
    places: [Option<usize>; COLUMNS.len()],
    /// The most fields in a record.
    width: usize,
}

impl Layout {
    /// For a table with no header.
    pub(super) fn standard() -> Self {
        Self {
            places: std::array::from_fn(Some),
            width: COLUMNS.len(),
        }
    }

    /// Returns `None` if the record is not a header. Columns with other names are ignored.
    pub(super) fn of_header(fields: &[&str]) -> Result<Option<Self>, String> {
        let names = Vec::from_iter(fields.iter().map(|field| letters(field)));
        let places = KEYWORDS.map(|keyword| {
            Vec::from_iter((0..names.len()).filter(|&place| names[place].contains(keyword)))
        });
        if places.iter().filter(|it| !it.is_empty()).count() < REQUIRED / 2 {
            return Ok(None);
        }
        for (number, (column, places)) in COLUMNS.iter().zip(&places).enumerate() {
            match places.len() {
                0 if number < REQUIRED => return Err(format!("the header lacks {column}")),
                2.. => return Err(format!("the header has more than one name like {column}")),
                _ => {}
            }
        }
        Ok(Some(Self {
            places: places.map(|it| it.first().copied()),
            width: fields.len(),
        }))
    }

    /// A record's fields in the order of [`COLUMNS`]. One that is left out is empty.
    pub(super) fn arrange<'a>(
        &self,
        fields: &[&'a str],
    ) -> Result<[&'a str; COLUMNS.len()], String> {
        if !(REQUIRED..=self.width).contains(&fields.len()) {
            let expected = match self.width {
                ..=REQUIRED => REQUIRED.to_string(),
                width => format!("{REQUIRED} to {width}"),
            };
            return Err(format!(
                "expected {expected} fields, but found {}. The columns are {}, and a comment starts with #",
                fields.len(),
                COLUMNS.join(",")
            ));
        }
        Ok((self.places).map(|place| {
            place
                .and_then(|it| fields.get(it))
                .copied()
                .unwrap_or_default()
        }))
    }
}
