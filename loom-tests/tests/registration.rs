//! Models of `deregMr`, which is the drop of a registration, racing work on its memory.
//!
//! Each frees the buffer as soon as the drop returns. The clock stands still, so each also shows
//! that the drop needs no deadline, and closes no endpoint.
#![cfg(loom)]

use multirail_core::rdma::{Engine, Error};
use multirail_loom_tests::{Bound, Model, Outcomes, Rig, explore_engine, spawn};

/// Lets anything that was left behind touch the freed buffer.
fn run_on(engine: &Engine<Model>) {
    for _ in 0..4 {
        Model::upkeep(engine);
    }
    assert!(!engine.is_closed());
}

fn ending<T>(result: Result<Option<T>, Error>) -> &'static str {
    match result {
        Ok(Some(_)) => "done",
        Err(Error::Aborted) => "aborted",
        Ok(None) => panic!("the request outlived its registration"),
        Err(error) => panic!("the request failed otherwise: {error}"),
    }
}

/// How a request of `end` ends, if another thread tests it while this one deregisters its memory.
fn ending_of_race<End: Send + 'static, T: Send + 'static>(
    engine: &Engine<Model>,
    mut end: End,
    test: impl Fn(&mut End) -> Result<Option<T>, Error> + Copy + Send + 'static,
    deregister: impl FnOnce(),
) -> &'static str {
    let caller = spawn(move || {
        let ended = (0..3).find_map(|_| test(&mut end).transpose());
        (end, ended)
    });
    deregister();

    let (mut end, ended) = caller.join();
    let ending = ending(ended.map_or_else(|| test(&mut end), |ended| ended.map(Some)));
    run_on(engine);
    ending
}

#[test]
fn deregistering_a_source_races_the_progress_of_its_queued_write() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(5), |mut rig, [source, _]| {
        rig.nic.refuse_transfers(2);
        let (_, send) = (rig.receive(), rig.send());
        OUTCOMES.note(ending_of_race(
            &rig.engine,
            rig.sender,
            move |sender| sender.test(send),
            || {
                drop(rig.source);
                source.free();
            },
        ));
    });
    OUTCOMES.assert_were(["done", "aborted"]);
}

#[test]
fn deregistering_a_target_races_the_post_of_a_write_into_it() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(5), |mut rig, [_, target]| {
        let receive = rig.receive();
        let (mut sender, source) = (rig.sender, rig.source);
        let caller = spawn(move || {
            let posted = sender.send(Rig::whole(&source), 0);
            assert!(matches!(posted, Ok(_) | Err(Error::PeerAborted)));
            (sender, source)
        });
        drop(rig.target);
        let landed = target.read() == Rig::MESSAGE;
        target.free();

        let _still_open = caller.join();
        let ending = ending(rig.receiver.test(receive));
        assert!(landed || ending == "aborted");
        OUTCOMES.note(ending);
        run_on(&rig.engine);
    });
    OUTCOMES.assert_were(["done", "aborted"]);
}

#[test]
fn deregistering_finds_a_flush_that_was_queued_behind_upkeep() {
    explore_engine(Bound::Preemptions(5), |mut rig, [_, target]| {
        let engine = rig.engine.clone();
        let upkeep = spawn(move || Model::upkeep(&engine));
        let flush = rig.receiver.flush(Rig::whole(&rig.target)).unwrap();
        drop(rig.target);
        target.free();

        upkeep.join();
        ending(rig.receiver.test(flush.unwrap()));
        run_on(&rig.engine);
    });
}

/// The flush passes from one of the registration's counts to the other as they are being read.
#[test]
fn deregistering_races_the_post_of_a_queued_flush() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(5), |mut rig, [_, target]| {
        rig.nic.refuse_transfers(2);
        let flush = rig.receiver.flush(Rig::whole(&rig.target));
        let flush = flush.unwrap().unwrap();
        OUTCOMES.note(ending_of_race(
            &rig.engine,
            rig.receiver,
            move |receiver| receiver.test(flush),
            || {
                drop(rig.target);
                target.free();
            },
        ));
    });
    OUTCOMES.assert_were(["done", "aborted"]);
}

#[test]
fn deregistering_races_both_a_caller_and_upkeep() {
    explore_engine(Bound::Preemptions(2), |mut rig, [source, _]| {
        rig.nic.refuse_transfers(1);
        let (receive, send) = (rig.receive(), rig.send());
        Model::upkeep(&rig.engine);
        let (mut receiver, engine) = (rig.receiver, rig.engine.clone());
        let upkeep = spawn(move || Model::upkeep(&engine));
        let caller = spawn(move || {
            let tested = receiver.test(receive);
            assert!(matches!(tested, Ok(_) | Err(Error::PeerAborted)));
            receiver
        });
        drop(rig.source);
        source.free();

        let _still_open = (upkeep.join(), caller.join());
        ending(rig.sender.test(send));
        run_on(&rig.engine);
    });
}
