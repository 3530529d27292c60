//! Limits on sizes and counts.

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The most receives in flight on one connection, and also the most flushes.
pub const MAX_RECEIVES: usize = 32;
/// The most sends, writes and reads in flight on one connection.
pub const MAX_SENDS: usize = MAX_RECEIVES * MAX_GROUP;
/// The most senders and receivers on one device, those still closing included.
pub const MAX_CONNECTIONS: u32 = if cfg!(loom) { 4 } else { 1 << 16 };
/// The longest message that can be sent eagerly.
pub const MAX_EAGER_BYTES: usize = 8192;
/// The longest [inline write](crate::rdma::Sender::write_inline).
pub const MAX_INLINE_BYTES: usize = 4096;

/// The longest [notification](crate::rdma::Transfer::with_notification).
pub const MAX_NOTIFICATION_BYTES: usize = 4096;
/// The most [regions](crate::rdma::Region) of one engine, as a peer is sent a list of them.
pub const MAX_REGIONS: usize = 1024;
/// A write up to this long stays on its connection's home rail, and is not timed.
pub(crate) const SMALL_WRITE_BYTES: u32 = 8192;
/// How many bytes are read through a NIC to make its earlier writes visible to a GPU.
pub(crate) const FLUSH_BYTES: u32 = 4;
