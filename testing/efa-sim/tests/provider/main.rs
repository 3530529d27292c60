//! The built provider, loaded by libfabric. Each test has a client break one point of `README.md`,
//! or rely on something that the point says EFA does not promise.

#![allow(unsafe_code)]

mod client;
mod cuda;
mod process;

mod faults;
mod forks;
mod gdrcopy;
mod gpu;
mod handshakes;
mod hosts;
mod instant;
mod mistakes;
mod offers;
mod outages;
mod queues;
mod races;
mod sources;
mod tagged;
mod transfers;
