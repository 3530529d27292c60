//! Memory that one rail of four refuses, because another process has filled that NIC.

use std::{env, iter};

use memmap2::MmapMut;
use multirail::config::Config;
use multirail::{Error, Runtime};
use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::Result;

use crate::job::Job;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::rank::{Rank, pair};
use crate::raw::{RawComm, assert_refused};
use crate::setup::Setup;
use crate::traffic::{MIB, assert_filled, carry, put_message};

const LEN: usize = 3 * MIB;
const LOCKED_BYTES_MAX: u64 = 61_440;
const EXPLANATION: &str = "the locked-memory limit (RLIMIT_MEMLOCK) is 61440 bytes, against which each rail counts: raise it with `ulimit -l unlimited`";

fn fill_the_third_nic(rank: &Rank) -> Result<()> {
    // SAFETY: the only other thread is the test runner's, which waits.
    unsafe {
        env::set_var("MULTIRAIL_INTERFACES", "rdmap81s0");
        env::set_var("OFI_NCCL_MR_CACHE_DISABLE", "yes");
    }
    let (plugin, context) = (rank.load(), rank.init()?);
    let (sender, _receiver) = pair(&context, &context)?;
    let (comm, mut page) = (
        RawComm(plugin.table(), sender.as_ptr()),
        MmapMut::map_anon(1).unwrap(),
    );
    rank.hear("ready");
    // SAFETY: the connection and the page outlive the registrations, and carry nothing.
    let spans = Vec::from_iter(iter::from_fn(|| unsafe {
        comm.register(page.as_mut_ptr(), 1).ok()
    }));
    rank.tell("full", &[]);
    rank.hear("refused");
    for span in spans {
        // SAFETY: as above.
        unsafe { comm.deregister(span) }?;
    }
    rank.tell("free", &[]);
    Ok(())
}

fn limit_locked_memory() {
    let limit = libc::rlimit {
        rlim_cur: LOCKED_BYTES_MAX,
        rlim_max: LOCKED_BYTES_MAX,
    };
    // SAFETY: it only lowers this process's limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
}

fn be_refused_and_retry(rank: &Rank) -> Result<()> {
    limit_locked_memory();
    let context = rank.init()?;
    let comms = pair(&context, &context)?;
    let endpoint = Runtime::new(Config::default()).unwrap().open(0).unwrap();
    rank.tell("ready", &[]);
    rank.hear("full");

    let before = NicUsage::now();
    let lead = format!("cannot register {LEN} bytes: rail 2: ");
    for words in [&lead, EXPLANATION] {
        assert_refused(ResultCode::SYSTEM_ERROR, words, || comms.0.register(LEN));
    }
    let error = endpoint.buffer(LEN).unwrap_err();
    assert!(matches!(error, Error::Register { len: LEN, .. }));
    let text = error.to_string();
    assert!(
        text.starts_with(&lead) && text.contains(EXPLANATION),
        "{text}"
    );
    assert_eq!(NicUsage::now(), before);
    rank.tell("refused", &[]);
    rank.hear("free");

    let (mut from, mut into) = (comms.0.register(LEN)?, comms.1.register(LEN)?);
    let _buffer = endpoint.buffer(LEN).unwrap();
    assert_eq!(NicUsage::now().registrations, before.registrations + 3 * 4);
    put_message(&mut from, LEN, 7);
    carry(&comms, &from, &mut into, LEN)?;
    assert_filled(into.bytes(), 7);
    Ok(())
}

#[test]
fn a_refused_registration_is_explained_and_undone_and_can_be_retried() {
    on_one_machine(Job::of(2).on(Setup::P5)).run(|rank| match rank.number {
        0 => be_refused_and_retry(rank),
        _ => fill_the_third_nic(rank),
    });
}
