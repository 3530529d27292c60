//! Where SENDRECV differs from RDMA.

use std::slice;

use multirail_nccl_abi::ResultCode;

use crate::buffers::Memory;
use crate::job::Job;
use crate::rank::{RECEIVER, SENDER, pair};
use crate::raw::assert_refused;
use crate::setup::{Protocol, Setup};
use crate::traffic::{
    KIB, MIB, MIXED, Plan, Stream, assert_filled, assert_usable, exchange, finish, poll,
    put_message, stream,
};

fn setups() -> Vec<Setup> {
    Setup::those(|setup| setup.protocol == Protocol::SendRecv && setup.memory == Memory::Host)
}

#[test]
fn tags_are_ignored_and_a_group_is_refused() {
    for setup in setups() {
        Job::of(1).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            assert_eq!(context.properties(setup.device)?.max_recvs, 1);
            let (sender, receiver) = pair(&context, &context)?;
            let (mut from, mut into) = (sender.register(KIB)?, receiver.register(KIB)?);
            let mut spare = [receiver.register(KIB)?, receiver.register(KIB)?];
            let mut group = spare.each_mut().map(|buffer| buffer.slot(.., 0));
            assert_refused(ResultCode::INVALID_ARGUMENT, "SENDRECV", || {
                receiver.irecv(&mut group)
            });

            put_message(&mut from, KIB, 1);
            let mut receive = poll(|| receiver.irecv(&mut [into.slot(.., 3)]))?;
            finish(&mut poll(|| sender.isend(&from, .., 4))?)?;
            finish(&mut receive)?;
            assert_filled(into.bytes(), 1);
            Ok(())
        });
    }
}

#[test]
fn a_send_that_does_not_fit_is_an_error_at_the_receiver() {
    for setup in setups() {
        for (size, room) in [(100, 99), (MIB, 300 * KIB)] {
            Job::of(2).on(setup).run(|rank| {
                let context = rank.init()?;
                if rank.number == SENDER {
                    let comm = rank.connect(&context, RECEIVER)?;
                    // The send may complete before the receiver finds it too long.
                    _ = stream(&comm, Plan::once(Box::leak(Box::new([size]))));
                    rank.hear("refused");
                } else {
                    let comm = rank.accept(&context, SENDER)?;
                    let mut buffer = comm.register(size)?;
                    let mut receive = poll(|| comm.irecv(&mut [buffer.slot(..room, 0)]))?;
                    let error = finish(&mut receive).unwrap_err();
                    assert!(error.to_string().contains("too long"), "{error}");
                    // SAFETY: the buffer is that long, and no request was given these bytes.
                    let beyond =
                        unsafe { slice::from_raw_parts(buffer.as_ptr().add(room), size - room) };
                    assert!(
                        beyond == vec![0; size - room],
                        "bytes landed past the receive"
                    );
                    rank.tell("refused", &[]);
                }
                assert_usable(&context)
            });
        }
    }
}

#[test]
fn an_abort_ends_its_own_context_and_a_new_connection_starts_that_afresh() {
    for setup in setups() {
        Job::of(1).on(setup).run(|rank| {
            let (peer, aborter, other) = (rank.init()?, rank.init()?, rank.init()?);
            let (doomed, sibling) = (pair(&peer, &aborter)?, pair(&peer, &aborter)?);
            let bystander = pair(&rank.init()?, &other)?;
            let plan = Plan {
                count: 50,
                ..Plan::once(MIXED)
            };
            let (mut out, mut into) = (
                Stream::new(&bystander.0, plan)?,
                Stream::new(&bystander.1, plan)?,
            );
            poll(|| Ok((out.step()? | into.step()? | (into.finished > 5)).then_some(())))?;

            let mut buffer = doomed.1.register(MIB)?;
            drop(poll(|| doomed.1.irecv(&mut [buffer.slot(.., 0)]))?);
            buffer.deregister()?;

            let error = stream(&sibling.1, Plan::once(&[8])).unwrap_err();
            assert!(
                error.to_string().contains("endpoints were closed"),
                "{error}"
            );
            poll(|| Ok((out.step()? & into.step()?).then_some(())))?;
            exchange(&pair(&other, &aborter)?, Plan::once(MIXED))
        });
    }
}

#[test]
fn a_receive_that_outlives_its_sender_fails_alone() {
    for setup in setups() {
        Job::of(1).on(setup).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            let ((sender, receiver), sibling) = (pair(&here, &there)?, pair(&here, &there)?);
            let mut buffers = [receiver.register(KIB)?, receiver.register(KIB)?];
            let mut met = poll(|| receiver.irecv(&mut [buffers[0].slot(.., 0)]))?;
            let mut unmet = poll(|| receiver.irecv(&mut [buffers[1].slot(.., 0)]))?;
            stream(&sender, Plan::once(&[KIB]))?;
            sender.close()?;

            finish(&mut met)?;
            assert_filled(buffers[0].bytes(), 0);
            assert_refused(ResultCode::REMOTE_ERROR, "the peer closed", || {
                finish(&mut unmet)
            });
            drop((unmet, buffers));
            receiver.close()?;
            exchange(&sibling, Plan::once(MIXED))
        });
    }
}
