//! A libfabric provider that behaves like EFA, between processes on one machine. Where the
//! hardware's behaviour is not known, it assumes the worst.
//!
//! `abi` translates libfabric's calls, `device` decides what they do, and `network` carries the
//! device's packets on a thread that stands in for the NICs. `gpu` makes the same library a
//! pretend CUDA driver. `instant` is a second data path, for timing clients.
//! "Point" numbers refer to the table in `README.md`.

mod abi;
mod cards;
mod cuts;
mod device;
mod forks;
mod gpu;
mod hosts;
mod instant;
mod link;
mod memory;
mod network;
mod paths;
mod quotas;
mod rules;
mod settings;
mod wire;
