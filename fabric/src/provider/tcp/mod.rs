//! libfabric's `tcp` provider, whose sockets we reach behind its back where its API falls short.

mod keepalive;
pub(super) mod listener;
pub(super) mod path;
pub(super) mod sockets;
