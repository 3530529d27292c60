//! A whole engine on a provider like cxi: regions bound to one endpoint, offsets, and our own keys.

use std::ptr::NonNull;

use libfabric_sys::bindgen as sys;
use multirail_core::memory::{HeapPages, Memory, MemoryKind, Pages};
use multirail_core::platform::Platform;
use multirail_core::rdma::{Device, Error, Options, Protocol};
use multirail_core::time::Instant;

use super::{disguise, take_calls};
use crate::Domain;
use crate::harness::{loopback_for, pattern};

const PAGES: HeapPages = HeapPages::new(64 << 10);
const LEN: usize = 300_000;

#[derive(Clone)]
struct Host(std::time::Instant);

// SAFETY: `HeapPages` keeps the contract.
unsafe impl Pages for Host {
    fn page_size(&self) -> usize {
        PAGES.page_size()
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        PAGES.map(len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { PAGES.unmap(start, len) };
    }
}

impl Platform for Host {
    type Domain = Domain;

    fn now(&self) -> Instant {
        Instant(0).plus(self.0.elapsed())
    }

    fn random(&self) -> u64 {
        self.now().0
    }

    fn pause(&self) {}
}

fn carry_data_and_abort(protocol: Protocol) {
    let modes = (0, 0, sys::FI_MR_ENDPOINT);
    let domain = disguise::open_over(&loopback_for(protocol), modes, 1024, |_| {});
    let mut options = Options::default();
    (options.protocol, options.flush_by_read) = (protocol, false);
    let device = Device::new(Host(std::time::Instant::now()), vec![domain], options).unwrap();
    let engine = device.open_engine().unwrap();
    let wait = |attempt: &mut dyn FnMut() -> bool| {
        assert!((0..5_000_000).any(|_| engine.upkeep().is_ok() && attempt()));
    };

    let mut listener = engine.listen().unwrap();
    let mut connecting = engine.connect(&listener.handle()).unwrap();
    let (mut sender, mut receiver) = (None, None);
    wait(&mut || {
        receiver = receiver.take().or(listener.accept().unwrap());
        sender = connecting.poll().unwrap();
        sender.is_some()
    });
    let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());

    let mut bytes = [pattern(1, LEN), vec![0; LEN]].concat();
    let start = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: `bytes` outlives the registration, and is not touched until that is dropped.
    let memory = unsafe { engine.register(Memory::new(start, 2 * LEN, MemoryKind::Host)) }.unwrap();
    let [from, into] = [start, start + LEN].map(|start| memory.slice(start, LEN).unwrap());
    let [met, unmet] = [(); 2].map(|()| receiver.receive(&[(into, 0)]).unwrap().unwrap());
    let mut send = None;
    wait(&mut || {
        send = send.or_else(|| sender.send(from, 0).unwrap());
        receiver.test(met).unwrap().is_some()
    });

    take_calls();
    drop(memory);
    assert_eq!(receiver.test(unmet), Err(Error::Aborted));
    assert_eq!(
        take_calls().last(),
        Some(&"close endpoint"),
        "nothing else stops a late write"
    );
    assert!(bytes[..LEN] == bytes[LEN..]);
}

#[test]
fn rdma_works_with_endpoint_regions() {
    carry_data_and_abort(Protocol::Rdma);
}

#[test]
fn sendrecv_works_with_endpoint_regions() {
    carry_data_and_abort(Protocol::SendRecv);
}
