//! What is particular to SENDRECV.

use multirail_core::rdma::{Error, MAX_RECEIVES};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::rig::{ADVERT, Arena, CREDIT, EAGER, LANDED, Receiver, Rig, Sender, Slice};

/// Longer than any unexpected message that the simulated rails buffer.
const LONG: usize = 100_000;

fn pair(rig: &Rig) -> (Sender, Receiver) {
    rig.connect(&rig.tagged_engine(), &rig.tagged_engine())
}

fn keeping(unexpected: usize) -> Rig {
    let mut conditions = Conditions::calm();
    conditions.tagged.unexpected = unexpected;
    Rig::new(0, conditions)
}

/// Sends and finishes `data` until the sender says "not yet" for good, and returns how often.
fn run_ahead(rig: &Rig, sender: &mut Sender, data: Slice<'_>) -> usize {
    std::iter::from_fn(|| {
        rig.settle();
        let request = sender.send(data, 0).unwrap()?;
        Some(rig.sent(sender, request).unwrap())
    })
    .count()
}

#[test]
fn a_sender_runs_only_as_far_ahead_as_the_receivers_rail_allows() {
    for unexpected in [0, 1, 16] {
        let rig = keeping(unexpected);
        let (mut sender, mut receiver) = pair(&rig);
        let from = Arena::patterned(sender.engine(), 8);
        assert_eq!(run_ahead(&rig, &mut sender, from.all()), unexpected);
        assert_eq!(rig.network.usage().unexpected, unexpected);

        let into = Arena::new(receiver.engine(), 8);
        for _ in 0..unexpected {
            let request = rig.receive(&mut receiver, &[(into.all(), 0)]);
            assert_eq!(rig.received(&mut receiver, request), Ok(vec![8]));
        }
        rig.transfer(&mut sender, &mut receiver, LONG);
    }
}

#[test]
fn credit_costs_a_message_in_nine_and_nothing_else_is_sent() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = pair(&rig);
    let seen = rig.watch(|_| Fate::Deliver);
    (0..90).for_each(|_| rig.transfer(&mut sender, &mut receiver, 64));
    let kinds: Vec<_> = seen
        .of(Kind::Send)
        .iter()
        .map(|seen| seen.message[0])
        .collect();
    assert_eq!(kinds, [CREDIT; 10]);
    assert_eq!(
        (seen.of(Kind::TaggedSend).len(), seen.of(Kind::Write).len()),
        (90, 0)
    );
}

#[test]
fn a_send_that_does_not_fit_fails_both_ends_and_spares_the_engine() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = pair(&rig);
    let from = Arena::patterned(sender.engine(), 100);
    let mut into = Arena::new(receiver.engine(), 100);
    let receive = rig.receive(&mut receiver, &[(into.slice(0, 99), 0)]);
    rig.send(&mut sender, from.all(), 0);
    let error = rig.received(&mut receiver, receive).unwrap_err();
    assert!(error.to_string().contains("too long"), "{error}");
    rig.settle();
    assert_eq!(sender.send(Slice::EMPTY, 0), Err(Error::PeerAborted));
    assert_eq!(into.read(99..100), [0]);
    into.deregister();
    assert!(!receiver.engine().is_closed());
}

#[test]
fn what_only_rdma_has_is_refused_by_name_and_does_no_harm() {
    let rig = Rig::calm();
    let remote = rig.pair().1.export(Slice::EMPTY).unwrap();
    let (mut sender, mut receiver) = pair(&rig);
    for error in [
        receiver.receive(&[(Slice::EMPTY, 0); 2]).unwrap_err(),
        receiver.export(Slice::EMPTY).unwrap_err(),
        sender.write_inline(&[], &remote, 0).unwrap_err(),
    ] {
        assert!(matches!(error, Error::NeedsRdma(_)), "{error}");
    }
    rig.transfer(&mut sender, &mut receiver, 10);
}

