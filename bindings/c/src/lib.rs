//! [`multirail::transfer`] for C and C++. `include/multirail.h` documents each function.
//!
//! # Access rules
//!
//! 1. A handle is a `Box`, which the caller has from us and frees once, after all other calls on it. So it is
//!    taken as a reference that may be null. Only a batch is changed through its handle, by one thread at a time.
//! 2. Any other pointer is null, or leads to what the header says for the length of the call.
//! 3. Every function runs under [`status::guard`], so no panic unwinds into C.
//!
//! # Evidence
//!
//! `tests/header.rs` holds the header to these sources, and `scripts/check-c` runs `tests/api.c`.
#![allow(unsafe_code)]

mod agent;
mod batch;
mod peer;
mod pointers;
mod region;
mod runtime;
mod status;
mod wakeup;
