//! Fails each allocation and each hook in turn, in the structures and in connection set-up. Every
//! failure must give an error, leak nothing and leave a retry possible.
#![allow(unsafe_code)]

extern crate alloc;

#[path = "../examples/own_rail/host.rs"]
mod host;
#[path = "../examples/own_rail/loopback.rs"]
mod loopback;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::NonNull;

use multirail_core::freelist::{Config, FreeList, GrowError, Hooks};
use multirail_core::memory::{HeapPages, Memory, MemoryKind};
use multirail_core::mr_cache::{AcquireError, MrCache};
use multirail_core::msgbuff::{MsgBuff, NewError, Seq};
use multirail_core::rdma::{ConnectOptions, Device, Engine, Error, Options, Receiver, Sender};

use self::host::Host;
use self::loopback::Nic;

const PAGE: usize = 4096;

thread_local! {
    /// How many more steps succeed before one fails.
    static STEPS_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
    /// Whether every step after that one fails too.
    static KEEPS_FAILING: Cell<bool> = const { Cell::new(false) };
    /// Heap blocks, registrations and unfinished items that this thread holds.
    static LIVE: Cell<isize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Injected;

/// Counts one more live resource, unless this is the step to fail.
fn obtain() -> Result<(), Injected> {
    if STEPS_LEFT.replace(STEPS_LEFT.get().and_then(|steps| steps.checked_sub(1))) == Some(0) {
        STEPS_LEFT.set(KEEPS_FAILING.get().then_some(0));
        return Err(Injected);
    }
    LIVE.set(LIVE.get() + 1);
    Ok(())
}

fn release() {
    LIVE.set(LIVE.get() - 1);
}

/// The heap, and the freelist's hooks.
struct Flaky;

#[global_allocator]
static HEAP: Flaky = Flaky;

// SAFETY: it forwards to the system's allocator, or reports failure.
unsafe impl GlobalAlloc for Flaky {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        obtain().map_or(std::ptr::null_mut(), |()| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        release();
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) };
    }
}

struct Registration;

fn register() -> Result<Registration, Injected> {
    obtain().map(|()| Registration)
}

impl Drop for Registration {
    fn drop(&mut self) {
        release();
    }
}

impl Hooks for Flaky {
    type Item = ();
    type Registration = Registration;
    type Error = Injected;

    fn register(&self, _: NonNull<[u8]>) -> Result<Registration, Injected> {
        register()
    }

    fn init(&self) -> Result<(), Injected> {
        obtain()
    }

    fn fini(&self, (): &mut ()) {
        release();
    }
}

/// Retries `attempt`, failing its first step, then its second and so on, until it has no more.
/// Checks that it fails with `errors`, in that order.
fn fail_each_step<T, E: PartialEq + std::fmt::Debug>(
    errors: &[E],
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    for (step, error) in errors.iter().enumerate() {
        let before = LIVE.get();
        STEPS_LEFT.set(Some(step));
        let outcome = attempt();
        assert_eq!(STEPS_LEFT.take(), None, "there is no step {step}");
        assert_eq!(outcome.err().as_ref(), Some(error), "step {step}");
        assert_eq!(LIVE.get(), before, "step {step} leaked");
    }
    STEPS_LEFT.set(Some(errors.len()));
    let outcome = attempt();
    assert_eq!(
        STEPS_LEFT.take(),
        Some(0),
        "there are more steps than errors"
    );
    outcome.unwrap()
}

#[test]
fn freelist_growth() {
    let (memory, hook) = (GrowError::OutOfMemory, GrowError::Hook(Injected));
    // Nodes, pages, registration, header, two items, and at times a row of the directory.
    let errors = [memory, memory, hook, memory, hook, hook, memory];
    let before = LIVE.get();
    let config = Config::new(PAGE / 2, 2).capped(6);
    let list = FreeList::new(config, Flaky, HeapPages::new(PAGE)).unwrap();
    for (capacity, steps) in [(0, 7), (2, 7), (4, 6)] {
        let added = fail_each_step(&errors[..steps], || {
            assert_eq!(list.capacity(), capacity);
            list.grow()
        });
        assert_eq!(added, 2);
    }
    let entries = [(); 6].map(|()| list.take().unwrap());
    assert!(list.take().is_none());
    entries.into_iter().for_each(|entry| list.put(entry));
    drop(list);
    assert_eq!(LIVE.get(), before);
}

