//! Models of the queues between an engine and other threads.
#![cfg(loom)]

use std::iter::from_fn;

use multirail_core::internals::Handoff;
use multirail_loom_tests::{Bound, Payload, Shared, explore};

fn sorted(payloads: impl IntoIterator<Item = Payload>) -> Vec<usize> {
    let mut values: Vec<_> = payloads.into_iter().map(|payload| payload.get()).collect();
    values.sort_unstable();
    values
}

#[test]
fn a_push_that_the_engine_misses_leaves_the_queue_ready() {
    explore(Bound::Preemptions(3), || {
        let queue = Shared::new(Handoff::new(2));
        let pushers =
            [1, 2].map(|n| queue.spawn(move |queue| queue.push(Payload::new(n)).unwrap()));
        let early = [queue.try_pop(), queue.try_pop()];
        pushers.into_iter().for_each(|pusher| pusher.join());
        let later = from_fn(|| queue.try_pop());
        assert_eq!(sorted(early.into_iter().flatten().chain(later)), [1, 2]);
    });
}

#[test]
fn one_threads_pushes_come_out_in_order() {
    explore(Bound::Exhaustive, || {
        let queue = Shared::new(Handoff::new(2));
        let pusher =
            queue.spawn(|queue| (1..=2).for_each(|n| queue.push(Payload::new(n)).unwrap()));
        let early = [queue.try_pop(), queue.try_pop()];
        pusher.join();
        let all = early
            .into_iter()
            .flatten()
            .chain(from_fn(|| queue.try_pop()));
        assert!(all.map(|payload| payload.get()).eq([1, 2]));
    });
}

#[test]
fn a_push_of_the_engines_is_taken_or_given_back() {
    explore(Bound::Preemptions(3), || {
        let queue = Shared::new(Handoff::new(2));
        (1..=2).for_each(|n| queue.try_push(Payload::new(n)).unwrap());
        let poppers = [(); 2].map(|()| queue.spawn(Handoff::pop));
        let refused = queue.try_push(Payload::new(3)).err();
        let popped = poppers.map(|popper| popper.join().unwrap());
        if let Some(payload) = refused {
            queue.try_push(payload).unwrap();
        }
        let all = popped.into_iter().chain(from_fn(|| queue.pop()));
        assert_eq!(sorted(all), [1, 2, 3]);
    });
}
