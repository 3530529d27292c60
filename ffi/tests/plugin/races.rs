//! Calls that EFA's providers do not let overlap before libfabric 2.5. The simulator ends a process
//! in which they do.

use std::thread;

use multirail_nccl_abi::client::Result;

use crate::job::Job;
use crate::rank::pair;
use crate::setup::Setup;
use crate::traffic::{Plan, exchange};

const BRIEF: Plan = Plan::once(&[8, 20_000]);

fn on_libfabric_2_4(setup: Setup) -> Job {
    Job::of(1).on(setup).set("EFA_SIM_RELEASE", "2.4")
}

#[test]
fn new_peers_connect_beside_traffic() {
    for setup in [Setup::P5_EFA, Setup::P4D] {
        on_libfabric_2_4(setup).run(|rank| {
            let busy = rank.init()?;
            let comms = pair(&busy, &busy)?;
            let connect = || -> Result<()> {
                let peer = rank.init()?;
                exchange(&pair(&busy, &peer)?, BRIEF)?;
                exchange(&pair(&peer, &busy)?, BRIEF)
            };
            thread::scope(|scope| {
                let connecting = scope.spawn(|| (0..10).try_for_each(|_| connect()));
                while !connecting.is_finished() {
                    exchange(&comms, BRIEF)?;
                }
                connecting.join().unwrap()
            })
        });
    }
}

#[test]
fn communicators_open_while_others_close() {
    for setup in [Setup::P5, Setup::P5_EFA, Setup::P4D] {
        on_libfabric_2_4(setup).run(|rank| {
            let _keeps_the_plugin_started = rank.init()?;
            let cycle = || rank.init()?.listen(setup.device).map(drop);
            thread::scope(|scope| {
                let threads = [(); 3].map(|()| scope.spawn(|| (0..20).try_for_each(|_| cycle())));
                threads.into_iter().try_for_each(|it| it.join().unwrap())
            })
        });
    }
}
