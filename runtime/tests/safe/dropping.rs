//! What a dropped request leaves behind.

use std::collections::VecDeque;
use std::time::Instant;

use multirail::Request;

use super::*;

/// One goes eagerly or in a bundle, and the other as writes.
const LENS: [usize; 2] = [100, MIB];

/// Unlike `wait`, it fails rather than hangs if a message was lost.
#[track_caller]
fn end<T>(mut request: Request<T>) -> T {
    let start = Instant::now();
    loop {
        match request.test().unwrap() {
            Some(result) => return result,
            None => assert!(start.elapsed() < Duration::from_secs(60), "it hangs"),
        }
        thread::yield_now();
    }
}

impl Pair {
    fn send(&self, salt: usize, len: usize, tag: i32) -> Request<Buffer> {
        self.sender.send(patterned(&self.from, salt, len), tag)
    }

    fn receive(&self, capacity: usize, tag: i32) -> Request<Buffer> {
        (self.receiver).receive(self.to.buffer(capacity).unwrap(), tag)
    }

    /// Returns once the sender has heard all that the receiver has said: a second connection with
    /// the same ends and one rail shares their socket.
    fn settle(&self) {
        assert_eq!(self.sender.rails(), 1);
        let (sender, receiver) = connect(&self.from, &self.to);
        let receiving = receiver.receive(self.to.buffer(0).unwrap(), 0);
        end(sender.send(self.from.buffer(0).unwrap(), 0));
        end(receiving);
    }
}

fn one_rail(protocol: Protocol) -> Pair {
    let mut config = Config::loopback(1);
    config.protocol = Some(protocol);
    pair_with(&config)
}

#[track_caller]
fn assert_holds(request: Request<Buffer>, salt: usize, len: usize) -> Buffer {
    let received = end(request);
    assert!(*received == pattern(salt, len), "it is not message {salt}");
    received
}

#[test]
fn the_next_receive_gets_the_message_of_one_that_was_posted_or_done() {
    for protocol in [Protocol::Rdma, Protocol::SendRecv] {
        let pair = one_rail(protocol);
        for (len, is_done) in LENS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let mut dropped = Some(pair.receive(len, 0));
            dropped.take_if(|_| !is_done);
            end(pair.send(1, len, 0));
            drop(dropped);
            let second = pair.send(2, len, 0);
            assert_holds(pair.receive(len, 0), 1, len);
            assert_holds(pair.receive(len, 0), 2, len);
            end(second);
        }
    }
}

#[test]
fn receives_that_were_started_before_the_drop_move_up() {
    for protocol in [Protocol::Rdma, Protocol::SendRecv] {
        let pair = one_rail(protocol);
        for sent_first in 0..=3 {
            let [first, second, third] = [100, 300, 200].map(|room| pair.receive(room, 0));
            (0..sent_first).for_each(|salt| drop(end(pair.send(salt, 100, 0))));
            drop(first);
            (sent_first..2).for_each(|salt| drop(end(pair.send(salt, 100, 0))));
            assert!(assert_holds(second, 0, 100).capacity() >= 300);
            assert!(assert_holds(third, 1, 100).capacity() >= 200);
            let last = (sent_first < 3).then(|| pair.send(2, 100, 0));
            assert_holds(pair.receive(100, 0), 2, 100);
            last.map(end);
        }
    }
}

#[test]
fn a_dropped_buffer_cuts_no_later_message_and_a_later_buffer_none_that_has_come() {
    let pair = one_rail(Protocol::Rdma);
    for len in LENS {
        let small = pair.receive(len / 2, 0);
        pair.settle();
        drop(small);
        let sending = pair.send(1, len, 0);
        assert_holds(pair.receive(len, 0), 1, len);
        assert_eq!(end(sending).len(), len);

        drop(pair.receive(len, 0));
        assert_eq!(end(pair.send(2, len, 0)).len(), len);
        assert_holds(pair.receive(len / 2, 0), 2, len);
    }
}

#[test]
fn a_dropped_receive_holds_up_no_other_tag() {
    let pair = pair();
    for len in LENS {
        let [dropped, kept] = [1, 2].map(|tag| pair.receive(len, tag));
        drop(dropped);
        let later = pair.receive(len, 3);
        let sends = [2, 3].map(|tag| pair.send(tag as usize, len, tag));
        assert_holds(kept, 2, len);
        assert_holds(later, 3, len);
        drop(sends.map(end));
    }
}

