//! The built plugin, loaded through its C ABI in processes of its own.
//!
//! [`conformance`] is what must hold on every fabric, protocol and kind of memory, and can run on
//! real hardware. The other tests each need a certain setup. The protocols' own cases run on a
//! simulated network in `multirail-core`.

#![allow(unsafe_code)]

mod buffers;
mod cuda;
mod footprint;
mod fork;
mod host;
mod job;
mod metrics;
mod nic_usage;
mod rank;
mod raw;
mod setup;
mod signals;
mod traffic;

mod conformance;
mod faults;
mod rma;
mod tuner;

mod abandoned;
mod abort_stages;
mod bad_calls;
mod bad_setup;
mod dead_path;
mod disagreement;
mod emulated_writes;
mod endurance;
mod environment;
mod flood;
mod full_nic;
mod gpudirect;
mod life_cycle;
mod limits;
mod lost_peer;
mod low_latency;
mod many_communicators;
mod names;
mod nvtx;
mod one_sided_gpu;
mod orphans;
mod peer_reports;
mod platforms;
mod races;
mod settings;
mod stalls;
mod topology_file;
mod transfer_gpu;
mod versions;
