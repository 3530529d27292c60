//! Models of the status on which an engine posts a connection's results.
#![cfg(loom)]

use multirail_core::internals::RequestStatus;
use multirail_core::rdma::Error;
use multirail_loom_tests::{Bound, Payload, Shared, explore};

fn sizes(status: &RequestStatus) -> Option<Vec<u32>> {
    status
        .outcome(0)
        .map(|first| vec![first, status.size(0, 1)])
}

#[test]
fn a_finished_request_shows_all_its_sizes_and_bytes() {
    explore(Bound::Exhaustive, || {
        let state = Shared::new((RequestStatus::new(), Payload::new(0)));
        let (status, bytes) = &*state;
        // The place has been used before, so that a stale size would look like a real one.
        status.finish(0, 1, [2].into_iter());
        status.begin(0);
        let engine = state.spawn(|(status, bytes)| {
            bytes.bump();
            status.finish(0, 3, [4].into_iter());
        });
        if let Some(sizes) = sizes(status) {
            assert_eq!((sizes, bytes.get()), (vec![3, 4], 1));
        }
        engine.join();
        assert_eq!(sizes(status), Some(vec![3, 4]));
    });
}

#[test]
fn an_open_connection_shows_both_halves_of_its_private_data() {
    // A half that is 0 must not pass for one that has yet to be stored.
    for private_data in [1 << 63 | 2, 1 << 32, 0] {
        explore(Bound::Exhaustive, move || {
            let status = Shared::new(RequestStatus::new());
            let engine = status.spawn(move |status| status.open(3, private_data));
            if let Some(opened) = status.opened().unwrap() {
                assert_eq!(opened, (3, private_data));
            }
            engine.join();
            assert_eq!(status.opened(), Ok(Some((3, private_data))));
        });
    }
}

#[test]
fn a_failure_shows_its_cause_and_stays() {
    explore(Bound::Exhaustive, || {
        let status = Shared::new(RequestStatus::new());
        let engine = status.spawn(|status| status.fail(Error::Aborted));
        let checks = [status.check(), status.check()];
        assert!(matches!(
            checks,
            [Ok(()), Ok(())] | [Ok(()) | Err(Error::Aborted), Err(Error::Aborted)]
        ));
        engine.join();
        assert_eq!(status.check(), Err(Error::Aborted));
    });
}

#[test]
fn a_request_that_finished_before_the_failure_is_seen_with_it() {
    explore(Bound::Exhaustive, || {
        let status = Shared::new(RequestStatus::new());
        let engine = status.spawn(|status| {
            status.finish(0, 3, [4].into_iter());
            status.fail(Error::PeerAborted);
        });
        if status.check().is_err() {
            assert_eq!(sizes(&status), Some(vec![3, 4]));
        }
        engine.join();
    });
}
