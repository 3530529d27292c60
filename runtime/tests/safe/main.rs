//! The safe API, over tcp on loopback.

mod dropping;
mod errors;
mod idle;
mod transfer;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use multirail::config::{Config, Protocol};
use multirail::{
    Buffer, Endpoint, Error, MAX_GROUP, MAX_RECEIVES, MAX_SENDS, Receiver, Runtime, Sender,
    TransferError,
};

const MIB: usize = 1 << 20;

struct Pair {
    from: Endpoint,
    to: Endpoint,
    sender: Sender,
    receiver: Receiver,
}

fn pair() -> Pair {
    pair_with(&Config::loopback(4))
}

fn pair_with(config: &Config) -> Pair {
    // Within one runtime, either end's polls would move the other's bytes too.
    let [from, to] = [(); 2].map(|()| Runtime::new(config.clone()).unwrap().open(0).unwrap());
    let (sender, receiver) = connect(&from, &to);
    Pair {
        from,
        to,
        sender,
        receiver,
    }
}

fn connect(from: &Endpoint, to: &Endpoint) -> (Sender, Receiver) {
    let listener = to.listen().unwrap();
    let accepting = listener.accept();
    (
        from.connect(&listener.handle()).wait().unwrap(),
        accepting.wait().unwrap(),
    )
}

fn patterned(endpoint: &Endpoint, salt: usize, len: usize) -> Buffer {
    let mut buffer = endpoint.buffer(len).unwrap();
    buffer.copy_from_slice(&pattern(salt, len));
    buffer
}

fn pattern(salt: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (salt + at + at / 251) as u8).collect()
}

fn cause<T>(outcome: Result<T, Error>) -> TransferError {
    match outcome {
        Err(Error::Transfer(cause)) => cause,
        Err(other) => panic!("{other}"),
        Ok(_) => panic!("it succeeded"),
    }
}

#[test]
fn a_send_goes_out_though_only_its_receive_is_waited_for() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    for len in [0, 1, 8192, 8193, 3 * MIB + 1] {
        let sending = sender.send(patterned(&from, len, len), 7);
        let received = receiver
            .receive(to.buffer(4 * MIB).unwrap(), 7)
            .wait()
            .unwrap();
        assert!(*received == pattern(len, len));
        assert_eq!(received.capacity(), 4 * MIB);
        assert_eq!(sending.wait().unwrap().len(), len);
    }
}

#[test]
fn sendrecv_carries_messages_and_tells_an_rdma_peer_why_it_cannot() {
    let mut config = Config::loopback(4);
    config.protocol = Some(Protocol::SendRecv);
    let tagged = Runtime::new(config).unwrap().open(0).unwrap();
    assert_eq!(tagged.rails(), 1);
    let (sender, receiver) = connect(&tagged, &tagged);
    let sending = sender.send(patterned(&tagged, 1, MIB), 0);
    let received = receiver.receive(tagged.buffer(2 * MIB).unwrap(), 0);
    assert!(*received.wait().unwrap() == pattern(1, MIB));
    sending.wait().unwrap();

    let listener = pair().to.listen().unwrap();
    let connected = tagged.connect(&listener.handle()).wait();
    for error in [
        connected.unwrap_err(),
        listener.accept().wait().unwrap_err(),
    ] {
        assert!(
            matches!(error, Error::Transfer(TransferError::Mismatch { .. })),
            "{error}"
        );
    }
}

#[test]
fn a_message_is_cut_to_its_receive() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let sending = sender.send(patterned(&from, 0, 100), 0);
    assert_eq!(
        *receiver.receive(to.buffer(60).unwrap(), 0).wait().unwrap(),
        pattern(0, 60)
    );
    assert_eq!(sending.wait().unwrap().len(), 60);
}

