//! The transfer API.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use multirail::config::Config;
use multirail::transfer::{
    Agent, Batch, MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, Peer, Region, RemoteRegion,
};
use multirail::{Error, Runtime, TransferError};

use crate::{MIB, pattern};

const PAGE: usize = 4096;

fn agent(name: &str) -> Agent {
    Runtime::new(Config::loopback(4))
        .unwrap()
        .agent(0, name)
        .unwrap()
}

struct Pair {
    source: Region,
    cache: Region,
    remote: RemoteRegion,
    peer: Peer,
    prefill: Agent,
    decode: Agent,
}

impl Pair {
    fn new(len: usize) -> Self {
        let (prefill, decode) = (agent("prefill"), agent("decode"));
        let (cache, peer) = (
            decode.allocate(len, PAGE).unwrap(),
            prefill.add_peer(&decode.address()).unwrap(),
        );
        Self {
            source: prefill.register(pattern(1, len), PAGE).unwrap(),
            remote: peer.region(&cache.descriptor()).unwrap(),
            cache,
            peer,
            prefill,
            decode,
        }
    }

    fn whole(&self) -> Batch {
        let mut batch = Batch::new();
        batch
            .range(&self.source, 0, &self.remote, 0, self.source.len())
            .unwrap();
        batch
    }
}

fn page(region: &Region, index: usize) -> Vec<u8> {
    let mut bytes = vec![0; PAGE];
    region.load(index * PAGE, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, Error>, words: &str) {
    let text = outcome.err().expect("it fails").to_string();
    assert!(text.contains(words) && !text.contains("ulimit"), "{text}");
}

#[test]
fn scattered_pages_are_in_place_when_their_notification_comes_and_its_sender_can_be_answered() {
    let it = Pair::new(600 * PAGE);
    let ours = Vec::from_iter(0..512);
    let mut theirs = Vec::from_iter(50..562);
    fastrand::Rng::with_seed(1).shuffle(&mut theirs[20..]);
    let mut batch = Batch::new();
    batch.pages(&it.source, &ours, &it.remote, &theirs).unwrap();
    let writing = it.peer.write(batch.notify(b"done").unwrap());

    let notification = it.decode.notification().wait().unwrap();
    assert_eq!(
        (notification.sender(), notification.bytes()),
        ("prefill", &b"done"[..])
    );
    assert!((0..512).all(|index| page(&it.cache, theirs[index]) == page(&it.source, index)));
    assert!(
        [49, 562]
            .iter()
            .all(|&index| page(&it.cache, index) == [0; PAGE])
    );
    writing.wait().unwrap();

    let back = it.decode.add_peer(&notification.address()).unwrap();
    let longest = [3; MAX_NOTIFICATION_BYTES];
    back.notify(&longest).unwrap().wait().unwrap();
    assert_eq!(it.prefill.notification().wait().unwrap().bytes(), longest);
}

#[test]
fn several_peers_read_through_one_descriptor_and_add_to_one_counter() {
    let it = Pair::new(MIB);
    let counters = it.prefill.allocate(16, 8).unwrap();
    let all_have_read = counters.counter_reaches(8, 3);
    thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let (it, counters) = (&it, &counters);
            scope.spawn(move || {
                let reader = agent(name);
                let (into, peer) = (
                    reader.register(vec![0; MIB], PAGE).unwrap(),
                    reader.add_peer(&it.prefill.address()).unwrap(),
                );
                let [source, counter] =
                    [&it.source, counters].map(|it| peer.region(&it.descriptor()).unwrap());
                let mut batch = Batch::new();
                batch.range(&into, 0, &source, 0, MIB).unwrap();
                peer.read(batch.signal(&counter, 8, 1).unwrap())
                    .wait()
                    .unwrap();
                assert!(into.withdraw::<Vec<u8>>() == Some(pattern(1, MIB)));
            });
        }
        assert_eq!(all_have_read.wait().unwrap(), 3);
    });
    assert_eq!([0, 8].map(|at| counters.counter(at).unwrap()), [0, 3]);
}

#[test]
fn a_wait_that_reaches_its_limit_leaves_the_request_going() {
    let (it, long) = (Pair::new(PAGE), Duration::from_secs(60));
    let mut coming = it.decode.notification();
    assert_eq!(coming.wait_for(Duration::from_millis(5)).unwrap(), None);
    assert!(it.peer.notify(b"late").unwrap().wait_for(long).unwrap());
    assert_eq!(coming.wait_for(long).unwrap().unwrap().bytes(), b"late");
}

#[test]
fn a_transfer_that_is_dropped_goes_on() {
    let it = Pair::new(MIB);
    drop(it.peer.write(it.whole().notify(b"").unwrap()));
    drop(it.decode.notification());
    it.decode.notification().wait().unwrap();
    assert!(page(&it.cache, 255) == page(&it.source, 255));
}

