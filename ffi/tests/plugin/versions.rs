//! What each version of the ABI offers, and that each carries every kind of message.

use std::process::Command;
use std::ptr::{self, null_mut};

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{RecvComm, Result, SendComm};
use multirail_nccl_abi::{GROUP_MAX, LogFlags, LogLevel, MemberDevices, Properties, Version};

use crate::job::{Fabric, Job};
use crate::rank::library_path;
use crate::raw::{NULL, RawComm, Span};
use crate::traffic::{KIB, MIB, MIXED, Plan, assert_filled, fill, finish, poll, stream};

/// By tag.
const GROUP_SIZES: [usize; GROUP_MAX] = [MIB, 0, 5, 300 * KIB, 8 * KIB, 20_000, 1, MIB - 1];

/// Sizes of a send and of its shorter receive. None is eager: such a send may finish unmatched.
const CUTS: [(usize, usize); 3] = [(10_000, 7), (MIB, 300 * KIB + 1), (64 * KIB, 0)];

const NOWHERE: Span = Span {
    data: ptr::without_provenance_mut(0xdead_0001),
    size: 0,
    mhandle: NULL,
};

fn send_every_kind(comm: &SendComm, raw: RawComm<'_>) -> Result<()> {
    stream(comm, Plan::once(MIXED))?;

    let mut buffer = comm.register(MIB)?;
    let group = GROUP_SIZES
        .into_iter()
        .enumerate()
        .rev()
        .map(|(tag, size)| (tag, size, size));
    let cuts = CUTS.into_iter().map(|(size, room)| (0, size, room));
    for (tag, size, expected) in group.chain(cuts) {
        fill(&mut buffer.bytes_mut()[..size], size);
        let mut request = poll(|| comm.isend(&buffer, ..size, tag as i32))?;
        finish(&mut request)?;
        assert_eq!(request.sizes(), [expected]);
    }

    for mhandle in [NULL, buffer.mhandle()] {
        // SAFETY: an empty message touches no memory.
        unsafe { raw.finish(raw.send(Span { mhandle, ..NOWHERE })?, null_mut()) }?;
    }
    buffer.deregister()
}

fn receive_every_kind(comm: &RecvComm, raw: RawComm<'_>) -> Result<()> {
    stream(comm, Plan::once(MIXED))?;

    let mut buffers: Vec<_> = (0..GROUP_MAX)
        .map(|_| comm.register(MIB))
        .collect::<Result<_>>()?;
    let mut slots: Vec<_> = buffers
        .iter_mut()
        .zip(0..)
        .map(|(buffer, tag)| buffer.slot(.., tag))
        .collect();
    let mut request = poll(|| comm.irecv(&mut slots))?;
    finish(&mut request)?;
    assert_eq!(request.sizes(), GROUP_SIZES);
    if let Some(mut flush) = comm.iflush(&mut slots)? {
        finish(&mut flush)?;
    }
    for (buffer, size) in buffers.iter().zip(GROUP_SIZES) {
        assert_filled(&buffer.bytes()[..size], size);
    }

    for (size, room) in CUTS {
        let mut buffer = comm.register(size)?;
        let mut request = poll(|| comm.irecv(&mut [buffer.slot(..room, 0)]))?;
        finish(&mut request)?;
        assert_eq!(request.sizes(), [room]);
        let (taken, beyond) = buffer.bytes().split_at(room);
        assert_filled(taken, size);
        assert!(
            beyond == vec![0; size - room],
            "bytes landed past the receive"
        );
    }

    for mhandle in [NULL, buffers[0].mhandle()] {
        let mut size = -1;
        // SAFETY: an empty message touches no memory.
        unsafe { raw.finish(raw.receive(Span { mhandle, ..NOWHERE })?, &mut size) }?;
        assert_eq!(size, 0);
    }
    Ok(())
}

#[test]
fn every_version_carries_every_kind_of_message_between_processes() {
    for version in Version::ALL {
        let on_four_rails = Fabric::ALL.map(|fabric| (fabric, 4));
        for (fabric, rails) in [(Fabric::Tcp, 1)].into_iter().chain(on_four_rails) {
            let job = Job::of(2).over(fabric).version(version).rails(rails);
            job.set("EFA_SIM_STRICT", true).run(|rank| {
                let (plugin, log) = (rank.load(), Capture::all_threads());
                let context = plugin.init(1)?;
                if rank.number == 0 {
                    let comm = rank.connect(&context, 1)?;
                    send_every_kind(&comm, RawComm(plugin.table(), comm.as_ptr()))?;
                    comm.close()?;
                } else {
                    let comm = rank.accept(&context, 0)?;
                    receive_every_kind(&comm, RawComm(plugin.table(), comm.as_ptr()))?;
                    comm.close()?;
                }
                context.finalize()?;
                assert_eq!(log.warnings(), [""; 0]);
                let opened = format!("NET/OFI Created device with {rails} rails");
                assert!(log.lines().iter().any(|line| line.text == opened));
                Ok(())
            });
        }
    }
}

#[test]
fn each_version_describes_the_device_in_its_own_layout() {
    Job::of(1).set("OFI_NCCL_NET_LATENCY", "12.5").run(|rank| {
        let newest = rank.init()?;
        let newest = newest.properties(0)?;
        assert!(newest.speed_mbps > 0);
        for version in Version::ALL {
            let plugin = rank.load_as(version);
            let context = plugin.init(1)?;
            assert_eq!((plugin.name(), context.devices()?), (c"Libfabric", 1));
            let expected = Properties {
                name: c"lo",
                guid: newest.guid,
                port: newest.port,
                speed_mbps: newest.speed_mbps,
                latency_us: 12.5,
                max_comms: 1 << 16,
                max_recvs: 8,
                members: MemberDevices::new(if version >= Version::V9 { &[0] } else { &[] }),
                ..Properties::default()
            };
            assert_eq!(context.properties(0)?, expected, "{version}");
        }
        Ok(())
    });
}

#[test]
fn the_library_exports_its_tables_and_nothing_else() {
    // `nm` comes with the linker.
    let listing = Command::new("nm")
        .args(["--dynamic", "--defined-only"])
        .arg(library_path())
        .output()
        .unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let mut exported: Vec<_> = listing
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .collect();
    let mut tables = Version::ALL.map(|version| version.symbol().to_str().unwrap());
    exported.sort_unstable();
    tables.sort_unstable();
    assert_eq!(exported, tables);
}

#[test]
fn init_logs_the_lines_that_operators_search_for() {
    Job::of(1).run(|rank| {
        let log = Capture::all_threads();
        rank.init()?;
        let lines = log.lines();
        for line in &lines {
            assert_eq!(
                (line.level, line.flags),
                (LogLevel::INFO, LogFlags::INIT | LogFlags::NET),
                "{line:?}"
            );
        }
        for start in [
            concat!("NET/OFI Initializing multirail ", env!("CARGO_PKG_VERSION")),
            "NET/OFI Selected provider is tcp",
            "NET/OFI Using transport protocol RDMA",
        ] {
            let found = lines.iter().filter(|line| line.text.starts_with(start));
            assert_eq!(found.count(), 1, "{start} in {lines:#?}");
        }
        Ok(())
    });
}
