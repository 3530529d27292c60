//! NCCL's LL and LL128: where they stay on, and that their flags can then be trusted.

use std::env;
use std::sync::atomic::{AtomicU64, Ordering};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;

use crate::faults::hosts::{name_of, take_name};
use crate::job::Job;
use crate::platforms::{on_ec2, set_path};
use crate::rank::{RECEIVER, Rank, SENDER, pair};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::traffic::{KIB, assert_usable, poll};

const THRESHOLD: &str = "NCCL_P2P_LL_THRESHOLD";
const LL_BUFFERS: &str = "NCCL_ALLOC_P2P_NET_LL_BUFFERS";

#[test]
fn the_users_protocol_is_kept_with_a_warning_if_it_is_unsafe() {
    for (value, warnings) in [("Simple", 0), ("^LL,LL128", 0), ("LL128", 1)] {
        Job::of(1).set("NCCL_PROTO", value).run(|rank| {
            let log = Capture::all_threads();
            let _contexts = (rank.init()?, rank.init()?);
            assert_eq!(env::var("NCCL_PROTO").unwrap(), value);
            let logged = log.warnings();
            assert_eq!(logged.len(), warnings, "{logged:?}");
            assert!(
                logged
                    .iter()
                    .all(|text| text.contains(&format!("NCCL_PROTO={value:?}")))
            );
            Ok(())
        });
    }
}

fn p5en() -> Job {
    on_ec2(Setup::P5EN, "p5en.48xlarge")
}

#[test]
fn nccl_gets_the_value_without_the_space_around_it() {
    Job::of(1).set("NCCL_PROTO", " ^LL,LL128\r").run(|rank| {
        rank.init()?;
        assert_eq!(env::var("NCCL_PROTO").unwrap(), "^LL,LL128");
        Ok(())
    });
}

#[test]
fn ll_is_left_on_only_where_the_nic_keeps_its_order() {
    let jobs = [
        ((|| Job::of(1).on(Setup::P5)) as fn() -> Job, true),
        (|| Job::of(1).on(Setup::P5_EFA), true),
        (p5en, true),
        (|| p5en().set("OFI_NCCL_PROTOCOL", "SENDRECV"), false),
        (
            || p5en().set("FI_PROVIDER", "tcp").set("FI_TCP_IFACE", "lo"),
            false,
        ),
        // Only a p5en is known to keep the write order without advertising it.
        (|| on_ec2(Setup::P5EN, "p6-b200.48xlarge"), false),
        (|| Job::of(1).on(Setup::P5EN), false),
        (|| Job::of(1).on(Setup::TCP), false),
        (|| Job::of(1).on(Setup::TCP_SENDRECV), false),
    ];
    for (job, is_kept) in jobs {
        job().run(|rank| {
            rank.init()?;
            assert_eq!(
                env::var("NCCL_PROTO").ok().as_deref(),
                (!is_kept).then_some("simple")
            );
            Ok(())
        });
        job().set("NCCL_PROTO", "LL128").run(|rank| {
            let log = Capture::all_threads();
            rank.init()?;
            assert_eq!(log.warnings().len(), usize::from(!is_kept));
            Ok(())
        });
    }
}

#[test]
fn send_and_receive_are_steered_off_ll_where_they_would_have_buffers_for_it() {
    for (setup, variable, value, is_steered) in [
        (Setup::P4D, LL_BUFFERS, "1", true),
        (Setup::P4D, "NCCL_NET_SHARED_BUFFERS", "0", true),
        // NCCL reads this as 0.
        (Setup::TCP, "NCCL_NET_SHARED_BUFFERS", "no", true),
        (Setup::P4D, LL_BUFFERS, "0", false),
        (Setup::P4D, "NCCL_NET_SHARED_BUFFERS", "1", false),
        (Setup::P5, LL_BUFFERS, "1", false),
    ] {
        let job = || {
            Job::of(1)
                .on(setup)
                .set(variable, value)
                .set("NCCL_PROTO", "simple")
        };
        for (job, threshold, warnings) in [
            (job(), is_steered.then_some("0"), 0),
            (job().set(THRESHOLD, 4096), Some("4096"), is_steered.into()),
        ] {
            job.run(|rank| {
                let log = Capture::all_threads();
                rank.init()?;
                assert_eq!(env::var(THRESHOLD).ok().as_deref(), threshold);
                assert_eq!(log.warnings().len(), warnings);
                assert!(log.warnings().iter().all(|line| line.contains(THRESHOLD)));
                Ok(())
            });
        }
    }
}

