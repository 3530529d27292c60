//! Models of the id pool. Under loom a word holds two ids.
#![cfg(loom)]

use std::iter::from_fn;

use multirail_core::idpool::{Error, IdPool};
use multirail_core::internals::fail_weak_swaps;
use multirail_loom_tests::{Bound, Payload, Shared, explore};

/// A pool whose ids guard the rows of a table.
struct Table {
    ids: IdPool,
    rows: Vec<Payload>,
}

impl Table {
    fn new(count: u32, taken: u32) -> Shared<Self> {
        let ids = IdPool::new(count);
        (0..taken).for_each(|id| assert_eq!(ids.take(), Ok(id)));
        let rows = (0..count).map(|_| Payload::new(0)).collect();
        Shared::new(Self { ids, rows })
    }

    fn take(&self) -> Option<u32> {
        let id = self.ids.take().ok()?;
        self.rows[id as usize].bump();
        Some(id)
    }

    fn free(&self, id: u32) {
        self.rows[id as usize].bump();
        self.ids.free(id).unwrap();
    }

    fn cycle(&self) {
        self.free(self.take().expect("there is an id for each thread"));
    }

    fn take_rest(&self) -> Vec<u32> {
        from_fn(|| self.take()).collect()
    }
}

#[test]
fn exhaustion_races_free() {
    explore(Bound::Exhaustive, || {
        let table = Table::new(3, 3);
        let freer = table.spawn(|table| table.free(1));
        let mut taken = Vec::from_iter(table.take());
        freer.join();
        taken.extend(table.take_rest());
        assert_eq!(taken, [1]);
    });
}

#[test]
fn an_id_that_is_free_throughout_is_found() {
    explore(Bound::Preemptions(3), || {
        let table = Table::new(2, 2);
        let searcher = table.spawn(Table::take);
        let freer = table.spawn(|table| table.free(0));
        table.free(1);
        let ours = table.take();
        freer.join();
        let theirs = searcher.join();
        assert!(ours.is_some() || theirs == Some(1));
        let mut all = [
            Vec::from_iter(ours),
            Vec::from_iter(theirs),
            table.take_rest(),
        ]
        .concat();
        all.sort_unstable();
        assert_eq!(all, [0, 1]);
    });
}

#[test]
fn a_word_freed_while_being_marked_full_is_still_preferred() {
    explore(Bound::Exhaustive, || {
        let table = Table::new(4, 2);
        let freer = table.spawn(|table| table.free(0));
        let first = table.take().unwrap();
        freer.join();
        assert_eq!(table.take(), Some(if first == 0 { 2 } else { 0 }));
    });
}

#[test]
fn one_of_two_frees_is_a_double_free() {
    explore(Bound::Exhaustive, || {
        let table = Table::new(1, 1);
        let other = table.spawn(|table| table.ids.free(0));
        let outcomes = [table.ids.free(0), other.join()];
        assert!(outcomes.contains(&Ok(())) && outcomes.contains(&Err(Error::DoubleFree(0))));
    });
}

#[test]
fn three_threads_never_share_an_id() {
    explore(Bound::Preemptions(3), || {
        let table = Table::new(3, 0);
        let others = [(); 2].map(|()| table.spawn(Table::cycle));
        table.cycle();
        others.into_iter().for_each(|other| other.join());
        assert_eq!(table.take_rest(), [0, 1, 2]);
    });
}

#[test]
fn spurious_failures_lose_no_id() {
    explore(Bound::Preemptions(4), || {
        let table = Table::new(2, 0);
        fail_weak_swaps(0b1011);
        let other = table.spawn(Table::cycle);
        table.cycle();
        other.join();
        assert_eq!(table.take_rest(), [0, 1]);
    });
}
