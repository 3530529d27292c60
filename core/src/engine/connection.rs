//! One end of a connection, with the role that its protocol gives it.

use crate::base::heap::{Box, boxed};
use crate::base::{Protocol, Result};
use crate::conn::Conn;
use crate::conn::role::{Context, Role};
use crate::platform::Platform;
use crate::protocol::{sendrecv, write};

/// Only RDMA shares anything among connections.
pub(super) type Cx<'a, P> = Context<'a, P, write::Shared<P>>;
pub(super) type DynRole<P> = dyn Role<P, write::Shared<P>>;

pub(crate) enum AnyRole<P: Platform> {
    WriteSender(Box<write::Sender<P>>),
    WriteReceiver(Box<write::Receiver<P>>),
    TaggedSender(Box<sendrecv::Sender>),
    TaggedReceiver(Box<sendrecv::Receiver<P>>),
}

impl<P: Platform> AnyRole<P> {
    pub(crate) fn sender(protocol: Protocol) -> Result<Self> {
        Ok(match protocol {
            Protocol::Rdma => Self::WriteSender(boxed(write::Sender::new()?)?),
            Protocol::SendRecv => Self::TaggedSender(boxed(sendrecv::Sender::new())?),
        })
    }

    /// Its rail keeps `unexpected` tagged messages aside, and `secret` signs the buffers that it exports.
    pub(crate) fn receiver(protocol: Protocol, unexpected: usize, secret: u64) -> Result<Self> {
        Ok(match protocol {
            Protocol::Rdma => Self::WriteReceiver(boxed(write::Receiver::new(secret)?)?),
            Protocol::SendRecv => Self::TaggedReceiver(boxed(sendrecv::Receiver::new(unexpected))?),
        })
    }

    pub(super) fn as_dyn(&mut self) -> &mut DynRole<P> {
        match self {
            Self::WriteSender(role) => &mut **role,
            Self::WriteReceiver(role) => &mut **role,
            Self::TaggedSender(role) => &mut **role,
            Self::TaggedReceiver(role) => &mut **role,
        }
    }
}

pub(crate) struct Connection<P: Platform> {
    pub(crate) conn: Conn<P>,
    pub(crate) role: AnyRole<P>,
}
