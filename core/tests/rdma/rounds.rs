//! An owner that goes round its connections has each queue read once a round.

use multirail_core::memory::MemoryKind;

use crate::failover::rig;
use crate::rig::Arena;

#[test]
fn a_round_of_refused_sends_and_tests_that_are_not_done_polls_once() {
    let rig = rig(true);
    let engine = rig.engine(1);
    let mut pairs: Vec<_> = (0..8).map(|_| rig.connect(&engine, &engine)).collect();
    let memory = Arena::of_kind(&engine, 8, MemoryKind::Cuda(0));
    // No send has the tag of a receive.
    let start = |pair: &mut (_, _)| rig.receive(&mut pair.1, &[(memory.all(), 1)]);
    let receives: Vec<_> = pairs.iter_mut().map(start).collect();
    rig.settle();
    let mut round = || {
        let before = rig.network.polls();
        for ((sender, receiver), &receive) in pairs.iter_mut().zip(&receives) {
            assert_eq!(sender.send(memory.all(), 0), Ok(None));
            assert_eq!(receiver.test(receive), Ok(None));
        }
        rig.network.polls() - before
    };
    round();
    assert_eq!([(); 5].map(|()| round()), [1; 5]);
}

#[test]
fn whichever_connection_is_left_calling_makes_progress_without_upkeep() {
    for left in 0..8 {
        let rig = rig(true);
        let (from, to) = (rig.engine(4), rig.engine(4));
        let mut pairs: Vec<_> = (0..8).map(|_| rig.connect(&from, &to)).collect();
        let (source, into) = (Arena::new(&from, 9000), Arena::new(&to, 9000));
        let start = |pair: &mut (_, _)| rig.receive(&mut pair.1, &[(into.all(), 0)]);
        let receives: Vec<_> = pairs.iter_mut().map(start).collect();
        rig.engines.borrow_mut().clear();
        for ((_, receiver), &receive) in pairs.iter_mut().zip(&receives) {
            assert_eq!(receiver.test(receive), Ok(None));
        }
        let (sender, receiver) = &mut pairs[left];
        let send = rig.send(sender, source.all(), 0);
        assert_eq!(rig.received(receiver, receives[left]), Ok(vec![9000]));
        assert_eq!(rig.sent(sender, send), Ok(9000));
    }
}
