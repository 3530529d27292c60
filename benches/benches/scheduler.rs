//! Choose the rails for one message. An engine's lock already guards its scheduler, so `ours` has
//! one for each thread, and `mutex` shows what sharing one would cost.

use std::hint::black_box;
use std::sync::Mutex;

use criterion::{BenchmarkId, Criterion};
use multirail_benches::{on_one_and_two_threads, run, time_threads};
use multirail_core::rail::MAX_RAILS;
use multirail_core::scheduler::{Scheduler, Transfer};
use multirail_core::time::Instant;

const STRIPE_BYTES_MIN: u32 = 128 << 10;

/// A scheduler whose rails differ a little in speed, and each have `queued_bytes` in flight.
fn loaded(queued_bytes: u32) -> Scheduler {
    let mut scheduler = Scheduler::new(STRIPE_BYTES_MIN);
    for rail in 0..MAX_RAILS {
        scheduler.started(rail, (1 << 20) + queued_bytes, || Instant(0));
        scheduler.finished(rail, 1 << 20, Instant(90_000 - 1000 * rail as u64));
    }
    scheduler
}

/// Measures plans for messages of about `len` bytes, which must each have `stripes` stripes.
fn plans(criterion: &mut Criterion, case: &str, len: u32, queued_bytes: u32, stripes: usize) {
    let plan = |scheduler: &mut Scheduler, n: usize| {
        let plan = scheduler.plan(Transfer {
            len: len + n as u32 % 1024,
            destination: n as u32,
            rails: black_box(MAX_RAILS),
            stripes_max: black_box(MAX_RAILS),
        });
        assert_eq!(black_box(&plan).len(), stripes);
    };

    let mut group = criterion.benchmark_group(format!("scheduler/{case}/ours"));
    for threads in [1, 2] {
        group.bench_function(BenchmarkId::new("threads", threads), |bencher| {
            bencher.iter_custom(|total| {
                time_threads(threads, |_| {
                    let mut own = loaded(queued_bytes);
                    // `black_box` keeps the compiler from hoisting the work that depends only on
                    // the rails.
                    (0..(total as usize).div_ceil(threads))
                        .for_each(|n| plan(black_box(&mut own), n));
                })
            });
        });
    }
    group.finish();

    let shared = Mutex::new(loaded(queued_bytes));
    on_one_and_two_threads(criterion, &format!("scheduler/{case}/mutex"), |_, n| {
        plan(&mut shared.lock().unwrap(), n);
    });
}

fn main() {
    run(|criterion| {
        plans(criterion, "short, whole", 32 << 10, 0, 1);
        plans(
            criterion,
            "long, whole behind a deep window",
            1 << 20,
            4 << 20,
            1,
        );
        plans(criterion, "long, striped", 1 << 20, 0, MAX_RAILS);
    });
}
