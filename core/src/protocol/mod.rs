//! The protocols, which never import each other. Each has a sender and a receiver.

pub(crate) mod rma;
pub(crate) mod sendrecv;
pub(crate) mod write;
