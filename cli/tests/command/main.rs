//! The `multirail` command from the outside. All traffic is on loopback or on the simulated EFA.

mod bench;
mod check;
mod config;
mod doctor;
mod each_rail;
mod live;
mod machine;
mod process;
mod qualify;
mod topo;
mod tune;
mod usage;
mod why;
