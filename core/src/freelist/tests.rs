use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::convert::Infallible;
use core::iter::from_fn;
use core::ptr::NonNull;

use proptest::prelude::*;
use static_assertions::{assert_eq_size, assert_impl_all, assert_not_impl_any};

use super::config::INDEX_BITS;
use super::*;
use crate::memory::{HeapPages, Pages};
use crate::sync::{AtomicUsize, Ordering};
use crate::testing::{on_flaky_threads, seeded};

assert_eq_size!(Option<Entry<[u8; 100], u64>>, usize);
assert_impl_all!(Entry<Cell<u8>, u8>: Send);
assert_not_impl_any!(Entry<Cell<u8>, u8>: Sync);
assert_not_impl_any!(Entry<u8, Cell<u8>>: Send, Sync);
assert_impl_all!(FreeList<Plain, HeapPages>: Send, Sync);

const PAGE: usize = 4096;
const PAGES: HeapPages = HeapPages::new(PAGE);

/// Items are counters, and a registration is the range of addresses it covers.
struct Plain;

impl Hooks for Plain {
    type Item = usize;
    type Registration = core::ops::Range<usize>;
    type Error = Infallible;

    fn register(&self, block: NonNull<[u8]>) -> Result<Self::Registration, Infallible> {
        Ok(block.addr().get()..block.addr().get() + block.len())
    }

    fn init(&self) -> Result<usize, Infallible> {
        Ok(0)
    }
}

fn plain(config: Config) -> FreeList<Plain, HeapPages> {
    FreeList::new(config, Plain, PAGES).unwrap()
}

/// Takes every entry, puts them back and says how many there were.
fn count_free<H: Hooks, P: Pages>(list: &FreeList<H, P>) -> usize {
    let entries: Vec<_> = from_fn(|| list.take()).collect();
    entries.into_iter().map(|entry| list.put(entry)).count()
}

#[test]
fn a_guard_puts_its_entry_back_even_in_a_panic() {
    let list = plain(Config::new(PAGE, 1));
    assert!(Guard::take(&list).is_none());
    assert_eq!(list.grow(), Ok(1));
    let outcome = std::panic::catch_unwind(core::panic::AssertUnwindSafe(|| {
        let mut guard = Guard::take(&list).unwrap();
        **guard = 1 + count_free(&list);
        panic!("while it is held");
    }));
    assert!(outcome.is_err());
    assert_eq!(**Guard::take(&list).unwrap(), 1);
    assert_eq!(count_free(&list), 1);
}

#[test]
fn a_guard_gives_up_its_entry_and_takes_it_again() {
    let list = plain(Config::new(PAGE, 1));
    list.grow().unwrap();
    let entry = Guard::take(&list).unwrap().into_entry();
    assert_eq!(count_free(&list), 0);
    drop(Guard::new(&list, entry));
    assert_eq!(count_free(&list), 1);
}

#[test]
#[should_panic = "another freelist"]
fn a_guard_refuses_an_entry_of_another_list_at_once() {
    let [ours, theirs] = [(); 2].map(|()| plain(Config::new(PAGE, 1)));
    theirs.grow().unwrap();
    core::mem::forget(Guard::new(&ours, theirs.take().unwrap()));
}

#[test]
fn a_guard_that_owns_its_list_frees_its_block() {
    let journal = Journal::default();
    let list = Rc::new(FreeList::new(Config::new(PAGE, 1), journal.clone(), PAGES).unwrap());
    list.grow().unwrap();
    let guard = Guard::take(list).unwrap();
    assert!(!journal.0.borrow().contains(&"deregister"));
    drop(guard);
    assert!(journal.0.borrow().contains(&"deregister"));
}

