//! What a user or a peer may get wrong.

use multirail_core::rdma::{Device, Error, Handle, Options, RequestId};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::rig::{ADVERT, Arena, CONNECT, Rig, Seen, Slice};
use crate::traffic::{Shape, Traffic};

#[test]
fn bad_calls_are_refused_and_leave_the_connection_working() {
    let mut conditions = Conditions::calm();
    conditions.limits.write_bytes = 1000;
    let rig = Rig::new(0, conditions);
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::new(sender.engine(), 2000),
        Arena::new(receiver.engine(), 100),
    );

    for (start, len) in [
        (into.address(1), 100),
        (into.address(0) - 1, 1),
        (usize::MAX, 2),
        (into.address(0), usize::MAX),
    ] {
        assert_eq!(
            into.registration().slice(start, len).err(),
            Some(Error::OutsideRegistration { start, len })
        );
    }
    assert!(matches!(
        into.register(receiver.engine(), 0..0),
        Err(Error::BadRange { len: 0, .. })
    ));
    assert_eq!(sender.send(into.all(), 0), Err(Error::ForeignRegistration));
    assert_eq!(
        receiver.receive(&[(from.all(), 0)]),
        Err(Error::ForeignRegistration)
    );
    assert_eq!(receiver.flush(from.all()), Err(Error::ForeignRegistration));
    assert_eq!(
        sender.send(from.slice(0, 1001), 0),
        Err(Error::MessageTooLong {
            len: 1001,
            limit: 1000
        })
    );
    assert_eq!(receiver.receive(&[]), Err(Error::BadGroup(0)));
    assert_eq!(
        receiver.receive(&[(Slice::EMPTY, 0); 9]),
        Err(Error::BadGroup(9))
    );
    for id in [0, 31, 32, 63, 64, 255] {
        assert_eq!(sender.test(RequestId(id)), Err(Error::UnknownRequest));
        assert_eq!(receiver.test(RequestId(id)), Err(Error::UnknownRequest));
    }
    rig.transfer(&mut sender, &mut receiver, 1000);
}

#[test]
fn a_device_that_cannot_carry_the_protocol_is_refused() {
    let open = |rails, change: fn(&mut Conditions)| {
        let mut conditions = Conditions::calm();
        change(&mut conditions);
        let network = Rig::new(0, conditions).network;
        Device::new(network.clone(), network.nics(rails), Options::default())?.open_engine()
    };
    assert!(matches!(open(0, |_| {}), Err(Error::Unsupported(_))));
    assert!(matches!(open(5, |_| {}), Err(Error::Unsupported(_))));
    assert!(matches!(
        open(1, |conditions| conditions.limits.message_bytes = 500),
        Err(Error::Unsupported(_))
    ));
    assert!(matches!(
        open(1, |conditions| conditions.limits.immediates = 7),
        Err(Error::Unsupported(_))
    ));
}

