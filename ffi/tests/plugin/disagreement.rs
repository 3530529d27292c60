//! Ranks that cannot talk to each other both fail, and say why.

use multirail_nccl_abi::client::Handle;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{HANDLE_BYTES, ResultCode};

use crate::job::Job;
use crate::rank::{RECEIVER, SENDER, pair};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::traffic::{MIXED, Plan, assert_usable, poll, stream};

/// Connects `from` one setup `to` another. Both ends' warnings must have both `words`.
fn assert_both_fail(from: Setup, to: Setup, words: [&str; 2]) {
    Job::of(2).on(from).with_rank_on(RECEIVER, to).run(|rank| {
        let (context, log) = (rank.init()?, Capture::all_threads());
        assert_refused(ResultCode::INVALID_USAGE, words[0], || match rank.number {
            SENDER => rank.connect(&context, RECEIVER).map(drop),
            _ => rank.accept(&context, SENDER).map(drop),
        });
        assert!(log.warnings()[0].replace(words[0], "").contains(words[1]));
        rank.barrier("failed");
        assert_usable(&context)
    });
}

#[test]
fn ranks_of_different_protocols_both_fail() {
    for (rdma, sendrecv) in [
        (Setup::TCP, Setup::TCP_SENDRECV),
        (Setup::P5_EFA, Setup::P5_SENDRECV),
    ] {
        let words = ["RDMA version", "SENDRECV version"];
        assert_both_fail(rdma, sendrecv, words);
        assert_both_fail(sendrecv, rdma, words);
    }
}

/// Every write with an immediate would fail between them.
#[test]
fn ranks_that_differ_in_unsolicited_write_receives_both_fail() {
    let words = [
        "without unsolicited write receives",
        "FI_EFA_USE_UNSOLICITED_WRITE_RECV",
    ];
    assert_both_fail(Setup::P5, Setup::P5_SOLICITED, words);
    assert_both_fail(Setup::P5_SOLICITED, Setup::P5, words);
}

/// The fix that the error names.
#[test]
fn they_agree_once_all_have_switched_those_off() {
    let job = Job::of(2).on(Setup::P5);
    let job = job.with_rank_on(RECEIVER, Setup::P5_SOLICITED).strict();
    job.set("FI_EFA_USE_UNSOLICITED_WRITE_RECV", 0).run(|rank| {
        let context = rank.init()?;
        match rank.number {
            SENDER => stream(&rank.connect(&context, RECEIVER)?, Plan::once(MIXED)),
            _ => stream(&rank.accept(&context, SENDER)?, Plan::once(MIXED)),
        }
    });
}

/// EFA's two fabrics do not understand each other, so the listener cannot be told.
#[test]
fn a_connect_to_another_fabric_fails_alone() {
    let job = Job::of(2).on(Setup::P5_EFA);
    job.with_rank_on(RECEIVER, Setup::P5).run(|rank| {
        let context = rank.init()?;
        if rank.number == SENDER {
            assert_refused(ResultCode::INVALID_USAGE, "on efa-direct", || {
                rank.connect(&context, RECEIVER)
            });
            rank.tell("failed", &[]);
        } else {
            let _listener = rank.listen(&context, SENDER)?;
            rank.hear("failed");
        }
        assert_usable(&context)
    });
}

fn version_of(handle: Handle) -> u16 {
    u16::from_le_bytes([handle.0[4], handle.0[5]])
}

/// `handle` as the next version would make it.
fn from_the_future(mut handle: Handle) -> Handle {
    let next = version_of(handle) + 1;
    let (contents, checksum) = handle.0.split_at_mut(HANDLE_BYTES - size_of::<u32>());
    contents[4..6].copy_from_slice(&next.to_le_bytes());
    let crc = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    checksum.copy_from_slice(&crc.checksum(contents).to_le_bytes());
    handle
}

/// The listener is really of our version, so only the connector's warning can name two.
#[test]
fn a_connect_to_another_version_fails_at_both_ends() {
    for setup in [Setup::TCP, Setup::P5, Setup::P4D] {
        Job::of(1).on(setup).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            let mut listener = there.listen(0)?;
            let (protocol, ours) = (setup.protocol.name(), version_of(listener.handle()));
            let mut connector = here.connector(0, from_the_future(listener.handle()));
            let log = Capture::all_threads();
            let theirs = format!("the peer speaks {protocol} version {}", ours + 1);
            assert_refused(ResultCode::INVALID_USAGE, &theirs, || {
                poll(|| connector.connect())
            });
            let ours = format!("we speak {protocol} version {ours}");
            assert!(log.warnings()[0].contains(&ours));
            assert_refused(ResultCode::INVALID_USAGE, &ours, || {
                poll(|| listener.accept())
            });
            pair(&here, &there).map(drop)
        });
    }
}
