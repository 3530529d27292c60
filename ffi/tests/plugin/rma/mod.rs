//! One-sided operations, through NCCL's RMA and GIN tables.
//!
//! What must hold on any fabric is in `conformance::rma`, and dead rails are in `faults::rma`.

pub(crate) mod experts;
pub(crate) mod member;

mod bad_calls;
mod closing;
mod counters;
mod declining;
mod lost_ranks;
mod nccls_ways;
