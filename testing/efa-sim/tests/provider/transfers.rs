//! What messages, writes and reads do.

use std::ptr::null_mut;

use libfabric_sys::bindgen as sys;

use crate::client::{AGAIN, ANY, LOCAL, Memory, Node, close, context, introduce, pair, until};
use crate::process::passes;

#[test]
fn a_write_lands_unpolled_and_keeps_32_bits_of_its_immediate() {
    passes(&[], || {
        let (here, there) = pair();
        let (source, target) = (
            here.memory(300_000, ANY).fill(7),
            there.memory(300_000, ANY),
        );
        assert_eq!(here.end(here.write(source, target, Some(0x1_2345_6789))), 0);
        assert!(target.is_all(7));
        let landed = there.next().unwrap();
        assert_eq!(
            (landed.data, landed.len, landed.op_context),
            (0x2345_6789, 300_000, null_mut())
        );
    });
}

#[test]
fn an_endpoint_reads_from_itself() {
    passes(&[], || {
        let node = Node::open(0, 0);
        node.insert(node.name());
        let (room, source) = (
            node.memory(100_000, LOCAL),
            node.memory(100_000, ANY).fill(3),
        );
        assert_eq!(node.end(node.read(room, source)), 0);
        assert!(room.is_all(3));
    });
}

#[test]
fn keys_domains_ranges_and_rights_are_checked_on_both_sides() {
    passes(&[], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(8, ANY), there.memory(8, ANY));
        let write = |source, target| here.end(here.write(source, target, None));
        for len in [0, 8] {
            let source = source.first(len);
            assert_eq!(write(source, target), 0);
            assert_eq!(write(source, Memory { key: 1, ..target }), 7);
            assert_eq!(
                write(
                    source,
                    Memory {
                        start: null_mut(),
                        ..target
                    }
                ),
                7
            );
            assert_eq!(write(source, source), 7, "a key of another domain");
            assert_eq!(write(source, there.memory(8, LOCAL)), 7);
            assert_eq!(write(source, there.memory(8, ANY | sys::FI_MSG)), 7);
            assert_eq!(here.end(here.read(source, there.memory(8, LOCAL))), 7);
            assert_eq!(write(target.first(len), target), 5);
            assert_eq!(write(here.memory(8, sys::FI_SEND).first(len), target), 5);
        }
        assert_eq!(write(source.first(9), target), 5);
        assert_eq!(there.receive(there.memory(8, sys::FI_READ), context()), 0);
        assert_eq!(here.end(here.send(here.memory(8, sys::FI_WRITE))), 0);
    });
}

#[test]
fn keys_queue_pairs_and_slots_come_back_at_once() {
    passes(&[], || {
        let (here, there) = pair();
        let old = there.memory(1, ANY);
        close(old.region);
        assert_eq!(there.memory(1, ANY).key, old.key);

        let old = there.name();
        let higher = there.another_endpoint().unwrap();
        close(there.endpoint);
        close(higher.endpoint);
        Node::on_nic(1);
        let new = there.another_endpoint().unwrap().name();
        assert_eq!(new[..18], old[..18], "the GID and queue pair number");
        assert_eq!(here.end(here.send(here.memory(1, ANY))), 9);
        here.remove(0);
        assert_eq!(here.insert(new), 0);
    });
}

#[test]
fn a_send_waits_for_a_receive_and_reads_its_source_late() {
    passes(&[], || {
        let (here, there) = pair();
        let (message, room) = (here.memory(64, ANY).fill(1), there.memory(128, ANY));
        assert_eq!(here.send_with(message, 2, 0, context()), 0);
        message.fill(2);
        here.assert_stalled(there);
        assert_eq!(here.end(there.receive(room, context())), 0);
        assert_eq!(there.next().unwrap().len, 128);
        assert!(room.is_all(2));
    });
}

