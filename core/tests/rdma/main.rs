//! Both protocols on the simulated network: a scenario per test, and seeded random traffic.

mod abort;
mod bad_input;
mod batching;
mod connections;
mod crowded;
mod device_memory;
mod failover;
mod hanging;
mod isolation;
mod liveness;
mod matching;
mod mayhem;
mod one_sided;
mod outages;
mod plain_rails;
mod recall;
mod reports;
mod resources;
mod rig;
mod sendrecv;
mod simulation;
mod tentative;
mod terms;
mod traffic;
mod transfers;