#[test]
fn withdrawing_a_region_fails_only_what_names_it() {
    let it = Pair::new(MIB);
    let (doomed, whole) = (it.decode.allocate(PAGE, PAGE).unwrap(), it.whole());
    let mut batch = Batch::new();
    let remote = it.peer.region(&doomed.descriptor()).unwrap();
    batch.range(&it.source, 0, &remote, 0, PAGE).unwrap();
    it.peer.write(&batch).wait().unwrap();
    let waiter = doomed.counter_reaches(0, u64::MAX);
    drop(doomed);
    assert_says(waiter.wait(), "local region has been withdrawn");
    assert_says(
        it.peer.write(&batch).wait(),
        "remote region has been withdrawn",
    );
    it.peer.write(&whole).wait().unwrap();
    drop(it.source);
    assert_says(
        it.peer.write(&whole).wait(),
        "local region has been withdrawn",
    );
    it.peer.notify(b"").unwrap().wait().unwrap();
}

/// A peer that reads no notifications stands in for one that hangs.
fn block(it: &Pair) {
    (0..500).for_each(|_| drop(it.peer.notify(&[0; MAX_NOTIFICATION_BYTES])));
}

#[test]
fn a_transfer_ends_at_its_cancel_or_its_deadline_though_its_peer_takes_nothing() {
    let it = Pair::new(PAGE);
    block(&it);
    let mut batch = it.whole();
    batch.notify(b"never").unwrap();
    let (cancelled, with_peer) = (it.peer.write(&batch), it.peer.write(&batch));
    cancelled.cancel();
    assert!(matches!(
        cancelled.wait(),
        Err(Error::Transfer(TransferError::Cancelled))
    ));
    it.peer.set_timeout(Some(Duration::from_millis(30)));
    assert_says(it.peer.write(&batch).wait(), "within its timeout of 30ms");
    assert_says(
        it.peer.write(batch.timeout(Duration::ZERO)).wait(),
        "timeout of 0ns",
    );

    assert!(!with_peer.test().unwrap());
    let other = agent("other");
    it.prefill
        .add_peer(&other.address())
        .unwrap()
        .notify(b"")
        .unwrap()
        .wait()
        .unwrap();
    it.peer.cancel();
    assert_says(with_peer.wait(), "cancelled");
}

#[test]
fn an_agent_of_the_same_name_replaces_a_peer() {
    let it = Pair::new(PAGE);
    block(&it);
    let stuck = it.peer.notify(b"").unwrap();
    it.prefill.add_peer(&it.decode.address()).unwrap();
    assert!(
        !stuck.test().unwrap(),
        "adding a peer again changes nothing"
    );

    let restarted = agent("decode");
    it.prefill.add_peer(&restarted.address()).unwrap();
    assert_says(stuck.wait(), "cancelled");
    assert_says(it.peer.write(&it.whole()).wait(), "cancelled");
    assert_says(it.prefill.add_peer(&it.decode.address()), "has replaced it");
    let peer = it.prefill.peer("decode").unwrap();
    assert_says(peer.region(&it.cache.descriptor()), "another peer's");
    assert_says(peer.write(&it.whole()).wait(), "not this peer's");
    peer.notify(b"hello").unwrap().wait().unwrap();
    assert_eq!(restarted.notification().wait().unwrap().bytes(), b"hello");
    assert!(it.prefill.remove_peer("decode") && it.prefill.peer("decode").is_none());
    assert_says(peer.notify(b"").unwrap().wait(), "cancelled");
    it.prefill.add_peer(&it.decode.address()).unwrap();
}

#[test]
fn wrong_memory_is_named_and_its_owner_is_let_go() {
    static CONSTANT: [u8; 100] = [1; 100];
    let (agent, owner) = (agent("a"), Arc::new(()));
    for (start, len, words) in [
        (0, PAGE, "not writable host memory"),
        (CONSTANT.as_ptr().addr(), 100, "not writable host memory"),
        (usize::MAX, 2, "end of the address space"),
        (PAGE, 0, "at least one byte"),
    ] {
        // SAFETY: each is refused.
        assert_says(
            unsafe { agent.register_raw(start, len, PAGE, Arc::clone(&owner)) },
            words,
        );
    }
    assert_eq!(Arc::strong_count(&owner), 1);
    assert_says(agent.allocate(0, PAGE), "at least one byte");
    assert_says(agent.allocate(usize::MAX / 2, PAGE), "out of memory");
}

#[test]
fn a_refused_owner_is_given_back() {
    let refused = agent("a").register(pattern(1, PAGE), 0).unwrap_err();
    assert_eq!(refused.to_string(), "a page has at least one byte");
    assert_eq!(refused.owner, pattern(1, PAGE));
}

#[test]
fn regions_whose_pages_differ_in_size_exchange_only_ranges() {
    let it = Pair::new(4 * PAGE);
    let (halves, mut batch) = (it.decode.allocate(PAGE, 2048).unwrap(), Batch::new());
    let remote = it.peer.region(&halves.descriptor()).unwrap();
    assert_says(
        batch.pages(&it.source, &[0], &remote, &[0]),
        "pages of 4096 bytes, and the remote one of 2048",
    );
    batch.range(&it.source, PAGE, &remote, 0, PAGE).unwrap();
    it.peer.write(&batch).wait().unwrap();
    assert!(page(&halves, 0) == page(&it.source, 1));
}

