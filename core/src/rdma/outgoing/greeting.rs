//! A sender's side of the handshake.

use super::Outgoing;
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::wire::{Connect, Objection, Ready};
use crate::rdma::{Error, RequestId};

#[expect(clippy::large_enum_variant, reason = "the large one is the rule")]
pub(in crate::rdma) enum Greeting {
    Connect(Connect),
    Objection(Objection),
}

/// How far a tentative connect is from being confirmed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Confirmation {
    /// The owner has not taken the connection, and may never.
    Undecided,
    /// It has, and the rail has yet to take the `Ready`.
    Owed,
    /// That has left, or the connect is not tentative.
    Done,
}

impl<P: Platform> Outgoing<P> {
    /// The owner has taken the connection.
    pub(in crate::rdma) fn confirm(&mut self, link: &mut Link<P>) {
        (self.confirmation, link.needs_visit) = (Confirmation::Owed, true);
    }

    pub(in crate::rdma) fn is_tentative(&self) -> bool {
        self.confirmation == Confirmation::Undecided
    }

    /// Posts what the handshake owes the peer, and returns whether nothing is left.
    pub(super) fn greet(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        if let Some((token, greeting)) = &self.greeting {
            if greeting.post(link, io, *token)? == Post::Refused {
                return Ok(false);
            }
            self.greeting = None;
        }
        if self.confirmation == Confirmation::Owed {
            if !link.notify(io, &Ready { reserved: 0 })? {
                return Ok(false);
            }
            self.confirmation = Confirmation::Done;
        }
        Ok(true)
    }
}

impl Greeting {
    pub(super) fn confirmation(&self) -> Confirmation {
        match self {
            Self::Connect(connect) if connect.is_tentative != 0 => Confirmation::Undecided,
            _ => Confirmation::Done,
        }
    }

    /// Sends it to the listener that has `token`.
    fn post<P: Platform>(&self, link: &Link<P>, io: &mut Io<P>, token: u64) -> Result<Post, Error> {
        let purpose = |kind| Purpose::of(kind, link.id, RequestId(0));
        match self {
            Self::Connect(body) => {
                io.send(&link.route, token, body, |_| {}, purpose(Kind::Greeting))
            }
            Self::Objection(body) => {
                io.send(&link.route, token, body, |_| {}, purpose(Kind::Objection))
            }
        }
    }
}
