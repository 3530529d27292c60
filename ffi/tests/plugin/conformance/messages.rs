//! Every kind of message, through every version of the ABI.

use std::ptr::{self, null_mut};
use std::slice;

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{RecvComm, Result, SendComm};
use multirail_nccl_abi::{GROUP_MAX, Version};

use crate::buffers::{flush, read, register};
use crate::job::Job;
use crate::rank::{RECEIVER, SENDER};
use crate::raw::{NULL, RawComm, Span, assert_logged};
use crate::setup::{Protocol, Setup};
use crate::traffic::{KIB, MIB, MIXED, Plan, assert_filled, finish, poll, put_message, stream};

/// By tag.
const GROUP_SIZES: [usize; GROUP_MAX] = [MIB, 0, 5, 300 * KIB, 8 * KIB, 20_000, 1, MIB - 1];

/// Sizes of a send and of its shorter receive. None is eager: such a send may finish unmatched.
const CUTS: [(usize, usize); 3] = [(10_000, 7), (MIB, 300 * KIB + 1), (64 * KIB, 0)];

const NOWHERE: Span = Span {
    data: ptr::without_provenance_mut(0xdead_0001),
    size: 0,
    mhandle: NULL,
};

fn send_a_group_and_too_much(comm: &SendComm) -> Result<()> {
    let mut buffer = register(comm, MIB)?;
    let group = GROUP_SIZES
        .into_iter()
        .enumerate()
        .rev()
        .map(|(tag, size)| (tag, size, size));
    let cuts = CUTS.into_iter().map(|(size, room)| (0, size, room));
    for (tag, size, expected) in group.chain(cuts) {
        put_message(&mut buffer, size, size);
        let mut request = poll(|| comm.isend(&buffer, ..size, tag as i32))?;
        finish(&mut request)?;
        assert_eq!(request.sizes(), [expected]);
    }
    buffer.deregister()
}

fn receive_a_group(comm: &RecvComm) -> Result<()> {
    let mut buffers: Vec<_> = (0..GROUP_MAX)
        .map(|_| register(comm, MIB))
        .collect::<Result<_>>()?;
    let mut slots: Vec<_> = buffers
        .iter_mut()
        .zip(0..)
        .map(|(buffer, tag)| buffer.slot(.., tag))
        .collect();
    let mut request = poll(|| comm.irecv(&mut slots))?;
    finish(&mut request)?;
    assert_eq!(request.sizes(), GROUP_SIZES);
    flush(comm, &mut buffers, &GROUP_SIZES)?;
    for (buffer, size) in buffers.iter().zip(GROUP_SIZES) {
        assert_filled(&read(buffer, size), size);
    }
    Ok(())
}

fn receive_too_much(comm: &RecvComm) -> Result<()> {
    for (size, room) in CUTS {
        let mut buffer = register(comm, size)?;
        let mut request = poll(|| comm.irecv(&mut [buffer.slot(..room, 0)]))?;
        finish(&mut request)?;
        assert_eq!(request.sizes(), [room]);
        flush(comm, slice::from_mut(&mut buffer), &[size])?;
        let bytes = read(&buffer, size);
        let (taken, beyond) = bytes.split_at(room);
        assert_filled(taken, size);
        assert!(
            beyond == vec![0; size - room],
            "bytes landed past the receive"
        );
    }
    Ok(())
}

fn send_every_kind(comm: &SendComm, raw: RawComm<'_>) -> Result<()> {
    stream(comm, Plan::once(MIXED))?;
    if Setup::current().protocol == Protocol::Rdma {
        send_a_group_and_too_much(comm)?;
    }
    let buffer = register(comm, 1)?;
    for mhandle in [NULL, buffer.mhandle()] {
        // SAFETY: an empty message touches no memory.
        unsafe { raw.finish(raw.send(Span { mhandle, ..NOWHERE })?, null_mut()) }?;
    }
    buffer.deregister()
}

fn receive_every_kind(comm: &RecvComm, raw: RawComm<'_>) -> Result<()> {
    stream(comm, Plan::once(MIXED))?;
    if Setup::current().protocol == Protocol::Rdma {
        receive_a_group(comm)?;
        receive_too_much(comm)?;
    }
    let mut buffer = register(comm, 1)?;
    for mhandle in [NULL, buffer.mhandle()] {
        let mut size = -1;
        // SAFETY: an empty message touches no memory.
        unsafe { raw.finish(raw.receive(Span { mhandle, ..NOWHERE })?, &mut size) }?;
        assert_eq!(size, 0);
    }
    // NCCL flushes only GPU memory, but any may be.
    if let Some(mut flush) = comm.iflush(&mut [buffer.slot(.., 0)])? {
        finish(&mut flush)?;
    }
    buffer.deregister()
}

fn carry_every_kind(setup: Setup, version: Version) {
    Job::of(2).on(setup).strict().version(version).run(|rank| {
        let (plugin, log) = (rank.load(), Capture::all_threads());
        let context = plugin.init(1)?;
        if rank.number == SENDER {
            let comm = rank.connect(&context, RECEIVER)?;
            send_every_kind(&comm, RawComm(plugin.table(), comm.as_ptr()))?;
            comm.close()?;
        } else {
            let comm = rank.accept(&context, SENDER)?;
            receive_every_kind(&comm, RawComm(plugin.table(), comm.as_ptr()))?;
            comm.close()?;
        }
        context.finalize()?;
        assert_eq!(log.warnings(), [""; 0]);

        // Check the setup, or the matrix could be one setup under many names.
        assert_logged(
            &log,
            &format!("Using transport protocol {}", setup.protocol.name()),
        );
        assert_logged(&log, &format!("Created device with {} rails", setup.rails));
        assert_logged(
            &log,
            &match setup.fabric {
                "tcp" => "Selected provider is tcp,".to_owned(),
                fabric => format!("Selected provider is efa, fabric is {fabric} ("),
            },
        );
        Ok(())
    });
}

#[test]
fn every_version_carries_every_kind_of_message_between_processes() {
    for setup in Setup::all() {
        for version in Version::ALL {
            carry_every_kind(setup, version);
        }
    }
}