#[test]
fn a_receive_that_outlives_its_sender_fails_alone() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = pair(&rig);
    let (mut other, mut bystander) = rig.connect(sender.engine(), receiver.engine());
    let (from, into) = (
        Arena::patterned(sender.engine(), 8),
        Arena::new(receiver.engine(), 16),
    );
    let send = rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.sent(&mut sender, send), Ok(8));
    drop(sender);
    rig.settle();

    let [met, unmet] = [0, 8].map(|at| rig.receive(&mut receiver, &[(into.slice(at, 8), 0)]));
    assert_eq!(rig.received(&mut receiver, met), Ok(vec![8]));
    assert_eq!(rig.received(&mut receiver, unmet), Err(Error::PeerClosed));
    drop((into, receiver));
    rig.transfer(&mut other, &mut bystander, LONG);
}

#[test]
fn a_credit_that_fails_because_the_sender_has_finished_does_no_harm() {
    let rig = keeping(2);
    let (mut sender, mut receiver) = pair(&rig);
    let into = Arena::new(receiver.engine(), 8);
    rig.watch(|posting| match posting.message.first() {
        Some(&CREDIT) => Fate::Fail,
        _ => Fate::Delay(std::time::Duration::from_millis(1)),
    });
    let sends = [(); 2].map(|()| rig.send(&mut sender, Slice::EMPTY, 0));
    let receives = [(); 2].map(|()| rig.receive(&mut receiver, &[(into.all(), 0)]));
    for send in sends {
        assert_eq!(rig.sent(&mut sender, send), Ok(0));
    }
    drop(sender);
    rig.idle(std::time::Duration::from_secs(1));
    for receive in receives {
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
    }
    assert_eq!(receiver.flush(Slice::EMPTY), Ok(None), "it has not failed");
}

#[test]
fn a_send_that_outlives_its_receiver_fails_and_meets_no_successor() {
    let rig = Rig::calm();
    let (mut sender, receiver) = pair(&rig);
    let (from, to) = (sender.engine().clone(), receiver.engine().clone());
    let stale = Arena::new(&from, LONG);
    let short = rig.send(&mut sender, stale.slice(0, 8), 0);
    assert_eq!(rig.sent(&mut sender, short), Ok(8));
    let long = rig.send(&mut sender, stale.all(), 0);
    drop(receiver);
    assert_eq!(rig.sent(&mut sender, long), Err(Error::PeerClosed));
    rig.settle();

    let (mut sender, mut receiver) = rig.connect(&from, &to);
    rig.transfer(&mut sender, &mut receiver, 8);
    rig.transfer(&mut sender, &mut receiver, LONG);
}

#[test]
fn aborting_a_receive_closes_its_engine_and_no_other() {
    for deregister in [true, false] {
        let rig = Rig::calm();
        let (mut sender, mut receiver) = pair(&rig);
        let (mut other, mut bystander) = rig.connect(sender.engine(), &rig.tagged_engine());
        let engine = receiver.engine().clone();
        let (from, mut into) = (
            Arena::patterned(sender.engine(), LONG),
            Arena::new(&engine, LONG),
        );
        rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.watch(|posting| match posting.kind {
            Kind::TaggedSend => Fate::Hold,
            _ => Fate::Deliver,
        });
        let send = rig.send(&mut sender, from.all(), 0);
        if deregister {
            into.deregister();
        } else {
            drop(receiver);
        }
        assert!(engine.is_closed());

        rig.watch(|_| Fate::Deliver);
        assert_eq!(rig.network.release(), 1);
        assert!(rig.sent(&mut sender, send).is_err());
        rig.settle();
        assert!(
            into.read(0..LONG) == vec![0; LONG],
            "it landed after the abort"
        );
        rig.transfer(&mut other, &mut bystander, LONG);
    }
}

