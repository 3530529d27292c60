//! libfabric's `tcp` provider, whose sockets we reach behind its back where its API falls short.

pub(super) mod listener;
pub(super) mod path;
pub(super) mod sockets;
