//! libfabric's `tcp` provider, whose sockets we use directly where libfabric has no call for the job.

pub(super) mod listener;
pub(super) mod path;
pub(super) mod sockets;
