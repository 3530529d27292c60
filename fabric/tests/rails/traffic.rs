use multirail_core::rail::{Completion, Confirm, Domain as _, Failure, Post, Rail as _, Token};
use multirail_fabric::{Domain, find_nics};

use crate::harness::{
    MESSAGE, Operation, Pair, TARGET, loopback, on_each_provider, only_provider, pattern,
};

#[test]
fn messages_arrive_with_their_lengths() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 8192);
        let limits = pair.far.rail.limits();
        let last_token = (limits.transmits + limits.receives - 1) as u16;
        for (len, confirm) in [
            (1, Confirm::Sent),
            (77, Confirm::Delivered),
            (8192, Confirm::Sent),
        ] {
            pair.near.fill(&pattern(len, len));
            let receive = Operation::Receive { len: 8192 };
            assert_eq!(pair.far.post(receive, last_token), Ok(Post::Accepted));
            pair.post(
                Operation::Send {
                    to: MESSAGE,
                    len,
                    confirm,
                },
                0,
            );
            pair.await_events(1, 1);

            assert_eq!(pair.near.only_done(), 0);
            let received = Completion::Done {
                token: Token(last_token),
                len: len as u32,
            };
            assert_eq!(pair.far.only_event(), Ok(received));
            assert_eq!(pair.far.contents()[..len], pattern(len, len));
        }
    });
}

#[test]
fn writes_land_where_they_are_aimed_with_immediate_and_length() {
    const ROOM: usize = 2 << 20;
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, ROOM);
        let mut expected = vec![0; ROOM];
        for (offset, len, immediate) in [(3, 1, 0), (128, 5000, u32::MAX), (9000, 1 << 20, 1 << 31)]
        {
            pair.near.fill(&pattern(offset, len));
            expected[offset..][..len].copy_from_slice(&pattern(offset, len));
            let target = pair.far.remote(offset);
            pair.post(
                Operation::Write {
                    to: TARGET,
                    len,
                    target,
                    immediate,
                },
                5,
            );
            pair.await_events(1, 1);

            assert_eq!(pair.near.only_done(), 5);
            assert_eq!(
                pair.far.only_event(),
                Ok(Completion::Landed {
                    immediate,
                    len: len as u32
                })
            );
            assert!(pair.far.contents() == expected);
        }
    });
}

#[test]
fn on_tcp_a_gathered_write_places_each_segment_and_ends_once() {
    const ROOM: usize = 1 << 20;
    let mut pair = Pair::new(&loopback(), ROOM);
    assert_eq!(pair.near.rail.capabilities().write_segments, 4);
    let (source, mut expected) = (pattern(1, ROOM), vec![0; ROOM]);
    pair.near.fill(&source);
    let places = [
        (900_000, 70_000, 5),
        (0, 1, 0),
        (7, 200_001, 700_000),
        (300_000, 9, 80_000),
    ];
    let segments = places.map(|(from, len, to)| {
        expected[to..][..len].copy_from_slice(&source[from..][..len]);
        (from, len, pair.far.remote(to))
    });
    let (to, immediate) = (TARGET, 77);
    pair.post(
        Operation::Gather {
            to,
            segments,
            immediate,
        },
        5,
    );
    pair.await_events(1, 1);

    assert_eq!(pair.near.only_done(), 5);
    let landed = pair.far.only_event();
    assert!(matches!(
        landed,
        Ok(Completion::Landed { immediate: 77, .. })
    ));
    assert!(pair.far.contents() == expected);
}

#[test]
fn a_rail_reads_from_itself() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 128);
        pair.near.fill(&pattern(0, 128));
        let from = pair.near.resolve(pair.near.rail.address());
        pair.post(
            Operation::Read {
                from,
                len: 64,
                source: pair.near.remote(64),
            },
            2,
        );
        pair.await_events(1, 0);
        assert_eq!(pair.near.only_done(), 2);
        assert_eq!(pair.near.contents()[..64], pattern(64, 64));
    });
}

#[test]
fn every_transmit_that_the_limits_promise_can_be_in_flight() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 8);
        let count = pair.near.rail.limits().transmits;
        for token in 0..count as u16 {
            pair.post(pair.write(TARGET, 8, token.into()), token);
        }
        pair.await_events(count, count);
        for events in [&pair.near.events, &pair.far.events] {
            let mut seen: Vec<_> = events
                .iter()
                .map(|event| match event.unwrap() {
                    Completion::Done { token, .. } => usize::from(token.0),
                    Completion::Landed { immediate, .. } => immediate as usize,
                })
                .collect();
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..count));
        }
    });
}

#[test]
fn limits_fit_the_completion_queue() {
    on_each_provider(|nic| {
        for depth in [Domain::MIN_QUEUE_DEPTH, 1000, Domain::DEFAULT_QUEUE_DEPTH] {
            let limits = Domain::open(nic, depth)
                .unwrap()
                .open_rail()
                .unwrap()
                .limits();
            let shares = [limits.transmits, limits.receives, limits.immediates];
            assert!(
                !shares.contains(&0) && shares.iter().sum::<usize>() <= depth,
                "{limits:?}"
            );
        }
        assert!(Domain::open(nic, Domain::MIN_QUEUE_DEPTH - 1).is_err());
    });
}

#[test]
fn on_tcp_writes_and_confirmed_sends_wait_for_the_peer() {
    let mut pair = Pair::new(&loopback(), 100);
    let send = |confirm| Operation::Send {
        to: MESSAGE,
        len: 8,
        confirm,
    };
    pair.assert_write_lands(TARGET, 1);
    pair.post(send(Confirm::Sent), 0);

    assert_eq!(
        pair.near.post(send(Confirm::Delivered), 1),
        Ok(Post::Accepted)
    );
    assert_eq!(
        pair.near.post(pair.write(TARGET, 8, 0), 2),
        Ok(Post::Accepted)
    );
    (0..1000).for_each(|_| pair.near.poll());
    assert_eq!(pair.near.only_done(), 0);

    for token in 0..2 {
        assert_eq!(
            pair.far.post(Operation::Receive { len: 8 }, token),
            Ok(Post::Accepted)
        );
    }
    pair.await_events(2, 3);
    assert!(pair.near.events.iter().all(Result::is_ok));
}

#[test]
fn on_tcp_a_long_message_fails_its_receive_and_stays_inside_it() {
    let mut pair = Pair::new(&loopback(), 100);
    pair.near.fill(&pattern(0, 100));
    assert_eq!(
        pair.far.post(Operation::Receive { len: 10 }, 4),
        Ok(Post::Accepted)
    );
    pair.post(
        Operation::Send {
            to: MESSAGE,
            len: 100,
            confirm: Confirm::Sent,
        },
        0,
    );
    pair.await_events(1, 1);
    let Err(Failure::Operation(Token(4), error)) = pair.far.only_event() else {
        panic!("the receive should fail");
    };
    assert_eq!(
        (error.call, error.reason),
        (
            "receive",
            "the message is too long for the receive that it met"
        )
    );
    assert_eq!(pair.far.contents()[10..], [0; 90]);
}

#[test]
fn an_unknown_provider_has_no_nics() {
    assert!(
        find_nics(&only_provider("no-such-provider"))
            .unwrap()
            .is_empty()
    );
    assert!(find_nics(&only_provider("t\0cp")).is_err());
}
