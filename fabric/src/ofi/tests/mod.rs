//! Modes and failures that no provider on an ordinary machine has.

mod disguise;
mod engine;

use std::ptr;

use libfabric_sys::bindgen as sys;
use multirail_core::memory::{DmaBuf, Memory, MemoryKind};
use multirail_core::rail::{Access, Confirm, Domain as _, Failure, Post, Rail as _, Token};

use self::disguise::provider;
use crate::Domain;
use crate::harness::{MESSAGE, Node, Operation, Pair, TARGET, loopback, open};
use crate::provider::Workarounds;

const DEPTH: usize = Domain::MIN_QUEUE_DEPTH;

fn take_calls() -> Vec<&'static str> {
    provider(|provider| std::mem::take(&mut provider.calls))
}

fn handshaking_node() -> Node {
    let domain = disguise::open_with_profile(0, 0, 0, DEPTH, |it| it.pose_as_efa_fabric(true));
    Node::new(&domain, 8)
}

fn plain_node() -> Node {
    Node::new(&disguise::open(0, 0, 0, DEPTH), 8)
}

#[test]
fn with_endpoint_regions_one_endpoint_does_everything_and_closes_last() {
    let domain = disguise::open(0, 0, sys::FI_MR_ENDPOINT, DEPTH);
    let mut pair = Pair::on(&open(&loopback()), &domain, 100);
    assert_eq!(
        take_calls(),
        ["open endpoint", "bind region", "enable region"]
    );
    assert_eq!(domain.open_rail().unwrap_err().code, libc::EBUSY);
    assert_eq!(pair.far.rail.landing_address(), pair.far.rail.address());
    assert_eq!(pair.far.rail.fence().unwrap_err().code, libc::EOPNOTSUPP);
    assert!(pair.far.rail.cancel_rma().is_err());
    pair.assert_write_lands(TARGET, 1);

    let bytes = [0_u8; 8];
    let memory = Memory::new(bytes.as_ptr().expose_provenance(), 8, MemoryKind::Host);
    // SAFETY: the bytes are mapped, and nothing is posted on them.
    let register = || unsafe { domain.register(&memory, Access::Local) };
    drop(register().unwrap());
    assert_eq!(
        take_calls(),
        ["bind region", "enable region", "close region"]
    );

    pair.far.rail.close();
    assert_eq!(take_calls(), ["close region", "close endpoint"]);
    drop(pair);
    assert_eq!(take_calls(), [""; 0]);
    assert_eq!(register().unwrap_err().reason, "the rail is closed");
}

#[test]
fn immediates_never_run_out_of_receives_even_across_a_fence() {
    let domain = disguise::open(0, sys::FI_RX_CQ_DATA, 0, DEPTH);
    let mut pair = Pair::on(&open(&loopback()), &domain, 100);
    let budget = pair.far.rail.limits().immediates;
    let posted = || provider(|provider| provider.target_receives.len());
    let mut to = TARGET;
    for _ in 0..3 {
        assert_eq!(posted(), budget);
        (0..5 * budget).for_each(|round| pair.assert_write_lands(to, round as u32));

        pair.far.rail.fence().unwrap();
        to = pair.near.resolve(pair.far.rail.landing_address());
        pair.run_for(2);
        assert_eq!(pair.far.events, [], "flushed receives are hidden");
    }
}

#[test]
fn a_nic_that_opens_no_new_initiator_fails_only_its_writes_and_only_until_it_does() {
    let domain = disguise::open(0, 0, 0, Domain::DEFAULT_QUEUE_DEPTH);
    let mut pair = Pair::on(&domain, &open(&loopback()), 100);
    provider(|provider| provider.opens_no_endpoint = true);
    assert_eq!(pair.near.rail.cancel_rma(), Ok(()));
    assert_eq!(pair.near.rail.check(), Ok(()));
    pair.post(pair.write(TARGET, 100, 1), 0);
    pair.await_events(1, 0);
    assert!(matches!(
        pair.near.only_event(),
        Err(Failure::Operation(Token(0), _))
    ));

    provider(|provider| provider.opens_no_endpoint = false);
    assert_eq!(pair.near.rail.check(), Ok(()));
    pair.assert_write_lands(TARGET, 2);
}

#[test]
fn an_immediates_receive_that_fails_or_is_refused_is_posted_again() {
    let mut node = Node::new(&disguise::open(0, sys::FI_RX_CQ_DATA, 0, DEPTH), 8);
    provider(|provider| {
        let (_, context) = provider.target_receives.pop_front().unwrap();
        provider.errors.push_back(Some((context, sys::FI_EINVAL)));
        provider.next_post_error = Some(sys::FI_EAGAIN);
    });
    (0..3).for_each(|_| node.poll());
    assert!(matches!(node.only_event(), Err(Failure::Stray(_))));
    let posted = provider(|provider| provider.target_receives.len());
    assert_eq!(posted, node.rail.limits().immediates);
}

#[test]
fn gpu_memory_is_registered_with_its_device_and_dmabuf_or_failing_that_by_address() {
    let domain = disguise::open(sys::FI_HMEM, 0, 0, DEPTH);
    let memory = Memory::new(0x7000_3000, 0x500, MemoryKind::Cuda(3)).with_dmabuf(DmaBuf {
        fd: 42,
        offset: 0x3000,
    });
    // SAFETY: the disguise notes each request, and refuses it.
    assert!(unsafe { domain.register(&memory, Access::Remote) }.is_err());
    let mut dmabufs = Vec::new();
    for (_, attributes, dmabuf) in provider(|provider| provider.registered.clone()) {
        assert_eq!(attributes.iface, sys::fi_hmem_iface_FI_HMEM_CUDA);
        // SAFETY: that interface uses this member.
        assert_eq!(unsafe { attributes.device.cuda }, 3);
        dmabufs.push(dmabuf.map(|it| (it.fd, it.base_addr.addr(), it.offset, it.len)));
    }
    assert_eq!(dmabufs, [Some((42, 0x7000_0000, 0x3000, 0x500)), None]);
}

