//! One end of a connection, with the role that its protocol gives it.

use super::protocols::{DynRole, WriteSender};
use crate::base::heap::{Box, boxed};
use crate::base::{Protocol, Result};
use crate::conn::Conn;
use crate::platform::Platform;
use crate::protocol::{rma, sendrecv, write};

/// Both are in one allocation, so that a completion follows one pointer to them.
#[repr(C)]
pub(crate) struct Parts<P: Platform, R> {
    conn: Conn<P>,
    role: R,
}

pub(crate) enum Connection<P: Platform> {
    WriteSender(Box<Parts<P, WriteSender<P>>>),
    WriteReceiver(Box<Parts<P, write::Receiver<P>>>),
    TaggedSender(Box<Parts<P, sendrecv::Sender>>),
    TaggedReceiver(Box<Parts<P, sendrecv::Receiver<P>>>),
    Initiator(Box<Parts<P, rma::Initiator>>),
    Target(Box<Parts<P, rma::Target<P>>>),
}

impl<P: Platform> Connection<P> {
    pub(crate) fn sender(conn: Conn<P>, protocol: Protocol) -> Result<Self> {
        match protocol {
            Protocol::Rdma => parts(conn, WriteSender::new()?).map(Self::WriteSender),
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

    pub(crate) fn initiator(conn: Conn<P>) -> Result<Self> {
        parts(conn, rma::Initiator::for_link()).map(Self::Initiator)
    }

    /// For the agent with this token.
    pub(crate) fn target(conn: Conn<P>, agent: u64, needs_fence: bool) -> Result<Self> {
        parts(conn, rma::Target::new(agent, needs_fence)).map(Self::Target)
    }

    pub(crate) fn conn(&self) -> &Conn<P> {
        match self {
            Self::WriteSender(it) => &it.conn,
            Self::WriteReceiver(it) => &it.conn,
            Self::TaggedSender(it) => &it.conn,
            Self::TaggedReceiver(it) => &it.conn,
            Self::Initiator(it) => &it.conn,
            Self::Target(it) => &it.conn,
        }
    }

    #[inline(always)]
    pub(super) fn split(&mut self) -> (&mut Conn<P>, AnyRole<'_, P>) {
        match self {
            Self::WriteSender(it) => it.split(AnyRole::WriteSender),
            Self::WriteReceiver(it) => it.split(AnyRole::WriteReceiver),
            Self::TaggedSender(it) => it.split(AnyRole::TaggedSender),
            Self::TaggedReceiver(it) => it.split(AnyRole::TaggedReceiver),
            Self::Initiator(it) => it.split(AnyRole::Initiator),
            Self::Target(it) => it.split(AnyRole::Target),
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
    WriteSender(&'a mut WriteSender<P>),
    WriteReceiver(&'a mut write::Receiver<P>),
    TaggedSender(&'a mut sendrecv::Sender),
    TaggedReceiver(&'a mut sendrecv::Receiver<P>),
    Initiator(&'a mut rma::Initiator),
    Target(&'a mut rma::Target<P>),
}

impl<'a, P: Platform> AnyRole<'a, P> {
    pub(super) fn into_dyn(self) -> &'a mut DynRole<P> {
        match self {
            Self::WriteSender(role) => role,
            Self::WriteReceiver(role) => role,
            Self::TaggedSender(role) => role,
            Self::TaggedReceiver(role) => role,
            Self::Initiator(role) => role,
            Self::Target(role) => role,
        }
    }
}
