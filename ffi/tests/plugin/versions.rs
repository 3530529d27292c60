//! What the library offers through each version of the ABI.

use std::process::Command;

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{LogFlags, LogLevel, MemberDevices, Properties, Version};

use crate::job::Job;
use crate::rank::library_path;
use crate::setup::Setup;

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
                reg_is_global: version >= Version::V8,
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
fn the_four_nics_beside_a_gpu_make_one_device_or_under_sendrecv_four() {
    for (setup, devices, speed_mbps, max_recvs) in [
        (Setup::P5, 1, 400_000, 8),
        (Setup::P5_SENDRECV, 4, 100_000, 1),
    ] {
        Job::of(1).on(setup).run(|rank| {
            let context = rank.init()?;
            assert_eq!(context.devices()?, devices);
            for device in 0..devices {
                let properties = context.properties(device)?;
                assert_eq!(
                    (properties.speed_mbps, properties.max_recvs),
                    (speed_mbps, max_recvs)
                );
            }
            Ok(())
        });
    }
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
    let mut tables = Vec::from(Version::ALL.map(|version| version.symbol().to_str().unwrap()));
    tables.extend([
        "ncclGinPlugin_v13",
        "ncclRmaPlugin_v14",
        "ncclRmaPlugin_v15",
        "ncclRmaPlugin_v16",
        "ncclTunerPlugin_v2",
        "ncclTunerPlugin_v3",
        "ncclTunerPlugin_v4",
        "ncclTunerPlugin_v5",
        "ncclTunerPlugin_v6",
    ]);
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
