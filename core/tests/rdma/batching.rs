//! Receives that share an advertisement, and small sends that share a message.

use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, RequestId};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Fate, Kind};

use crate::failover::rig;
use crate::rig::{ADVERT, ADVERT_RUN, Arena, BUNDLE, EAGER, Receiver, Rig, Seen, Sender, Watch};

/// Messages of one length, whose receives are all started before any of the sends.
struct Burst {
    from: Arena,
    into: Arena,
    sender: Sender,
    receiver: Receiver,
    count: usize,
    len: usize,
}

impl Burst {
    fn new((sender, receiver): (Sender, Receiver), count: usize, len: usize) -> Self {
        Self {
            from: Arena::patterned(sender.engine(), count * len),
            into: Arena::new(receiver.engine(), count * len),
            sender,
            receiver,
            count,
            len,
        }
    }

    fn receive(&mut self) -> Vec<RequestId> {
        let buffers = (0..self.count).map(|nth| self.into.slice(nth * self.len, self.len));
        let start = |buffer| self.receiver.receive(&[(buffer, 0)]).unwrap().unwrap();
        buffers.map(start).collect()
    }

    fn send(&mut self) -> Vec<RequestId> {
        let messages = (0..self.count).map(|nth| self.from.slice(nth * self.len, self.len));
        let start = |data| self.sender.send(data, 0).unwrap().unwrap();
        messages.map(start).collect()
    }

    fn run(&mut self, rig: &Rig) {
        let receives = self.receive();
        rig.settle();
        for send in self.send() {
            assert_eq!(rig.sent(&mut self.sender, send), Ok(self.len));
        }
        self.assert_received(rig, receives);
    }

    fn assert_received(&mut self, rig: &Rig, receives: Vec<RequestId>) {
        for receive in receives {
            let sizes = rig.received(&mut self.receiver, receive);
            assert_eq!(sizes, Ok(vec![self.len as u32]));
        }
        let all = 0..self.count * self.len;
        assert!(self.into.read(all.clone()) == self.from.read(all));
    }
}

fn kinds(watch: &Watch) -> Vec<u8> {
    let messages = watch.of(Kind::Send);
    messages.iter().map(|seen| seen.message[0]).collect()
}

fn bundles(watch: &Watch) -> Vec<Seen> {
    let messages = watch.of(Kind::Send).into_iter();
    messages.filter(|seen| seen.message[0] == BUNDLE).collect()
}

fn bundles_and_writes(watch: &Watch) -> (usize, usize) {
    (bundles(watch).len(), watch.of(Kind::Write).len())
}

#[test]
fn of_receives_in_a_row_the_first_is_advertised_at_once_and_the_rest_by_eights() {
    let rig = Rig::calm();
    let mut burst = Burst::new(rig.pair(), 18, 20_000);
    let watch = rig.watch(|_| Fate::Deliver);
    let receives = burst.receive();
    assert_eq!(kinds(&watch), [ADVERT]);
    assert_eq!(burst.receiver.test(receives[0]), Ok(None));
    assert_eq!(kinds(&watch), [ADVERT, ADVERT_RUN, ADVERT_RUN, ADVERT]);
    rig.settle();
    burst.send();
    burst.assert_received(&rig, receives);
}

#[test]
fn upkeep_sends_what_was_held_back_from_a_caller_that_never_tests() {
    let rig = Rig::calm();
    let mut burst = Burst::new(rig.pair(), 8, 100);
    let receives = burst.receive();
    rig.settle();
    burst.send();
    rig.settle();
    assert!(burst.into.read(0..800) == burst.from.read(0..800));
    burst.assert_received(&rig, receives);
}

#[test]
fn small_sends_in_a_row_share_messages_as_far_as_they_fit() {
    for (len, messages) in [(8, 2), (3000, 5), (8192, 8), (8193, 0)] {
        let rig = Rig::calm();
        let mut burst = Burst::new(rig.pair(), 8, len);
        let watch = rig.watch(|_| Fate::Deliver);
        burst.run(&rig);
        assert_eq!(bundles(&watch).len(), messages, "{len}");
        assert_eq!(watch.of(Kind::Write).is_empty(), messages > 0);
        rig.idle(Duration::from_millis(100));
        let [sent, received] = [burst.sender.engine(), burst.receiver.engine()].map(|engine| {
            let rails = engine.metrics().rails.into_iter();
            rails.map(|rail| rail.counts.sent.bytes + rail.counts.received.bytes)
        });
        assert_eq!([sent.sum::<u64>(), received.sum()], [8 * len as u64; 2]);
    }
}

#[test]
fn a_lone_small_send_leaves_at_once() {
    let rig = Rig::calm();
    let mut burst = Burst::new(rig.pair(), 1, 8);
    burst.receive();
    rig.settle();
    let watch = rig.watch(|_| Fate::Deliver);
    burst.send();
    assert_eq!(kinds(&watch), [BUNDLE]);
}

#[test]
fn a_stream_of_small_sends_waits_a_little_for_its_advertisements_and_then_goes_eagerly() {
    let rig = Rig::calm();
    let mut burst = Burst::new(rig.pair(), 8, 8);
    burst.run(&rig);
    let watch = rig.watch(|_| Fate::Deliver);
    let mut offer = || burst.sender.send(burst.from.slice(0, 8), 0).unwrap();
    assert_eq!((0..100).position(|_| offer().is_some()), Some(64));
    assert!(offer().is_some());
    assert_eq!(kinds(&watch), [EAGER, EAGER]);
}

