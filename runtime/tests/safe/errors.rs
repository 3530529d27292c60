//! The buffers that an error gives back.

use multirail::{Failed, Request};

use super::*;

fn failure<T>(request: Request<T>) -> Failed {
    request.returning_buffers().wait().err().expect("it fails")
}

fn addresses(buffers: &[Buffer]) -> Vec<*const u8> {
    buffers.iter().map(|buffer| buffer.as_ptr()).collect()
}

#[test]
fn a_mistake_gives_its_buffers_back_and_leaves_the_connection_working() {
    let it = pair();
    let exported = it.receiver.export(it.to.buffer(8).unwrap()).unwrap();
    let mut buffer = patterned(&it.from, 1, 9);
    for start in [Sender::write, Sender::read] {
        buffer = (failure(start(&it.sender, buffer, &exported.remote(), 0)).buffers).remove(0);
        assert!(*buffer == pattern(1, 9));
    }
    let too_many = (0..=MAX_GROUP).map(|len| (it.to.buffer(len).unwrap(), 0));
    let buffers = failure(it.receiver.receive_group(too_many)).buffers;
    assert!(buffers.iter().map(Buffer::capacity).eq(0..=MAX_GROUP));
    let foreign = failure(it.receiver.receive(buffer, 0)).buffers.remove(0);

    let sending = it.sender.send(foreign, 0);
    let receiving = it.receiver.receive(it.to.buffer(9).unwrap(), 0);
    assert!(*receiving.returning_buffers().wait().unwrap() == pattern(1, 9));
    sending.wait().unwrap();
}

#[test]
fn receives_give_their_own_buffers_back_when_the_sender_closes_posted_or_not() {
    for protocol in [Protocol::Rdma, Protocol::SendRecv] {
        let mut config = Config::loopback(1);
        config.protocol = Some(protocol);
        let it = pair_with(&config);
        let buffers = Vec::from_iter((0..MAX_RECEIVES + 2).map(|_| it.to.buffer(64).unwrap()));
        let given = addresses(&buffers);
        let receives = Vec::from_iter(buffers.into_iter().map(|own| it.receiver.receive(own, 0)));
        drop(it.sender);
        let buffers = Vec::from_iter(receives.into_iter().flat_map(|it| failure(it).buffers));
        assert_eq!(addresses(&buffers), given);
        assert!(!it.to.is_closed());
    }
}

#[test]
fn a_group_that_fails_gives_back_all_its_buffers() {
    let it = pair();
    let buffers = [MIB, 10].map(|len| it.to.buffer(len).unwrap());
    let given = addresses(&buffers);
    let receiving = it.receiver.receive_group(buffers.into_iter().zip(0..));
    it.sender
        .send(patterned(&it.from, 0, MIB), 0)
        .wait()
        .unwrap();
    drop(it.sender);
    assert_eq!(addresses(&failure(receiving).buffers), given);
}

#[test]
fn a_failed_send_gives_back_a_buffer_that_another_connection_can_send() {
    let it = pair();
    let sending = it.sender.send(patterned(&it.from, 3, MIB), 0);
    drop(it.receiver);
    let Failed { error, buffers, .. } = failure(sending);
    assert_eq!(cause::<()>(Err(error)), TransferError::PeerClosed);
    let [buffer] = <[Buffer; 1]>::try_from(buffers).unwrap();
    let buffer = failure(it.sender.send(buffer, 0)).buffers.remove(0);

    let (sender, receiver) = connect(&it.from, &it.to);
    let sending = sender.send(buffer, 0);
    let received = receiver.receive(it.to.buffer(MIB).unwrap(), 0).wait();
    assert!(*received.unwrap() == pattern(3, MIB));
    sending.wait().unwrap();
}