#[test]
fn aborting_a_send_that_waits_for_its_receive_stops_it_being_read() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = pair(&rig);
    let mut from = Arena::patterned(sender.engine(), LONG);
    let into = Arena::new(receiver.engine(), LONG);
    let send = rig.send(&mut sender, from.all(), 0);
    from.deregister();
    assert_eq!(sender.test(send), Err(Error::Aborted));
    rig.settle();
    assert_eq!(
        receiver.receive(&[(into.all(), 0)]),
        Err(Error::PeerAborted)
    );
}

#[test]
fn deregistering_aborts_every_connection_with_a_request_on_that_memory() {
    let rig = Rig::calm();
    let (from, to) = (rig.tagged_engine(), rig.tagged_engine());
    let (mut source, mut sink) = (Arena::new(&from, LONG), Arena::new(&to, LONG));
    let mut sending = [(); 3].map(|()| rig.connect(&from, &rig.tagged_engine()));
    let mut receiving = [(); 3].map(|()| rig.connect(&rig.tagged_engine(), &to));
    let sends: Vec<_> = (sending.iter_mut())
        .map(|(sender, _)| rig.send(sender, source.all(), 0))
        .collect();
    let receives: Vec<_> = (receiving.iter_mut())
        .map(|(_, receiver)| rig.receive(receiver, &[(sink.all(), 0)]))
        .collect();

    sink.deregister();
    for ((_, receiver), receive) in receiving.iter_mut().zip(receives) {
        assert_eq!(receiver.test(receive), Err(Error::Aborted));
    }
    source.deregister();
    for ((sender, _), send) in sending.iter_mut().zip(sends) {
        assert_eq!(sender.test(send), Err(Error::Aborted));
    }
}

#[test]
fn connections_that_run_ahead_leave_room_for_one_that_is_awaited() {
    let rig = Rig::hostile(3);
    let (from, to) = (rig.tagged_engine(), rig.tagged_engine());
    let (source, sink) = (Arena::new(&from, LONG), Arena::new(&to, 1));
    let mut idle: Vec<_> = (0..6).map(|_| rig.connect(&from, &to)).collect();
    let (sending, receiving) = idle.split_at_mut(3);
    for _ in 0..2 * MAX_RECEIVES {
        for ((sender, _), (_, receiver)) in sending.iter_mut().zip(&mut *receiving) {
            sender.send(source.all(), 0).unwrap();
            receiver.receive(&[(sink.all(), 0)]).unwrap();
        }
        rig.step();
    }
    let (mut sender, mut receiver) = rig.connect(&from, &to);
    rig.transfer(&mut sender, &mut receiver, LONG);
}

#[test]
fn rdmas_messages_fill_no_tagged_receive() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = pair(&rig);
    let seen = rig.watch(|_| Fate::Deliver);
    let into = Arena::new(receiver.engine(), 8);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    // A sender's `Close` shows the receiver's id and address.
    drop(rig.connect(sender.engine(), receiver.engine()).0);
    rig.settle();
    let close = seen
        .of(Kind::Send)
        .into_iter()
        .find(|seen| seen.message[0] == 7)
        .unwrap();
    let id = u64::from_le_bytes(close.message[1..9].try_into().unwrap());
    let earlier = (id - (1 << 16) - 1).to_le_bytes();
    let forge = |kind, len| [&[kind][..], &earlier, &vec![0; len]].concat();

    let dropped = receiver.engine().dropped();
    rig.network.inject(&close.to, &forge(EAGER, 23 + 8));
    rig.network.inject(&close.to, &forge(ADVERT, 23 + 56));
    rig.settle();
    assert_eq!(receiver.engine().dropped(), dropped + 2);
    assert_eq!(receiver.test(receive), Ok(None));

    rig.network.inject(&close.to, &forge(LANDED, 13));
    assert!(matches!(
        rig.received(&mut receiver, receive),
        Err(Error::Protocol(_))
    ));
    rig.settle();
    assert_eq!(sender.send(Slice::EMPTY, 0), Err(Error::PeerAborted));
}
