//! What dropping a registration, a connection or an engine does to the work in flight.
//!
//! Deregistering memory that is in use, as NCCL's `deregMr` does in an abort, goes in these steps:
//!
//! 1. Each connection with work on the memory fails. One whose send has already failed keeps that error.
//! 2. If a peer may still write to it, the rails are fenced, which stops that.
//! 3. Our own posted writes, reads and sends get [`ABORT_GRACE`](crate::base::timeouts::ABORT_GRACE) to end.
//! 4. Those that remain are cancelled. Other connections' writes on those rails are done again.
//!
//! Where a rail cannot fence or cancel, the engine is closed instead. Either way nothing touches the
//! memory afterwards.
//!
//! # Evidence
//!
//! The tests are in `core/tests/rdma/`, whose simulated network panics if a NIC touches a buffer that was given back.
//!
//! - A transmit that never ends, or a fence that fails: `a_write_that_will_not_end_is_stopped_by_closing_the_engine_*`,
//!   `a_fence_that_fails_closes_the_engine_instead`, and the tests in `hanging.rs`.
//! - Other peers: `once_a_sender_has_ended_nothing_reads_its_memory_and_other_peers_carry_on`.
//! - Exported buffers: `nothing_reaches_an_export_after_deregistering_or_closing` and
//!   `random_operations_match_a_plain_array_through_their_neighbours_aborts`.
//! - Eager copies: `no_copy_lands_after_an_abort` and `a_copy_that_hangs_is_cancelled_*`.
//! - SENDRECV: `aborting_a_receive_closes_its_engine_and_no_other` and
//!   `aborting_a_send_that_waits_for_its_receive_stops_it_being_read`.

use core::time::Duration;

use super::engine::{Engine, Shared};
use crate::base::timeouts::{LINGER_FOR_PEERS, LINGER_PER_RAIL};
use crate::base::{ConnectionId, Error};
use crate::engine::{Command, Driver};
use crate::mr::{MrOwner, MrState};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::transport::AbortScope;

impl<P: Platform> Engine<P> {
    /// Returns once no reference to `mr` remains, having aborted whatever had one. That is most likely
    /// the connection with the index `last_user`.
    #[cold]
    pub(super) fn abort_work_on<'a>(
        &self,
        mr: &'a mut MrOwner<P>,
        last_user: u16,
    ) -> &'a mut MrState<P> {
        let outcome = self.0.lock().abort_users_of(mr.as_mr_ref(), last_user);
        if let Ok(aborted) = &outcome {
            self.end_transmits(&AbortScope::Registration(mr.as_mr_ref()));
            self.0.lock().report_aborts(aborted);
        }
        if outcome.is_err() || !mr.is_idle() {
            self.close();
        }
        mr.get_mut().expect("closing the rails ends all work")
    }

    /// Closes a connection that has nothing in flight.
    pub(super) fn close_connection(&self, id: ConnectionId) {
        let in_abort = self.is_in_abort();
        self.command(Command::Close { id, in_abort });
        self.run_jobs();
    }

    /// Closes a connection and aborts its work. Unless it `is_detached`, its transmits have ended on return.
    pub(super) fn abort_connection(&self, id: ConnectionId, is_detached: bool) {
        let outcome = self.0.lock().abort_and_close(id, self.is_in_abort());
        let Ok(is_close_held) = outcome else {
            self.close();
            return self.close_connection(id);
        };
        if !is_detached {
            self.end_transmits(&AbortScope::Connection(id));
        }
        if !is_close_held {
            self.run_jobs();
        }
    }

    /// Gives the transmits in `scope` a moment to end, and stops those that do not.
    pub(super) fn end_transmits(&self, scope: &AbortScope<'_, P>) {
        let mut driver = self.0.lock();
        if let Some(grace) = driver.grace_for(scope) {
            drop(driver);
            self.0
                .drive_until(grace, || {}, |driver| driver.grace_for(scope).is_none());
            driver = self.0.lock();
        }
        let outcome = driver.stop_transmits(scope);
        drop(driver);
        if outcome.is_err() {
            self.close();
        }
    }
}

impl<P: Platform> Shared<P> {
    pub(super) fn close(&self, error: Error) {
        self.lock().fail_all(error);
        self.drive_until(LINGER_FOR_PEERS, || {}, |driver| !driver.owes_peers());
        // A sender whose acknowledgements are lost learns only from our `Close` that its data arrived.
        for _ in 0..MAX_RAILS {
            if self.drive_until(LINGER_PER_RAIL, || {}, |driver| !driver.is_transmitting()) {
                break;
            }
            self.lock().hurry_messages();
        }
        self.lock().close_rails(error);
        // No tick will come to make up for figures that a reader kept from being published.
        self.wait_for(|| self.lock().publish_snapshot().then_some(()));
    }

    /// Drives the engine for up to `limit`, and lets other threads in `between` polls. Returns whether
    /// `is_done` came true.
    pub(super) fn drive_until(
        &self,
        limit: Duration,
        between: impl Fn(),
        is_done: impl Fn(&mut Driver<P>) -> bool,
    ) -> bool {
        let start = self.device.platform.now();
        self.wait_for(|| {
            between();
            // Read first, so that a thread that was descheduled still polls once more.
            let is_overdue = self.device.platform.now().since(start) > limit;
            let mut driver = self.lock();
            driver.progress_fully();
            driver.review_probes();
            let is_done = is_done(&mut driver);
            (is_done || is_overdue).then_some(is_done)
        })
    }
}

impl<P: Platform> Drop for Shared<P> {
    fn drop(&mut self) {
        self.close(Error::EngineClosed);
    }
}
