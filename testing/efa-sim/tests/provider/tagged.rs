//! Messages on the `efa` fabric.

use std::ptr::{null_mut, without_provenance_mut};

use libfabric_sys::bindgen as sys;

use crate::client::{AGAIN, ANY, Memory, Node, assert_quiet, close, introduce, offer, pair};
use crate::process::{EFA, OLD, is_caught, passes};

const LONG: usize = 300_000;
pub(crate) const ANYONE: u64 = u64::MAX;

fn node(order: u32) -> Node {
    let info = offer(|hints| {
        hints.caps |= u64::from(sys::FI_TAGGED) | sys::FI_DIRECTED_RECV;
        // SAFETY: hints have all their attributes.
        unsafe {
            ((*hints.tx_attr).msg_order, (*hints.rx_attr).msg_order) = (order.into(), order.into())
        };
    });
    Node::on(info.unwrap(), 0)
}

pub(crate) fn ordered_pair() -> (Node, Node) {
    introduce(node(sys::FI_ORDER_SAS), node(sys::FI_ORDER_SAS))
}

impl Node {
    pub(crate) fn send_tagged(self, message: Memory, tag: u64) {
        let (start, len, descriptor) = (message.start.cast(), message.len, message.descriptor);
        // SAFETY: see the client's note.
        let status =
            unsafe { sys::fi_tsend(self.endpoint, start, len, descriptor, 0, tag, null_mut()) };
        assert_eq!(status, 0);
    }

    /// Its context is the tag, which is no address: `efa` must not touch it.
    pub(crate) fn receive_tagged(self, room: Memory, from: u64, tag: u64, ignore: u64) {
        let (start, len, descriptor) = (room.start.cast(), room.len, room.descriptor);
        let (endpoint, context) = (self.endpoint, without_provenance_mut(tag as usize));
        // SAFETY: see the client's note.
        let status =
            unsafe { sys::fi_trecv(endpoint, start, len, descriptor, from, tag, ignore, context) };
        assert_eq!(status, 0);
    }

    pub(crate) fn cancel(self, context: usize) -> isize {
        // SAFETY: see the client's note.
        unsafe { sys::fi_cancel(self.endpoint.cast(), without_provenance_mut(context)) }
    }
}

#[test]
fn a_receive_takes_only_its_tags_from_its_source() {
    passes(&[EFA], || {
        let (here, there) = ordered_pair();
        let (message, room) = (here.memory(8, ANY).fill(1), there.memory(8, ANY));
        let stranger = there.insert(there.name());
        there.receive_tagged(room, stranger, 0x15, 0);
        there.receive_tagged(room, ANYONE, 0x25, 0x0f);
        assert_eq!(there.receive(room, null_mut()), 0);
        here.send_tagged(message, 0x15);
        here.next_with(there)
            .expect("a short message needs no receive");
        assert_quiet(&[there]);
        there.receive_tagged(room, 0, 0x10, 0x0f);
        let entry = there.next().unwrap();
        assert_eq!(
            (entry.op_context.addr(), entry.tag, entry.len),
            (0x10, 0x15, 8)
        );
        assert_eq!(entry.flags, u64::from(sys::FI_TAGGED | sys::FI_RECV));
        assert!(room.is_all(1));
    });
}

#[test]
fn an_injected_tagged_message_is_copied_at_once_and_has_no_completion() {
    passes(&[EFA], || {
        let (here, there) = ordered_pair();
        let (message, room) = (here.memory(4096, ANY).fill(1), there.memory(4096, ANY));
        // SAFETY: see the client's note.
        let status = unsafe { sys::fi_tinject(here.endpoint, message.start.cast(), 4096, 0, 7) };
        assert_eq!(status, 0);
        message.fill(2);
        there.receive_tagged(room, ANYONE, 7, 0);
        there.next_with(here).unwrap();
        assert!(room.is_all(1));
        assert_quiet(&[here]);
    });
}

#[test]
fn strict_mode_finds_no_fault_with_the_providers_own_packets() {
    passes(&[EFA, ("STRICT", "true")], || {
        let (here, there) = ordered_pair();
        there.receive_tagged(there.memory(LONG, ANY), ANYONE, 1, 0);
        here.send_tagged(here.memory(LONG, ANY), 1);
        assert_eq!(there.next_with(here).unwrap().len, LONG);
    });
}

#[test]
fn tagged_calls_need_their_capability() {
    is_caught("point 1: a tagged call", &[EFA], || {
        let (here, _) = pair();
        here.send_tagged(here.memory(1, ANY), 0);
    });
}

#[test]
fn a_long_message_needs_a_receive_and_both_ends_polling_and_is_read_late() {
    passes(&[EFA], || {
        let (here, there) = ordered_pair();
        let (message, room) = (here.memory(LONG, ANY).fill(1), there.memory(LONG, ANY));
        here.send_tagged(message, 1);
        assert_quiet(&[here, there]);
        there.receive_tagged(room, ANYONE, 1, 0);
        assert_quiet(&[there]);
        assert!(room.is_all(0));
        message.fill(2);
        assert_eq!(there.next_with(here).unwrap().len, LONG);
        assert!(here.next().is_ok() && room.is_all(2));

        there.receive_tagged(room, ANYONE, 1, 0);
        here.send_tagged(message, 1);
        assert_quiet(&[here]);
        assert!(here.next_with(there).is_ok());
    });
}

