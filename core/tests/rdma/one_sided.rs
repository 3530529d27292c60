//! Writes and reads into a buffer that the receiver has exported.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, HandleError, MAX_INLINE_BYTES, RemoteBuffer};
use multirail_core::sim::{Fate, Kind};

use crate::rig::{Arena, Rig, Slice, nth_writes, pattern};

const MIB: usize = 1 << 20;

#[test]
fn writes_and_reads_are_striped_at_blocks_of_their_destination() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let shared = Arena::new(receiver.engine(), 2 * MIB);
    let remote = RemoteBuffer::from_bytes(
        &receiver
            .export(shared.slice(3, 2 * MIB - 3))
            .unwrap()
            .to_bytes(),
    )
    .unwrap();
    let (from, back) = (
        Arena::patterned(sender.engine(), MIB),
        Arena::new(sender.engine(), MIB),
    );
    let watch = rig.watch(|_| Fate::Deliver);

    let write = rig
        .wait(|| sender.write(from.all(), &remote, 1000))
        .unwrap();
    assert_eq!(rig.sent(&mut sender, write), Ok(MIB));
    assert!(shared.read(1003..1003 + MIB) == from.read(0..MIB));
    assert!(
        shared
            .read(0..1003)
            .iter()
            .chain(&shared.read(1003 + MIB..2 * MIB))
            .all(|&byte| byte == 0)
    );
    let writes = watch.of(Kind::Write);
    assert!(
        writes.len() == 4
            && writes[1..]
                .iter()
                .all(|write| write.remote_address % 128 == 0)
    );

    let read = rig.wait(|| sender.read(back.all(), &remote, 1000)).unwrap();
    assert_eq!(rig.sent(&mut sender, read), Ok(MIB));
    assert!(back.read(0..MIB) == from.read(0..MIB));
    assert!(watch.of(Kind::Read).len() > 1);
    rig.settle();
    assert_eq!(receiver.engine().dropped(), 0, "the receiver heard of it");
}

#[test]
fn an_inline_write_needs_its_bytes_only_during_the_call() {
    let rig = Rig::hostile(2);
    let (mut sender, mut receiver) = rig.pair();
    let shared = Arena::new(receiver.engine(), MAX_INLINE_BYTES);
    let remote = receiver.export(shared.all()).unwrap();
    for len in [0, 1, 100, MAX_INLINE_BYTES] {
        let write = rig
            .wait(|| sender.write_inline(&pattern(len as u64, len), &remote, 0))
            .unwrap();
        assert_eq!(rig.sent(&mut sender, write), Ok(len));
        assert_eq!(shared.read(0..len), pattern(len as u64, len));
    }
}

#[test]
fn bounds_and_owners_are_checked_before_anything_moves() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (_, mut other) = rig.connect(sender.engine(), receiver.engine());
    let (shared, local) = (
        Arena::new(receiver.engine(), 10_000),
        Arena::new(sender.engine(), 10),
    );
    let remote = receiver.export(shared.all()).unwrap();
    let watch = rig.watch(|_| Fate::Deliver);
    for offset in [9991, 10_000, u64::MAX - 9, u64::MAX] {
        let outside = Err(Error::OutsideRemoteBuffer {
            offset,
            len: 10,
            size: 10_000,
        });
        assert_eq!(sender.write(local.all(), &remote, offset), outside);
        assert_eq!(sender.read(local.all(), &remote, offset), outside);
        assert_eq!(sender.write_inline(&[0; 10], &remote, offset), outside);
    }
    let (len, limit) = (MAX_INLINE_BYTES + 1, MAX_INLINE_BYTES);
    assert_eq!(
        sender.write_inline(&vec![0; len], &remote, 0),
        Err(Error::MessageTooLong { len, limit })
    );
    assert_eq!(
        sender.write(shared.all(), &remote, 0),
        Err(Error::ForeignRegistration)
    );
    assert_eq!(
        receiver.export(local.all()),
        Err(Error::ForeignRegistration)
    );
    assert_eq!(
        sender.write(local.all(), &other.export(shared.all()).unwrap(), 0),
        Err(Error::ForeignRemoteBuffer)
    );
    let handle = receiver.engine().listen().unwrap().handle().to_bytes();
    assert_eq!(RemoteBuffer::from_bytes(&handle), Err(HandleError::Foreign));
    assert!(watch.of(Kind::Write).is_empty() && watch.of(Kind::Read).is_empty());

    let write = rig
        .wait(|| sender.write(local.all(), &remote, 9990))
        .unwrap();
    assert_eq!(rig.sent(&mut sender, write), Ok(10));
    let empty = rig
        .wait(|| sender.read(Slice::EMPTY, &remote, 10_000))
        .unwrap();
    assert_eq!(rig.sent(&mut sender, empty), Ok(0));
}

