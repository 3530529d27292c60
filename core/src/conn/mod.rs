//! What the connections of every protocol share: identity, state, request status and flushes.
//!
//! A [`Conn`] is one end of a connection. What that end does with data is its [`role`].

pub(crate) mod fencing;
mod flush;
mod handshake;
mod lifecycle;
pub(crate) mod role;
mod sends;
mod stall;
mod state;
mod status;

use self::flush::Flushes;
pub(crate) use self::flush::{FlushQueue, flush_status_index};
use self::sends::SendNumbers;
pub(crate) use self::state::ConnectionIndex;
use self::state::{Deadline, RemoteState, StallTimer, State};
#[cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]
pub use self::status::RequestStatus;
use crate::base::{ConnectionId, Error, Result, heap};
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::RailError;
use crate::sync::FallibleArc;
use crate::time::Instant;
use crate::wire::Close;

pub(crate) struct Conn<P: Platform> {
    id: ConnectionId,
    /// Whom its messages are for: the listener's token, until it `knows_remote`, and then the other end's id.
    to: u64,
    knows_remote: bool,
    is_receiver: bool,
    /// Whether it is a link, whose receiver has no owner and so closes by itself.
    is_link: bool,
    /// Whether a sender has yet to post its `Connect`, its `Reject` or, once it is open, its `Ready`.
    owes_handshake: bool,
    route: SharedRoute<P>,
    status: FallibleArc<RequestStatus>,
    state: State,
    remote: RemoteState,
    /// Whether it is in the transport's queue of connections with something to post or to time.
    is_pending: bool,
    /// How many ticks have found it with something pending, since the rails last took all of that.
    ticks_pending: u8,
    /// Whether anything is known to have got through, one way or the other.
    was_reached: bool,
    /// Whether a send has been reported done since the last barrier, with no delivery acknowledgement.
    has_unconfirmed: bool,
    /// Only a sender has any.
    pub(crate) sends: SendNumbers,
    /// How many receives it had seen through when that last changed, and when that was.
    last_progress: Option<(u64, Instant)>,
    /// What it is waiting for with a timeout, and since when.
    deadline: Option<(Deadline, Instant)>,
    stall_timer: Option<StallTimer>,
    /// A rail on which a transmit of its own has been overdue since the last check for a stall.
    overdue_rail: Option<u8>,
    /// Whether a receive for which the peer has sent nothing may wait for ever, without being a stall.
    pub(crate) allows_idle_receives: bool,
    /// The `Close` that the peer has yet to be sent.
    pending_close: Option<Close>,
    /// What each end's owner gave for the other's.
    private_data: u64,
    remote_private_data: u64,
    /// Only a receiver with an owner has these.
    flushes: Option<Flushes<P>>,
    _index: ConnectionIndex,
}

impl<P: Platform> Conn<P> {
    /// One that is closed until it starts a handshake, in which it gives the peer `private_data`.
    pub(crate) fn new(
        index: ConnectionIndex,
        route: SharedRoute<P>,
        private_data: u64,
    ) -> Result<Self> {
        Ok(Self {
            id: index.id(),
            to: 0,
            knows_remote: false,
            is_receiver: false,
            is_link: false,
            owes_handshake: false,
            route,
            status: heap::share(RequestStatus::new())?,
            state: State::Closed,
            remote: RemoteState::Open,
            is_pending: false,
            ticks_pending: 0,
            was_reached: false,
            has_unconfirmed: false,
            sends: SendNumbers::default(),
            last_progress: None,
            deadline: None,
            stall_timer: None,
            overdue_rail: None,
            allows_idle_receives: false,
            pending_close: None,
            private_data,
            remote_private_data: 0,
            flushes: None,
            _index: index,
        })
    }

    pub(crate) fn id(&self) -> ConnectionId {
        self.id
    }

    pub(crate) fn remote_id(&self) -> Option<ConnectionId> {
        self.knows_remote.then_some(ConnectionId(self.to))
    }

