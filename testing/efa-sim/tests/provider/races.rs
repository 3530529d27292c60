//! Calls that old releases do not let overlap.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::client::{ANY, Node, close, pair};
use crate::process::{EFA, OLD, is_caught, passes};

const RACY: (&str, &str) = ("RELEASE", "2.4");

/// Does `slow` that many times, while another thread repeats `quick`.
fn overlap(rounds: usize, slow: impl Fn(), quick: impl Fn()) {
    struct Shared<T>(T);
    // SAFETY: the calls only reach the provider, which has a lock.
    unsafe impl<T> Send for Shared<T> {}

    let (quick, has_ended) = (Shared(quick), &AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(move || {
            let quick = quick;
            while !has_ended.load(Ordering::Relaxed) {
                quick.0();
            }
        });
        (0..rounds).for_each(|_| slow());
        has_ended.store(true, Ordering::Relaxed);
    });
}

fn insert_beside_polls(rounds: usize) {
    let (here, there) = pair();
    overlap(rounds, || _ = here.insert(there.name()), || _ = here.peek());
}

fn open_beside_closes(rounds: usize) {
    let node = Node::open(0, 0);
    let cycle = || close(node.another_endpoint().unwrap().endpoint);
    overlap(rounds, cycle, cycle);
}

#[test]
fn before_2_5_an_insert_on_efa_races_with_polls_and_transmits() {
    const RULE: &str = "point 19: fi_av_insert";
    for release in [OLD, RACY] {
        is_caught(RULE, &[EFA, release], || insert_beside_polls(usize::MAX));
    }
    is_caught(RULE, &[EFA, RACY], || {
        let (here, there) = pair();
        let message = here.memory(1, ANY);
        let insert = || _ = here.insert(there.name());
        overlap(usize::MAX, insert, || _ = here.send(message));
    });
    passes(&[EFA], || insert_beside_polls(1000));
    passes(&[RACY], || insert_beside_polls(1000));
}

#[test]
fn before_2_5_closing_an_endpoint_races_with_enabling_another() {
    for settings in [&[RACY][..], &[EFA, RACY]] {
        is_caught("point 19: an endpoint was enabled", settings, || {
            open_beside_closes(usize::MAX)
        });
    }
    passes(&[], || open_beside_closes(1000));
}