#[test]
fn a_dropped_group_gives_up_the_messages_that_it_has_and_awaits_no_others() {
    let pair = pair();
    let group = |tags: [i32; 3], len| {
        (pair.receiver).receive_group(tags.map(|tag| (pair.to.buffer(len).unwrap(), tag)))
    };
    for len in LENS {
        let dropped = group([1, 2, 3], len);
        drop([1, 3].map(|tag| end(pair.send(tag as usize, len, tag))));
        drop(dropped);
        assert_holds(pair.receive(len, 3), 3, len);
        let next = group([4, 1, 1], len);
        drop([(5, 1), (4, 4)].map(|(salt, tag)| end(pair.send(salt, len, tag))));
        let expected = [4, 1, 5].map(|salt| pattern(salt, len));
        assert!(end(next).iter().map(|it| &**it).eq(&expected));
    }
}

#[test]
fn every_message_comes_once_and_in_order_whichever_receives_are_dropped() {
    const COUNT: usize = 400;
    let (pair, mut random) = (pair(), fastrand::Rng::with_seed(1));
    let len = |salt: usize| [8, 5000, 40_000][salt % 3];
    let sends: Vec<_> = (0..COUNT)
        .map(|salt| pair.send(salt, len(salt), 0))
        .collect();
    let mut open = VecDeque::new();
    for salt in 0..COUNT {
        // Sometimes more than can be posted.
        let window = 1 + random.usize(..MAX_RECEIVES + 8);
        open.extend((open.len()..window).map(|_| pair.receive(random.usize(40_000..50_000), 0)));
        for _ in 0..random.usize(..open.len().min(3)) {
            open.remove(random.usize(..open.len()));
        }
        assert_holds(open.pop_front().unwrap(), salt, len(salt));
    }
    assert!((sends.into_iter().zip(0..)).all(|(send, salt)| end(send).len() == len(salt)));
}

#[test]
fn a_receive_that_is_dropped_after_each_look_gets_its_message_in_the_end() {
    let pair = pair();
    let sending = pair.send(1, MIB, 0);
    let mut looks = (0..60_000).map(|_| {
        thread::sleep(Duration::from_millis(1));
        pair.receive(MIB, 0).test().unwrap()
    });
    assert!(*looks.find_map(|look| look).unwrap() == pattern(1, MIB));
    end(sending);
}

#[test]
fn a_send_is_withdrawn_only_if_it_was_not_posted() {
    let pair = one_rail(Protocol::Rdma);
    drop(pair.send(1, MIB, 0));
    let receiving = pair.receive(MIB, 0);
    pair.settle();
    drop(pair.send(2, MIB, 0));
    assert_holds(receiving, 2, MIB);
}

fn assert_joined(from: Endpoint, to: Endpoint, sender: Sender, receiver: Receiver) {
    let sending = sender.send(patterned(&from, 1, 8), 0);
    assert_holds(receiver.receive(to.buffer(8).unwrap(), 0), 1, 8);
    end(sending);
}

#[test]
fn the_next_accept_gets_the_connection_of_a_dropped_one() {
    let Pair { from, to, .. } = one_rail(Protocol::Rdma);
    let listener = to.listen().unwrap();
    let dropped = listener.accept();
    let sender = end(from.connect(&listener.handle()));
    // The upkeep thread accepts this one too, and gets to the first no later.
    connect(&from, &to);
    drop(dropped);
    assert_joined(from, to, sender, end(listener.accept()));
}

#[test]
fn no_accept_sees_a_dropped_connect() {
    let Pair { from, to, .. } = one_rail(Protocol::Rdma);
    let listener = to.listen().unwrap();
    let dropped = from.connect(&listener.handle());
    // On the same socket, so the first has reached its listener by the end of this.
    connect(&from, &to);
    drop(dropped);
    let (connecting, accepting) = (from.connect(&listener.handle()), listener.accept());
    let receiver = end(accepting);
    assert_joined(from, to, end(connecting), receiver);
}

#[test]
fn under_sendrecv_sends_that_wait_keep_their_order_whatever_their_tags() {
    let pair = one_rail(Protocol::SendRecv);
    let _sends = [5, 1].map(|tag| pair.send(tag as usize, 100, tag));
    for (receive, salt) in [5, 1].map(|tag| (pair.receive(100, tag), tag as usize)) {
        assert_holds(receive, salt, 100);
    }
}
