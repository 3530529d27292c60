//! What `init` does to the process's environment.

use std::ffi::CStr;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use multirail_nccl_abi::client::log::Capture;

use crate::job::Job;
use crate::setup::Setup;

#[test]
fn init_adds_the_simple_protocol_while_other_threads_read_the_environment() {
    const READERS: usize = 8;
    Job::of(1).set("NCCL_ALGO", "Ring").run(|rank| {
        let mut expected: Vec<_> = env::vars_os().collect();
        let (started, finished) = (Barrier::new(READERS + 1), AtomicBool::new(false));
        let read = || {
            started.wait();
            while !finished.load(Ordering::Relaxed) {
                // SAFETY: nothing calls `setenv`, unless the plugin has the fault that this seeks.
                let (absent, kept) = unsafe {
                    (
                        libc::getenv(c"NCCL_ABSENT".as_ptr()),
                        CStr::from_ptr(libc::getenv(c"NCCL_ALGO".as_ptr())),
                    )
                };
                assert_eq!((absent.is_null(), kept), (true, c"Ring"));
                thread::yield_now();
            }
        };
        thread::scope(|scope| {
            for _ in 0..READERS {
                scope.spawn(read);
            }
            started.wait();
            let outcome = rank.init().and_then(|context| context.finalize());
            finished.store(true, Ordering::Relaxed);
            outcome
        })?;

        let log = Capture::all_threads();
        rank.init()?;
        assert_eq!(log.warnings(), [""; 0], "a second init mistook our value");
        expected.push(("FI_EFA_FORK_SAFE".into(), "1".into()));
        expected.push(("NCCL_PROTO".into(), "simple".into()));
        assert_eq!(env::vars_os().collect::<Vec<_>>(), expected);
        Ok(())
    });
}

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

#[test]
fn ll_is_left_on_only_where_the_endpoint_grants_its_order() {
    for (setup, granted) in [
        (Setup::P5, true),
        (Setup::P5_EFA, true),
        (Setup::P5EN, false),
        (Setup::TCP, false),
        (Setup::TCP_SENDRECV, false),
    ] {
        Job::of(1).on(setup).run(|rank| {
            rank.init()?;
            assert_eq!(
                env::var("NCCL_PROTO").ok().as_deref(),
                (!granted).then_some("simple")
            );
            Ok(())
        });
        Job::of(1).on(setup).set("NCCL_PROTO", "LL128").run(|rank| {
            let log = Capture::all_threads();
            rank.init()?;
            assert_eq!(log.warnings().len(), usize::from(!granted));
            Ok(())
        });
    }
}