#[test]
fn an_injected_send_is_copied_at_once_and_has_no_completion() {
    passes(&[], || {
        let (here, there) = pair();
        let (message, room) = (here.memory(32, ANY).fill(1), there.memory(32, ANY));
        assert_eq!(here.send_with(message, 1, sys::FI_INJECT, null_mut()), 0);
        message.fill(2);
        assert_eq!(there.end(there.receive(room, context())), 0);
        assert!(room.is_all(1));
        here.assert_stalled(there);
    });
}

#[test]
fn operations_overtake_each_other() {
    passes(&[("JITTER_US", "200000")], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(1, ANY), there.memory(1, ANY));
        (0..32).for_each(|number| assert_eq!(here.write(source, target, Some(number)), 0));
        let mut arrivals: Vec<_> = (0..32).map(|_| there.next().unwrap().data).collect();
        assert!(!arrivals.is_sorted());
        arrivals.sort_unstable();
        assert!(arrivals.into_iter().eq(0..32));
    });
}

#[test]
fn bytes_come_back_over_a_client_that_takes_them_before_their_completion() {
    passes(&[("JITTER_US", "20000"), ("MBPS", "1")], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(1024, ANY).fill(1), there.memory(1024, ANY));
        let posts: [&dyn Fn() -> isize; 3] = [
            &|| there.receive(target, context()) + here.send_with(source, 1, 0, null_mut()),
            &|| here.write(source, target, Some(0)),
            &|| there.read(target, source),
        ];
        for post in posts {
            // The client loses this race only now and then.
            until(|| {
                target.fill(0);
                assert_eq!(post(), 0);
                until(|| target.is_all(1));
                target.fill(2);
                there.next().unwrap();
                while here.peek() == 0 && here.next().is_ok() {}
                !target.is_all(2)
            });
        }
    });
}

#[test]
fn without_unsolicited_writes_an_immediate_takes_a_receive() {
    passes(&[], || {
        let open = || Node::open(0, sys::FI_RX_CQ_DATA);
        let (here, there) = introduce(open(), open());
        let (source, target, receive) = (here.memory(1, ANY), there.memory(1, ANY), context());
        assert_eq!(here.write(source, target, Some(5)), 0);
        here.assert_stalled(there);
        assert_eq!(there.peek(), AGAIN);
        assert_eq!(here.end(there.receive(target, receive)), 0);
        assert_eq!(there.next().unwrap().op_context, receive);

        let (here, there) = introduce(Node::open(0, 0), open());
        assert_eq!(
            here.end(here.write(here.memory(1, ANY), there.memory(1, ANY), Some(5))),
            18
        );
    });
}

#[test]
fn short_receives_and_unknown_initiators_fail() {
    passes(&[], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(2, ANY), there.memory(2, ANY));
        there.remove(0);
        there.receive(target.first(1), context());
        assert_eq!(
            (here.end(here.send(source)), there.next().err()),
            (11, Some(11))
        );
        assert_eq!(here.end(here.write(source, target, None)), 14);
        assert_eq!(here.end(here.read(source, target)), 14);
    });
}

#[test]
fn rma_needs_any_address_of_the_initiators_nic_in_the_targets_domain() {
    passes(&[], || {
        let (known, there) = pair();
        let (source, target) = (known.memory(1, ANY), there.memory(1, ANY));
        let stranger = known.another_endpoint().unwrap();
        let landing = there.with_option(
            libfabric_sys::bindgen::FI_OPT_CUDA_API_PERMITTED as i32,
            false,
        );
        known.remove(0);
        assert_eq!(known.insert(landing.unwrap().name()), 0);
        assert_eq!(stranger.end(stranger.write(source, target, None)), 0);

        let elsewhere = Node::on_nic(1);
        elsewhere.insert(there.name());
        let posted = elsewhere.write(elsewhere.memory(1, ANY), target, None);
        assert_eq!(elsewhere.end(posted), 14);
    });
}
