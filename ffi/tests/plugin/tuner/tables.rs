//! A cluster's table, through each version of the ABI.

use std::ptr::null_mut;

use multirail::tuning::{Algorithm, Collective, Protocol, Question};
use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::tuner::TunerV6;

use super::caller::*;
use super::{named, use_table};
use crate::job::Job;
use crate::raw::{assert_logged, assert_refused};
use crate::setup::Setup;

const ROWS: &str = "\
allreduce,0,1K,ring,ll,3,4,32
allreduce,0,1K,tree,simple,-1,-1,-1
allreduce,2K,2K,ring,ll128,-1,-1,-1
allreduce,4K,4K,nvls_tree,simple,-1,-1,-1
allgather,0,-1,pat,simple,-1,-1,-1
allgather,0,-1,tree,simple,-1,-1,-1
";

fn ordered() -> Job {
    named(Job::of(1).on(Setup::P5))
}

#[test]
fn every_version_follows_the_first_row_that_fits() {
    ordered().run(|rank| {
        let (path, log) = (use_table(rank, ROWS), Capture::all_threads());
        let _context = rank.init()?;
        assert_logged(
            &log,
            &format!("(6 rows in {path:?}), then NCCL's own choice"),
        );
        for version in 3..=6 {
            let [four, five] = [4, 5].map(|nodes| Tuner::init(version, nodes).unwrap());
            assert_eq!(four.choose(all_reduce(1024), small_costs()), (RING_LL, 3));
            assert_eq!(
                five.choose(all_reduce(1024), small_costs()),
                (TREE_SIMPLE, 0)
            );

            let mut costs = small_costs();
            assert_eq!(four.edit(all_reduce(1025), &mut costs), 0);
            assert_eq!(costs, small_costs(), "no row is for that size");
        }
        assert_eq!(
            Tuner::init(2, 4).unwrap().name(all_reduce(8), false),
            Some((RING_LL, 3))
        );
        assert_eq!(Tuner::on(4).chunk_bytes(TREE_SIMPLE), 512);
        Ok(())
    });
}

#[test]
fn no_row_revives_an_excluded_cell() {
    ordered().run(|rank| {
        use_table(rank, ROWS);
        let (_context, tuner) = (rank.init()?, Tuner::on(4));
        // For fp8, NCCL multiplies the ring's costs by 1024, even where they are -1.
        for excluded in [-1.0, -1024.0] {
            let costs = with_cost(small_costs(), RING_LL, excluded);
            assert_eq!(tuner.choose(all_reduce(8), costs), (TREE_SIMPLE, 0));
            let costs = with_cost(costs, TREE_SIMPLE, -1.0);
            assert_eq!(tuner.choose(all_reduce(8), costs), (TREE_LL, 0));
        }
        // NCCL 2.22 has no row for PAT, so what follows its table must stay as it is.
        let mut costs = [5.0; 21];
        Tuner::init(3, 4)
            .unwrap()
            .edit(Question::new(Collective::AllGather, 8), &mut costs[..18]);
        assert_eq!((costs[2], &costs[18..]), (0.0, &[5.0; 3][..]));
        Ok(())
    });
}

#[test]
fn rows_can_depend_on_grouping_and_registration() {
    ordered().run(|rank| {
        use_table(
            rank,
            "allreduce,0,8,ring,ll,-1,-1,-1,2\nallreduce,0,8,ring,simple,-1,-1,-1,-1,1",
        );
        let (_context, tuner) = (rank.init()?, Tuner::on(2));
        for (pipe_ops, registered, cell) in [
            (1, false, TREE_LL),
            (2, true, RING_LL),
            (1, true, RING_SIMPLE),
        ] {
            let question = Question {
                pipe_ops,
                registered,
                ..all_reduce(8)
            };
            assert_eq!(tuner.choose(question, small_costs()).0, cell);
        }
        Ok(())
    });
}

#[test]
fn under_v2_a_row_is_followed_only_if_nccl_is_known_to_allow_it() {
    let nvls_tree = (Algorithm::NvlsTree, Protocol::Simple);
    for (variable, value, expected) in [
        ("NCCL_PROTO", "", [Some(RING_LL), None, Some(nvls_tree)]),
        (
            "NCCL_PROTO",
            "^LL",
            [Some(TREE_SIMPLE), Some(RING_LL128), Some(nvls_tree)],
        ),
        ("NCCL_ALGO", "Tree", [None; 3]),
    ] {
        ordered().set(variable, value).run(|rank| {
            use_table(rank, ROWS);
            let (_context, tuner) = (rank.init()?, Tuner::init(2, 4).unwrap());
            let cell = |bytes| Some(tuner.name(all_reduce(bytes), true)?.0);
            assert_eq!([8, 2048, 4096].map(cell), expected);
            assert_eq!(tuner.name(all_reduce(4096), false), None);
            assert_eq!(
                tuner.name(Question::new(Collective::AllGather, 8), true),
                None
            );
            Ok(())
        });
    }
}

#[test]
fn a_bad_table_fails_both_inits_with_its_file_line_and_cause() {
    named(Job::of(1)).run(|rank| {
        let path = use_table(rank, "# Measured.\n\nallreduce,0,8,rnig,ll,-1,-1,-1\n");
        let words = format!(
            "{path:?}, line 3: algorithm \"rnig\" is not valid: expected one of tree, ring"
        );
        assert_refused(ResultCode::INVALID_USAGE, &words, || rank.init().map(drop));
        // NCCL may go on over sockets, and still loads the tuner.
        let log = Capture::all_threads();
        assert_eq!(Tuner::init(6, 2).unwrap_err(), ResultCode::INVALID_USAGE);
        assert_logged(&log, &words);
        Ok(())
    });
}

#[test]
fn beside_another_net_plugin_the_table_holds_and_ll_stays() {
    Job::of(1).set("OFI_NCCL_CQ_SIZE", "lots").run(|rank| {
        use_table(rank, ROWS);
        assert_eq!(
            Tuner::unused(6, 4)
                .unwrap()
                .choose(all_reduce(8), small_costs()),
            (RING_LL, 3)
        );
        Ok(())
    });
}

#[test]
fn bad_calls_are_refused_and_an_unknown_collective_is_only_kept_safe() {
    named(Job::of(1)).run(|rank| {
        let (_context, tuner) = (rank.init()?, Tuner::on(2));
        assert_eq!(Tuner::init(6, 0).unwrap_err(), ResultCode::INVALID_ARGUMENT);
        let (mut costs, mut channels) = (small_costs(), 0);
        let (costs_at, channels_at) = (costs.as_mut_ptr(), &raw mut channels);
        let call = table::<TunerV6>(6).get_coll_info.unwrap();
        // SAFETY: each pointer is null or valid.
        let call = |collective, costs, rows, columns, channels| unsafe {
            call(
                tuner.context,
                collective,
                8,
                1,
                costs,
                rows,
                columns,
                0,
                channels,
            )
        };
        for code in [
            call(4, null_mut(), 7, 3, channels_at),
            call(4, costs_at, 7, 3, null_mut()),
            call(4, costs_at, -1, 3, channels_at),
            call(4, costs_at, 7, 2, channels_at),
        ] {
            assert_eq!(code, ResultCode::INVALID_ARGUMENT);
        }
        assert_eq!(call(99, costs_at, 7, 3, channels_at), ResultCode::SUCCESS);
        assert!(costs[0] > costs[2] && costs[2] == small_costs()[2]);
        Ok(())
    });
}
