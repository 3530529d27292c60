//! Models of the message window. Each starts on the last number before the wrap.
#![cfg(loom)]

use multirail_core::internals::fail_weak_swaps;
use multirail_core::msgbuff::{MsgBuff, Reason, Seq, Status};
use multirail_loom_tests::{Bound, Outcomes, Payload, Shared, explore};

type Buff = MsgBuff<Payload, Payload>;
type Outcome = Result<Option<(usize, usize)>, Reason>;

const FIRST: Seq = Seq(u16::MAX);
const SECOND: Seq = Seq(0);

fn publish(buff: &Buff, seq: Seq, value: usize) -> Outcome {
    let pair = buff
        .publish(seq, Payload::new(value))
        .map_err(|refused| refused.reason)?;
    Ok(pair.map(|(message, request)| (message.get(), request.get())))
}

fn wait(buff: &Buff, seq: Seq, value: usize) -> Outcome {
    let pair = buff
        .wait(seq, Payload::new(value))
        .map_err(|refused| refused.reason)?;
    Ok(pair.map(|(message, request)| (message.get(), request.get())))
}

fn claim(buff: &Buff, seq: Seq) -> Option<usize> {
    buff.claim(seq).map(|message| message.get())
}

fn withdraw(buff: &Buff, seq: Seq) -> Option<usize> {
    buff.withdraw(seq).map(|request| request.get())
}

/// A window whose first `met` numbers are met and not completed.
fn window(size: usize, met: u16) -> Buff {
    let buff = Buff::new(size, FIRST);
    for seq in (0..met).map(|offset| FIRST.plus(offset)) {
        assert_eq!(
            (publish(&buff, seq, 0), claim(&buff, seq)),
            (Ok(None), Some(0))
        );
    }
    buff
}

#[test]
fn publish_races_claim() {
    explore(Bound::Exhaustive, || {
        let buff = Shared::new(window(2, 0));
        let claimer = buff.spawn(|buff| claim(buff, FIRST));
        assert_eq!(publish(&buff, FIRST, 1), Ok(None));
        assert_eq!(claimer.join().xor(claim(&buff, FIRST)), Some(1));
    });
}

fn publish_against_wait() {
    let buff = Shared::new(window(2, 0));
    let publisher = buff.spawn(|buff| publish(buff, FIRST, 1));
    let waited = wait(&buff, FIRST, 2).unwrap();
    assert_eq!(waited.xor(publisher.join().unwrap()), Some((1, 2)));
    assert_eq!(buff.complete(FIRST), Ok(()));
}

#[test]
fn publish_races_wait_and_exactly_one_gets_the_pair() {
    explore(Bound::Exhaustive, publish_against_wait);
}

#[test]
fn spurious_failures_lose_no_pair() {
    explore(Bound::Preemptions(4), || {
        fail_weak_swaps(0b101);
        publish_against_wait();
    });
}

#[test]
fn one_of_two_publishers_is_a_repeat() {
    explore(Bound::Preemptions(2), || {
        let buff = Shared::new(window(2, 0));
        let publishers = [1, 2].map(|n| buff.spawn(move |buff| publish(buff, FIRST, n)));
        let waited = wait(&buff, FIRST, 3).unwrap();
        let (winner, published) = match publishers.map(|publisher| publisher.join()) {
            [Ok(pair), Err(Reason::Repeat)] => (1, pair),
            [Err(Reason::Repeat), Ok(pair)] => (2, pair),
            outcomes => panic!("{outcomes:?}"),
        };
        assert_eq!(waited.xor(published), Some((winner, 3)));
    });
}

