//! Queues, limits, and what closing and removing do to operations.

use std::ptr::null_mut;

use libfabric_sys::bindgen as sys;

use crate::client::{AGAIN, ANY, LOCAL, Node, close, context, introduce, pair};
use crate::process::{EFA, passes};

#[test]
fn a_full_queue_refuses_posts_until_a_completion_is_read() {
    passes(&[], || {
        let (here, there) = introduce(Node::open(8192, 0), Node::open(0, 0));
        let (source, target) = (here.memory(1, ANY), there.memory(1, ANY));
        let write = || here.write(source, target, None);
        assert_eq!((0..).find(|_| write() == AGAIN), Some(4096));
        here.await_entry();
        assert_eq!(write(), AGAIN);
        here.next().unwrap();
        assert_eq!((write(), write()), (0, AGAIN));
        assert_eq!(
            (0..).find(|_| there.receive(target, context()) == AGAIN),
            Some(8192)
        );
    });
}

#[test]
fn posts_are_refused_by_chance() {
    passes(&[("EAGAIN_PERCENT", "50")], || {
        let (here, _) = pair();
        let message = here.memory(1, ANY);
        let refusals = (0..200).filter(|_| here.send(message) == AGAIN).count();
        assert!((50..150).contains(&refusals), "{refusals}");
    });
}

#[test]
fn more_holds_a_post_until_the_next_one() {
    passes(&[], || {
        let (here, there) = pair();
        let (message, room) = (here.memory(1, ANY), there.memory(1, ANY));
        for _ in 0..2 {
            there.receive(room, context());
        }
        assert_eq!(here.send_with(message, 1, sys::FI_MORE, context()), 0);
        there.assert_stalled(here);
        assert_eq!(here.end(here.send(message)), 0);
        assert!(here.next().is_ok());
    });
}

#[test]
fn a_nic_runs_out_of_endpoints_queues_and_regions() {
    passes(&[], || {
        let node = Node::open(0, 0);
        let start = node.memory(1, ANY).start;
        let limit = |open: &dyn Fn() -> Option<u32>| (1..).find_map(|count| Some((count, open()?)));
        assert_eq!(
            limit(&|| node.another_endpoint().err()),
            Some((256, sys::FI_ENOMEM))
        );
        assert_eq!(
            limit(&|| node.another_queue(1).err()),
            Some((512, sys::FI_ENOMEM))
        );
        assert_eq!(
            limit(&|| node.register(start, 1, ANY).err()),
            Some((262_144, sys::FI_ENOMEM))
        );
    });
}

#[test]
fn one_removal_undoes_every_insert_and_drops_operations() {
    passes(&[], || {
        let (here, there) = pair();
        assert_eq!(here.insert(there.name()), 0);
        assert_eq!(
            here.send_with(here.memory(1, ANY), 1, sys::FI_MORE, context()),
            0
        );
        here.remove(0);
        assert_eq!(here.insert(here.name()), 0, "the slot is free");
        there.receive(there.memory(1, ANY), context());
        here.assert_stalled(here);
        assert_eq!(there.peek(), AGAIN);
    });
}

#[test]
fn an_error_without_a_context_blocks_the_targets_queue() {
    passes(&[], || {
        let (here, there) = pair();
        let source = here.memory(1, ANY);
        assert_eq!(
            here.end(here.write(source, there.memory(1, LOCAL), Some(1))),
            7
        );
        assert_eq!(
            here.end(here.write(source, there.memory(1, ANY), Some(2))),
            0
        );
        assert_eq!(
            [there.peek(), there.peek()],
            [-(sys::FI_EAVAIL as isize); 2]
        );
        let error = there.take_error(0);
        assert_eq!((error.op_context, error.err), (null_mut(), libc::EINVAL));
        assert_eq!(there.next().unwrap().data, 2);
    });
}

#[test]
fn a_transmit_cannot_be_cancelled_but_ends_with_its_region_or_endpoint() {
    passes(&[], || {
        let (here, there) = pair();
        let (message, sent) = (here.memory(1, ANY), context());
        assert_eq!(here.send_with(message, 1, 0, sent), 0);
        // SAFETY: the endpoint is open.
        let status = unsafe { sys::fi_cancel(here.endpoint.cast(), sent) };
        assert_eq!(status, -(sys::FI_ENOSYS as isize));
        close(message.region);
        assert_eq!(here.next().err(), Some(5));

        let message = here.memory(1, ANY);
        assert_eq!(here.write(message, there.memory(1, ANY), None), 0);
        here.await_entry();
        assert_eq!(here.send_with(message, 1, 0, sent), 0);
        close(here.endpoint);
        assert_eq!(here.peek(), AGAIN, "unread completions go too");
        assert_eq!(
            here.another_endpoint()
                .unwrap()
                .send_with(message, 1, 0, sent),
            0
        );
    });
}

#[test]
fn efa_gives_an_error_that_a_read_has_only_come_up_to() {
    passes(&[EFA], || {
        let node = Node::open(0, 0);
        for context in [context(), context()] {
            assert_eq!(node.receive(node.memory(1, ANY), context), 0);
            // SAFETY: the endpoint is open.
            assert_eq!(unsafe { sys::fi_cancel(node.endpoint.cast(), context) }, 0);
        }
        assert!(node.next().is_err());
        assert_eq!(node.take_error(0).err, libc::ECANCELED);
    });
}
