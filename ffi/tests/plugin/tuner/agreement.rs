//! Ranks that are tuned differently fail as they connect.

use multirail::tuning::Table;

use super::caller::*;
use super::{AWS_FILE, install_mock, named, use_table};
use crate::job::Job;
use crate::low_latency::{assert_both_fail, mixed_hosts};
use crate::platforms::{on_ec2, set_path};
use crate::rank::Rank;
use crate::setup::Setup;

const TABLES: [&str; 2] = [
    "allreduce,0,1024,ring,simple,-1,-1,-1",
    "allreduce,0,1025,ring,simple,-1,-1,-1",
];

fn two() -> Job {
    named(Job::of(2).on(Setup::P5).rails(2))
}

fn name_of(table: &str) -> String {
    format!(
        "table {:06x}",
        Table::parse(table.as_bytes()).unwrap().digest()
    )
}

/// Each rank's warning must name its own source and host, the peer's, and the `fix`.
fn assert_named(prepare: impl FnOnce(&Rank), sources: [&str; 2], fix: &str) {
    assert_both_fail(two(), prepare, |number, [here, there]| {
        [
            format!("collectives are tuned by {}", sources[number]),
            format!("{here}, and by {}", sources[1 - number]),
            format!("{there}, so NCCL would hang. {fix}"),
        ]
    });
}

fn install_aws_for(rank: &Rank, instance_types: [&str; 2]) {
    if rank.number == 0 {
        install_mock(rank, AWS_FILE, &[]);
    }
    rank.barrier("installed");
    set_path("OFI_NCCL_PLATFORM", "AWS".as_ref());
    set_path(
        "OFI_NCCL_FORCE_PRODUCT_NAME",
        instance_types[rank.number].as_ref(),
    );
}

#[test]
fn with_another_table_or_none() {
    let (names, fix) = (TABLES.map(name_of), "Give every rank the same table");
    let each_its_own = |rank: &Rank| drop(use_table(rank, TABLES[rank.number]));
    assert_named(each_its_own, [&names[0], &names[1]], fix);
    let only_the_first = |rank: &Rank| drop((rank.number == 0).then(|| use_table(rank, TABLES[0])));
    assert_named(only_the_first, [&names[0], "NCCL's own choice"], fix);
}

#[test]
fn with_another_tuner() {
    let prepare = |rank: &Rank| {
        if rank.number == 1 {
            set_path("NCCL_TUNER_PLUGIN", &install_mock(rank, "other.so", &[]));
        }
    };
    let sources = ["NCCL's own choice", "a tuner that is not multirail's"];
    assert_named(
        prepare,
        sources,
        "Give every rank the same NCCL_TUNER_PLUGIN",
    );
}

#[test]
fn with_awss_tuner_on_one_host_or_choosing_differently() {
    for (other, source) in [
        ("g6.48xlarge", "NCCL's own choice"),
        ("p5en.48xlarge", "AWS's tuner"),
    ] {
        let prepare = |rank: &Rank| install_aws_for(rank, ["p5.48xlarge", other]);
        assert_named(
            prepare,
            ["AWS's tuner", source],
            "Install the same aws-ofi-nccl",
        );
    }
}

#[test]
fn with_ll_withheld_on_one_host() {
    assert_both_fail(
        named(mixed_hosts()),
        |_| {},
        |number, hosts| {
            [
                "LL and LL128 would cross the network from ".into(),
                format!("{}, and not from ", hosts[number]),
                format!("{}, whose NICs lack their order", hosts[1 - number]),
            ]
        },
    );
}

/// Otherwise they would connect different algorithms, and never reach each other.
#[test]
fn no_source_has_a_say_in_the_first_collective_across_nodes() {
    const LARGE: u64 = 1 << 20;
    for (setup, nccls_own) in [(Setup::P5, TREE_LL), (Setup::P5EN, RING_SIMPLE)] {
        named(on_ec2(setup, "p5.48xlarge")).run(|rank| {
            install_mock(rank, AWS_FILE, &[]);
            use_table(rank, "allreduce,0,8,tree,simple,3,-1,-1");
            let _context = rank.init()?;
            let first_two = |version, nodes, bytes| {
                let tuner = Tuner::unused(version, nodes).unwrap();
                [(); 2].map(|()| tuner.choose(all_reduce(bytes), small_costs()))
            };
            let (first, tables, awss) = ((nccls_own, 0), (TREE_SIMPLE, 3), (TREE_SIMPLE, 12));
            for version in 3..=6 {
                assert_eq!(first_two(version, 4, 8), [first, tables]);
                assert_eq!(first_two(version, 4, LARGE), [first, awss]);
                assert_eq!(first_two(version, 1, 8), [tables; 2]);
            }
            Ok(())
        });
    }
}

#[test]
fn but_not_where_they_choose_alike() {
    named(mixed_hosts())
        .set("NCCL_PROTO", "simple")
        .run(|rank| {
            let respelt = "# The same.\r\nAllReduce, 0, 1K, Ring, Simple, 0, -1, -1, -1\r\n";
            use_table(rank, [TABLES[0], respelt][rank.number]);
            install_aws_for(rank, ["p5.48xlarge", "p5e.48xlarge"]);
            let other = [1 - rank.number];
            let _comms = rank.link(&rank.init()?, &other, &other)?;
            rank.barrier("connected");
            Ok(())
        });
}
