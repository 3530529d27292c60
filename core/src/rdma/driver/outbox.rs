//! Messages whose first posting has failed: to be sent again, or to be forgiven.

use core::time::Duration;

use super::Driver;
use crate::platform::Platform;
use crate::rail::{Post, RailError};
use crate::rdma::Error;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;
use crate::time::Instant;

/// A peer that finishes and exits fails our messages, and that can overtake its own `Close`.
const CLOSE_LAG_MAX: Duration = Duration::from_millis(250);

/// A message, or an eager message's copy into device memory.
pub(super) struct Parcel<P: Platform> {
    pub(super) route: FallibleArc<Route<P>>,
    pub(super) packet: Option<Packet<P>>,
    pub(super) purpose: Purpose,
    /// Set if it is not to be posted again: when it fails its connection, and with what.
    doom: Option<(Instant, RailError)>,
    /// Whether a tick has found it here before.
    pub(super) has_waited: bool,
}

impl<P: Platform> Parcel<P> {
    fn new(route: FallibleArc<Route<P>>, packet: Option<Packet<P>>, purpose: Purpose) -> Self {
        Self {
            route,
            packet,
            purpose,
            doom: None,
            has_waited: false,
        }
    }
}

impl<P: Platform> Driver<P> {
    pub(super) fn has_room_for_parcel(&self) -> bool {
        self.outbox.len() < self.outbox.capacity()
    }

    /// Queues `packet`, which was given up on `rail`, for whichever works. There must be room.
    pub(super) fn post_again(
        &mut self,
        rail: usize,
        route: FallibleArc<Route<P>>,
        packet: Packet<P>,
        purpose: Purpose,
    ) {
        self.io.observer.rails[rail].retries += 1;
        self.outbox
            .push_back(Parcel::new(route, Some(packet), purpose));
    }

    /// Notes that the queued advertisements of connections that have failed matter no more.
    pub(super) fn disown_failed_adverts(&mut self) {
        for Parcel { purpose, .. } in &mut self.outbox {
            if purpose.kind == Kind::Advert
                && let Some(Some(owner)) = self
                    .connections
                    .get(usize::from(purpose.connection.index()))
                && owner.link.id == purpose.connection
                && owner.link.board.has_failed()
            {
                purpose.kind = Kind::Notice;
            }
        }
    }

    /// Fails the connection of a message that is lost, unless its peer turns out to have finished.
    pub(super) fn give_up_soon(
        &mut self,
        route: FallibleArc<Route<P>>,
        purpose: Purpose,
        cause: RailError,
    ) {
        let may_finish = self.with(purpose.connection, |connection, _| {
            Ok(connection.link.peer.is_some() && !connection.has_ended())
        });
        if may_finish != Some(true) || !self.has_room_for_parcel() {
            return self.give_up(route.home(), purpose, Some(cause));
        }
        let doom = Some((self.io.clock.plus(CLOSE_LAG_MAX), cause));
        self.outbox.push_back(Parcel {
            doom,
            ..Parcel::new(route, None, purpose)
        });
    }

    /// Looks at up to `count_max` parcels, and posts those that a rail will take.
    pub(super) fn post_parcels(&mut self, count_max: usize) {
        for _ in 0..count_max.min(self.outbox.len()) {
            let Some(mut parcel) = self.outbox.pop_front() else {
                break;
            };
            match self.post_parcel(&mut parcel) {
                Ok(Post::Accepted) => {}
                Ok(Post::Refused) => self.outbox.push_back(parcel),
                Err(cause) => {
                    self.io.recycle(parcel.packet);
                    self.give_up(parcel.route.home(), parcel.purpose, cause);
                }
            }
        }
    }

    /// Fails, with the cause if there is one, if the parcel is to be given up.
    fn post_parcel(&mut self, parcel: &mut Parcel<P>) -> Result<Post, Option<RailError>> {
        let Parcel {
            route,
            packet,
            purpose,
            doom,
            ..
        } = parcel;
        let again = Purpose {
            tries: purpose.tries.saturating_add(1),
            ..*purpose
        };
        match *doom {
            _ if self.is_needless(again) => Err(None),
            Some((at, cause)) if self.io.clock >= at => Err(Some(cause)),
            Some(_) => Ok(Post::Refused),
            None if !route.is_open() => Ok(Post::Refused),
            None if again.kind == Kind::Copy => self
                .with_receiver(again.connection, |incoming, link, io| {
                    incoming.post_copy(link, io, packet, again)
                })
                .ok_or(None),
            None => (self.io.post(route, packet, again)).map_err(|error| match error {
                Error::Rail { cause, .. } => Some(cause),
                _ => None,
            }),
        }
    }
}