#[test]
fn nothing_reaches_an_export_after_deregistering_or_closing() {
    for by_closing in [false, true] {
        let rig = Rig::calm();
        let (mut sender, mut receiver) = rig.pair();
        let (from, mut shared) = (
            Arena::patterned(sender.engine(), MIB),
            Arena::new(receiver.engine(), MIB),
        );
        let keeper = shared.register(receiver.engine(), 0..MIB).unwrap();
        let remote = receiver.export(shared.all()).unwrap();
        rig.network.script(nth_writes(0..4, Fate::Hold));
        let write = rig.wait(|| sender.write(from.all(), &remote, 0)).unwrap();
        if by_closing {
            drop(receiver)
        } else {
            shared.deregister()
        }
        rig.network.release();
        assert!(rig.sent(&mut sender, write).is_err());
        assert!(sender.write(from.all(), &remote, 0).is_err());
        assert!(shared.read(0..MIB) == vec![0; MIB]);
        drop(keeper);
    }
}

#[test]
fn closing_with_an_export_is_no_abort_of_the_sends_that_arrived() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let shared = Arena::new(receiver.engine(), 8);
    receiver.export(shared.all()).unwrap();
    let send = rig.send(&mut sender, Slice::EMPTY, 0);
    rig.settle();
    rig.network.script(|posting| match posting.message[0] {
        crate::rig::ADVERT => Fate::Delay(Duration::from_millis(5)),
        _ => Fate::Deliver,
    });
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.received(&mut receiver, receive).unwrap();
    drop(receiver);
    assert_eq!(rig.sent(&mut sender, send), Ok(0));
}

#[test]
fn random_operations_match_a_plain_array_through_their_neighbours_aborts() {
    const SLOTS: usize = 8;
    const SLOT_BYTES: usize = 300_000;
    crate::simulation::for_each_seed(0..20, |seed| {
        let (rig, mut random) = (Rig::hostile(seed), fastrand::Rng::with_seed(seed));
        let (mut sender, mut receiver) = rig.pair();
        let (shared, local) = (
            Arena::new(receiver.engine(), SLOTS * SLOT_BYTES),
            Arena::new(sender.engine(), SLOTS * SLOT_BYTES),
        );
        let remote = receiver.export(shared.all()).unwrap();
        let mut model = vec![0; SLOTS * SLOT_BYTES];
        for _ in 0..12 {
            let (_victim, mut aborted) = rig.connect(sender.engine(), receiver.engine());
            let doomed = Arena::new(receiver.engine(), 8);
            rig.receive(&mut aborted, &[(doomed.all(), 0)]);
            // Operations are unordered, so those in flight together each use a slot of their own.
            let started: Vec<_> = (0..SLOTS)
                .map(|slot| {
                    let kind = random.u8(..3);
                    let len = random.usize(
                        1..if kind == 0 {
                            MAX_INLINE_BYTES
                        } else {
                            SLOT_BYTES - 200
                        },
                    );
                    let (here, there) = (
                        slot * SLOT_BYTES + random.usize(..200),
                        slot * SLOT_BYTES + random.usize(..200),
                    );
                    let bytes = pattern(random.u64(..), len);
                    local.write(here, &bytes);
                    if kind < 2 {
                        model[there..there + len].copy_from_slice(&bytes);
                    }
                    let request = rig.wait(|| match kind {
                        0 => sender.write_inline(&bytes, &remote, there as u64),
                        1 => sender.write(local.slice(here, len), &remote, there as u64),
                        _ => sender.read(local.slice(here, len), &remote, there as u64),
                    });
                    (request.unwrap(), here, there, len)
                })
                .collect();
            drop(doomed);
            for (request, here, there, len) in started {
                assert_eq!(rig.sent(&mut sender, request), Ok(len));
                assert!(local.read(here..here + len) == model[there..there + len]);
            }
            assert!(shared.read(0..model.len()) == model);
            rig.network.advance(Duration::from_millis(random.u64(..20)));
        }
    });
}

