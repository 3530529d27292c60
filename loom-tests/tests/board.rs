//! Models of the board on which an engine posts a connection's results.
#![cfg(loom)]

use multirail_core::rdma::{Board, Error};
use multirail_loom_tests::{Bound, Payload, Shared, explore};

fn sizes(board: &Board) -> Option<Vec<u32>> {
    board.outcome(0).map(|first| vec![first, board.size(0, 1)])
}

#[test]
fn a_finished_request_shows_all_its_sizes_and_bytes() {
    explore(Bound::Exhaustive, || {
        let state = Shared::new((Board::new(), Payload::new(0)));
        let (board, bytes) = &*state;
        // The place has been used before, so that a stale size would look like a real one.
        board.finish(0, 1, [2].into_iter());
        board.begin(0);
        let engine = state.spawn(|(board, bytes)| {
            bytes.bump();
            board.finish(0, 3, [4].into_iter());
        });
        if let Some(sizes) = sizes(board) {
            assert_eq!((sizes, bytes.get()), (vec![3, 4], 1));
        }
        engine.join();
        assert_eq!(sizes(board), Some(vec![3, 4]));
    });
}

#[test]
fn a_failure_shows_its_cause_and_stays() {
    explore(Bound::Exhaustive, || {
        let board = Shared::new(Board::new());
        let engine = board.spawn(|board| board.fail(Error::Aborted));
        let checks = [board.check(), board.check()];
        assert!(matches!(
            checks,
            [Ok(()), Ok(())] | [Ok(()) | Err(Error::Aborted), Err(Error::Aborted)]
        ));
        engine.join();
        assert_eq!(board.check(), Err(Error::Aborted));
    });
}

#[test]
fn a_request_that_finished_before_the_failure_is_seen_with_it() {
    explore(Bound::Exhaustive, || {
        let board = Shared::new(Board::new());
        let engine = board.spawn(|board| {
            board.finish(0, 3, [4].into_iter());
            board.fail(Error::PeerAborted);
        });
        if board.check().is_err() {
            assert_eq!(sizes(&board), Some(vec![3, 4]));
        }
        engine.join();
    });
}