#[test]
fn where_posts_are_quick_nothing_is_batched() {
    let rig = rig(true);
    let mut burst = Burst::new(rig.pair(), 8, 8);
    let watch = rig.watch(|_| Fate::Deliver);
    let receives = burst.receive();
    assert_eq!(kinds(&watch), [ADVERT; 8]);
    rig.settle();
    burst.send();
    assert_eq!(bundles_and_writes(&watch), (0, 8));
    burst.assert_received(&rig, receives);
}

#[test]
fn once_a_stream_has_thinned_out_nothing_is_held_back() {
    let rig = Rig::calm();
    let mut burst = Burst::new(rig.pair(), 8, 8);
    burst.run(&rig);
    burst.count = 1;
    for at_once in [false, true] {
        let watch = rig.watch(|_| Fate::Deliver);
        let receives = burst.receive();
        assert_eq!(kinds(&watch) == [ADVERT], at_once);
        rig.settle();
        let send = burst.send()[0];
        assert_eq!(bundles_and_writes(&watch) != (0, 0), at_once);
        assert_eq!(rig.sent(&mut burst.sender, send), Ok(8));
        assert_eq!(bundles_and_writes(&watch), (1, 0));
        burst.assert_received(&rig, receives);
    }
}

#[test]
fn device_memory_gets_no_bundles() {
    let (host, device) = (MemoryKind::Host, MemoryKind::Cuda(0));
    for offloaded in [false, true] {
        for (from, into) in [(device, host), (host, device)] {
            let rig = rig(offloaded);
            let mut burst = Burst::new(rig.pair(), 4, 8);
            burst.from = Arena::of_kind(burst.sender.engine(), 32, from);
            burst.into = Arena::of_kind(burst.receiver.engine(), 32, into);
            let watch = rig.watch(|_| Fate::Deliver);
            burst.run(&rig);
            assert_eq!(bundles_and_writes(&watch), (0, 4));
        }
    }
}

#[test]
fn a_bundle_that_fails_is_sent_again_and_arrives_once() {
    for loss in Loss::ALL {
        let rig = Rig::calm();
        let mut burst = Burst::new(rig.pair(), 8, 100);
        // The first send goes alone.
        let (shared, mut seen) = (1, 0);
        let watch = rig.watch(move |posting| {
            let is_bundle = posting.message.first() == Some(&BUNDLE);
            seen += usize::from(is_bundle);
            match is_bundle && seen == shared + 1 {
                true => Fate::Lose(loss),
                false => Fate::Deliver,
            }
        });
        burst.run(&rig);
        let sent = bundles(&watch);
        // The first may be sent again too, as it was in flight on that rail.
        let copies = sent
            .iter()
            .filter(|seen| seen.message == sent[shared].message);
        assert_eq!(copies.count(), 2, "{loss:?}");

        burst.into.write(0, &[0; 800]);
        let receives = burst.receive();
        rig.network.inject(&sent[shared].to, &sent[shared].message);
        rig.idle(Duration::from_millis(20));
        assert_eq!(burst.into.read(0..800), [0; 800]);
        assert_eq!(burst.receiver.test(receives[1]), Ok(None));
    }
}

#[test]
fn bundled_sends_complete_though_either_engine_closes_as_soon_as_it_is_done() {
    for seed in 0..200 {
        let (rig, sender_closes) = (Rig::hostile(seed), seed % 2 == 0);
        let mut burst = Burst::new(rig.pair(), 8, 100);
        let watch = rig.watch(|_| Fate::Deliver);
        let receives = burst.receive();
        rig.settle();
        let (sends, expected) = (burst.send(), burst.from.read(0..800));
        let Burst {
            from,
            into,
            mut sender,
            mut receiver,
            ..
        } = burst;
        let finish_sends = |sender: &mut Sender| {
            (sends.iter()).for_each(|&it| assert_eq!(rig.sent(sender, it), Ok(100), "{seed}"));
        };
        let finish_receives = |receiver: &mut Receiver| {
            for &receive in &receives {
                assert_eq!(rig.received(receiver, receive), Ok(vec![100]), "{seed}");
            }
            assert!(into.read(0..800) == expected);
        };
        if sender_closes {
            rig.engines.borrow_mut().remove(0);
            finish_sends(&mut sender);
            drop((from, sender));
            finish_receives(&mut receiver);
        } else {
            rig.engines.borrow_mut().remove(1);
            finish_receives(&mut receiver);
            drop((into, receiver));
            finish_sends(&mut sender);
        }
        assert!(!bundles(&watch).is_empty());
    }
}

#[test]
fn a_bundle_for_device_memory_or_beyond_its_buffer_fails_the_connection() {
    let device = MemoryKind::Cuda(0);
    for (kind, len, reason) in [
        (device, 8_u32, "it bundled a send to device memory"),
        (MemoryKind::Host, 9, "it sent more than the buffer holds"),
    ] {
        let rig = Rig::calm();
        let mut burst = Burst::new(rig.pair(), 1, 8);
        let watch = rig.watch(|_| Fate::Deliver);
        burst.run(&rig);
        let Seen { to, message, .. } = bundles(&watch).remove(0);
        burst.into = Arena::of_kind(burst.receiver.engine(), 16, kind);
        let receive = burst.receive()[0];
        let label = [&1_u64.to_le_bytes()[..], &[0], &len.to_le_bytes()].concat();
        let forged = [&message[..9], &label, &vec![7; len as usize]].concat();
        rig.network.inject(&to, &forged);
        let outcome = rig.received(&mut burst.receiver, receive);
        assert_eq!(outcome, Err(Error::Protocol(reason)));
        assert_eq!(burst.into.read(8..16), [0; 8]);
    }
}
