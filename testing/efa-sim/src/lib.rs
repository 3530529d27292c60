//! A libfabric provider that behaves like EFA, between processes on one machine. Where the
//! hardware's behaviour is not known, it assumes the worst.
//!
//! `abi` translates libfabric's calls, `device` decides what they do, and `network` carries the
//! device's packets on a thread that stands in for the NICs. `gpu` makes the same library a
//! pretend CUDA driver and GDRCopy. `instant` is a second data path, for timing clients.
//! "Point" numbers refer to the table in `README.md`.
//!
//! # Access rules
//!
//! It is for tests, and never part of the plugin. Every call is blocking: one lock guards the
//! device and another the pretend GPUs, taken in that order. Only in instant mode do data calls
//! take just a spin lock per queue and per endpoint. `device`, which makes every decision, has no
//! `unsafe`. `forks`, `network` and `quotas` each make one unsafe system call: `madvise`, `ppoll`
//! and `fcntl`. The other modules with `unsafe` say what they rely on.
//!
//! A forked child must call neither the provider nor the driver: it may have inherited their locks
//! held.

mod abi;
mod cards;
mod counters;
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