#[test]
fn a_claim_and_a_request_do_not_both_get_the_message() {
    explore(Bound::Preemptions(3), || {
        let buff = Shared::new(window(2, 0));
        let publisher = buff.spawn(|buff| publish(buff, FIRST, 1));
        let claimer = buff.spawn(|buff| claim(buff, FIRST));
        match (
            wait(&buff, FIRST, 2),
            publisher.join().unwrap(),
            claimer.join(),
        ) {
            (Err(Reason::Repeat), None, Some(1)) => {}
            (Ok(waited), published, None) => assert_eq!(waited.xor(published), Some((1, 2))),
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

#[test]
fn a_request_is_withdrawn_or_met() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Preemptions(4), || {
        let buff = Shared::new(window(2, 0));
        let publisher = buff.spawn(|buff| publish(buff, FIRST, 1));
        let waited = wait(&buff, FIRST, 2).unwrap();
        let (withdrawn, published) = (withdraw(&buff, FIRST), publisher.join().unwrap());
        OUTCOMES.note(match (waited, withdrawn, published, claim(&buff, FIRST)) {
            (Some((1, 2)), None, None, None) => "never parked",
            (None, Some(2), None, Some(1)) => "withdrawn",
            (None, None, Some((1, 2)), None) => "met",
            outcomes => panic!("{outcomes:?}"),
        });
        assert_eq!(buff.complete(FIRST), Ok(()));
    });
    OUTCOMES.assert_were(["never parked", "withdrawn", "met"]);
}

#[test]
fn one_of_two_withdrawals_gets_the_request() {
    explore(Bound::Exhaustive, || {
        let buff = Shared::new(window(2, 0));
        let other = buff.spawn(|buff| withdraw(buff, FIRST));
        assert_eq!(wait(&buff, FIRST, 2), Ok(None));
        assert_eq!(withdraw(&buff, FIRST).xor(other.join()), Some(2));
        assert_eq!(buff.status(FIRST), Status::NotStarted);
    });
}

#[test]
fn a_request_is_withdrawn_and_replaced_while_its_message_comes() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Preemptions(3), || {
        let buff = Shared::new(window(2, 0));
        wait(&buff, FIRST, 2).unwrap();
        let publisher = buff.spawn(|buff| publish(buff, FIRST, 1));
        let waiter = buff.spawn(|buff| wait(buff, FIRST, 3));
        let withdrawn = withdraw(&buff, FIRST);
        let (published, waited) = (publisher.join().unwrap(), waiter.join());
        OUTCOMES.note(match (withdrawn, published, waited, claim(&buff, FIRST)) {
            (None, Some((1, 2)), Err(Reason::Repeat), None) => "met",
            (Some(2), None, Err(Reason::Repeat), Some(1)) => "withdrawn",
            (Some(2), Some((1, 3)), Ok(None), None) | (Some(2), None, Ok(Some((1, 3))), None) => {
                "replaced"
            }
            outcomes => panic!("{outcomes:?}"),
        });
    });
    OUTCOMES.assert_were(["met", "withdrawn", "replaced"]);
}

#[test]
fn a_slot_is_reused_across_the_wrap_by_three_threads() {
    explore(Bound::Preemptions(3), || {
        let buff = Shared::new(window(1, 0));
        publish(&buff, FIRST, 1).unwrap();
        let completer = buff.spawn(|buff| buff.complete(FIRST));
        let publisher = buff.spawn(|buff| publish(buff, SECOND, 2));
        assert_eq!(claim(&buff, FIRST), Some(1));
        match (completer.join(), publisher.join()) {
            (Ok(()), Ok(None)) => assert_eq!(claim(&buff, SECOND), Some(2)),
            (Ok(()) | Err(Reason::NotMet), Err(Reason::OutOfWindow)) => {}
            outcomes => panic!("{outcomes:?}"),
        }
    });
}

#[test]
fn a_late_repeat_never_lands_on_the_next_lap() {
    explore(Bound::Preemptions(4), || {
        let buff = Shared::new(window(1, 1));
        let straggler = buff.spawn(|buff| publish(buff, FIRST, 9));
        buff.complete(FIRST).unwrap();
        assert_eq!(wait(&buff, SECOND, 2), Ok(None));
        assert!(matches!(
            straggler.join(),
            Err(Reason::Repeat | Reason::Completed)
        ));
        assert_eq!(publish(&buff, SECOND, 1), Ok(Some((1, 2))));
    });
}

#[test]
fn one_of_two_completions_is_refused() {
    explore(Bound::Exhaustive, || {
        let buff = Shared::new(window(2, 1));
        let other = buff.spawn(|buff| buff.complete(FIRST));
        assert_ne!(buff.complete(FIRST).is_ok(), other.join().is_ok());
        assert_eq!(buff.tail(), SECOND);
    });
}

#[test]
fn a_tail_that_another_thread_found_is_as_good() {
    explore(Bound::Exhaustive, || {
        let shared = Shared::new((window(1, 1), Payload::new(0)));
        let observer = shared.spawn(|(buff, work)| {
            if buff.tail() == SECOND {
                assert_eq!(work.get(), 1);
                assert_eq!(publish(buff, SECOND, 2), Ok(None));
            }
        });
        let (buff, work) = &*shared;
        work.bump();
        buff.complete(FIRST).unwrap();
        assert_eq!(buff.tail(), SECOND);
        observer.join();
    });
}

#[test]
fn the_tail_passes_only_finished_work() {
    explore(Bound::Preemptions(5), || {
        let shared = Shared::new((window(2, 2), [Payload::new(0), Payload::new(0)]));
        let finish = |(buff, work): &(Buff, [Payload; 2]), offset: u16| {
            work[usize::from(offset)].bump();
            buff.complete(FIRST.plus(offset)).unwrap();
            let finished = usize::from(buff.tail().since(FIRST));
            assert!(work[..finished].iter().all(|work| work.get() == 1));
        };
        let other = shared.spawn(move |shared| finish(shared, 1));
        finish(&shared, 0);
        other.join();
        assert_eq!((*shared).0.tail(), FIRST.plus(2));
        assert_eq!((*shared).0.status(FIRST.plus(3)), Status::NotStarted);
    });
}
