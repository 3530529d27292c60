//! The RDMA protocol on the simulated network: a scenario per test, and seeded random traffic.

mod abort;
mod bad_input;
mod connections;
mod matching;
mod one_sided;
mod resources;
mod rig;
mod simulation;
mod traffic;
mod transfers;
