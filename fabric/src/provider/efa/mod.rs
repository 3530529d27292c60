//! AWS's EFA provider. It has two fabrics: `efa-direct` is a thin layer over the device, and `efa`
//! adds handshakes, message numbers and tag matching in software.

pub(super) mod quota;
pub(super) mod send_order;
pub(super) mod workarounds;
