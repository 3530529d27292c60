//! What the log says of a peer that has gone or hangs: who it is, what it did, and that only once.

use std::ffi::c_int;
use std::fs;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Buffer, RecvComm, Request, Result};

use crate::job::Job;
use crate::metrics;
use crate::rank::{RECEIVER, SENDER, pair, pairs};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::signals::{await_stop, signal, stop_here};
use crate::traffic::{MIB, MIXED, Plan, exchange, finish, poll};

const SETUPS: [Setup; 3] = [Setup::TCP, Setup::P5, Setup::P4D];
const CHANNELS: usize = 12;

/// NCCL's tag is the sender's rank.
const PEER: c_int = 37;

fn await_peer(comm: &RecvComm) -> Result<(Request, Buffer)> {
    let mut buffer = comm.register(MIB)?;
    let request = poll(|| comm.irecv(&mut [buffer.slot(.., PEER)]))?;
    Ok((request, buffer))
}

#[test]
fn a_dead_peer_gets_one_line_with_its_rank_whichever_connection_finds_it() {
    for setup in SETUPS {
        Job::of(2).on(setup).victim(SENDER).run(|rank| {
            let (context, other) = (rank.init()?, 1 - rank.number);
            let mut links = Vec::new();
            for channel in 0..CHANNELS {
                links.push(rank.link(&context, &[other], &[other])?);
                // The next round's handles have the same names.
                rank.barrier(&format!("linked-{channel}"));
                fs::remove_file(rank.folder.join(format!("handle-{other}-{}", rank.number)))
                    .unwrap();
                rank.barrier(&format!("cleared-{channel}"));
            }
            if rank.number != RECEIVER {
                stop_here(rank);
            }
            let receives = links.iter().map(|(_, from)| await_peer(&from[0]));
            let mut receives = Result::<Vec<_>>::from_iter(receives)?;
            let buffers = links.iter().map(|(to, _)| to[0].register(MIB));
            let buffers = Result::<Vec<_>>::from_iter(buffers)?;
            signal(await_stop(rank), libc::SIGKILL);

            let words = format!("(the peer is rank {PEER} on ");
            assert_refused(ResultCode::REMOTE_ERROR, &words, || {
                let mut errors = Vec::new();
                for ((to, _), buffer) in links.iter().zip(&buffers) {
                    let send = || finish(&mut poll(|| to[0].isend(buffer, .., 0))?);
                    errors.push((0..).try_for_each(|_: usize| send()).unwrap_err());
                }
                errors.extend((receives.iter_mut()).map(|(it, _)| finish(it).unwrap_err()));
                assert!((errors.iter()).all(|it| it.code() == Some(ResultCode::REMOTE_ERROR)));
                Err::<(), _>(errors.remove(0))
            });
            Ok(())
        });
    }
}

#[test]
fn a_peer_that_never_answers_gets_one_line_for_all_its_connects() {
    Job::of(1).on(Setup::P5).run(|rank| {
        let (here, there) = (rank.init()?, rank.init()?);
        let listeners = Result::<Vec<_>>::from_iter((0..CHANNELS).map(|_| there.listen(0)))?;
        let mut connectors =
            Vec::from_iter(listeners.iter().map(|it| here.connector(0, it.handle())));
        for connector in &mut connectors {
            assert!(connector.connect()?.is_none());
        }
        drop(listeners);
        there.finalize()?;
        assert_refused(ResultCode::REMOTE_ERROR, "connect failed: the peer", || {
            let outcomes = connectors.iter_mut().map(|it| poll(|| it.connect()));
            let mut errors = Vec::from_iter(outcomes.map(Result::unwrap_err));
            Err::<(), _>(errors.remove(0))
        });
        Ok(())
    });
}

#[test]
fn a_peer_that_aborts_while_it_connects_gets_one_line_for_all_its_listeners() {
    Job::of(1).on(Setup::P5).run(|rank| {
        let (here, there) = (rank.init()?, rank.init()?);
        let mut listeners = Result::<Vec<_>>::from_iter((0..CHANNELS).map(|_| here.listen(0)))?;
        for listener in &listeners {
            assert!(there.connector(0, listener.handle()).connect()?.is_none());
        }
        for _ in 0..2 {
            // Time for the connects to arrive, and then the answers.
            exchange(&pair(&there, &here)?, Plan::once(MIXED))?;
            for listener in &mut listeners {
                assert!(listener.accept()?.is_none());
            }
        }
        there.finalize()?;
        assert_refused(ResultCode::REMOTE_ERROR, "accept failed: the peer", || {
            let outcomes = listeners.iter_mut().map(|it| poll(|| it.accept()));
            let mut errors = Vec::from_iter(outcomes.map(Result::unwrap_err));
            Err::<(), _>(errors.remove(0))
        });
        Ok(())
    });
}

/// NCCL stops testing, and half a second later closes its connections one by one. By then most of
/// them are idle, and the requests that it left may all have finished.
#[test]
fn an_abort_is_told_from_a_close_even_on_a_connection_that_was_idle() {
    for setup in SETUPS {
        for (is_abort, deed) in [(false, "closed"), (true, "aborted")] {
            Job::of(1).on(setup).case(deed).run(|rank| {
                let (here, there) = (rank.init()?, rank.init()?);
                let ((to_peer, from_us), (to_us, from_peer)) =
                    (pair(&here, &there)?, pair(&there, &here)?);
                let (mut last_receive, _its_buffer) = await_peer(&from_us)?;
                let from = to_peer.register(MIB)?;
                finish(&mut poll(|| to_peer.isend(&from, .., PEER))?)?;
                if !is_abort {
                    finish(&mut last_receive)?;
                }
                let (mut receive, _buffer) = await_peer(&from_peer)?;
                to_us.close()?;
                let words = format!("the peer {deed} the connection (the peer is rank {PEER} on ");
                assert_refused(ResultCode::REMOTE_ERROR, &words, || finish(&mut receive));
                Ok(())
            });
        }
    }
}

#[test]
fn a_peer_that_hangs_gets_one_stall_report_with_its_rank() {
    for setup in [Setup::TCP, Setup::TCP_SENDRECV] {
        let job = Job::of(2).on(setup).set("MULTIRAIL_STALL_AFTER", "1s");
        job.run(|rank| {
            // A process cannot read its own metrics.
            if rank.number == 1 {
                metrics::once(rank, 0, |it| it.stalled == 2 * CHANNELS as u64);
                rank.tell("all-stalled", &[]);
                return Ok(());
            }
            let (here, log) = (rank.init()?, Capture::all_threads());
            let mut waiting = Vec::new();
            for _peer in 0..2 {
                for (sender, receiver) in pairs(&rank.init()?, &here, CHANNELS)? {
                    waiting.push((await_peer(&receiver)?, sender));
                }
            }
            metrics::offer(rank);
            rank.hear("all-stalled");
            let warnings = log.warnings();
            assert_eq!(warnings.len(), 2, "{warnings:?}");
            let words = format!("receive 0 of up to {MIB} bytes from rank {PEER} on ");
            assert!(warnings.iter().all(|line| line.contains(&words)));
            Ok(())
        });
    }
}
