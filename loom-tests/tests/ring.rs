//! Models of an entry of an advertisement ring. A ring has two here, so receives 1 and 3 share one.
//! A thread plays the NIC, and places the entry's words with no order.
#![cfg(loom)]

use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use multirail_core::internals::{RingEntry, RingWindow};
use multirail_loom_tests::{Bound, Outcomes, Shared, explore};
use zerocopy::{FromZeros, IntoBytes, transmute};

const CONNECTION: u64 = 5;

type Words = [u64; 12];

/// The entry of receive `number`. It differs from its predecessor in its number, address, last key and checksum.
fn entry(number: u64) -> Words {
    let words: Words = [
        CONNECTION << 8,
        0,
        number,
        0,
        0,
        number << 20,
        0,
        0,
        0,
        number,
        0,
        0,
    ];
    let mut entry: RingEntry = transmute!(words);
    entry.seal();
    transmute!(entry)
}

struct Ring([AtomicU64; 12]);

impl Ring {
    fn new(words: Words) -> Self {
        Self(words.map(AtomicU64::new))
    }

    /// Places the words that differ from one entry to the next.
    fn place(&self, number: u64) {
        for index in [11, 5, 2, 9] {
            self.0[index].store(entry(number)[index], Ordering::Relaxed);
        }
    }

    /// Whether the sender finds receive `number`. If it does, that must be whole.
    fn read(&self, number: u64) -> bool {
        let mut copy = RingEntry::new_zeroed();
        let is_there = copy.read(|at| self.0[at].load(Ordering::Relaxed), CONNECTION, number);
        assert!(!is_there || copy.as_bytes() == entry(number).as_bytes());
        is_there
    }
}

#[test]
fn a_torn_entry_is_read_whole_or_not_at_all() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Exhaustive, || {
        let ring = Shared::new(Ring::new(entry(1)));
        let nic = ring.spawn(|ring| ring.place(3));
        let sender = ring.spawn(|ring| ring.read(3));
        OUTCOMES.note(if sender.join() { "read" } else { "not yet" });
        nic.join();
        assert!(ring.read(3) && !ring.read(1));
    });
    OUTCOMES.assert_were(["read", "not yet"]);
}

#[test]
fn a_write_that_is_placed_again_never_hides_its_entry() {
    explore(Bound::Exhaustive, || {
        let ring = Shared::new(Ring::new(entry(1)));
        ring.place(3);
        let nic = ring.spawn(|ring| ring.place(3));
        assert!(ring.read(3));
        nic.join();
    });
}

/// Has the NIC place receive 1 again after the sender has read it, while the receiver advertises receive 3.
/// Returns whether that was written, and if so whether the sender finds it in the end.
fn race_a_late_write(awaits_completion: bool) -> Option<bool> {
    let state = Shared::new((Ring::new(entry(1)), AtomicBool::new(false)));
    let mut window = RingWindow::default();
    window.on_write_posted(1);
    assert_eq!(window.free_entry(3), None);
    window.note_read_before(2);
    let nic = state.spawn(|(ring, is_complete)| {
        ring.place(1);
        is_complete.store(true, Ordering::Release);
    });
    let receiver = state.spawn(move |(ring, is_complete)| {
        if !awaits_completion || is_complete.load(Ordering::Acquire) {
            window.on_write_done(1);
        }
        window.free_entry(3).map(|_| ring.place(3))
    });
    nic.join();
    receiver.join().map(|()| state.0.read(3))
}

#[test]
fn a_late_write_never_lands_on_the_next_lap() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Exhaustive, || {
        OUTCOMES.note(match race_a_late_write(true) {
            None => "sent as a message",
            Some(true) => "written",
            Some(false) => "lost",
        });
    });
    OUTCOMES.assert_were(["sent as a message", "written"]);
}

#[test]
fn without_the_wait_for_its_completion_it_would() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Preemptions(2), || {
        OUTCOMES.note(if race_a_late_write(false) == Some(true) {
            "written"
        } else {
            "lost"
        });
    });
    OUTCOMES.assert_were(["lost", "written"]);
}
