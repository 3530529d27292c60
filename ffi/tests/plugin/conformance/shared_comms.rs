//! One communicator for several ranks, made as NCCL 2.18 to 2.26 make it under PXN.

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, RecvComm, Result, SendComm};

use crate::footprint::Footprint;
use crate::job::Job;
use crate::rank::pair;
use crate::setup::{Protocol, Setup};
use crate::traffic::{KIB, Plan, exchange, poll};

const RANKS: usize = 8;

/// Each rank has a listener and a connect. Either side polls them in turn until one gives a
/// communicator. The receiver then closes all its listeners, and the sender just stops polling.
fn shared_pair(
    from: &Context,
    to: &Context,
    random: &mut fastrand::Rng,
) -> Result<(SendComm, RecvComm)> {
    let device = Setup::current().device;
    let mut listeners = Result::<Vec<_>>::from_iter((0..RANKS).map(|_| to.listen(device)))?;
    let handles = listeners.iter().map(|listener| listener.handle());
    let mut connectors = Vec::from_iter(handles.map(|handle| from.connector(device, handle)));
    let (mut sender, mut receiver) = (None, None);
    poll(|| {
        let rank = random.usize(..RANKS);
        match (random.bool(), &sender, &receiver) {
            (true, None, _) => sender = connectors[rank].connect()?,
            (false, _, None) => receiver = listeners[rank].accept()?,
            (false, _, Some(_)) => drop(listeners.pop()),
            (true, Some(_), _) => {}
        }
        Ok((sender.is_some() && listeners.is_empty()).then_some(()))
    })?;
    Ok(sender.zip(receiver).unwrap())
}

#[test]
fn both_ends_keep_the_same_connection_and_the_losers_leave_nothing() {
    const PLAN: Plan = Plan::once(&[8, 100 * KIB]);
    let sharing = Setup::principal().into_iter();
    for setup in sharing.filter(|setup| setup.protocol == Protocol::Rdma) {
        // Those of NCCL 2.21 and 2.26.
        for version in [Version::V8, Version::V10] {
            Job::of(1).on(setup).version(version).run(|rank| {
                let (context, log) = (rank.init()?, Capture::all_threads());
                assert_eq!(context.properties(setup.device)?.max_recvs, 8);
                let mut random = fastrand::Rng::with_seed(1);
                // A receive that is being tested keeps the engine from whoever connects.
                let (_sender, receiver) = pair(&context, &context)?;
                let mut buffer = receiver.register(8)?;
                let mut earlier = poll(|| receiver.irecv(&mut [buffer.slot(.., 0)]))?;
                let mut connect = |times| {
                    (0..times).try_for_each(|time| {
                        assert!(time % 2 == 0 || !earlier.test()?);
                        exchange(&shared_pair(&context, &context, &mut random)?, PLAN)
                    })
                };
                connect(10)?;
                let before = Footprint::now();
                connect(100)?;
                before.assert_restored();
                assert_eq!(log.warnings(), [""; 0]);
                Ok(())
            });
        }
    }
}
