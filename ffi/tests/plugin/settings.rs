//! Settings that change which devices there are, and what an error does.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, Result};

use crate::job::Job;
use crate::rank::pair;
use crate::raw::{assert_logged, assert_refused};
use crate::setup::Setup;
use crate::traffic::{MIXED, Plan, assert_usable, exchange, finish, poll};

const INTERFACES: &str = "MULTIRAIL_INTERFACES";
const ABORT: &str = "OFI_NCCL_ABORT_ON_ERROR";

fn device_names(context: &Context) -> Result<Vec<String>> {
    let name = |device| Ok(context.properties(device)?.name.to_str().unwrap().into());
    (0..context.devices()?).map(name).collect()
}

#[test]
fn named_nics_form_one_device_or_under_sendrecv_one_each() {
    const NAMES: &str = " rdmap82s0, rdmap79s0-rdm,rdmap81s0\r";
    Job::of(1).on(Setup::P5).set(INTERFACES, NAMES).run(|rank| {
        let log = Capture::all_threads();
        let context = rank.init()?;
        assert_eq!(device_names(&context)?, ["rdmap82s0"]);
        assert_logged(&log, "Device 0 has rails rdmap82s0, rdmap79s0, rdmap81s0");
        assert_usable(&context)
    });
    let job = Job::of(1).on(Setup::P5_SENDRECV);
    job.set(INTERFACES, NAMES).run(|rank| {
        let context = rank.init()?;
        let expected = ["rdmap82s0", "rdmap79s0", "rdmap81s0"];
        assert_eq!(device_names(&context)?, expected);
        assert_usable(&context)
    });
}

#[test]
fn init_refuses_names_that_it_cannot_follow_and_lists_those_on_offer() {
    for (setup, names, words) in [
        (
            Setup::P5,
            "rdmap79s0,eth7",
            "on offer: rdmap79s0, rdmap80s0, rdmap81s0, rdmap82s0",
        ),
        (
            Setup::TCP,
            "lo,veth1",
            r#"FI_TCP_IFACE allows only "lo": unset FI_TCP_IFACE; on offer: lo"#,
        ),
    ] {
        Job::of(1).on(setup).set(INTERFACES, names).run(|rank| {
            assert_refused(ResultCode::INVALID_USAGE, words, || rank.init());
            Ok(())
        });
    }
}

#[test]
fn sizes_beyond_what_is_used_are_taken_as_aws_ofi_nccl_takes_them() {
    let job = Job::of(1).set("OFI_NCCL_EAGER_MAX_SIZE", 65536);
    job.set("OFI_NCCL_MIN_STRIPE_SIZE", 1_u64 << 32)
        .run(|rank| {
            let context = rank.init()?;
            exchange(&pair(&context, &context)?, Plan::once(MIXED))
        });
}

/// Runs `work` in a child, which must abort once NCCL's logger and standard error have `words`.
fn assert_aborts(words: &str, work: impl FnOnce() -> Result<()>) {
    let (mut from_child, to_parent) = io::pipe().unwrap();
    let no_core_dump = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the only other thread is the test runner's, which waits and holds no lock. The child
    // changes only its own limit and descriptor, and never returns.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::setrlimit(libc::RLIMIT_CORE, &no_core_dump);
            libc::dup2(to_parent.as_raw_fd(), libc::STDERR_FILENO);
            libc::_exit(work().is_err().into());
        }
        child
    };
    drop(to_parent);
    let (mut output, mut status) = (String::new(), 0);
    from_child.read_to_string(&mut output).unwrap();
    // SAFETY: `status` is valid to write.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    let signal = ExitStatus::from_raw(status).signal();
    assert_eq!(signal, Some(libc::SIGABRT), "{output}");
    for lead in ["NET/OFI ", "multirail: "] {
        let says_why =
            |line: &str| line.starts_with(lead) && line.contains(words) && line.contains(ABORT);
        assert!(output.lines().any(says_why), "{output}");
    }
}

#[test]
fn abort_on_error_ends_the_process_at_the_first_error_and_says_why() {
    Job::of(1).set(ABORT, "Yes").run(|rank| {
        assert_aborts("test failed: the peer closed the connection", || {
            let context = rank.init()?;
            assert_usable(&context)?;
            let (sender, receiver) = pair(&rank.init()?, &context)?;
            let mut buffer = receiver.register(64)?;
            let mut request = poll(|| receiver.irecv(&mut [buffer.slot(.., 0)]))?;
            sender.close()?;
            finish(&mut request)
        });
        Ok(())
    });
    let job = Job::of(1).set(ABORT, 1);
    job.set("OFI_NCCL_PROTOCOL", "UDP").run(|rank| {
        assert_aborts("init failed: OFI_NCCL_PROTOCOL", || rank.init().map(drop));
        Ok(())
    });
}
