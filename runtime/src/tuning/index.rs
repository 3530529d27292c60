//! Finds a table's first matching row by binary search, however its rows overlap.

use std::collections::{BTreeMap, BTreeSet};

use super::cells::{Cells, Choice};
use super::names::Collective;
use super::question::{Question, Shape};
use super::row::Row;
use super::table::Table;

/// The rows that apply to one communicator.
#[derive(Debug, Default)]
pub(super) struct Index {
    /// Each row's line and choice. A row's number is its place here.
    rows: Vec<(u32, Choice)>,
    /// By collective, and by whether the buffers are registered.
    kinds: [[OfKind; 2]; Collective::ALL.len()],
}

#[derive(Debug, Default)]
struct OfKind {
    any_pipe_ops: Intervals,
    /// In ascending order.
    pipe_ops: Vec<u32>,
    /// For each of those.
    by_pipe_ops: Vec<Intervals>,
}

/// The sizes, cut wherever a row begins or ends.
#[derive(Debug, Default)]
struct Intervals {
    /// Each interval's least size, in ascending order.
    starts: Vec<u64>,
    /// Where each interval's `candidates` begin, and the cells that they name.
    covers: Vec<(u32, Cells)>,
    /// For each interval, the cell and number of the rows that cover it, in the table's order.
    candidates: Vec<(u8, u32)>,
}

impl Index {
    pub(super) fn new(table: &Table, shape: Shape) -> Self {
        let applies = |(_, row): &(u32, &Row)| {
            row.nodes.is_none_or(|it| it == shape.nodes)
                && row.ranks.is_none_or(|it| it == shape.ranks)
        };
        let (mut index, mut groups) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for (number, (line, row)) in (0..).zip(table.rows().filter(applies)) {
            index.rows.push((line, row.choice));
            for registered in [false, true] {
                if row.registered != Some(!registered) {
                    let group = groups.entry((row.collective, registered, row.pipe_ops));
                    group.or_default().push((number, row));
                }
            }
        }
        for ((collective, registered, pipe_ops), rows) in groups {
            let of = &mut index.kinds[collective as usize][usize::from(registered)];
            match pipe_ops {
                None => of.any_pipe_ops = Intervals::new(&rows),
                Some(count) => {
                    of.pipe_ops.push(count);
                    of.by_pipe_ops.push(Intervals::new(&rows));
                }
            }
        }
        index
    }

    /// The line and choice of the first row that matches `question` and names an `allowed` cell.
    #[inline]
    pub(super) fn find(&self, question: Question, allowed: Cells) -> Option<(u32, Choice)> {
        let of = &self.kinds[question.collective as usize][usize::from(question.registered)];
        let general = of.any_pipe_ops.find(question.bytes, allowed);
        // The counts start at 1 and differ, so `n`, which is usually small, is among the first `n`.
        let counts = &of.pipe_ops[..of.pipe_ops.len().min(question.pipe_ops as usize)];
        let place = counts.binary_search(&question.pipe_ops).ok();
        let specific = place.and_then(|it| of.by_pipe_ops[it].find(question.bytes, allowed));
        Some(self.rows[general.into_iter().chain(specific).min()? as usize])
    }
}

impl Intervals {
    fn new(rows: &[(u32, &Row)]) -> Self {
        // The rows that begin at each size, or end just below it.
        let mut edges = BTreeMap::<u64, Vec<_>>::new();
        for &(number, row) in rows {
            let cell = (row.choice.algorithm, row.choice.protocol);
            let sizes = [Some(*row.bytes.start()), row.bytes.end().checked_add(1)];
            for size in sizes.into_iter().flatten() {
                edges.entry(size).or_default().push((number, cell));
            }
        }
        let (mut intervals, mut open) = (Self::default(), BTreeMap::<_, BTreeSet<u32>>::new());
        for (start, rows) in edges {
            for (number, cell) in rows {
                let alike = open.entry(cell).or_default();
                if !alike.remove(&number) {
                    alike.insert(number);
                }
            }
            // Of the rows that name the same cell, only the first can ever be chosen.
            let firsts = (open.iter()).filter_map(|(&cell, alike)| Some((*alike.first()?, cell)));
            let firsts = BTreeMap::from_iter(firsts);
            let cover = (
                intervals.candidates.len() as u32,
                firsts.values().copied().collect(),
            );
            intervals.starts.push(start);
            intervals.covers.push(cover);
            for (number, (algorithm, protocol)) in firsts {
                (intervals.candidates).push((Cells::index(algorithm, protocol) as u8, number));
            }
        }
        intervals
    }

    /// The number of the first row that covers `bytes` and names an `allowed` cell.
    #[inline]
    fn find(&self, bytes: u64, allowed: Cells) -> Option<u32> {
        let begun = self.starts.partition_point(|&it| it <= bytes);
        let (first, cells) = self.covers[begun.checked_sub(1)?];
        if cells.and(allowed).is_empty() {
            return None;
        }
        // One of this interval's is allowed, so the search ends before the next interval's.
        let mut candidates = self.candidates[first as usize..].iter();
        Some(candidates.find(|it| allowed.contains_index(it.0.into()))?.1)
    }
}
