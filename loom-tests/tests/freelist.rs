//! Models of the freelist.
#![cfg(loom)]

use std::iter::from_fn;
use std::ptr::NonNull;

use loom::alloc::Track;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering};
use multirail_core::freelist::{Config, EntryOf, FreeList, GrowError, Guard, Hooks};
use multirail_core::internals::fail_weak_swaps;
use multirail_core::memory::HeapPages;
use multirail_loom_tests::{Bound, Outcomes, Payload, Shared, explore, spawn};

/// Loom reports a registration that is never dropped, and so any entry that was lost.
#[derive(Default)]
struct Tracked {
    refuse_next: AtomicBool,
}

impl Hooks for Tracked {
    type Item = Payload;
    type Registration = Track<Payload>;
    type Error = ();

    fn register(&self, _: NonNull<[u8]>) -> Result<Track<Payload>, ()> {
        if self.refuse_next.swap(false, Ordering::Relaxed) {
            return Err(());
        }
        Ok(Track::new(Payload::new(7)))
    }

    fn init(&self) -> Result<Payload, ()> {
        Ok(Payload::new(0))
    }
}

type List = FreeList<Tracked, HeapPages>;

fn list(per_block: usize, cap: usize, blocks: usize) -> Shared<List> {
    Shared::new(unshared_list(per_block, cap, blocks))
}

fn unshared_list(per_block: usize, cap: usize, blocks: usize) -> List {
    let config = Config::new(0, per_block).capped(cap);
    let list = FreeList::new(config, Tracked::default(), HeapPages::new(8)).unwrap();
    (0..blocks).for_each(|_| assert_eq!(list.grow(), Ok(per_block)));
    list
}

fn take(list: &List) -> Option<EntryOf<Tracked>> {
    let entry = list.take()?;
    assert_eq!(entry.registration().get_ref().get(), 7);
    entry.bump();
    Some(entry)
}

/// Takes an entry and puts it back. Returns how many it got.
fn cycle(list: &List) -> usize {
    let Some(entry) = take(list) else { return 0 };
    list.put(entry);
    1
}

/// Checks that exactly `entries` are free, and that they were taken `uses` times in all.
fn audit(list: &List, entries: usize, uses: usize) {
    let free: Vec<_> = from_fn(|| list.take()).take(entries + 1).collect();
    assert_eq!((free.len(), list.capacity()), (entries, entries));
    assert_eq!(free.iter().map(|entry| entry.get()).sum::<usize>(), uses);
    free.into_iter().for_each(|entry| list.put(entry));
}

#[test]
fn a_head_that_left_and_came_back_is_noticed() {
    explore(Bound::Preemptions(4), || {
        let list = list(3, 3, 1);
        let victim = list.spawn(take);
        let (first, second) = (take(&list).unwrap(), take(&list).unwrap());
        list.put(first);
        list.put(victim.join().unwrap());
        list.put(second);
        audit(&list, 3, 3);
    });
}

#[test]
fn three_threads_share_two_entries() {
    explore(Bound::Preemptions(2), || {
        let list = list(2, 2, 1);
        let (a, b) = (list.spawn(cycle), list.spawn(cycle));
        let uses = cycle(&list) + a.join() + b.join();
        assert!(uses >= 2);
        audit(&list, 2, uses);
    });
}

#[test]
fn growth_races_take() {
    explore(Bound::Exhaustive, || {
        let list = list(1, 2, 1);
        let grower = list.spawn(List::grow);
        let taken: Vec<_> = [take(&list), take(&list)].into_iter().flatten().collect();
        let uses = taken.len();
        assert!((1..=list.capacity()).contains(&uses));
        assert_eq!(grower.join(), Ok(1));
        taken.into_iter().for_each(|entry| list.put(entry));
        audit(&list, 2, uses);
    });
}

#[test]
fn two_growers_race_a_taker() {
    explore(Bound::Preemptions(2), || {
        let list = list(1, 2, 0);
        let growers = [(); 2].map(|()| list.spawn(List::grow));
        let uses = cycle(&list);
        assert_eq!(growers.map(|grower| grower.join()), [Ok(1), Ok(1)]);
        audit(&list, 2, uses);
    });
}

#[test]
fn three_growers_stop_exactly_at_the_cap() {
    explore(Bound::Preemptions(2), || {
        let list = list(2, 3, 0);
        let (a, b) = (list.spawn(List::grow), list.spawn(List::grow));
        let outcomes = [list.grow(), a.join(), b.join()];
        for expected in [Ok(2), Ok(1), Err(GrowError::AtCap)] {
            assert!(outcomes.contains(&expected));
        }
        audit(&list, 3, 0);
    });
}

#[test]
fn a_failed_growth_does_not_use_up_the_cap() {
    explore(Bound::Preemptions(4), || {
        let list = list(1, 1, 0);
        list.hooks().refuse_next.store(true, Ordering::Relaxed);
        let other = list.spawn(|list| (list.grow(), cycle(list)));
        let (ours, theirs) = ((list.grow(), cycle(&list)), other.join());
        for expected in [Ok(1), Err(GrowError::Hook(()))] {
            assert!([ours.0, theirs.0].contains(&expected));
        }
        audit(&list, 1, ours.1 + theirs.1);
    });
}

#[test]
fn spurious_failures_lose_no_entry() {
    explore(Bound::Preemptions(3), || {
        let list = list(2, 2, 1);
        fail_weak_swaps(0b10_1101);
        let other = list.spawn(cycle);
        assert_eq!([cycle(&list), other.join()], [1, 1]);
        audit(&list, 2, 2);
    });
}

#[test]
fn guards_hand_one_entry_from_thread_to_thread() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Preemptions(4), || {
        let list = list(1, 1, 1);
        let use_one = |list: &List| Guard::take(list).map(|guard| guard.bump()).is_some();
        let other = list.spawn(use_one);
        let uses = usize::from(use_one(&list)) + usize::from(other.join());
        OUTCOMES.note(["neither", "one", "both"][uses]);
        audit(&list, 1, uses);
    });
    OUTCOMES.assert_were(["one", "both"]);
}

#[test]
fn the_last_guard_frees_the_list() {
    explore(Bound::Exhaustive, || {
        let list = Arc::new(unshared_list(2, 2, 1));
        let [ours, theirs] = [Arc::clone(&list), list].map(|list| Guard::take(list).unwrap());
        let other = spawn(move || theirs.bump());
        ours.bump();
        drop(ours);
        other.join();
    });
}