#[test]
fn only_matching_keeps_order_and_only_if_asked() {
    for order in [0, sys::FI_ORDER_SAS] {
        passes(&[EFA, ("JITTER_US", "100000")], || {
            let (here, there) = introduce(node(order), node(order));
            let (message, room) = (here.memory(1, ANY), there.memory(1, ANY));
            for number in 0..32 {
                there.receive_tagged(room, ANYONE, number, u64::MAX);
                here.send_tagged(message, number);
            }
            let entries: Vec<_> = (0..32).map(|_| there.next_with(here).unwrap()).collect();
            let is_matched_in_order = entries
                .iter()
                .all(|it| it.op_context.addr() as u64 == it.tag);
            assert_eq!(is_matched_in_order, order != 0);
            assert!(!entries.is_sorted_by_key(|entry| entry.op_context));
        });
    }
}

#[test]
fn truncation_fails_the_receive_alone() {
    passes(&[EFA], || {
        let (here, there) = ordered_pair();
        for len in [100, LONG] {
            let room = there.memory(len, ANY);
            there.receive_tagged(room.first(60), ANYONE, 1, 0);
            here.send_tagged(here.memory(len, ANY).fill(1), 1);
            assert!(here.next_with(there).is_ok());
            there.await_entry();
            let error = there.take_error(0);
            assert_eq!(
                (error.err as u32, error.len, error.olen),
                (sys::FI_ETRUNC, len, len - 60)
            );
            assert!(room.first(60).is_all(1) && !room.first(61).is_all(1));
        }
    });
}

#[test]
fn only_an_unmatched_receive_can_be_cancelled() {
    passes(&[EFA], || {
        let (here, there) = ordered_pair();
        let room = there.memory(LONG, ANY);
        there.receive_tagged(room, ANYONE, 5, 0);
        assert_eq!(there.cancel(5), 0);
        there.await_entry();
        let error = there.take_error(0);
        assert_eq!((error.err, error.op_context.addr()), (libc::ECANCELED, 5));

        here.send_tagged(here.memory(LONG, ANY), 6);
        here.send_tagged(here.memory(1, ANY), 7);
        there.receive_tagged(room, ANYONE, 7, 0);
        assert_eq!(
            there.next_with(here).unwrap().tag,
            7,
            "so the long one has been offered"
        );
        there.receive_tagged(room, ANYONE, 6, 0);
        assert_eq!((here.cancel(0), there.cancel(6)), (0, 0));
        assert_eq!(there.next_with(here).unwrap().len, LONG);
    });
}

#[test]
fn old_zero_copy_receives_cannot_be_cancelled_or_truncated() {
    passes(&[EFA, OLD], || {
        let open = || Node::open(0, 0).with_option(sys::FI_OPT_MAX_MSG_SIZE as i32, 8192_usize);
        let (here, there) = introduce(open().unwrap(), open().unwrap());
        assert_eq!(there.receive(there.memory(1, ANY), null_mut()), 0);
        assert_eq!(there.cancel(0), -(sys::FI_EOPNOTSUPP as isize));
        assert_eq!(here.send(here.memory(2, ANY)), 0);
        assert_eq!(here.next_with(there).err(), Some(11));
    });
}

#[test]
fn a_registration_closed_under_a_message_is_caught() {
    for closes_source in [true, false] {
        is_caught("point 16: a registration was closed", &[EFA], || {
            let (here, there) = ordered_pair();
            let (message, room) = (here.memory(LONG, ANY), there.memory(LONG, ANY));
            here.send_tagged(message, 1);
            // Once a later message has arrived, the NIC is done with the first packet.
            here.send_tagged(here.memory(1, ANY), 2);
            there.receive_tagged(there.memory(1, ANY), ANYONE, 2, 0);
            assert!(there.next_with(here).is_ok());
            there.receive_tagged(room, ANYONE, 1, 0);
            close(if closes_source {
                message.region
            } else {
                room.region
            });
            _ = there.next_with(here);
        });
    }
}

#[test]
fn removing_one_end_of_a_conversation_breaks_it() {
    let talk = || {
        let (here, there) = ordered_pair();
        here.send_tagged(here.memory(1, ANY), 1);
        for _ in 0..2 {
            there.receive_tagged(there.memory(1, ANY), ANYONE, 1, 0);
        }
        assert!(here.next_with(there).is_ok() && there.next().is_ok());
        (here, there)
    };
    let renew = |node: Node, peer: Node| {
        node.remove(0);
        node.insert(peer.name());
    };
    passes(&[EFA], || {
        let (here, there) = talk();
        renew(here, there);
        here.send_tagged(here.memory(1, ANY), 1);
        assert_eq!(there.next_event(here), 4104);
    });
    passes(&[EFA], || {
        let (here, there) = talk();
        renew(there, here);
        here.send_tagged(here.memory(1, ANY), 1);
        assert!(here.next().is_ok());
        assert_quiet(&[there]);
    });
}

#[test]
fn only_the_old_close_waits_for_transmits() {
    let close_under_a_refused_send = || {
        let (here, there) = ordered_pair();
        here.send_tagged(here.memory(1, ANY), 1);
        assert_quiet(&[here]);
        close(here.endpoint);
        there.receive_tagged(there.memory(1, ANY), ANYONE, 1, 0);
        assert_quiet(&[here, there]);
    };
    passes(&[EFA], close_under_a_refused_send);
    let impatient = [EFA, OLD, ("SILENCE_MS", "1")];
    is_caught(
        "point 16: closing would spin",
        &impatient,
        close_under_a_refused_send,
    );
    passes(&[EFA, OLD, ("DELAY_US", "20000")], || {
        let (here, there) = ordered_pair();
        there.receive_tagged(there.memory(1, ANY), ANYONE, 1, 0);
        assert_eq!(there.peek(), AGAIN);
        here.send_tagged(here.memory(1, ANY), 1);
        close(here.endpoint);
        assert!(here.next().is_ok(), "its completion outlives the endpoint");
        assert!(there.next().is_ok());
    });
}
