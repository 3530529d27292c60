//! The entry points of one-sided operations, for NCCL's RMA and GIN tables.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each `unsafe`
//! block passes that promise on.

pub(crate) mod memory;
mod objects;
pub(crate) mod setup;
pub(crate) mod transfer;
