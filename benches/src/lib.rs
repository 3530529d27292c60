//! What the benchmarks share. `make bench-core` runs them.
//!
//! Each figure is wall time divided by the operations of all threads together, so perfect scaling
//! halves it with two threads.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion};

/// Runs `benchmarks` with the settings from the command line.
pub fn run(benchmarks: impl FnOnce(&mut Criterion)) {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    benchmarks(&mut criterion);
    criterion.final_summary();
}

/// Times `work(thread)` on `threads` threads that start together, until the last is done.
pub fn time_threads(threads: usize, work: impl Fn(usize) + Sync) -> Duration {
    let start = Barrier::new(threads);
    let timed = |thread| {
        start.wait();
        let began = Instant::now();
        work(thread);
        (began, Instant::now())
    };
    let (began, ended) = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads)
            .map(|thread| scope.spawn(move || timed(thread)))
            .collect();
        let own = timed(0);
        others
            .into_iter()
            .map(|other| other.join().expect("a thread of the benchmark panicked"))
            .fold(own, |all, one| (all.0.min(one.0), all.1.max(one.1)))
    });
    ended - began
}

/// Measures `operation(thread, iteration)` on one thread and on two.
pub fn on_one_and_two_threads(
    criterion: &mut Criterion,
    name: &str,
    operation: impl Fn(usize, usize) + Sync,
) {
    let mut group = criterion.benchmark_group(name);
    for threads in [1, 2] {
        group.bench_function(BenchmarkId::new("threads", threads), |bencher| {
            bencher.iter_custom(|total| {
                let each = (total as usize).div_ceil(threads);
                time_threads(threads, |thread| {
                    (0..each).for_each(|n| operation(thread, n))
                })
            });
        });
    }
}
