//! The same thing, over and over, must leave the process as it was. `make endurance` has the full
//! counts.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};
use std::{env, thread};

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::{RecvComm, Result, SendComm};

use crate::footprint::Footprint;
use crate::job::Job;
use crate::nic_usage::on_one_machine;
use crate::rank::{pair, pairs};
use crate::setup::Setup;
use crate::traffic::{KIB, Plan, Stream, exchange, poll};

/// Asks for the full counts, and names the file that gets the figures.
const REPORT: &str = "MULTIRAIL_ENDURANCE_REPORT";

/// How many connections are open at once.
const BATCH: usize = 50;

/// Eager, and striped over every rail.
const BRIEF: Plan = Plan::once(&[8, 600 * KIB]);

fn count(quick: usize, full: usize) -> usize {
    env::var_os(REPORT).map_or(quick, |_| full)
}

fn job(setup: Setup) -> Job {
    on_one_machine(Job::of(1).on(setup))
        .longer(count(1, 30) as u32)
        .set("EFA_SIM_JITTER_US", 5)
        // What a thread has cached counts as in use. Without a fixed threshold, glibc keeps up to 64 MiB
        // of free memory resident at the top of a thread's arena, where `malloc_trim` does not reach.
        .set(
            "GLIBC_TUNABLES",
            "glibc.malloc.tcache_count=0:glibc.malloc.trim_threshold=131072",
        )
}

/// Call it after a warm-up, since pools keep the size of their peak.
fn assert_leaves_nothing(what: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    // Whatever is still closing would hide a leak of its size.
    thread::sleep(Duration::from_millis(300));
    let (before, start) = (Footprint::now(), Instant::now());
    work()?;
    let (time, after) = (start.elapsed(), before.assert_restored());
    if let Some(path) = env::var_os(REPORT) {
        let setup = Setup::current();
        let figures =
            format!("{what}, {setup}: {time:.0?}\n  before: {before}\n  after:  {after}\n");
        let report = File::options().append(true).create(true).open(path);
        report.unwrap().write_all(figures.as_bytes()).unwrap();
    }
    Ok(())
}

/// Each connection registers memory at both ends, and carries a message of its own.
fn use_and_close(comms: Vec<(SendComm, RecvComm)>, first_seed: usize) -> Result<()> {
    let mut streams = Vec::new();
    for ((sender, receiver), seed) in comms.iter().zip(first_seed..) {
        let sizes: &[_] = [&[8], &[9 * KIB]][seed % 2];
        let plan = Plan {
            seed,
            ..Plan::once(sizes)
        };
        streams.push((Stream::new(sender, plan)?, Stream::new(receiver, plan)?));
    }
    poll(|| {
        let mut all_done = true;
        for (out, into) in &mut streams {
            all_done &= out.step()? & into.step()?;
        }
        Ok(all_done.then_some(()))
    })
}

#[test]
fn connections_made_and_closed_leave_nothing_behind() {
    let connections = count(1000, 100_000);
    for setup in Setup::principal() {
        job(setup).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            let churn = |count: usize, batch| {
                (0..count)
                    .step_by(batch)
                    .try_for_each(|seed| use_and_close(pairs(&here, &there, batch)?, seed))
            };
            churn(8 * BATCH, 4 * BATCH)?;
            assert_leaves_nothing(&format!("{connections} connections"), || {
                churn(connections, BATCH)
            })
        });
    }
}

/// Before ABI v11 there is no `finalize`: the devices stay open, and a thread's endpoints end with it.
#[test]
fn init_and_finalize_cycles_leave_nothing_behind() {
    let cycles = count(6, 100);
    for setup in Setup::principal() {
        for version in [Version::V10, Version::V12] {
            job(setup).version(version).run(|rank| {
                let once = || {
                    let context = rank.init()?;
                    exchange(&pair(&context, &context)?, BRIEF)?;
                    context.finalize()
                };
                let on_a_thread = |_| thread::scope(|scope| scope.spawn(once).join().unwrap());
                (0..2).try_for_each(on_a_thread)?;
                assert_leaves_nothing(&format!("{cycles} cycles of {version}"), || {
                    (0..cycles).try_for_each(on_a_thread)
                })
            });
        }
    }
}

#[test]
fn messages_leave_nothing_behind() {
    const SIZES: &[usize] = &[8, 0, 64, 1, 500, 24, 100, 8, 9 * KIB];
    let messages = count(10_000, 10_000_000);
    for setup in Setup::principal() {
        job(setup).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            // One on each home rail, so that a probe finds all its sockets open.
            let [comms, _others @ ..] = [(); 4].map(|()| pair(&here, &there).unwrap());
            let plan = |count| Plan {
                count,
                window: 32,
                ..Plan::once(SIZES)
            };
            exchange(&comms, BRIEF)?;
            exchange(&comms, plan(5000))?;
            assert_leaves_nothing(&format!("{messages} messages"), || {
                exchange(&comms, plan(messages))
            })
        });
    }
}