#[test]
fn cache_insertion() {
    let (hook, memory) = (AcquireError::Register(Injected), AcquireError::OutOfMemory);
    // Registration, region, and a node for each shard.
    let errors = [hook, memory, memory, memory];
    let cache = MrCache::new(PAGE);
    let before = LIVE.get();
    for (start, len, steps) in [(PAGE, PAGE, 3), (3 * PAGE, 2 * PAGE, 4)] {
        let range = Memory::new(start, len, MemoryKind::Host);
        let acquire = || cache.acquire(&range, |_| register());
        let creator = fail_each_step(&errors[..steps], acquire);
        let hit = fail_each_step(&[], acquire);
        drop((creator, hit));
        assert_eq!(LIVE.get(), before);
    }
}

#[test]
fn insertion_in_a_cache_that_keeps_idle_registrations() {
    let (hook, memory) = (AcquireError::Register(Injected), AcquireError::OutOfMemory);
    let cache = MrCache::keeping_idle(PAGE, 1);
    let (before, range) = (LIVE.get(), Memory::new(PAGE, PAGE, MemoryKind::Host));
    let acquire = || cache.acquire(&range, |_| register());
    drop(fail_each_step(&[hook, memory, memory], acquire));
    drop(fail_each_step(&[], acquire));
    cache.invalidate(&range);
    assert_eq!(LIVE.get(), before);
}

#[test]
fn msgbuff_creation() {
    let make = || MsgBuff::<u64, u8>::try_new(64, Seq(0));
    assert_eq!(fail_each_step(&[NewError::OutOfMemory], make).window(), 64);
}

/// Far more rounds of upkeep than a handshake or a close takes over a rail that never delays.
const ROUNDS: usize = 32;

/// Enough rounds for an engine to forget a peer, as each sweeps only a little of its tables.
const ROUNDS_TO_FORGET: usize = 2048;

fn connect_to_self(engine: &Engine<Host>) -> Result<(Sender<Host>, Receiver<Host>), Error> {
    let mut listener = engine.listen()?;
    let mut options = ConnectOptions::default();
    options.is_tentative = true;
    let mut connecting = engine.connect_with(&listener.handle(), options)?;
    let (mut sender, mut receiver) = (None, None);
    for _ in 0..ROUNDS {
        engine.upkeep()?;
        // Poll the sender first. If it has failed, `accept` would report only that it aborted.
        if sender.is_none() {
            sender = connecting.poll()?;
        }
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
    }
    Ok(sender.zip(receiver).unwrap_or_else(|| {
        // A panic needs the heap.
        STEPS_LEFT.set(None);
        panic!("the handshake neither ended nor failed")
    }))
}

/// The rail allocates nothing, so each step is the protocol's own. A new engine for each attempt
/// brings in the steps that only a first connection takes.
#[test]
fn connection_set_up() {
    let device = Device::new(Host::new(), vec![Nic, Nic], Options::default()).unwrap();
    let (mut out_of_memory, mut refused) = (0, 0);
    let live_after_closing = |engine: &Engine<Host>| {
        (0..ROUNDS_TO_FORGET).for_each(|_| _ = engine.upkeep().unwrap());
        LIVE.get()
    };
    let without_engine = LIVE.get();
    let without_failure = {
        let engine = device.open_engine().unwrap();
        connect_to_self(&engine).unwrap();
        live_after_closing(&engine)
    };
    for step in 0.. {
        assert_eq!(LIVE.get(), without_engine, "the step before {step} leaked");
        let engine = device.open_engine().unwrap();
        STEPS_LEFT.set(Some(step));
        let outcome = connect_to_self(&engine).map(drop);
        if STEPS_LEFT.take().is_some() {
            assert_eq!(outcome, Ok(()));
            break;
        }
        match outcome {
            Err(Error::OutOfMemory) => out_of_memory += 1,
            Err(Error::Refused) => refused += 1,
            _ => panic!("step {step} gave {outcome:?}"),
        }
        connect_to_self(&engine).unwrap();
        assert_eq!(
            live_after_closing(&engine),
            without_failure,
            "step {step} leaked"
        );
    }
    assert!(out_of_memory > 0 && refused > 0);
}

#[test]
fn a_heap_that_stays_exhausted_ends_a_handshake_with_an_error() {
    let device = Device::new(Host::new(), vec![Nic, Nic], Options::default()).unwrap();
    let without_engine = LIVE.get();
    KEEPS_FAILING.set(true);
    let steps = (0..).take_while(|&step| {
        assert_eq!(LIVE.get(), without_engine, "the step before {step} leaked");
        let engine = device.open_engine().unwrap();
        STEPS_LEFT.set(Some(step));
        let outcome = connect_to_self(&engine).map(drop);
        STEPS_LEFT.set(None);
        connect_to_self(&engine).unwrap();
        outcome
            .inspect_err(|error| assert_eq!(*error, Error::OutOfMemory, "step {step}"))
            .is_err()
    });
    assert!(steps.count() > 10);
}
