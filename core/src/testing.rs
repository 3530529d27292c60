//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::sync::spurious::fail_weak_swaps;

/// Runs the same cases every time, unless `PROPTEST_RNG_SEED` picks others.
pub(crate) fn seeded() -> Config {
    let config = Config::default();
    Config {
        rng_seed: match config.rng_seed {
            RngSeed::Random => RngSeed::Fixed(1),
            chosen => chosen,
        },
        failure_persistence: None,
        ..config
    }
}

/// Runs `work` on each of `threads` threads, where half of all weak swaps fail spuriously.
pub(crate) fn on_flaky_threads(threads: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let work = &work;
            scope.spawn(move || {
                fail_weak_swaps(0x3d94_c1e7_0b5a_62f1);
                work(thread);
            });
        }
    });
}
