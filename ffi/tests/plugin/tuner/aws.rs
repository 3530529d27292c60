//! AWS's tuner behind ours. A mock stands in for it.

use std::ffi::c_int;
use std::os::unix::fs::symlink;
use std::{env, fs};

use libloading::Library;
use multirail::tuning::{Collective, Question};
use multirail_nccl_abi::client::log::Capture;

use super::caller::*;
use super::{AWS_FILE, install_mock, named, use_table};
use crate::job::Job;
use crate::platforms::on_ec2;
use crate::rank::library_path;
use crate::raw::assert_logged;
use crate::setup::Setup;

fn p5() -> Job {
    named(on_ec2(Setup::P5, "p5.48xlarge"))
}

#[test]
fn it_answers_where_the_table_is_silent_and_its_contexts_end_with_ours() {
    for (file, flags, has_v6) in [
        (AWS_FILE, &[][..], true),
        ("libnccl-ofi-tuner.so", &["-DONLY_V3"], false),
    ] {
        p5().run(|rank| {
            let (mock, log) = (install_mock(rank, file, flags), Capture::all_threads());
            use_table(rank, "allreduce,0,8,ring,ll128,-1,-1,-1");
            let _context = rank.init()?;
            assert_logged(&log, &format!("({mock:?}), then NCCL's own choice"));

            for version in 3..=6 {
                let tuner = Tuner::init(version, 4).unwrap();
                let choices = [8, 9, 1 << 20].map(|it| tuner.choose(all_reduce(it), small_costs()));
                assert_eq!(choices, [(RING_LL128, 0), (RING_LL, 0), (TREE_SIMPLE, 12)]);
            }
            assert_eq!(
                Tuner::init(2, 4).unwrap().name(all_reduce(9), true),
                Some((RING_LL, 0))
            );
            assert_eq!(
                Tuner::on(2).choose(all_reduce(9), small_costs()),
                (TREE_LL, 0)
            );

            let tuner = Tuner::on(4);
            let passed_on = (
                tuner.chunk_bytes(TREE_SIMPLE),
                tuner.constants.max_bandwidths[4][3][2],
            );
            assert_eq!(passed_on, if has_v6 { (2048, 8.0) } else { (512, 0.0) });
            assert_eq!(tuner.chunk_bytes(RING_LL), 512);
            // SAFETY: the mock is loaded already, and that is its counter's type.
            let open_contexts = || unsafe {
                **Library::new(&mock)
                    .unwrap()
                    .get::<*const c_int>(b"mock_open_contexts")
                    .unwrap()
            };
            assert_eq!(open_contexts(), 1);
            drop(tuner);
            assert_eq!(open_contexts(), 0);
            Ok(())
        });
    }
}

#[test]
fn it_revives_no_cell_though_it_tries_to() {
    // Its regions take fp8's -1024 for usable, and its model looks at no exclusion.
    for (kind, instead) in [("REGION", (TREE_SIMPLE, 12)), ("MODEL", (TREE_LL, 0))] {
        p5().set("OFI_NCCL_TUNER_TYPE", kind).run(|rank| {
            install_mock(rank, AWS_FILE, &[]);
            let (_context, tuner) = (rank.init()?, Tuner::on(4));
            for excluded in [-1.0, -1024.0] {
                let costs = with_cost(small_costs(), RING_LL, excluded);
                assert_eq!(tuner.choose(all_reduce(8), costs), instead);
            }
            let mut around = [9.0; 30];
            tuner.edit(Question::new(Collective::AllGather, 8), &mut around[9..]);
            assert_eq!(around, [9.0; 30], "the model writes before the table");
            Ok(())
        });
    }
}

#[test]
fn it_brings_no_ll_to_an_unordered_nic() {
    for (kind, instead) in [("REGION", (TREE_SIMPLE, 12)), ("MODEL", (RING_SIMPLE, 0))] {
        let job = named(on_ec2(Setup::P5EN, "p5.48xlarge"));
        job.set("OFI_NCCL_TUNER_TYPE", kind).run(|rank| {
            install_mock(rank, AWS_FILE, &[]);
            let _context = rank.init()?;
            assert_eq!(Tuner::on(4).choose(all_reduce(8), small_costs()), instead);
            Ok(())
        });
    }
}

#[test]
fn values_that_only_we_take_neither_stop_it_nor_change() {
    let values = [
        ("OFI_NCCL_USE_LOW_LATENCY_TC", "yes"),
        ("OFI_NCCL_MIN_STRIPE_SIZE", "128K"),
        ("OFI_NCCL_EAGER_MAX_SIZE", "off"),
        ("OFI_NCCL_NET_LATENCY", "12.5us"),
        ("OFI_NCCL_CQ_SIZE", ""),
        ("OFI_NCCL_TUNER_NUM_CHANNELS", " 8\r"),
        ("OFI_NCCL_RDMA_MIN_POSTED_BOUNCE_BUFFERS", "64"),
    ];
    let job = (values.iter()).fold(p5(), |job, &(name, value)| job.set(name, value));
    job.run(|rank| {
        install_mock(rank, AWS_FILE, &[]);
        let _context = rank.init()?;
        assert_eq!(Tuner::on(4).choose(all_reduce(8), small_costs()).0, RING_LL);
        for (name, value) in values {
            assert_eq!(env::var(name).unwrap(), value);
        }
        Ok(())
    });
}

#[test]
fn without_it_the_job_goes_on_and_the_log_says_why() {
    for (variable, value, words, warnings) in [
        ("OFI_NCCL_TUNER_TYPE", "INTERNAL", "switches it off", 0),
        (
            "OFI_NCCL_FORCE_PRODUCT_NAME",
            "g6.48xlarge",
            "does not know this instance type",
            0,
        ),
        (
            "OFI_NCCL_TUNER_TYPE",
            "BEST",
            "fails to start, with ncclInternalError",
            1,
        ),
        ("FILE", "damaged", "does not load", 1),
        ("FILE", "a link to ours", "it is not installed", 0),
    ] {
        p5().set(variable, value).run(|rank| {
            match value {
                "damaged" => fs::write(rank.folder.join(AWS_FILE), "no library").unwrap(),
                "a link to ours" => symlink(library_path(), rank.folder.join(AWS_FILE)).unwrap(),
                _ => drop(install_mock(rank, AWS_FILE, &[])),
            }
            let log = Capture::all_threads();
            let _context = rank.init()?;
            assert_logged(&log, words);
            assert_eq!(log.warnings().len(), warnings, "{:?}", log.warnings());
            assert_eq!(
                Tuner::on(4).choose(all_reduce(8), small_costs()),
                (TREE_LL, 0)
            );
            Ok(())
        });
    }
}