#[test]
fn more_requests_than_the_windows_hold_queue_in_order_and_finish_in_any() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let count = 2 * MAX_SENDS + MAX_RECEIVES;
    let (mut sources, mut targets) = (
        from.buffer(count * 8).unwrap(),
        to.buffer(count * 8).unwrap(),
    );
    let mut requests = Vec::new();
    for number in (0..count).rev() {
        let mut message = sources.split_off(number * 8);
        message.copy_from_slice(&number.to_le_bytes());
        requests.push((
            number,
            sender.send(message, 0),
            receiver.receive(targets.split_off(number * 8), 0),
        ));
    }
    for (number, sending, receiving) in requests.into_iter().rev() {
        sending.wait().unwrap();
        assert_eq!(*receiving.wait().unwrap(), number.to_le_bytes());
    }
}

#[test]
fn a_tag_that_must_wait_holds_up_no_other() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let sends = [2, 0, 1].map(|tag| sender.send(patterned(&from, tag as usize, MIB), tag));
    let group = receiver
        .receive_group([0, 1].map(|tag| (to.buffer(MIB).unwrap(), tag)))
        .wait()
        .unwrap();
    assert!(*group[0] == pattern(0, MIB) && *group[1] == pattern(1, MIB));
    assert!(*receiver.receive(to.buffer(MIB).unwrap(), 2).wait().unwrap() == pattern(2, MIB));
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}

#[test]
fn a_forgotten_request_keeps_its_buffer_for_the_transfer() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    std::mem::forget(sender.send(patterned(&from, 5, 8 * MIB), 0));
    drop((sender, from));
    assert!(
        *receiver
            .receive(to.buffer(8 * MIB).unwrap(), 0)
            .wait()
            .unwrap()
            == pattern(5, 8 * MIB)
    );
}

#[test]
fn dropping_everything_in_mid_transfer_spares_the_other_connections() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    for round in 0..5 {
        let (doomed_sender, doomed_receiver) = connect(&from, &to);
        let (mut doomed, bystander) = (
            doomed_receiver.receive(to.buffer(32 * MIB).unwrap(), 0),
            receiver.receive(to.buffer(MIB).unwrap(), 0),
        );
        let sends = (
            doomed_sender.send(from.buffer(32 * MIB).unwrap(), 0),
            sender.send(patterned(&from, round, MIB), 0),
        );
        drop((doomed.test(), doomed, doomed_receiver));
        assert!(*bystander.wait().unwrap() == pattern(round, MIB));
        sends.1.wait().unwrap();
        // It ends one way or the other.
        drop(sends.0.wait());
    }
}

#[test]
fn one_sided_operations_reach_an_export_whose_owner_does_nothing() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let exported = receiver.export(to.buffer(3 * MIB).unwrap()).unwrap();
    let remote = exported.remote();
    sender
        .write(patterned(&from, 1, MIB), &remote, 5)
        .wait()
        .unwrap();
    sender.write_inline(b"head!", &remote, 0).wait().unwrap();
    let mut seen = vec![0; 5 + MIB];
    exported.load(0, &mut seen);
    assert!(seen[..5] == *b"head!" && seen[5..] == pattern(1, MIB));

    exported.store(2 * MIB, &pattern(2, MIB));
    assert!(
        *sender
            .read(from.buffer(MIB).unwrap(), &remote, 2 * MIB as u64)
            .wait()
            .unwrap()
            == pattern(2, MIB)
    );
    let past_the_end = sender.read(from.buffer(MIB).unwrap(), &remote, 2 * MIB as u64 + 1);
    assert!(matches!(
        cause(past_the_end.wait()),
        TransferError::OutsideRemoteBuffer { .. }
    ));

    // Its memory outlasts it, for as long as the connection does.
    drop(exported);
    sender.write_inline(b"still", &remote, 0).wait().unwrap();
    drop(receiver);
    assert!(sender.write_inline(b"late", &remote, 0).wait().is_err());
}

