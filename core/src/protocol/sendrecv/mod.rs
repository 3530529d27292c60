//! SENDRECV: each send is one tagged message, from the user's memory into the user's memory.
//!
//! The rail keeps a message that finds no receive, so a sender needs credit, which the
//! [`Receiver`] grants.

mod receiver;
mod sender;
mod tag;

pub(crate) use self::receiver::Receiver;
pub(crate) use self::sender::Sender;
