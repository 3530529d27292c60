//! What must hold wherever the plugin runs. `make qualify` runs this on a host's own EFA and GPUs.
//!
//! So each test takes its setups from [`Setup`](crate::setup::Setup)'s lists, and relies on nothing
//! that only the simulator does.

mod abort;
mod collectives;
mod fork;
mod gpu;
mod messages;
mod registration;
mod rma;
mod sendrecv;
mod shared_comms;
mod stale_memory;
