//! Mistakes that end the process.

use std::ptr::null_mut;

use libfabric_sys::bindgen as sys;

use crate::client::{ANY, LOCAL, Memory, Node, close, context, introduce, offer, pair};
use crate::process::{is_caught, passes};

/// `mistake` gets two nodes, and 16 KiB that are registered with the first.
#[track_caller]
fn catches<T>(rule: &str, mistake: impl FnOnce(Node, Node, Memory) -> T) {
    is_caught(rule, &[("STRICT", "true")], || {
        let (here, there) = pair();
        mistake(here, there, here.memory(16 << 10, ANY));
    });
}

#[test]
fn excess_sizes_are_caught() {
    catches("point 2: a Send of 8929 bytes", |here, _, memory| {
        here.send(memory.first(8929))
    });
    catches("point 2: a Send of 33 bytes", |here, _, memory| {
        here.send_with(memory.first(33), 1, sys::FI_INJECT, null_mut())
    });
    catches("point 2: a Send has 3 buffers", |here, _, memory| {
        here.send_with(memory.first(1), 3, 0, context())
    });
    catches("point 2: a Write of 1073741825 bytes", |here, _, memory| {
        here.write(memory.first((1 << 30) + 1), memory, None)
    });
}

#[test]
fn excess_over_a_lowered_limit_is_caught_only_in_strict_mode() {
    let send_too_much = || {
        let node = Node::open(0, 0)
            .with_option(sys::FI_OPT_MAX_MSG_SIZE as i32, 8_usize)
            .unwrap();
        node.insert(node.name());
        assert_eq!(node.send(node.memory(9, ANY)), 0);
    };
    passes(&[], send_too_much);
    is_caught(
        "point 2: a Send of 9 bytes",
        &[("STRICT", "true")],
        send_too_much,
    );
}

#[test]
fn missing_descriptors_and_addresses_are_caught() {
    catches("point 2: a buffer's descriptor", |here, _, memory| {
        here.send(Memory {
            descriptor: null_mut(),
            ..memory.first(0)
        })
    });
    catches("point 2: a buffer's descriptor", |here, _, memory| {
        close(memory.region);
        here.memory(1, ANY);
        here.receive(memory, context())
    });
    catches("point 2: address 0 is not", |here, _, memory| {
        here.remove(0);
        here.send(memory.first(1))
    });
}

#[test]
fn a_context_that_is_reused_or_changed_is_caught() {
    catches("point 5: a context was posted again", |here, _, memory| {
        [context(); 2].map(|context| here.receive(memory, context))
    });
    catches("point 5: a context was changed", |here, there, memory| {
        let context = here.memory(size_of::<sys::fi_context2>(), LOCAL);
        here.send_with(memory.first(1), 1, 0, context.start.cast());
        context.fill(0);
        there.receive(there.memory(1, ANY), null_mut());
        here.next()
    });
}

#[test]
fn an_overrun_is_caught() {
    is_caught("point 12: a completion queue of 4 entries", &[], || {
        let (here, there) = introduce(Node::open(0, 0), Node::open(4, 0));
        let (source, target) = (here.memory(1, ANY), there.memory(1, ANY));
        for _ in 0..5 {
            here.end(here.write(source, target, Some(0)));
        }
    });
}

#[test]
fn careless_handling_of_an_error_is_caught() {
    let with_an_error = || {
        let (here, there) = pair();
        close(there.endpoint);
        here.send(here.memory(1, ANY));
        here.await_entry();
        here
    };
    is_caught("point 15: fi_cq_readerr would overflow", &[], || {
        with_an_error().take_error(64);
    });
    is_caught("point 15: an endpoint was enabled or closed", &[], || {
        close(with_an_error().endpoint);
    });
}

#[test]
fn memory_unmapped_under_an_operation_is_caught() {
    catches("point 16: memory was unmapped", |here, there, memory| {
        // From the middle of a mapping, so that no larger allocation can take the place.
        let target = there.memory(3 << 16, ANY);
        let target = Memory {
            start: target.start.wrapping_add(1 << 16),
            ..target
        };
        assert_eq!(here.end(here.write(memory, target, None)), 0);
        // SAFETY: nothing but the provider uses these pages again.
        unsafe { libc::munmap(target.start.cast(), 1) };
        here.end(here.write(memory.first(1), target, None))
    });
}

#[test]
fn a_source_reused_under_an_operation_is_caught_in_strict_mode() {
    catches("point 16: a source was changed", |here, _, memory| {
        here.send(memory.first(8));
        memory.fill(1);
        here.next()
    });
}

#[test]
fn endpoints_of_different_fabrics_are_caught_talking() {
    is_caught(
        "point 1: a message from efa-direct",
        &[("FABRIC", "both")],
        || {
            let tagged = offer(|hints| hints.caps |= u64::from(sys::FI_TAGGED));
            let (here, _) = introduce(Node::open(0, 0), Node::on(tagged.unwrap(), 0));
            here.end(here.send(here.memory(1, ANY)));
        },
    );
}

#[test]
fn strict_mode_names_the_rule_behind_an_error_completion() {
    catches("point 3: the remote key", |here, there, memory| {
        here.end(here.write(memory, there.memory(1, ANY), None))
    });
    catches("point 10: the receive is shorter", |here, there, memory| {
        there.receive(there.memory(1, ANY), context());
        here.end(here.send(memory.first(2)))
    });
    catches(
        "point 11: the target's domain has no address",
        |here, there, memory| {
            there.remove(0);
            here.end(here.write(memory, there.memory(memory.len, ANY), None))
        },
    );
}

#[test]
fn strict_mode_lets_a_write_of_no_bytes_fail_at_a_peer_that_has_forgotten_us() {
    passes(&[("STRICT", "true")], || {
        let (here, there) = pair();
        let (source, target) = (here.memory(1, ANY), there.memory(1, ANY));
        there.remove(0);
        assert_eq!(here.end(here.write(source.first(0), target, None)), 14);
    });
}

#[test]
fn a_context_must_have_room_for_the_provider() {
    is_caught("point 5: a context overlaps", &[], || {
        let (node, both) = (Node::open(0, 0), Box::leak(Box::new([0_u64; 12])));
        for start in [0, 4] {
            node.receive(
                node.memory(1, ANY),
                both.as_mut_ptr().wrapping_add(start).cast(),
            );
        }
    });
}

#[test]
fn a_registration_cannot_wrap_around_the_address_space() {
    passes(&[], || {
        let node = Node::open(0, 0);
        let refusal = node
            .register(node.memory(1, ANY).start, usize::MAX, ANY)
            .err();
        assert_eq!(refusal, Some(sys::FI_EFAULT));
    });
}

#[test]
fn a_fabric_outlives_its_domains_and_event_queues() {
    passes(&[], || {
        for order in [[0, 1], [1, 0]] {
            let node = Node::open(0, 0);
            close(node.endpoint);
            close(node.queue);
            close(node.vector);
            let children: [*mut sys::fid; 2] = [node.domain.cast(), node.events.cast()];
            for child in order {
                // SAFETY: it is open.
                let status = unsafe { sys::fi_close(node.fabric.cast()) };
                assert_eq!(status, -(sys::FI_EBUSY as i32));
                close(children[child]);
            }
            close(node.fabric);
        }
    });
}