#[test]
fn a_run_of_errors_comes_through_though_the_first_read_says_to_try_again() {
    let mut node = plain_node();
    provider(|provider| {
        provider.errors.push_back(None);
        let foreign = (0..100).map(ptr::without_provenance_mut);
        provider
            .errors
            .extend(foreign.map(|context| Some((context, sys::FI_EHOSTUNREACH))));
    });
    for _ in 0..100 {
        node.poll();
        let Err(Failure::Stray(error)) = node.only_event() else {
            panic!("a context that is null or foreign is a stray");
        };
        assert!(error.reason.contains("security group") && error.provider_code == 15);
    }
    node.poll();
    assert_eq!(node.events, []);
}

#[test]
fn a_success_for_nothing_of_ours_is_a_stray() {
    let mut node = plain_node();
    provider(|provider| provider.phantom = Some(ptr::null_mut()));
    node.poll();
    assert!(matches!(node.only_event(), Err(Failure::Stray(_))));
}

#[test]
fn an_overrun_and_an_error_event_are_fatal() {
    let mut node = plain_node();
    provider(|provider| {
        provider
            .errors
            .push_back(Some((ptr::null_mut(), sys::FI_EOVERRUN)))
    });
    node.poll();
    assert!(matches!(node.only_event(), Err(Failure::Fatal(_))));

    provider(|provider| provider.event_error = Some((0, sys::FI_EIO)));
    (0..2000).for_each(|_| node.poll());
    assert!(matches!(node.only_event(), Err(Failure::Fatal(error)) if error.code == libc::EIO));
}

#[test]
fn a_post_that_finds_its_peer_gone_fails_as_an_operation() {
    let mut node = plain_node();
    node.poll();
    let mut post_failing_with = |code| {
        provider(|provider| provider.next_post_error = Some(code));
        node.post(Operation::Receive { len: 8 }, 2)
    };
    assert_eq!(post_failing_with(sys::FI_EAGAIN), Ok(Post::Refused));
    assert_eq!(
        post_failing_with(sys::FI_EINVAL).unwrap_err().code,
        libc::EINVAL
    );
    assert_eq!(post_failing_with(sys::FI_ENETUNREACH), Ok(Post::Accepted));
    node.poll();
    assert!(matches!(
        node.only_event(),
        Err(Failure::Operation(Token(2), _))
    ));
}

#[test]
fn an_error_that_locks_the_queue_is_taken_before_endpoints_change() {
    let mut node = plain_node();
    let stop_at_an_error = || {
        provider(|provider| {
            let error = (ptr::null_mut(), sys::FI_ENOTCONN);
            provider.errors.push_back(Some(error));
            provider.queue_locked = true;
        });
    };
    stop_at_an_error();
    node.rail.fence().unwrap();
    node.poll();
    assert!(matches!(node.only_event(), Err(Failure::Stray(_))));

    stop_at_an_error();
    node.rail.cancel_rma().unwrap();

    stop_at_an_error();
    node.rail.close();
}

#[test]
fn a_failed_request_for_a_handshake_breaks_the_rail_but_a_peers_failed_write_does_not() {
    let mut node = handshaking_node();
    let mut is_fatal = |flags| {
        provider(|provider| {
            let error = (ptr::null_mut(), sys::FI_ENOTCONN);
            provider.errors.push_back(Some(error));
            provider.error_flags = sys::FI_RMA | flags;
        });
        node.poll();
        matches!(node.only_event().unwrap_err(), Failure::Fatal(_))
    };
    assert!(!is_fatal(sys::FI_REMOTE_WRITE));
    assert!(is_fatal(sys::FI_WRITE));
}

#[test]
fn on_efa_no_message_follows_one_that_failed() {
    let efa = disguise::open_with_profile(0, 0, 0, DEPTH, |it| it.pose_as_efa_fabric(false));
    let mut pair = Pair::on(&efa, &open(&loopback()), 8);
    let send = Operation::Send {
        to: MESSAGE,
        len: 8,
        confirm: Confirm::Delivered,
    };
    // It has no receive to be delivered to, and so is in flight when its peer closes.
    pair.post(send, 0);
    pair.far.rail.close();
    pair.await_events(1, 0);
    assert!(matches!(
        pair.near.only_event(),
        Err(Failure::Operation(Token(0), _))
    ));

    assert_eq!(pair.near.post(send, 1), Ok(Post::Accepted));
    pair.near.poll();
    assert_eq!(
        pair.near.only_event(),
        Err(Failure::Operation(
            Token(1),
            Workarounds::EARLIER_MESSAGE_LOST
        ))
    );
}

#[test]
fn a_handshake_that_is_lost_in_answer_to_a_writer_breaks_the_rail() {
    let mut node = handshaking_node();
    provider(|provider| provider.event_error = Some((0, sys::FI_ECONNABORTED)));
    (0..2000).for_each(|_| node.poll());
    let failure = node.only_event().unwrap_err();
    assert!(matches!(failure, Failure::Fatal(error) if error.call.starts_with("handshake")));
}
