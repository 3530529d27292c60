//! The RDMA protocol over an embedder's own rail, with no libfabric.
//!
//! - This file supplies pages, time and entropy: a [`Platform`].
//! - `loopback.rs` supplies the NIC: a `Domain`, its `Region`s, and a `Rail` with its `Directory`.
//! - `transfer.rs` uses the protocol, and would work on any platform.
//!
//! Run it with `cargo run -p multirail-core --example own_rail`.
#![allow(unsafe_code)]

extern crate alloc;

mod loopback;
mod transfer;

use std::alloc::{GlobalAlloc, Layout, System};
use std::hash::{BuildHasher, RandomState};
use std::ptr::NonNull;

use multirail_core::memory::Pages;
use multirail_core::platform::Platform;
use multirail_core::rdma::{Device, Error, Options};
use multirail_core::time::Instant;

use self::loopback::Nic;

const PAGE_BYTES: usize = 4096;

#[derive(Clone)]
struct Host {
    started: std::time::Instant,
}

// SAFETY: the system's allocator gives zeroed memory, aligned as asked, to us alone.
unsafe impl Pages for Host {
    fn page_size(&self) -> usize {
        PAGE_BYTES
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(len.max(PAGE_BYTES), PAGE_BYTES).ok()?;
        // SAFETY: the layout is not empty.
        NonNull::new(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        let layout = Layout::from_size_align(len.max(PAGE_BYTES), PAGE_BYTES);
        // SAFETY: `map` allocated `start` with this layout.
        unsafe { System.dealloc(start.as_ptr(), layout.expect("`map` accepted it")) };
    }
}

impl Platform for Host {
    type Domain = Nic;

    fn now(&self) -> Instant {
        Instant(self.started.elapsed().as_nanos() as u64)
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    fn pause(&self) {
        std::thread::yield_now();
    }
}

fn main() -> Result<(), Error> {
    let started = std::time::Instant::now();
    let device = Device::new(Host { started }, vec![Nic, Nic], Options::default())?;
    let engine = device.open_engine()?;
    let bytes = transfer::send_to_self(&engine)?;
    println!("{bytes} bytes arrived intact over {} rails", engine.rails());
    Ok(())
}
