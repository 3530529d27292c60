//! Models of the engine's try-lock.
#![cfg(loom)]

use multirail_core::internals::TryLock;
use multirail_loom_tests::{Bound, Payload, Shared, explore};

fn try_bump(lock: &TryLock<Payload>) -> usize {
    usize::from(lock.try_lock().inspect(|guard| guard.bump()).is_some())
}

#[test]
fn a_caller_and_upkeep_take_turns() {
    explore(Bound::Exhaustive, || {
        let lock = Shared::new(TryLock::new(Payload::new(0)));
        let upkeep = lock.spawn(|lock| try_bump(lock) + try_bump(lock));
        let turns = try_bump(&lock) + try_bump(&lock) + upkeep.join();
        assert!(turns > 0);
        assert_eq!(lock.try_lock().unwrap().get(), turns);
    });
}

#[test]
fn one_of_three_gets_in_and_the_lock_ends_open() {
    explore(Bound::Exhaustive, || {
        let lock = Shared::new(TryLock::new(Payload::new(0)));
        let (a, b) = (lock.spawn(try_bump), lock.spawn(try_bump));
        let turns = try_bump(&lock) + a.join() + b.join();
        assert!(turns > 0);
        assert_eq!(lock.try_lock().unwrap().get(), turns);
    });
}