#[test]
fn a_connect_without_the_listeners_token_is_never_accepted() {
    let rig = Rig::calm();
    let mut listener = rig.engine(1).listen().unwrap();
    let watch = rig.watch(|posting| {
        if posting.message.first() == Some(&CONNECT) {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let mut connecting = rig
        .engine(1)
        .connect(&Handle::from_bytes(&listener.handle().to_bytes()).unwrap())
        .unwrap();
    rig.settle();
    let Seen {
        to, mut message, ..
    } = watch.of(Kind::Send).remove(0);
    message[1] ^= 1;
    rig.network.inject(&to, &message);
    assert_eq!(rig.wait(|| connecting.poll()).err(), Some(Error::Refused));
    assert!(listener.accept().unwrap().is_none());
}

/// Runs some traffic, and returns it with every message that it sent.
fn recorded_traffic(rig: &Rig, seed: u64) -> (Traffic, Vec<Seen>) {
    let watch = rig.watch(|_| Fate::Deliver);
    let mut traffic = Traffic::new(
        rig,
        rig.pair(),
        Shape {
            receives: 400,
            window: 8,
            bytes_max: 3000,
        },
        seed,
    );
    rig.until(|| {
        traffic.step().unwrap();
        (traffic.progress() > 100).then_some(())
    });
    (traffic, watch.of(Kind::Send))
}

fn finish(rig: &Rig, traffic: &mut Traffic, mut meddle: impl FnMut()) {
    rig.until(|| {
        meddle();
        traffic.step().unwrap();
        traffic.is_done().then_some(())
    });
    rig.settle();
    traffic.assert_untouched();
}

#[test]
fn replayed_and_truncated_messages_are_dropped_and_counted() {
    for seed in 0..10 {
        let (rig, mut random) = (Rig::hostile(seed), fastrand::Rng::with_seed(seed));
        let (mut traffic, recorded) = recorded_traffic(&rig, seed);
        finish(&rig, &mut traffic, || {
            let Seen { to, message, .. } = &recorded[random.usize(..recorded.len())];
            match random.u8(..8) {
                // A replayed connect is refused, and the open connection must ignore that refusal.
                0 => rig.network.inject(to, message),
                1 => rig
                    .network
                    .inject(to, &message[..random.usize(..message.len().min(22))]),
                _ => {}
            }
        });
        assert!(traffic.sender.engine().dropped() > 0 && traffic.receiver.engine().dropped() > 0);
    }
}

#[test]
fn garbled_messages_harm_no_other_connection() {
    for seed in 0..30 {
        let (rig, mut random) = (Rig::hostile(seed), fastrand::Rng::with_seed(seed));
        let (target, recorded) = recorded_traffic(&rig, seed);
        let ends = rig.connect(target.sender.engine(), target.receiver.engine());
        let mut bystander = Traffic::new(
            &rig,
            ends,
            Shape {
                receives: 200,
                window: 8,
                bytes_max: 20_000,
            },
            seed,
        );
        finish(&rig, &mut bystander, || {
            let Seen {
                to, mut message, ..
            } = recorded[random.usize(..recorded.len())].clone();
            message[0] = random.u8(..9);
            message.resize(
                [message.len(), 14, 18, 22, 82, 249, 771][random.usize(..7)],
                random.u8(..),
            );
            // The header still names the target.
            let at = random.usize(9..message.len());
            message[at] = random.u8(..);
            if random.u8(..4) == 0 {
                rig.network.inject(&to, &message);
            }
        });
        assert!(target.receiver.engine().dropped() > 0);
    }
}

#[test]
fn an_old_connections_advertisement_never_reaches_its_successor() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(1), rig.engine(1));
    let (sender, mut receiver) = rig.connect(&from, &to);
    let old = Arena::new(&to, 100);
    let watch = rig.watch(|_| Fate::Deliver);
    rig.receive(&mut receiver, &[(old.all(), 0)]);
    drop((sender, receiver));
    rig.settle();
    let (mut sender, mut receiver) = rig.connect(&from, &to);
    let advert = watch
        .of(Kind::Send)
        .into_iter()
        .find(|send| send.message[0] == ADVERT)
        .unwrap();
    let dropped = from.dropped();
    rig.network.inject(&advert.to, &advert.message);
    rig.settle();
    assert_eq!(from.dropped(), dropped + 1);
    rig.transfer(&mut sender, &mut receiver, 100);
    assert_eq!(old.read(0..100), [0; 100]);
}

#[test]
fn a_connect_with_a_garbled_address_is_given_up() {
    let rig = Rig::calm();
    let mut listener = rig.engine(1).listen().unwrap();
    let watch = rig.watch(|_| Fate::Hold);
    let _connecting = rig.engine(1).connect(&listener.handle()).unwrap();
    rig.settle();
    let Seen {
        to, mut message, ..
    } = watch.of(Kind::Send).remove(0);
    // The sixth byte of its first address.
    message[9 + 12 + 1 + 5] ^= 0xff;
    rig.network.inject(&to, &message);
    rig.settle();
    assert_eq!((0..100).filter(|_| listener.accept().is_err()).count(), 8);
}
