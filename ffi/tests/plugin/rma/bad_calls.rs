//! Arguments that are wrong get an error that names the cause, and leave the group working.

use std::ptr::without_provenance_mut;

use multirail_nccl_abi::client::rma::{RawSignal, RawSpan, RawTarget, Signal};
use multirail_nccl_abi::client::{Handle, Result};
use multirail_nccl_abi::rma::{MrFlags, OptFlags, SignalOp, Version};
use multirail_nccl_abi::{PtrKind, ResultCode};

use super::member::{Member, SIGNALS, assert_reaches, init, span};
use crate::job::Job;
use crate::raw::{NULL, assert_refused};
use crate::traffic::poll;

const INVALID: ResultCode = ResultCode::INVALID_ARGUMENT;

#[test]
fn a_bad_request_is_refused() {
    Job::of(1).run(|rank| {
        let mut member = Member::join_as(rank, Version::V16, 2)?;
        let (window, empty) = (
            member.comm.register(64, SIGNALS)?,
            member.comm.register(0, SIGNALS)?,
        );
        let Member { proxy, set, .. } = &mut member;
        for (context, peer, bytes, words) in [
            (2, 0, span(&window, 0, 8, 8), "the context is 2"),
            (usize::MAX, 0, span(&window, 0, 8, 8), "the context is -1"),
            (0, 1, span(&window, 0, 8, 8), "the rank is 1"),
            (
                0,
                0,
                span(&window, 57, 0, 8),
                "offset 57 lie outside a region of 64",
            ),
            (
                0,
                0,
                span(&window, 0, usize::MAX, 8),
                "outside a region of 64",
            ),
            (0, 0, span(&window, 0, 0, 1 << 32), "4294967296 bytes"),
            (0, 0, span(&empty, 0, 0, 1), "outside a region of 0"),
        ] {
            assert_refused(INVALID, words, || {
                proxy.iput(set.to(context, peer), Some(bytes))
            });
            assert_refused(INVALID, words, || proxy.iget(set.to(context, peer), bytes));
        }
        let unknown = Signal {
            op: SignalOp(3),
            ..Signal::increment(window.at(0))
        };
        for (signal, words) in [
            (Signal::increment(window.at(4)), "no counter there"),
            (Signal::increment(window.at(64)), "outside a region of 64"),
            (unknown, "must be 1 or 2"),
        ] {
            assert_refused(INVALID, words, || {
                proxy.iput_signal(set.to(0, 0), None, signal)
            });
        }
        member.signal(0, Signal::increment(window.at(0)))?;
        assert_reaches(&window, 0, 1);
        Ok(())
    });
}

#[test]
fn a_pointer_that_is_null_or_of_another_kind_is_refused() {
    Job::of(1).run(|rank| {
        let instance = init(rank, Version::V16)?.1;
        let ([ours], [other]) = (Member::group([&instance])?, Member::group([&instance])?);
        let (window, foreign) = (
            ours.comm.register(64, SIGNALS)?,
            other.comm.register(64, SIGNALS)?,
        );
        let (table, comm, set) = (ours.comm.table(), ours.comm.as_ptr(), ours.set.as_ptr());
        let put = |rma_context, local, counters| {
            let to = RawTarget {
                rma_context,
                context: 0,
                rank: 0,
                flags: OptFlags::empty(),
            };
            let (local, remote, len) = ((8, local), (16, window.mhandle()), 8);
            let signal = RawSignal {
                counter: (0, counters),
                value: 0,
                op: SignalOp::INC,
                is_strong: true,
            };
            let (mut request, mut done) = (NULL, 0);
            // SAFETY: each pointer is null or to one of the plugin's objects.
            unsafe { table.iput_signal(to, RawSpan { local, remote, len }, signal, &mut request) }?;
            // Another group's window may be noticed only as the request is posted.
            poll(|| {
                // SAFETY: the request is not tested again once it has ended.
                unsafe { table.test(comm, request, &mut done) }.map(|()| (done != 0).then_some(()))
            })
        };
        let (good, foreign) = (window.mhandle(), foreign.mhandle());
        for (set, local, counters, words) in [
            (NULL, good, good, "the RMA context is NULL"),
            (comm, good, good, "the RMA context is not one"),
            (set, NULL, good, "the memory handle is NULL"),
            (set, good, set, "the memory handle is not one"),
            (set, foreign, good, "another context or device"),
            (set, good, foreign, "not this peer's"),
        ] {
            assert_refused(INVALID, words, || put(set, local, counters));
        }
        // SAFETY: as above, and a request is a number.
        let test =
            |comm, request| unsafe { table.test(comm, without_provenance_mut(request), &mut 0) };
        assert_refused(INVALID, "the collComm is not one", || test(set, 1));
        assert_refused(INVALID, "the request is NULL", || test(comm, 0));
        assert_refused(INVALID, "request", || test(comm, usize::MAX));
        Ok(())
    });
}

#[test]
fn bad_setup_is_refused() {
    Job::of(1).run(|rank| {
        let (net, instance) = init(rank, Version::V16)?;
        assert_refused(INVALID, "there is no device 9", || instance.listen(9));
        let connect = |rank, other: Option<Handle>| -> Result<_> {
            let listener = instance.listen(0)?;
            let handles = Vec::from_iter([listener.handle()].into_iter().chain(other));
            listener.connect(&handles, rank)
        };
        assert_refused(INVALID, "not that of rank 1, among 1", || connect(1, None));
        assert_refused(INVALID, "rank 1: ", || connect(0, Some(Handle([0; _]))));
        // A net listener takes no links.
        let listener = net.listen(0)?;
        let error = connect(0, Some(listener.handle())).unwrap_err().to_string();
        assert!(error.contains("rank 1"), "{error}");

        let listener = instance.listen(0)?;
        let (comm, _) = listener.connect(&[listener.handle()], 0)?;
        assert_refused(INVALID, "connected already", || {
            listener.connect(&[listener.handle()], 0)
        });
        assert_refused(INVALID, "the number of contexts is -1", || {
            comm.create_context(-1)
        });
        let register = |data, kind| {
            let flags = MrFlags::empty();
            // SAFETY: it is refused before the memory is touched.
            unsafe {
                (comm.table())
                    .reg_mr_sym(comm.as_ptr(), (data, 8), kind, None, flags, &mut { NULL })
            }
        };
        assert_refused(INVALID, "is NULL", || register(NULL, PtrKind::HOST));
        assert_refused(INVALID, "GPUDirect RDMA is off", || {
            register(NULL, PtrKind::CUDA)
        });
        assert_refused(INVALID, "type 4", || register(NULL, PtrKind::DMABUF));

        // The streams of a set that is destroyed serve the next.
        let (first, _second) = (comm.create_context(40_000)?, comm.create_context(20_000)?);
        assert_refused(ResultCode::INVALID_USAGE, "no room", || {
            comm.create_context(40_000)
        });
        drop(first);
        comm.create_context(40_000).map(drop)
    });
}