    pub(crate) fn to(&self) -> u64 {
        self.to
    }

    pub(crate) fn route(&self) -> &SharedRoute<P> {
        &self.route
    }

    pub(crate) fn status(&self) -> &FallibleArc<RequestStatus> {
        &self.status
    }

    /// What the peer gave in the handshake.
    pub(crate) fn remote_private_data(&self) -> u64 {
        self.remote_private_data
    }

    /// Whether it has failed or been closed, and so takes no more traffic.
    pub(crate) fn has_ended(&self) -> bool {
        self.state.has_ended()
    }

    /// Why it has failed, if it has, though its owner may not have been shown that yet.
    pub(crate) fn error(&self) -> Option<Error> {
        match self.state {
            State::Failed(Some(error)) => Some(error),
            _ => self.status.check().err(),
        }
    }

    /// Whether the two ends know each other, and this one has not ended.
    pub(crate) fn is_live(&self) -> bool {
        self.knows_remote && !self.has_ended()
    }

    /// Whether the handshake waits for the peer. That includes a tentative connect that has not been taken.
    pub(crate) fn is_connecting(&self) -> bool {
        !self.knows_remote || self.state.is_tentative()
    }

    /// Whether nothing more will come of it, so that it can be dropped.
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.state, State::Closed) && self.pending_close.is_none()
    }

    pub(crate) fn owes_close(&self) -> bool {
        self.pending_close.is_some()
    }

    /// Whether it has failed, and its owner must not hear of that until its transmits have ended.
    pub(crate) fn withholds_error(&self) -> bool {
        matches!(self.state, State::Failed(Some(_)))
    }

    /// Whether the other end is gone, without having failed this one.
    pub(crate) fn is_remote_closed(&self) -> bool {
        !matches!(self.remote, RemoteState::Open)
    }

    /// How many receives the other end saw through, if it has closed and said so.
    pub(crate) fn remote_receives(&self) -> Option<u64> {
        match self.remote {
            RemoteState::Closed { receives, .. } => Some(receives),
            _ => None,
        }
    }

    /// Whether the other end closed with receive `number` complete.
    pub(crate) fn remote_completed(&self, number: u64) -> bool {
        self.remote_receives().is_some_and(|count| number < count)
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Its index has been taken from the queue of pending connections.
    pub(crate) fn note_dequeued(&mut self) {
        self.is_pending = false;
    }

    /// Counts a tick at which it has something pending, and returns how many it has seen.
    pub(crate) fn age_pending(&mut self) -> u8 {
        self.ticks_pending = self.ticks_pending.saturating_add(1);
        self.ticks_pending
    }

    pub(crate) fn was_reached(&self) -> bool {
        self.was_reached
    }

    pub(crate) fn note_reached(&mut self) {
        self.was_reached = true;
    }

    /// The error of a peer that no rail reaches.
    pub(crate) fn peer_lost(&self, rail: Option<usize>, cause: Option<RailError>) -> Error {
        let (host, rail) = (self.route.host(), rail.map(|rail| rail as u8));
        match self.was_reached {
            true => Error::Lost { host, rail, cause },
            false => Error::Unreachable { host, rail, cause },
        }
    }

    /// One read of `flush` has succeeded.
    pub(crate) fn on_flush_read(&mut self, flush: u8) {
        if let (false, Some(flushes)) = (self.has_ended(), &mut self.flushes) {
            flushes.on_read(&self.status, flush);
        }
    }

    /// One read of `flush` never will.
    pub(crate) fn on_flush_read_lost(&mut self, flush: u8, now: Instant) {
        if let (false, Some(flushes)) = (self.has_ended(), &mut self.flushes) {
            flushes.skip_read(flush, now);
        }
    }

    pub(crate) fn has_unposted_flush(&self) -> bool {
        self.flushes.as_ref().is_some_and(Flushes::has_unposted)
    }
}
