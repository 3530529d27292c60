//! What both ends of a connection keep.

use super::Error;
use super::board::Board;
use super::device::Common;
use super::io::Io;
use super::lane::Purpose;
use super::route::Route;
use super::wire::{Body, ConnectionId};
use crate::platform::Platform;
use crate::rail::{Post, RailError};
use crate::sync::{Arc, FallibleArc};

/// A place in the device's connection table, given back on drop.
pub(super) struct Seat<P: Platform> {
    device: Arc<Common<P>>,
    index: u16,
}

impl<P: Platform> Seat<P> {
    pub(super) fn take(device: &Arc<Common<P>>) -> Result<Self, Error> {
        let index = device
            .ids
            .take()
            .map_err(|_| Error::TooManyConnections(super::MAX_CONNECTIONS))?;
        Ok(Self {
            device: Arc::clone(device),
            index: index as u16,
        })
    }
}

impl<P: Platform> Drop for Seat<P> {
    fn drop(&mut self) {
        let freed = self.device.ids.free(self.index.into());
        debug_assert!(freed.is_ok(), "a seat is its id's only owner");
    }
}

pub(super) struct Link<P: Platform> {
    pub(super) id: ConnectionId,
    /// Unknown to a sender until it is accepted.
    pub(super) peer: Option<ConnectionId>,
    pub(super) route: FallibleArc<Route<P>>,
    pub(super) board: FallibleArc<Board>,
    /// Set when the peer closed in good order, having seen this many receives through.
    pub(super) peer_finished: Option<u64>,
    /// Whether there may be something to post or to time, which the data path leaves to a visit.
    pub(super) needs_visit: bool,
    /// Whether anything is known to have got through, one way or the other.
    pub(super) reached: bool,
    /// Whether a send has been put off since this was last looked at.
    pub(super) is_wanted: bool,
    _seat: Seat<P>,
}

impl<P: Platform> Link<P> {
    /// In `peer_finished`: the peer is gone, and has not said how far it got.
    pub(super) const UNKNOWN: u64 = u64::MAX;

    pub(super) fn new(
        seat: Seat<P>,
        serial: u64,
        peer: Option<ConnectionId>,
        route: FallibleArc<Route<P>>,
        board: FallibleArc<Board>,
    ) -> Self {
        Self {
            id: ConnectionId::new(seat.index, serial),
            peer,
            route,
            board,
            peer_finished: None,
            needs_visit: true,
            reached: peer.is_some(),
            is_wanted: false,
            _seat: seat,
        }
    }

    /// The peer's id as it goes in a header. Only a `Connect` is sent before it is known.
    #[inline]
    pub(super) fn to(&self) -> u64 {
        self.peer.map_or(0, |peer| peer.0)
    }

    /// The error of a peer that no rail reaches.
    pub(super) fn loss(&self, rail: Option<usize>, cause: Option<RailError>) -> Error {
        let (host, rail) = (self.route.host, rail.map(|rail| rail as u8));
        if self.reached {
            Error::Lost { host, rail, cause }
        } else {
            Error::Unreachable { host, rail, cause }
        }
    }

    /// Sends a message that no request waits for, and returns whether the rail took it.
    pub(super) fn notify<B: Body>(&self, io: &mut Io<P>, body: &B) -> Result<bool, Error> {
        Ok(io.send(
            &self.route,
            self.to(),
            body,
            |_| {},
            Purpose::notice(self.id),
        )? == Post::Accepted)
    }
}