/// Reads as LL128 does: each 128 bytes as soon as their last word has this step's flag, with no
/// regard to `test`. As in NCCL, the slot is posted again only once its receive is done.
#[test]
fn on_p5en_a_flag_vouches_for_its_line_though_data_is_placed_twice() {
    const LINE_WORDS: usize = 16;
    const BYTES: usize = 512 * KIB;
    p5en().strict().run(|rank| {
        let (sender, receiver) = pair(&rank.init()?, &rank.init()?)?;
        let (mut from, mut into) = (sender.register(BYTES)?, receiver.register(BYTES)?);
        // SAFETY: the buffer is aligned and outlives this, and is only read, atomically.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(into.as_ptr().cast(), BYTES / 8) };
        let holds = |word: &AtomicU64, step| word.load(Ordering::Acquire) == step;
        let mut lines_seen_early = 0;
        for step in 1..=40_u64 {
            (from.bytes_mut().chunks_mut(8))
                .for_each(|word| word.copy_from_slice(&step.to_ne_bytes()));
            let mut receive = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
            let mut send = poll(|| sender.isend(&from, .., 0))?;
            poll(|| {
                let is_done = send.test()? & receive.test()?;
                for line in words.chunks(LINE_WORDS) {
                    if holds(&line[LINE_WORDS - 1], step) {
                        assert!(line.iter().all(|word| holds(word, step)), "step {step}");
                        lines_seen_early += usize::from(!is_done);
                    } else {
                        assert!(!is_done, "step {step} is done without all its lines");
                    }
                }
                Ok(is_done.then_some(()))
            })?;
        }
        assert!(lines_seen_early > 0);
        Ok(())
    });
}

/// Rank 0 is on a p5, where LL stays on, and rank 1 on a NIC that is steered off it.
pub(crate) fn mixed_hosts() -> Job {
    Job::of(2)
        .on(Setup::P5)
        .with_rank_on(RECEIVER, Setup::P5EN)
        .rails(2)
}

/// Both ends' one warning must have the words that `explain` makes of its own host and the peer's.
pub(crate) fn assert_both_fail(
    job: Job,
    prepare: impl FnOnce(&Rank),
    explain: impl FnOnce(usize, [String; 2]) -> [String; 3],
) {
    job.run(|rank| {
        prepare(rank);
        take_name(rank);
        let (context, log) = (rank.init()?, Capture::all_threads());
        let hosts = [rank.number, 1 - rank.number].map(|number| name_of(rank, number));
        let words = explain(rank.number, hosts);
        assert_refused(ResultCode::INVALID_USAGE, &words[0], || match rank.number {
            SENDER => rank.connect(&context, RECEIVER).map(drop),
            _ => rank.accept(&context, SENDER).map(drop),
        });
        let warning = &log.warnings()[0];
        assert!(words.iter().all(|it| warning.contains(it)), "{warning}");
        rank.barrier("failed");
        assert_usable(&context)
    });
}

#[test]
fn ranks_that_would_choose_other_protocols_fail_at_once_with_both_hosts_and_the_fix() {
    assert_both_fail(
        mixed_hosts(),
        |_| {},
        |number, [here, there]| {
            let [ours, theirs] = [number, 1 - number].map(|it| ["unset", "simple"][it]);
            [
                format!("NCCL_PROTO is {ours} here on "),
                format!("{here}, and {theirs} on "),
                format!(
                    "{there}, so NCCL would hang. Give every rank the same value. NCCL_PROTO=simple"
                ),
            ]
        },
    );
    let job = mixed_hosts().set("NCCL_PROTO", "simple").set(LL_BUFFERS, 1);
    assert_both_fail(
        job,
        |_| {},
        |number, hosts| {
            [
                "send/recv would use LL on ".into(),
                format!("{}, and not on ", hosts[number]),
                format!(
                    "{}, so NCCL would hang. Set {THRESHOLD}=0",
                    hosts[1 - number]
                ),
            ]
        },
    );
}

#[test]
fn ranks_connect_with_the_fix_however_it_is_spelt() {
    let job = mixed_hosts().set(LL_BUFFERS, 1).set(THRESHOLD, 0);
    job.run(|rank| {
        set_path("NCCL_PROTO", ["Simple", "^LL128,LL"][rank.number].as_ref());
        let other = [1 - rank.number];
        let _comms = rank.link(&rank.init()?, &other, &other)?;
        rank.barrier("connected");
        Ok(())
    });
}
