//! Which engine a context gets.

use std::fs;

use multirail::raw::{Context, Engine};
use multirail::{Error, TransferError};

use crate::rig::{self, Link, SLOT_BYTES, four_rails};

/// Only its own engine takes a registration.
fn are_one(first: &Engine, second: &Engine) -> bool {
    let (theirs, mut ours) = (Link::new(first, first), Link::new(second, second));
    match ours.receiver.flush(theirs.into.slice(0, 1)) {
        Err(TransferError::ForeignRegistration) => false,
        outcome => outcome.map(|_| true).unwrap(),
    }
}

fn open_descriptors() -> usize {
    // Less the one that lists them.
    fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// Asks for the context's engine while only `spare` more descriptors can be opened.
fn engine_with_descriptors(spare: usize, context: &Context) -> Result<Engine, Error> {
    let mut usual = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    let rlim_cur = (open_descriptors() + spare) as _;
    // SAFETY: the pointers are to locals.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut usual), 0);
        assert_eq!(
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur, ..usual }),
            0
        );
    }
    let engine = context.engine(0);
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &usual) }, 0);
    engine
}

#[test]
fn each_context_has_an_engine_of_its_own_until_it_is_dropped() {
    let (_process, runtime) = rig::start(four_rails());
    let contexts = [runtime.context(), runtime.context()];
    let [first, second] = contexts
        .each_ref()
        .map(|context| context.engine(0).unwrap());
    assert!(are_one(&first, &contexts[0].engine(0).unwrap()));
    assert!(!are_one(&first, &second));

    let [dropped, _kept] = contexts;
    drop(dropped);
    assert_eq!((first.is_closed(), second.is_closed()), (true, false));
}

#[test]
fn a_closed_engine_is_replaced() {
    let (_process, runtime) = rig::start(four_rails());
    let context = runtime.context();
    let closed = context.engine(0).unwrap();
    closed.close();
    let successor = context.engine(0).unwrap();
    Link::new(&successor, &successor).carry([SLOT_BYTES]);
    assert!(closed.is_closed());
}

#[test]
fn contexts_share_an_engine_when_no_more_can_be_opened() {
    let (_process, runtime) = rig::start(four_rails());
    let (owner, guest) = (runtime.context(), runtime.context());
    let owned = owner.engine(0).unwrap();
    let shared = engine_with_descriptors(0, &guest).unwrap();
    assert!(are_one(&owned, &shared));

    drop(owner);
    Link::new(&shared, &shared).carry([SLOT_BYTES]);
    drop(guest);
    assert!(shared.is_closed());
}

#[test]
fn with_none_to_share_running_out_at_any_step_is_an_error_that_leaks_nothing() {
    let (_process, runtime) = rig::start(four_rails());
    // The device stays open from here on.
    runtime.context().engine(0).unwrap();
    let (context, before) = (runtime.context(), open_descriptors());
    let refused = |&spare: &usize| {
        let Err(error) = engine_with_descriptors(spare, &context) else {
            return false;
        };
        assert!(
            error.to_string().starts_with("cannot open device lo: "),
            "{error}"
        );
        assert_eq!(open_descriptors(), before, "with {spare} to spare");
        true
    };
    assert!((0..).take_while(refused).count() >= 4);
    let engine = context.engine(0).unwrap();
    Link::new(&engine, &engine).carry([SLOT_BYTES]);
}
