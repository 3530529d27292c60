//! Finds a table's first matching row by binary search, however its rows overlap.

use std::collections::{BTreeMap, BTreeSet};

use super::cells::{Cells, Choice};
use super::names::Collective;
use super::question::{Question, Shape};
use super::row::Row;
use super::table::Table;

/// The rows that apply to one communicator.
#[derive(Debug)]
pub(super) struct Index([OfCollective; Collective::ALL.len()]);

#[derive(Debug, Default)]
struct OfCollective {
    any_pipe_ops: Intervals,
    by_pipe_ops: BTreeMap<u32, Intervals>,
}

/// The sizes, cut wherever a row begins or ends.
#[derive(Debug, Default)]
struct Intervals {
    /// Each interval's least size, in ascending order.
    starts: Vec<u64>,
    /// The rows that cover each interval, in the table's order.
    candidates: Vec<Box<[Candidate]>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) line: u32,
    pub(super) choice: Choice,
    registered: Option<bool>,
}

impl Index {
    pub(super) fn new(table: &Table, shape: Shape) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (line, row) in table.rows() {
            if row.nodes.is_none_or(|it| it == shape.nodes)
                && row.ranks.is_none_or(|it| it == shape.ranks)
            {
                let group = groups.entry((row.collective, row.pipe_ops));
                group.or_default().push((line, row));
            }
        }
        let mut index = Self(Default::default());
        for ((collective, pipe_ops), rows) in groups {
            let (of, intervals) = (&mut index.0[collective as usize], Intervals::new(&rows));
            match pipe_ops {
                None => of.any_pipe_ops = intervals,
                Some(count) => drop(of.by_pipe_ops.insert(count, intervals)),
            }
        }
        index
    }

    /// The first row that matches `question` and names an `allowed` cell.
    #[inline]
    pub(super) fn find(&self, question: Question, allowed: Cells) -> Option<&Candidate> {
        let of = &self.0[question.collective as usize];
        let general = of.any_pipe_ops.find(question, allowed);
        let specific = of.by_pipe_ops.get(&question.pipe_ops);
        let specific = specific.and_then(|intervals| intervals.find(question, allowed));
        general.into_iter().chain(specific).min_by_key(|it| it.line)
    }
}

impl Intervals {
    fn new(rows: &[(u32, &Row)]) -> Self {
        // The rows that begin at each size, or end just below it.
        let mut edges = BTreeMap::<u64, Vec<usize>>::new();
        for (number, (_, row)) in rows.iter().enumerate() {
            let sizes = [Some(*row.bytes.start()), row.bytes.end().checked_add(1)];
            (sizes.into_iter().flatten()).for_each(|at| edges.entry(at).or_default().push(number));
        }
        // Of the rows that have the same cell and condition, only the first can ever be chosen.
        let mut open = BTreeMap::<_, BTreeSet<usize>>::new();
        let mut intervals = Self::default();
        for (start, numbers) in edges {
            for number in numbers {
                let Row {
                    choice, registered, ..
                } = rows[number].1;
                let key = (choice.algorithm, choice.protocol, registered);
                let alike = open.entry(key).or_default();
                if !alike.remove(&number) {
                    alike.insert(number);
                }
            }
            let firsts = BTreeSet::from_iter(open.values().filter_map(BTreeSet::first));
            let candidates = firsts.into_iter().map(|&number| {
                let (line, row) = rows[number];
                Candidate {
                    line,
                    choice: row.choice,
                    registered: row.registered,
                }
            });
            intervals.starts.push(start);
            intervals.candidates.push(candidates.collect());
        }
        intervals
    }

    #[inline]
    fn find(&self, question: Question, allowed: Cells) -> Option<&Candidate> {
        let begun = self.starts.partition_point(|&it| it <= question.bytes);
        self.candidates[begun.checked_sub(1)?].iter().find(|it| {
            allowed.contains(it.choice.algorithm, it.choice.protocol)
                && it.registered.is_none_or(|it| it == question.registered)
        })
    }
}
