//! When the tuner takes the place of `NCCL_PROTO=simple`, and what happens if LL comes all the same.

use std::env;
use std::os::unix::fs::symlink;

use libloading::Library;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, Result};
use multirail_nccl_abi::{OPTIONAL_RECV_COMPLETION, ResultCode, Version};

use super::caller::*;
use super::{install_mock, named, use_table};
use crate::job::Job;
use crate::rank::{Rank, library_path, pair};
use crate::raw::{NULL, RawComm, Span, assert_logged, assert_refused};
use crate::setup::Setup;

const TUNER_PLUGIN: &str = "NCCL_TUNER_PLUGIN";

/// On NICs that lack the order. The loader looks in the job's folder.
fn unordered() -> Job {
    named(Job::of(1).on(Setup::P5EN))
}

fn link(rank: &Rank, name: &str) {
    symlink(library_path(), rank.folder.join(name)).unwrap();
}

#[test]
fn ll_stays_inside_a_host_whatever_the_table_says() {
    for value in ["", "LL,LL128,Simple"] {
        unordered().set("NCCL_PROTO", value).run(|rank| {
            use_table(rank, "allreduce,0,8,ring,ll128,5,-1,-1");
            let log = Capture::all_threads();
            let _context = rank.init()?;
            assert_eq!(env::var("NCCL_PROTO").unwrap_or_default(), value);
            assert_eq!(log.warnings(), [""; 0]);
            for version in 3..=6 {
                let [one, two] = [1, 2].map(|nodes| Tuner::init(version, nodes).unwrap());
                let choices =
                    |tuner: Tuner| [8, 9].map(|it| tuner.choose(all_reduce(it), small_costs()));
                assert_eq!(choices(one), [(RING_LL128, 5), (TREE_LL, 0)]);
                assert_eq!(choices(two), [(RING_SIMPLE, 0); 2]);
            }
            Ok(())
        });
    }
}

#[test]
fn the_variable_stays_unset_under_each_name_that_leads_to_our_tuner() {
    for (net, tuner) in [
        ("", ""),
        ("", "libnccl-net.so"),
        ("absent,multirail", "absent"),
        ("multirail", "ours"),
    ] {
        let job = unordered().set("NCCL_NET_PLUGIN", net);
        job.set(TUNER_PLUGIN, tuner).run(|rank| {
            for name in [
                "libnccl-net.so",
                "libnccl-net-multirail.so",
                "libnccl-tuner-ours.so",
            ] {
                link(rank, name);
            }
            rank.init()?;
            assert_eq!(env::var_os("NCCL_PROTO"), None);
            assert_eq!(env::var(TUNER_PLUGIN).unwrap(), tuner);
            Ok(())
        });
    }
}

#[test]
fn the_variable_is_set_wherever_our_tuner_is_not_certain() {
    let with = |variable, value| unordered().set(variable, value);
    for (job, other_library, why) in [
        (with(TUNER_PLUGIN, "None"), None, "will not load"),
        (
            with(TUNER_PLUGIN, "other"),
            Some("libnccl-tuner-other.so"),
            "will not load",
        ),
        (unordered(), Some("libnccl-tuner.so"), "will not load"),
        (unordered().version(Version::V8), None, "older than 2.24"),
        (
            with("NCCL_NET_OPTIONAL_RECV_COMPLETION", "0"),
            None,
            "hides",
        ),
        (with("NCCL_ENV_PLUGIN", "site"), None, "env plugin"),
        (unordered(), Some("libnccl-env.so"), "env plugin"),
        (unordered(), Some("librccl.so.1"), "RCCL"),
        (
            with("NCCL_NET_PLUGIN", "wrapper"),
            Some("libnccl-net-wrapper.so"),
            "this copy",
        ),
    ] {
        job.run(|rank| {
            // SAFETY: the mock does nothing as it loads.
            let load = |name| unsafe { Library::new(install_mock(rank, name, &[])) }.unwrap();
            let (_library, log) = (other_library.map(load), Capture::all_threads());
            rank.init()?;
            assert_eq!(env::var("NCCL_PROTO").unwrap(), "simple");
            assert_logged(&log, why);
            Ok(())
        });
    }
}

#[test]
fn none_switches_the_table_off_even_if_nccl_does_not_know_that_word() {
    named(Job::of(1).on(Setup::P5))
        .set(TUNER_PLUGIN, "none")
        .run(|rank| {
            use_table(rank, "allreduce,0,8,ring,ll128,5,-1,-1");
            let log = Capture::all_threads();
            let _context = rank.init()?;
            assert!(log.warnings()[0].contains("table-0.csv\" has no effect"));
            assert_eq!(
                Tuner::on(2).choose(all_reduce(8), small_costs()),
                (TREE_LL, 0)
            );
            Ok(())
        });
}

#[test]
fn only_an_nccl_that_would_lose_the_tuner_is_given_its_name() {
    for version in [Version::V9, Version::V10, Version::V11] {
        let job = unordered().version(version);
        job.set("NCCL_NET_PLUGIN", "multirail").run(|rank| {
            link(rank, "libnccl-net-multirail.so");
            rank.init()?;
            let name = (version == Version::V10).then_some("libnccl-net-multirail.so");
            assert_eq!(env::var(TUNER_PLUGIN).ok().as_deref(), name);
            assert_eq!(env::var_os("NCCL_PROTO"), None);
            Ok(())
        });
    }
}

/// Posts a receive as NCCL does for LL, and completes it.
fn receive_ll(rank: &Rank, context: &Context) -> Result<()> {
    let (sender, receiver) = pair(context, context)?;
    let plugin = rank.load();
    let [sender, receiver] =
        [sender.as_ptr(), receiver.as_ptr()].map(|it| RawComm(plugin.table(), it));
    let nothing = Span {
        data: NULL,
        size: 0,
        mhandle: NULL,
    };
    // SAFETY: the connection is open, and there is no memory.
    unsafe {
        let receive = receiver.receive_marked(nothing, OPTIONAL_RECV_COMPLETION)?;
        sender.finish(sender.send(nothing)?, &mut 0)?;
        receiver.finish(receive, &mut 0)
    }
}

#[test]
fn a_receive_of_ll_fails_on_an_unordered_nic_unless_the_user_asked_for_it() {
    let with = |variable, value| unordered().set(variable, value);
    let sendrecv_ll = with("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1");
    for (job, is_refused) in [
        (unordered(), true),
        (unordered().version(Version::V9), true),
        (with(TUNER_PLUGIN, "none"), true),
        (with("NCCL_PROTO", "simple"), true),
        (with("NCCL_PROTO", "^LL128"), true),
        (with("NCCL_PROTO", "LL"), false),
        (
            with("NCCL_PROTO", "^LL128").set(TUNER_PLUGIN, "none"),
            false,
        ),
        (sendrecv_ll.set("NCCL_P2P_LL_THRESHOLD", "4096"), false),
        (unordered().on(Setup::P5), false),
        // Before v9 the request holds garbage.
        (unordered().version(Version::V8), false),
    ] {
        job.run(|rank| {
            let context = rank.init()?;
            if !is_refused {
                return receive_ll(rank, &context);
            }
            let words = "whose results can be wrong on this fabric. Set NCCL_PROTO=simple";
            assert_refused(ResultCode::INVALID_USAGE, words, || {
                receive_ll(rank, &context)
            });
            Ok(())
        });
    }
}
