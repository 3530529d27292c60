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

/// Both are in one allocation, so that a completion follows one pointer to them.
#[repr(C)]
pub(crate) struct Parts<P: Platform, R> {
    conn: Conn<P>,
    role: R,
}

pub(crate) enum Connection<P: Platform> {
    WriteSender(Box<Parts<P, write::Sender<P>>>),
    WriteReceiver(Box<Parts<P, write::Receiver<P>>>),
    TaggedSender(Box<Parts<P, sendrecv::Sender>>),
    TaggedReceiver(Box<Parts<P, sendrecv::Receiver<P>>>),
}

impl<P: Platform> Connection<P> {
    pub(crate) fn sender(conn: Conn<P>, protocol: Protocol) -> Result<Self> {
        match protocol {
            Protocol::Rdma => parts(conn, write::Sender::new()?).map(Self::WriteSender),
            Protocol::SendRecv => parts(conn, sendrecv::Sender::new()).map(Self::TaggedSender),
        }
    }

    /// Its rail keeps `unexpected` tagged messages aside, and `secret` signs the buffers that it exports.
    pub(crate) fn receiver(
        conn: Conn<P>,
        protocol: Protocol,
        unexpected: usize,
        secret: u64,
    ) -> Result<Self> {
        match protocol {
            Protocol::Rdma => parts(conn, write::Receiver::new(secret)?).map(Self::WriteReceiver),
            Protocol::SendRecv => {
                parts(conn, sendrecv::Receiver::new(unexpected)).map(Self::TaggedReceiver)
            }
        }
    }

    pub(crate) fn conn(&self) -> &Conn<P> {
        match self {
            Self::WriteSender(it) => &it.conn,
            Self::WriteReceiver(it) => &it.conn,
            Self::TaggedSender(it) => &it.conn,
            Self::TaggedReceiver(it) => &it.conn,
        }
    }

    #[inline(always)]
    pub(super) fn split(&mut self) -> (&mut Conn<P>, AnyRole<'_, P>) {
        match self {
            Self::WriteSender(it) => it.split(AnyRole::WriteSender),
            Self::WriteReceiver(it) => it.split(AnyRole::WriteReceiver),
            Self::TaggedSender(it) => it.split(AnyRole::TaggedSender),
            Self::TaggedReceiver(it) => it.split(AnyRole::TaggedReceiver),
        }
    }
}

fn parts<P: Platform, R>(conn: Conn<P>, role: R) -> Result<Box<Parts<P, R>>> {
    boxed(Parts { conn, role })
}

impl<P: Platform, R> Parts<P, R> {
    fn split<'a, T>(&'a mut self, wrap: impl FnOnce(&'a mut R) -> T) -> (&'a mut Conn<P>, T) {
        (&mut self.conn, wrap(&mut self.role))
    }
}

pub(super) enum AnyRole<'a, P: Platform> {
    WriteSender(&'a mut write::Sender<P>),
    WriteReceiver(&'a mut write::Receiver<P>),
    TaggedSender(&'a mut sendrecv::Sender),
    TaggedReceiver(&'a mut sendrecv::Receiver<P>),
}

impl<'a, P: Platform> AnyRole<'a, P> {
    pub(super) fn into_dyn(self) -> &'a mut DynRole<P> {
        match self {
            Self::WriteSender(role) => role,
            Self::WriteReceiver(role) => role,
            Self::TaggedSender(role) => role,
            Self::TaggedReceiver(role) => role,
        }
    }
}
