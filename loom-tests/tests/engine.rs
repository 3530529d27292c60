//! Models of upkeep racing data calls for an engine's lock.
#![cfg(loom)]

use multirail_core::rdma::Engine;
use multirail_loom_tests::{Bound, Buffer, Model, Outcomes, Rig, Thread, explore_engine, spawn};

/// Starts a round of upkeep that finds the engine left alone, unless a call gets in first.
fn upkeep(engine: &Engine<Model>) -> Thread<()> {
    // This round only notices the calls made so far.
    Model::upkeep(engine);
    let engine = engine.clone();
    spawn(move || Model::upkeep(&engine))
}

#[test]
fn a_send_that_upkeep_turns_away_is_taken_later_and_once() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Exhaustive, |mut rig, [_, target]| {
        let receive = rig.receive();
        let upkeep = upkeep(&rig.engine);
        let racing = rig.sender.send(Rig::whole(&rig.source), 0).unwrap();
        upkeep.join();

        OUTCOMES.note(racing.map_or("turned away", |_| "taken"));
        let send = racing.unwrap_or_else(|| rig.send());
        assert_eq!(Rig::soon(|| rig.sender.test(send).unwrap()), Buffer::LEN);
        let sizes = Rig::soon(|| rig.receiver.test(receive).unwrap());
        assert_eq!(*sizes, [Buffer::LEN as u32]);
        assert_eq!((target.read(), rig.engine.dropped()), (Rig::MESSAGE, 0));
    });
    OUTCOMES.assert_were(["turned away", "taken"]);
}

#[test]
fn buffers_are_the_users_again_as_soon_as_upkeep_has_finished_their_requests() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(5), |mut rig, [source, target]| {
        let (receive, send) = (rig.receive(), rig.send());
        let upkeep = upkeep(&rig.engine);
        if rig.receiver.test(receive).unwrap().is_some() {
            OUTCOMES.note("received");
            assert_eq!(target.read(), Rig::MESSAGE);
            target.free();
        }
        if rig.sender.test(send).unwrap().is_some() {
            OUTCOMES.note("sent");
            source.free();
        }
        upkeep.join();
    });
    OUTCOMES.assert_were(["received", "sent"]);
}

#[test]
fn a_flush_is_queued_while_upkeep_holds_the_lock_and_then_ends() {
    explore_engine(Bound::Exhaustive, |mut rig, [_, target]| {
        let upkeep = upkeep(&rig.engine);
        let flush = rig.receiver.flush(Rig::whole(&rig.target)).unwrap();
        let flush = flush.expect("no request would mean that it is flushed");
        upkeep.join();

        assert!(Rig::soon(|| rig.receiver.test(flush).unwrap()).is_empty());
        target.free();
    });
}
