use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::iter::from_fn;
use core::sync::atomic::AtomicBool;

use proptest::prelude::*;

use super::*;
use crate::testing::{on_flaky_threads, seeded};

fn take_all(pool: &IdPool) -> impl Iterator<Item = u32> {
    from_fn(|| pool.take().ok())
}

#[test]
fn hands_out_each_id_once_at_every_word_boundary() {
    for count in [0, 1, 63, 64, 65, 4095, 4096, 4097, 65_536] {
        let pool = IdPool::new(count);
        assert!(take_all(&pool).eq(0..count));
        assert_eq!(pool.take(), Err(Error::Exhausted));
        assert_eq!(pool.free(count), Err(Error::OutOfRange(count)));
    }
}

#[test]
fn a_stale_hint_does_not_hide_an_id() {
    let pool = IdPool::new(1);
    pool.full[0].store(FULL, Ordering::Relaxed);
    assert_eq!(pool.take(), Ok(0));
}

#[test]
fn keeps_its_capacity_through_millions_of_cycles() {
    let pool = IdPool::new(130);
    // The ids that the threads compete for then lie astride a word boundary.
    assert!(take_all(&pool).take(62).eq(0..62));
    let held: Vec<_> = (0..130).map(|_| AtomicBool::new(false)).collect();
    on_flaky_threads(4, |_| {
        for _ in 0..250_000 {
            let ids = [(); 3].map(|()| pool.take().unwrap());
            for id in ids {
                assert!(!held[id as usize].swap(true, Ordering::Relaxed));
            }
            for id in ids {
                held[id as usize].store(false, Ordering::Relaxed);
                pool.free(id).unwrap();
            }
        }
    });
    assert!(take_all(&pool).eq(62..130));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn agrees_with_a_set(
        count in 0..200u32,
        steps in prop::collection::vec(prop::option::weighted(0.4, 0..210u32), 0..1000),
    ) {
        let pool = IdPool::new(count);
        let mut free: BTreeSet<u32> = (0..count).collect();
        for step in steps {
            let Some(id) = step else {
                prop_assert_eq!(pool.take(), free.pop_first().ok_or(Error::Exhausted));
                continue;
            };
            let expected = if id >= count {
                Err(Error::OutOfRange(id))
            } else {
                free.insert(id).then_some(()).ok_or(Error::DoubleFree(id))
            };
            prop_assert_eq!(pool.free(id), expected);
        }
    }
}
