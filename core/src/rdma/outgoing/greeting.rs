//! A sender's first message.

use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::wire::{Connect, Objection};
use crate::rdma::{Error, RequestId};

#[expect(clippy::large_enum_variant, reason = "the large one is the rule")]
pub(in crate::rdma) enum Greeting {
    Connect(Connect),
    Objection(Objection),
}

impl Greeting {
    /// Sends it to the listener that has `token`.
    pub(super) fn post<P: Platform>(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        token: u64,
    ) -> Result<Post, Error> {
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
