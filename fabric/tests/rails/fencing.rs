use std::collections::HashSet;

use multirail_core::rail::{Confirm, Failure, Post, Rail as _, Token};

use crate::harness::{
    MESSAGE, Node, Operation, Pair, TARGET, loopback, on_each_provider, open, pattern,
};

/// Far more than the sockets' buffers hold.
const LONG: usize = 24 << 20;

/// A pair whose write with token 1 has begun to land, and more of which waits in the socket.
fn half_written(near: &multirail_fabric::Domain, far: &multirail_fabric::Domain) -> Pair {
    let mut pair = Pair::on(near, far, LONG);
    pair.near.fill(&vec![1; LONG]);
    pair.post(pair.write(TARGET, LONG, 7), 1);
    pair.run_until(|pair| pair.far.has_first_byte());
    pair.near.poll();
    pair
}

fn assert_write_stopped(pair: &mut Pair, mut drive_far_domain: impl FnMut()) {
    let landed = pair.far.contents();
    assert_eq!(landed.last(), Some(&0), "the write was to be cut short");
    pair.run_until(|pair| {
        drive_far_domain();
        !pair.near.events.is_empty()
    });
    assert!(matches!(
        pair.near.only_event(),
        Err(Failure::Operation(Token(1), _))
    ));
    pair.run_for(1000);
    assert!(pair.far.contents() == landed);
    assert!(
        pair.far
            .events
            .drain(..)
            .all(|event| matches!(event, Err(Failure::Stray(_))))
    );
}

#[test]
fn on_tcp_a_fence_stops_a_half_received_write() {
    let nic = loopback();
    let mut pair = half_written(&open(&nic), &open(&nic));
    pair.far.rail.fence().unwrap();
    assert_write_stopped(&mut pair, || ());

    let to = pair.near.resolve(pair.far.rail.landing_address());
    pair.assert_write_lands(to, 8);
}

#[test]
fn on_tcp_closing_stops_a_half_received_write_though_the_domain_lives_on() {
    let nic = loopback();
    let domain = open(&nic);
    let mut neighbour = Node::new(&domain, 1);
    let mut pair = half_written(&open(&nic), &domain);
    pair.far.rail.close();
    assert_write_stopped(&mut pair, || neighbour.poll());
    assert_eq!(neighbour.events, []);
}

#[test]
fn on_tcp_a_cancelled_write_reads_no_more_of_its_source() {
    let nic = loopback();
    let mut pair = half_written(&open(&nic), &open(&nic));
    pair.near.rail.cancel_rma().unwrap();
    pair.near.fill(&vec![2; LONG]);
    pair.near.poll();
    assert!(matches!(
        pair.near.only_event(),
        Err(Failure::Operation(Token(1), _))
    ));
    pair.run_for(10_000);
    assert!(!pair.far.contents().contains(&2));
    assert_eq!(pair.near.events, []);

    pair.far.events.clear();
    pair.assert_write_lands(TARGET, 8);
}

#[test]
fn on_tcp_a_cancelled_read_leaves_its_buffer_alone() {
    let mut pair = Pair::new(&loopback(), LONG);
    pair.far.fill(&vec![1; LONG]);
    let (from, len, source) = (TARGET, LONG, pair.far.remote(0));
    pair.post(Operation::Read { from, len, source }, 1);
    pair.run_until(|pair| pair.near.has_first_byte());
    pair.near.rail.cancel_rma().unwrap();
    let read = pair.near.contents();
    assert_eq!(read.last(), Some(&0), "the read was to be cut short");
    pair.run_for(10_000);
    assert!(pair.near.contents() == read);
}

/// The provider accepts a socket in one poll, and reads its connection request in a later one.
#[test]
fn on_tcp_a_connection_may_be_at_any_stage_when_its_endpoint_closes() {
    let nic = loopback();
    for (far_polls, near_polls) in (0..4).flat_map(|far| (0..3).map(move |near| (far, near))) {
        let domain = open(&nic);
        let mut neighbour = Node::new(&domain, 1);
        let mut pair = Pair::on(&open(&nic), &domain, 100);
        for to in [TARGET, MESSAGE] {
            assert_eq!(pair.near.post(pair.write(to, 8, 0), 0), Ok(Post::Refused));
            (0..near_polls).for_each(|_| pair.near.poll());
            (0..far_polls).for_each(|_| pair.far.poll());
            match to {
                TARGET => pair.far.rail.fence().unwrap(),
                _ => pair.far.rail.close(),
            }
            // Makes the allocator reuse what the endpoint was.
            let _scribbles: Vec<_> = (0..1024).map(|len| vec![0xa5_u8; len]).collect();
            for _ in 0..10 {
                neighbour.poll();
                pair.near.poll();
            }
        }
        assert_eq!((pair.near.events, neighbour.events), (vec![], vec![]));
    }
}

#[test]
fn writes_to_a_fenced_endpoint_fail_alone_and_place_nothing() {
    on_each_provider(|nic| {
        if !nic.can_fence() || !nic.description().reaches_other_hosts {
            return;
        }
        let mut pair = Pair::new(nic, 100);
        pair.assert_write_lands(TARGET, 1);
        let landed = pair.far.contents();
        pair.far.rail.fence().unwrap();

        pair.near.fill(&pattern(2, 100));
        let mut accepted = 0;
        for token in 0..50 {
            let post = pair.near.post(pair.write(TARGET, 100, 2), token).unwrap();
            accepted += usize::from(post == Post::Accepted);
            pair.run_for(2);
        }
        pair.await_events(accepted, 0);
        assert!(
            pair.near
                .events
                .drain(..)
                .all(|event| matches!(event, Err(Failure::Operation(..))))
        );
        assert_eq!((pair.far.contents(), &pair.far.events), (landed, &vec![]));

        let to = pair.near.resolve(pair.far.rail.landing_address());
        pair.assert_write_lands(to, 3);
    });
}

#[test]
fn replacing_endpoints_leaves_the_message_endpoint_alone_and_gives_new_names() {
    on_each_provider(|nic| {
        if !nic.can_fence() {
            return;
        }
        let mut pair = Pair::new(nic, 8);
        assert_eq!(
            pair.far.post(Operation::Receive { len: 8 }, 3),
            Ok(Post::Accepted)
        );
        let mut names = HashSet::from([pair.far.rail.address(), pair.far.rail.landing_address()]);
        for _ in 0..20 {
            pair.far.rail.fence().unwrap();
            pair.far.rail.cancel_rma().unwrap();
            assert!(names.insert(pair.far.rail.landing_address()));
        }
        pair.post(
            Operation::Send {
                to: MESSAGE,
                len: 8,
                confirm: Confirm::Delivered,
            },
            0,
        );
        pair.await_events(1, 1);
        assert_eq!((pair.near.only_done(), pair.far.only_done()), (0, 3));
    });
}

#[test]
fn a_closed_rail_takes_nothing_and_reports_nothing() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 8);
        assert_eq!(
            pair.near.post(Operation::Receive { len: 8 }, 0),
            Ok(Post::Accepted)
        );
        pair.post(pair.write(TARGET, 8, 0), 1);
        pair.near.rail.close();
        pair.near.rail.close();

        let error = pair.near.post(pair.write(TARGET, 8, 0), 2).unwrap_err();
        assert_eq!(error.reason, "the rail is closed");
        assert!(pair.near.rail.fence().is_err());
        assert!(pair.near.rail.cancel_rma().is_err());
        pair.near.poll();
        assert_eq!(pair.near.events, []);
    });
}