/// Hooks and pages that write down what is done to them.
#[derive(Clone, Default)]
struct Journal(Rc<RefCell<Vec<&'static str>>>);

struct NotesDrop(Journal, &'static str);

impl Drop for NotesDrop {
    fn drop(&mut self) {
        self.0.note(self.1);
    }
}

impl Journal {
    fn note(&self, event: &'static str) {
        self.0.borrow_mut().push(event);
    }
}

impl Hooks for Journal {
    type Item = NotesDrop;
    type Registration = NotesDrop;
    type Error = Infallible;

    fn register(&self, _: NonNull<[u8]>) -> Result<NotesDrop, Infallible> {
        self.note("register");
        Ok(NotesDrop(self.clone(), "deregister"))
    }

    fn init(&self) -> Result<NotesDrop, Infallible> {
        self.note("init");
        Ok(NotesDrop(self.clone(), "drop"))
    }

    fn fini(&self, _: &mut NotesDrop) {
        self.note("fini");
    }
}

// SAFETY: it forwards to `HeapPages`.
unsafe impl Pages for Journal {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        self.note("map");
        PAGES.map(len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        self.note("unmap");
        // SAFETY: the caller's promise.
        unsafe { PAGES.unmap(start, len) };
    }
}

fn journaled(config: Config) -> (FreeList<Journal, Journal>, Journal) {
    let journal = Journal::default();
    let list = FreeList::new(config, journal.clone(), journal.clone());
    (list.unwrap(), journal)
}

#[test]
fn a_block_is_undone_in_reverse_order() {
    let (list, journal) = journaled(Config::new(PAGE / 2, 1).capped(1));
    assert_eq!(list.grow(), Ok(1));
    assert_eq!(journal.0.take(), ["map", "register", "init"]);
    drop(list);
    assert_eq!(journal.0.take(), ["fini", "drop", "deregister", "unmap"]);
}

#[test]
fn items_without_buffers_map_nothing() {
    let (list, journal) = journaled(Config::new(0, 2));
    assert_eq!(list.grow(), Ok(2));
    assert_eq!(journal.0.take(), ["register", "init", "init"]);
    let mut entry = list.take().unwrap();
    assert!(entry.bytes_mut().is_empty());
    list.put(entry);
    drop(list);
    assert_eq!(
        journal.0.take(),
        ["fini", "fini", "drop", "drop", "deregister"]
    );
}

#[test]
fn an_entry_outlives_its_list_and_keeps_only_its_own_block() {
    let (list, journal) = journaled(Config::new(PAGE / 2 + 1, 1));
    assert_eq!([list.grow(), list.grow()], [Ok(1), Ok(1)]);
    let mut entry = list.take().unwrap();
    journal.0.take();
    drop(list);
    assert_eq!(journal.0.take(), ["fini", "drop", "deregister", "unmap"]);
    entry.bytes_mut().fill(1);
    assert_eq!(entry.registration().1, "deregister");
}

#[test]
#[should_panic = "another freelist"]
fn refuses_an_entry_of_another_list() {
    let (ours, theirs) = (plain(Config::new(8, 1)), plain(Config::new(8, 1)));
    theirs.grow().unwrap();
    ours.put(theirs.take().unwrap());
}

#[test]
fn refuses_impossible_configs() {
    for (config, error) in [
        (Config::new(8, 1).aligned(0), ConfigError::BadAlignment),
        (Config::new(8, 1).aligned(24), ConfigError::BadAlignment),
        (
            Config::new(8, 1).aligned(PAGE * 2),
            ConfigError::BadAlignment,
        ),
        (Config::new(8, 0), ConfigError::EmptyBlock),
        (Config::new(usize::MAX, 1), ConfigError::BlockTooLarge),
        (Config::new(usize::MAX / 4, 3), ConfigError::BlockTooLarge),
        (Config::new(0, 1 << INDEX_BITS), ConfigError::BlockTooLarge),
    ] {
        assert_eq!(FreeList::new(config, Plain, PAGES).err(), Some(error));
    }
}

#[test]
fn keeps_its_capacity_through_millions_of_cycles() {
    const CAP: usize = 7;
    const ROUNDS: usize = 500_000;
    let list = plain(Config::new(PAGE / 2 - 64, 2).capped(CAP));
    let uses = AtomicUsize::new(0);
    on_flaky_threads(4, |thread| {
        let mut used = 0;
        for _ in 0..ROUNDS {
            let mut entries = [list.take(), list.take()];
            if entries[1].is_none() {
                assert!(matches!(list.grow(), Ok(_) | Err(GrowError::AtCap)));
            }
            for entry in entries.iter_mut().flatten() {
                entry.bytes_mut()[0] = thread as u8;
                **entry += 1;
                used += 1;
            }
            for entry in entries.into_iter().flatten() {
                assert_eq!(entry.bytes()[0], thread as u8);
                list.put(entry);
            }
        }
        uses.fetch_add(used, Ordering::Relaxed);
    });
    while list.grow().is_ok() {}
    assert_eq!((list.capacity(), count_free(&list)), (CAP, CAP));
    let counted: usize = from_fn(|| list.take()).map(|entry| *entry).sum();
    assert_eq!(counted, uses.into_inner());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn buffers_are_aligned_zeroed_registered_and_apart(
        bytes in 1..6000usize,
        per_block in 1..6usize,
        alignment in (0..=12).prop_map(|bits| 1usize << bits),
        cap in 0..40usize,
    ) {
        let list = plain(Config::new(bytes, per_block).aligned(alignment).capped(cap));
        let grown: usize = from_fn(|| list.grow().ok()).sum();
        prop_assert_eq!((grown, list.capacity(), list.grow()), (cap, cap, Err(GrowError::AtCap)));
        let entries: Vec<_> = from_fn(|| list.take()).collect();
        prop_assert_eq!(entries.len(), cap);
        for mut entry in entries {
            let (start, pages) = (entry.address(), entry.registration());
            prop_assert_eq!((start % alignment, pages.start % PAGE, pages.end % PAGE), (0, 0, 0));
            prop_assert!(pages.start <= start && start + bytes <= pages.end);
            prop_assert_eq!(entry.bytes(), alloc::vec![0; bytes]);
            entry.bytes_mut().fill(1);
            list.put(entry);
        }
    }

    #[test]
    fn agrees_with_a_stack(
        per_block in 1..5usize,
        cap in 0..30usize,
        steps in prop::collection::vec((0..8, any::<prop::sample::Index>()), 0..300),
    ) {
        let list = plain(Config::new(0, per_block).capped(cap));
        // An item is zero until first taken, and then the number of the step that took it.
        let (mut stack, mut held) = (Vec::new(), Vec::new());
        for (step, (operation, pick)) in (1..).zip(steps) {
            if operation == 0 {
                let added = per_block.min(cap - stack.len() - held.len());
                prop_assert_eq!(list.grow(), (added > 0).then_some(added).ok_or(GrowError::AtCap));
                stack.resize(stack.len() + added, 0);
            } else if operation < 5 || held.is_empty() {
                let entry = list.take();
                prop_assert_eq!(entry.as_deref().copied(), stack.pop());
                held.extend(entry.map(|mut entry| {
                    *entry = step;
                    entry
                }));
            } else {
                let entry = held.swap_remove(pick.index(held.len()));
                stack.push(*entry);
                list.put(entry);
            }
            prop_assert_eq!(list.capacity(), stack.len() + held.len());
        }
        held.into_iter().for_each(|entry| list.put(entry));
    }
}