#[test]
fn a_description_whose_bounds_were_edited_is_refused() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let shared = Arena::new(receiver.engine(), 200);
    let mut bytes = receiver.export(shared.slice(0, 100)).unwrap().to_bytes();
    // Its length follows the magic number and the version, and its checksum comes last.
    bytes[6] = 200;
    let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&bytes[..124]);
    bytes[124..].copy_from_slice(&checksum.to_le_bytes());
    let edited = RemoteBuffer::from_bytes(&bytes).unwrap();
    assert_eq!(edited.size(), 200);
    assert_eq!(
        sender.write_inline(&[1], &edited, 150),
        Err(Error::ForeignRemoteBuffer)
    );
}

#[test]
fn closing_after_the_sender_needs_no_fence() {
    let rig = Rig::calm();
    let (sender, mut receiver) = rig.pair();
    let shared = Arena::new(receiver.engine(), 8);
    receiver.export(shared.all()).unwrap();
    drop(sender);
    rig.settle();
    rig.network.fail_after(Some(0));
    drop((receiver, shared));
    assert!(rig.network.fail_after(None), "an endpoint was opened");
}

#[test]
fn a_buffer_exported_after_a_fence_is_not_written_through_the_old_endpoints() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (_victim, mut aborted) = rig.connect(sender.engine(), receiver.engine());
    let shared = Arena::new(receiver.engine(), 8);
    rig.receive(&mut aborted, &[(shared.all(), 0)]);
    drop(aborted);
    let (remote, watch) = (
        receiver.export(shared.all()).unwrap(),
        rig.watch(|_| Fate::Deliver),
    );
    let write = rig.wait(|| sender.write_inline(&[1], &remote, 0)).unwrap();
    assert_eq!(rig.sent(&mut sender, write), Ok(1));
    assert_eq!(watch.of(Kind::Write).len(), 1);
}

#[test]
fn each_piece_that_lands_in_device_memory_is_read_back_through_its_nic_before_it_is_done() {
    for (is_read, fails) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::calm();
        let (mut sender, mut receiver) = rig.pair();
        let kind_if = |is_gpu| [MemoryKind::Host, MemoryKind::Cuda(0)][usize::from(is_gpu)];
        let ours = Arena::of_kind(sender.engine(), MIB, kind_if(is_read));
        let theirs = Arena::of_kind(receiver.engine(), MIB, kind_if(!is_read));
        let (source, destination) = if is_read {
            (&theirs, &ours)
        } else {
            (&ours, &theirs)
        };
        source.write(0, &pattern(1, MIB));
        let remote = receiver.export(theirs.all()).unwrap();
        // The rails that have carried data since their last read of the destination that succeeded.
        let (unflushed, mut must_fail) = (Arc::new(AtomicU8::new(0)), fails);
        let (rails, range) = (
            Arc::clone(&unflushed),
            destination.address(0)..destination.address(MIB),
        );
        rig.network.script(move |posting| {
            let (bit, address) = (1 << posting.nic, posting.remote_address as usize);
            if posting.len > 9000 {
                rails.fetch_or(bit, Ordering::Relaxed);
                rails.fetch_and(!0x80, Ordering::Relaxed);
            } else if posting.kind == Kind::Read && range.contains(&address) {
                rails.fetch_and(!bit, Ordering::Relaxed);
                if std::mem::take(&mut must_fail) {
                    // Only writing the stripe again clears this bit.
                    rails.fetch_or(0x80, Ordering::Relaxed);
                    return Fate::Fail;
                }
            }
            Fate::Deliver
        });
        let request = rig.wait(|| match is_read {
            true => sender.read(ours.all(), &remote, 0),
            false => sender.write(ours.all(), &remote, 0),
        });
        assert_eq!(rig.sent(&mut sender, request.unwrap()), Ok(MIB));
        assert_eq!(unflushed.load(Ordering::Relaxed), 0);
        assert!(destination.read(0..MIB) == pattern(1, MIB));
    }
}
