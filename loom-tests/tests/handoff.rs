//! Models of the queues between an engine and service threads.
#![cfg(loom)]

use std::iter::from_fn;

use multirail_core::internals::queue_waits;
use multirail_core::internals::{Inbound, Outbound};
use multirail_loom_tests::{Bound, Payload, Shared, explore};

fn sorted(payloads: impl IntoIterator<Item = Payload>) -> Vec<usize> {
    let mut values: Vec<_> = payloads.into_iter().map(|payload| payload.get()).collect();
    values.sort_unstable();
    values
}

#[test]
fn the_engine_never_waits_for_a_push() {
    explore(Bound::Preemptions(3), || {
        let queue = Shared::new(Inbound::new(2));
        let pushers =
            [1, 2].map(|n| queue.spawn(move |queue| queue.push(Payload::new(n)).unwrap()));
        let early = [queue.pop(), queue.pop()];
        pushers.into_iter().for_each(|pusher| pusher.join());
        let all = early.into_iter().flatten().chain(from_fn(|| queue.pop()));
        assert_eq!(sorted(all), [1, 2]);
        assert_eq!(queue_waits(), 0);
    });
}

#[test]
fn one_threads_pushes_come_out_in_order() {
    explore(Bound::Exhaustive, || {
        let queue = Shared::new(Inbound::new(2));
        let pusher =
            queue.spawn(|queue| (1..=2).for_each(|n| queue.push(Payload::new(n)).unwrap()));
        let early = [queue.pop(), queue.pop()];
        pusher.join();
        let all = early.into_iter().flatten().chain(from_fn(|| queue.pop()));
        assert!(all.map(|payload| payload.get()).eq([1, 2]));
        assert_eq!(queue_waits(), 0);
    });
}

#[test]
fn the_engine_never_waits_for_a_pop() {
    explore(Bound::Preemptions(3), || {
        let queue = Shared::new(Outbound::new(2));
        (1..=2).for_each(|n| queue.push(Payload::new(n)).unwrap());
        let poppers = [(); 2].map(|()| queue.spawn(Outbound::pop));
        let refused = queue.push(Payload::new(3)).err();
        let popped = poppers.map(|popper| popper.join().unwrap());
        if let Some(payload) = refused {
            queue.push(payload).unwrap();
        }
        let all = popped.into_iter().chain(from_fn(|| queue.pop()));
        assert_eq!(sorted(all), [1, 2, 3]);
        assert_eq!(queue_waits(), 0);
    });
}
