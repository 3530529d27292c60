//! `EFA_SIM_INSTANT`.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;

use crate::client::{AGAIN, ANY, Node, close, context, introduce, pair, until};
use crate::process::{EFA, passes};
use crate::tagged::{ANYONE, ordered_pair};

pub(crate) const INSTANT: (&str, &str) = ("INSTANT", "true");

#[test]
fn writes_and_reads_end_inside_their_posts_and_only_short_ones_are_copied() {
    passes(&[INSTANT], || {
        let (here, there) = pair();
        for (len, byte) in [(8928, 7), (8929, 0)] {
            let (source, target) = (
                here.memory(len, ANY).fill(7),
                there.memory(len, ANY).fill(0),
            );
            assert_eq!(here.write(source, target, Some(0x1_2345_6789)), 0);
            assert!(target.is_all(byte));
            assert_eq!((here.peek(), there.peek()), (0, 0));
            assert_eq!(here.next().unwrap().len, len);
            let landed = there.next().unwrap();
            assert_eq!((landed.data, landed.len), (0x2345_6789, len));

            assert_eq!(here.read(source.fill(0), target.fill(7)), 0);
            assert!(source.is_all(byte));
            assert_eq!((here.peek(), there.peek()), (0, AGAIN));
            assert_eq!(here.next().unwrap().len, len);
            assert_eq!(here.peek(), AGAIN);
        }
    });
}

#[test]
fn injects_and_null_contexts_deliver_and_report_no_success() {
    passes(&[INSTANT], || {
        let (here, there) = pair();
        let (message, room) = (here.memory(8, ANY).fill(1), there.memory(8, ANY));
        let (endpoint, start) = (here.endpoint, message.start.cast());
        // SAFETY: see the client's note.
        unsafe {
            assert_eq!(sys::fi_inject(endpoint, start, 8, 0), 0);
            message.fill(2);
            assert_eq!(
                sys::fi_send(endpoint, start, 8, message.descriptor, 0, null_mut()),
                0
            );
        }
        assert_eq!((here.peek(), there.peek()), (AGAIN, AGAIN));
        for byte in [1, 2] {
            let context = context();
            assert_eq!(there.receive(room, context), 0);
            assert!(room.is_all(byte));
            assert_eq!(there.next().unwrap().op_context, context);
        }
    });
}

#[test]
fn an_immediate_takes_a_receive_where_writes_are_solicited() {
    passes(&[INSTANT], || {
        let node = || Node::open(0, sys::FI_RX_CQ_DATA);
        let ((here, there), context) = (introduce(node(), node()), context());
        let (source, target) = (here.memory(64, ANY), there.memory(64, ANY));
        assert_eq!(here.write(source, target, Some(5)), 0);
        assert_eq!(there.peek(), AGAIN);
        assert_eq!(there.receive(target.first(8), context), 0);
        let landed = there.next().unwrap();
        assert_eq!((landed.op_context, landed.data), (context, 5));
    });
}

#[test]
fn tags_and_sources_are_matched_and_a_receive_can_fail() {
    passes(&[INSTANT, EFA], || {
        let (here, there) = ordered_pair();
        let (message, room) = (here.memory(8, ANY).fill(1), there.memory(8, ANY));
        there.receive_tagged(room, there.insert(there.name()), 0x15, 0);
        there.receive_tagged(room.first(4), ANYONE, 0x25, 0);
        there.receive_tagged(room, 0, 0x10, 0x0f);
        here.send_tagged(message, 0x15);
        assert_eq!(here.peek(), 0, "on efa, a null context is reported");
        let entry = there.next().unwrap();
        assert_eq!((entry.op_context.addr(), entry.tag), (0x10, 0x15));
        assert!(room.is_all(1));

        here.send_tagged(message, 0x25);
        assert_eq!(there.cancel(0x15), 0);
        for (context, error) in [(0x25, sys::FI_ETRUNC), (0x15, sys::FI_ECANCELED)] {
            assert_eq!(there.peek(), -(sys::FI_EAVAIL as isize));
            let entry = there.take_error(0);
            assert_eq!(
                (entry.op_context.addr(), entry.err),
                (context, error as i32)
            );
        }
    });
}

#[test]
fn a_closed_endpoint_loses_its_completions_and_its_successor_gets_nothing() {
    passes(&[INSTANT], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(8, ANY), there.memory(8, ANY));
        assert_eq!(here.end(here.write(source, target, Some(1))), 0);
        close(there.endpoint);
        let successor = there.another_endpoint().unwrap();
        assert_eq!(here.end(here.write(source, target, Some(2))), 9);
        assert_eq!(successor.peek(), AGAIN);
    });
}

#[test]
fn with_a_speed_long_writes_take_turns_on_their_own_link_and_short_ones_do_not_wait() {
    passes(&[INSTANT, ("MBPS", "0,8,0")], || {
        let (here, there) = introduce(Node::on_nic(1), Node::on_nic(2));
        let (source, target) = (here.memory(100_000, ANY), there.memory(100_000, ANY));
        let start = Instant::now();
        for len in [100_000, 100_000, 8] {
            assert_eq!(here.write(source.first(len), target, None), 0);
        }
        assert_eq!(
            [(); 3].map(|()| here.next().unwrap().len),
            [8, 100_000, 100_000]
        );
        assert!(start.elapsed() >= Duration::from_millis(200));
    });
}

#[test]
fn with_a_delay_alone_everything_arrives_a_trip_later_and_completes_after_two() {
    const TRIP: Duration = Duration::from_millis(50);
    passes(&[INSTANT, ("DELAY_US", "50000")], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(8, ANY).fill(1), there.memory(8, ANY));
        let start = Instant::now();
        assert_eq!(here.write(source, target, Some(5)), 0);
        until(|| target.is_all(1));
        assert!(start.elapsed() >= TRIP);
        assert_eq!(there.next().unwrap().data, 5);
        assert_eq!(here.next().unwrap().len, 8);
        assert!(start.elapsed() >= 2 * TRIP);

        assert_eq!(there.receive(target, context()), 0);
        assert_eq!(
            here.send_with(source.fill(2), 1, sys::FI_INJECT, null_mut()),
            0
        );
        source.fill(3);
        assert_eq!(there.next().unwrap().len, 8);
        assert!(start.elapsed() >= 3 * TRIP && target.is_all(2));
    });
}