#[test]
fn mistakes_are_errors_of_their_own_request() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    assert_eq!(
        cause(sender.send(to.buffer(1).unwrap(), 0).wait()),
        TransferError::ForeignRegistration
    );
    assert_eq!(
        cause(receiver.receive_group([]).wait()),
        TransferError::BadGroup(0)
    );
    let too_many = (0..=MAX_GROUP).map(|_| (to.buffer(1).unwrap(), 0));
    assert_eq!(
        cause(receiver.receive_group(too_many).wait()),
        TransferError::BadGroup(MAX_GROUP + 1)
    );
    assert_eq!(cause(from.buffer(usize::MAX)), TransferError::OutOfMemory);

    let mut sending = sender.send(patterned(&from, 0, 8), 0);
    assert_eq!(
        *receiver.receive(to.buffer(8).unwrap(), 0).wait().unwrap(),
        pattern(0, 8)
    );
    while sending.test().unwrap().is_none() {}
    assert_eq!(cause(sending.test()), TransferError::UnknownRequest);
}

#[test]
fn the_parts_of_a_split_buffer_keep_their_bytes_and_lengths() {
    let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
    let mut head = patterned(&endpoint, 0, 100);
    head.set_len(70);
    let mut tail = head.split_off(40);
    assert_eq!(
        (head.len(), head.capacity(), tail.len(), tail.capacity()),
        (40, 40, 30, 60)
    );
    tail.set_len(60);
    assert_eq!([&*head, &*tail].concat(), pattern(0, 100));
}

struct Unpark(Thread, AtomicUsize);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.unpark();
    }
}

#[test]
fn a_request_wakes_an_executor_that_polls_only_when_woken() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let wakes = Arc::new(Unpark(thread::current(), AtomicUsize::new(0)));
    let waker = Waker::from(Arc::clone(&wakes));
    let mut receiving = pin!(receiver.receive(to.buffer(MIB).unwrap(), 0));
    let late = thread::spawn(move || {
        thread::sleep(Duration::from_millis(100));
        sender.send(patterned(&from, 9, MIB), 0).wait().unwrap();
    });
    let received = loop {
        let woken = wakes.1.load(Ordering::Relaxed);
        if let Poll::Ready(received) = receiving.as_mut().poll(&mut Context::from_waker(&waker)) {
            break received.unwrap();
        }
        while wakes.1.load(Ordering::Relaxed) == woken {
            thread::park();
        }
    };
    assert!(*received == pattern(9, MIB));
    late.join().unwrap();
}

#[test]
fn a_request_has_one_timer_however_often_it_is_polled() {
    let Pair {
        to,
        sender: _sender,
        receiver,
        ..
    } = pair();
    let wakes = Arc::new(Unpark(thread::current(), AtomicUsize::new(0)));
    let mut receiving = pin!(receiver.receive(to.buffer(8).unwrap(), 0));
    assert!(
        receiving
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    thread::sleep(Duration::from_millis(2));
    let waker = Waker::from(Arc::clone(&wakes));
    for _ in 0..1000 {
        assert!(
            receiving
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        // Ours, the waker, the one that the timer holds, and one that it may be waking.
        assert!(Arc::strong_count(&wakes) <= 4);
    }
}

#[test]
fn a_sender_that_is_dropped_under_a_stalled_write_leaves_its_endpoint_open() {
    let Pair {
        from,
        to,
        sender,
        receiver,
    } = pair();
    let (other_sender, other_receiver) = connect(&from, &to);
    let receiving = receiver.receive(to.buffer(512 * MIB).unwrap(), 0);
    let mut sending = sender.send(from.buffer(512 * MIB).unwrap(), 0);
    // Nobody polls the target, so the write moves only at its upkeep.
    for _ in 0..20 {
        thread::sleep(Duration::from_millis(1));
        drop(sending.test());
    }
    drop((sending, sender));
    assert!(!from.is_closed());
    let sending = other_sender.send(patterned(&from, 1, MIB), 0);
    assert!(
        *other_receiver
            .receive(to.buffer(MIB).unwrap(), 0)
            .wait()
            .unwrap()
            == pattern(1, MIB)
    );
    sending.wait().unwrap();
    drop(receiving);
}
