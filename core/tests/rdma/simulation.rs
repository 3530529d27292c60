//! Seeded runs. `MULTIRAIL_SEEDS=7` replays one seed, and `MULTIRAIL_SEEDS=0..5000` runs many.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fastrand::Rng;
use multirail_core::rdma::{Error, Options};
use multirail_core::sim::{Conditions, Fate, Kind, Usage};

use crate::rig::{EAGER, Engine, Rig, Slice};
use crate::traffic::{Shape, Traffic};

pub(crate) fn for_each_seed(default: Range<u64>, run: impl Fn(u64)) {
    let seeds = std::env::var("MULTIRAIL_SEEDS").map_or(default, |seeds| {
        let number = |text: &str| {
            text.trim()
                .parse::<u64>()
                .expect("MULTIRAIL_SEEDS is N or FROM..TO")
        };
        seeds.split_once("..").map_or_else(
            || number(&seeds)..number(&seeds) + 1,
            |(from, to)| number(from)..number(to),
        )
    });
    for seed in seeds {
        let _announcer = Announcer(seed);
        run(seed);
    }
}

struct Announcer(u64);

impl Drop for Announcer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "failed at seed {0}: replay it with MULTIRAIL_SEEDS={0}",
                self.0
            );
        }
    }
}

/// Steps `streams` until all are done.
fn run(rig: &Rig, streams: &mut [Traffic]) {
    let progress = |streams: &[Traffic]| streams.iter().map(Traffic::progress).sum::<usize>();
    while !streams.iter().all(Traffic::is_done) {
        let before = progress(streams);
        rig.until(|| {
            streams.iter_mut().for_each(|stream| stream.step().unwrap());
            (progress(streams) > before).then_some(())
        });
    }
    rig.settle();
    streams.iter().for_each(Traffic::assert_untouched);
}

/// Three engines that differ in their rails and options.
fn engines(rig: &Rig, random: &mut Rng) -> [Engine; 3] {
    [4, 4, random.usize(1..=4)].map(|rails| {
        let mut options = Options::default();
        (options.stripe_bytes_min, options.confirms_sends) = (32 << 10, false);
        options.eager_bytes_max = [Some(8192), Some(8192), Some(100), None][random.usize(..4)];
        rig.engine_with(rails, options)
    })
}

fn stream(rig: &Rig, engines: &[Engine], random: &mut Rng, receives: usize) -> Traffic {
    let mut any = || &engines[random.usize(..engines.len())];
    let ends = rig.connect(any(), any());
    let (window, bytes_max) = [(32, 2000), (8, 20_000), (3, 200_000), (1, 9000)][random.usize(..4)];
    Traffic::new(
        rig,
        ends,
        Shape {
            receives,
            window,
            bytes_max,
        },
        random.u64(..),
    )
}

pub(crate) fn assert_nothing_leaks(rig: Rig) {
    let network = rig.network.clone();
    drop(rig);
    assert_eq!(network.usage(), Usage::default());
}

/// Odd seeds have offloaded rails, which have rings. The others have batches.
pub(crate) fn hostile_either_way(seed: u64) -> Rig {
    let mut conditions = Conditions::hostile();
    conditions.offloaded = seed % 2 == 1;
    Rig::new(seed, conditions)
}

#[test]
fn random_traffic_arrives_intact() {
    for_each_seed(0..60, |seed| {
        let (rig, mut random) = (hostile_either_way(seed), Rng::with_seed(seed));
        let engines = engines(&rig, &mut random);
        let mut streams: Vec<_> = (0..4)
            .map(|_| stream(&rig, &engines, &mut random, 300))
            .collect();
        run(&rig, &mut streams);
        assert!(engines.iter().all(|engine| engine.dropped() == 0));
        drop((streams, engines));
        assert_nothing_leaks(rig);
    });
}