#[test]
fn a_second_notification_or_signal_is_refused_and_the_first_comes() {
    let (it, mut batch) = (Pair::new(PAGE), Batch::new());
    batch.notify(b"first").unwrap();
    batch.signal(&it.remote, 0, 1).unwrap();
    assert_says(batch.notify(b"second"), "a notification already");
    assert_says(batch.signal(&it.remote, 0, 2), "a signal already");
    it.peer.write(&batch).wait().unwrap();
    assert_eq!(it.decode.notification().wait().unwrap().bytes(), b"first");
    assert_eq!(it.cache.counter_reaches(0, 1).wait().unwrap(), 1);
}

#[test]
fn a_peer_that_has_closed_is_named() {
    let it = Pair::new(PAGE);
    it.peer.notify(b"").unwrap().wait().unwrap();
    drop((it.cache, it.decode));
    assert_says(
        it.peer.notify(b"").unwrap().wait(),
        "agent \"decode\": the peer",
    );
}

#[test]
fn wrong_bounds_names_and_bytes_are_named_and_leave_the_batch_as_it_was() {
    let it = Pair::new(4 * PAGE);
    let mut batch = Batch::new();
    assert_says(
        batch.pages(&it.source, &[0, 1], &it.remote, &[0, 4]),
        "4096 bytes at offset 16384 lie outside the remote region",
    );
    assert_says(
        batch.pages(&it.source, &[usize::MAX], &it.remote, &[0]),
        "outside the local region",
    );
    assert_says(
        batch.pages(&it.source, &[0, 1], &it.remote, &[0]),
        "2 local pages",
    );
    assert_says(
        batch.range(&it.source, 1, &it.remote, 0, 4 * PAGE),
        "outside the local region",
    );
    assert_says(
        batch.signal(&it.remote, 4 * PAGE, 1),
        "outside the remote region",
    );
    assert_says(batch.signal(&it.remote, 4, 1), "multiple of 8");
    assert_says(
        batch.notify(&[0; MAX_NOTIFICATION_BYTES + 1]),
        "over the limit",
    );
    assert_says(it.cache.counter_reaches(4, 0).wait(), "multiple of 8");
    assert_says(it.cache.store(4 * PAGE, &[1]), "outside the local region");
    it.peer.write(&batch).wait().unwrap();
    assert_eq!(page(&it.cache, 0), [0; PAGE]);

    let runtime = Runtime::new(Config::loopback(1)).unwrap();
    for name in [String::new(), "n".repeat(MAX_NAME_BYTES + 1)] {
        assert_says(
            runtime.agent(0, &name),
            "an agent's name has 1 to 119 bytes",
        );
    }
    let longest = runtime.agent(0, &"n".repeat(MAX_NAME_BYTES)).unwrap();
    let sending = longest
        .add_peer(&it.decode.address())
        .unwrap()
        .notify(&[0; MAX_NOTIFICATION_BYTES]);
    sending.unwrap().wait().unwrap();
}

#[test]
fn no_address_or_descriptor_is_taken_with_a_byte_changed_missing_or_added() {
    let it = Pair::new(PAGE);
    let (address, descriptor) = (it.decode.address(), it.cache.descriptor());
    let spoilt = |genuine: &[u8], other: &[u8]| {
        let changed = |at: usize| [&genuine[..at], &[genuine[at] ^ 1], &genuine[at + 1..]].concat();
        let variants = (0..genuine.len()).flat_map(|at| [changed(at), genuine[..at].to_vec()]);
        Vec::from_iter(variants.chain([[genuine, b"\n"].concat(), other.to_vec()]))
    };
    for bytes in spoilt(&address, &descriptor) {
        assert_says(it.prefill.add_peer(&bytes), "cannot use the peer's address");
    }
    for bytes in spoilt(&descriptor, &address) {
        assert_says(
            it.peer.region(&bytes),
            "cannot read the region's descriptor",
        );
    }
}

#[test]
fn loads_and_stores_reach_just_their_bytes_at_any_alignment() {
    struct Shifted(Vec<u8>);
    impl AsMut<[u8]> for Shifted {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0[3..38]
        }
    }
    let (region, mut model) = (
        agent("a").register(Shifted(vec![0; 40]), 1).unwrap(),
        [0; 35],
    );
    for (start, end) in (0..=35).flat_map(|start| (start..=35).map(move |end| (start, end))) {
        let mut bytes = pattern(start + 7 * end, end - start);
        model[start..end].copy_from_slice(&bytes);
        region.store(start, &bytes).unwrap();
        bytes.resize(35 - start / 2, 0);
        region.load(start / 2, &mut bytes).unwrap();
        assert_eq!(bytes, model[start / 2..]);
    }
    let Shifted(all) = region.withdraw().unwrap();
    assert_eq!(all, [&[0; 3][..], &model, &[0; 2]].concat());
}