#[test]
fn random_tagged_traffic_arrives_intact() {
    for_each_seed(0..30, |seed| {
        let mut conditions = Conditions::hostile();
        conditions.tagged.unexpected = [16, 0, 1000][seed as usize % 3];
        let (rig, mut random) = (Rig::new(seed, conditions), Rng::with_seed(seed));
        let engines = [(); 3].map(|()| rig.tagged_engine());
        // More receives than a tag has numbers for.
        let mut streams: Vec<_> = (0..4)
            .map(|_| stream(&rig, &engines, &mut random, 700))
            .collect();
        run(&rig, &mut streams);
        assert!(engines.iter().all(|engine| engine.dropped() == 0));
        assert_eq!(rig.network.usage().unexpected, 0);
        drop((streams, engines));
        assert_nothing_leaks(rig);
    });
}

#[test]
fn pages_of_64_kib_work() {
    let mut conditions = Conditions::hostile();
    conditions.page_bytes = 64 << 10;
    let (rig, mut random) = (Rig::new(1, conditions), Rng::with_seed(1));
    for engines in [
        engines(&rig, &mut random),
        [(); 3].map(|()| rig.tagged_engine()),
    ] {
        let mut streams = [(); 3].map(|()| stream(&rig, &engines, &mut random, 300));
        run(&rig, &mut streams);
    }
    assert_nothing_leaks(rig);
}

#[test]
fn sequence_numbers_wrap_several_times() {
    const WRAP: usize = 1 << 16;
    for_each_seed(0..1, |seed| {
        let rig = Rig::hostile(seed);
        let ends = rig.pair();
        let eager = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&eager);
        rig.network.script(move |posting| {
            let is_eager = posting.kind == Kind::Send && posting.message[0] == EAGER;
            counter.fetch_add(is_eager.into(), Ordering::Relaxed);
            Fate::Deliver
        });
        let shape = Shape {
            receives: 5 * WRAP,
            window: 16,
            bytes_max: 100,
        };
        run(&rig, &mut [Traffic::new(&rig, ends, shape, seed)]);
        let eager = eager.load(Ordering::Relaxed);
        assert!(
            eager > 2 * WRAP,
            "eager messages have numbers of their own, and only {eager} were sent"
        );
    });
}

/// Starts other traffic on the same engines, lets it run a little, and aborts one end or both.
fn abort_a_neighbour(rig: &Rig, engines: &[Engine], random: &mut Rng, bystanders: &mut [Traffic]) {
    let mut victim = stream(rig, engines, random, 50);
    let len = victim.into.registration().memory().len;
    // This second registration keeps the keys valid, so that only a fence can stop a late write.
    let keeper = victim
        .into
        .register(victim.receiver.engine(), 0..len)
        .unwrap();
    for _ in 0..random.usize(..200) {
        victim.step().unwrap();
        bystanders
            .iter_mut()
            .for_each(|stream| stream.step().unwrap());
        rig.step();
    }
    if random.bool() {
        victim.from.deregister();
    }
    victim.into.deregister();
    let at_abort = victim.into.read(0..len);
    for _ in 0..random.usize(100..400) {
        bystanders
            .iter_mut()
            .for_each(|stream| stream.step().unwrap());
        rig.step();
    }
    assert!(
        victim.into.read(0..len) == at_abort,
        "a write landed after deregistration"
    );
    let refused = victim.receiver.receive(&[(Slice::EMPTY, 0)]).err();
    assert!(
        matches!(refused, None | Some(Error::Aborted | Error::PeerAborted)),
        "{refused:?}"
    );
    drop(keeper);
    if random.u8(..4) > 0 {
        // Long enough for the fence to be announced, so that the next abort hits its aftermath.
        rig.network.advance(Duration::from_millis(20));
    }
}

#[test]
fn aborts_touch_nothing_afterwards_and_cost_bystanders_nothing() {
    for_each_seed(0..60, |seed| {
        let (rig, mut random) = (hostile_either_way(seed), Rng::with_seed(seed));
        let engines = engines(&rig, &mut random);
        let mut streams: Vec<_> = (0..4)
            .map(|_| stream(&rig, &engines, &mut random, 300))
            .collect();
        for _ in 0..10 {
            abort_a_neighbour(&rig, &engines, &mut random, &mut streams);
        }
        run(&rig, &mut streams);
        drop((streams, engines));
        assert_nothing_leaks(rig);
    });
}
