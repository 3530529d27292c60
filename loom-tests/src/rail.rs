//! A NIC that reaches only itself, and whose user memory is loom cells.
//!
//! Its rail shares nothing that loom can see, so only the engine's own synchronization orders what
//! it does to that memory.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use multirail_core::memory::{HeapPages, Memory, Pages};
use multirail_core::platform::Platform;
use multirail_core::rail::{
    Access, Address, Completion, Confirm, Directory, Domain, Failure, Limits, Local, Post, Rail,
    RailError, Region, Remote, Token,
};
use multirail_core::rdma::Engine;
use multirail_core::time::Instant;

use crate::Buffer;

const HEAP: HeapPages = HeapPages::new(64);
const STABLE: u8 = 0;
const FENCED: RailError = RailError::new("write", 1, "the RMA target is gone");

/// The platform, its one NIC, and that NIC's regions and address book.
#[derive(Clone, Debug, Default)]
pub struct Model {
    refusals: Arc<AtomicUsize>,
}

thread_local! {
    /// Loom runs all of a model's threads on one real thread.
    static NOW: Cell<Instant> = const { Cell::new(Instant(0)) };
}

impl Model {
    /// Makes a round of upkeep, a period after the last.
    pub fn upkeep(engine: &Engine<Self>) {
        NOW.set(NOW.get().plus(Duration::from_millis(1)));
        engine.upkeep().unwrap();
    }

    /// Has the rail refuse the next `count` writes or reads.
    pub fn refuse_transfers(&self, count: usize) {
        self.refusals.store(count, Ordering::Relaxed);
    }

    fn refuses(&self) -> bool {
        let left = self.refusals.load(Ordering::Relaxed);
        self.refuse_transfers(left.saturating_sub(1));
        left > 0
    }
}

// SAFETY: `HeapPages` keeps the contract.
unsafe impl Pages for Model {
    fn page_size(&self) -> usize {
        HEAP.page_size()
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        HEAP.map(len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller's contract.
        unsafe { HEAP.unmap(start, len) };
    }
}

impl Platform for Model {
    type Domain = Self;

    /// Moves only for upkeep, so that a wait which only a deadline would end shows as a hang.
    fn now(&self) -> Instant {
        NOW.get()
    }

    /// Loom needs every run to be the same.
    fn random(&self) -> u64 {
        1
    }

    fn pause(&self) {
        loom::thread::yield_now();
    }
}

// SAFETY: its regions hold nothing, so any serves any rail.
unsafe impl Domain for Model {
    type Region = Self;
    type Rail = ModelRail;

    unsafe fn register(&self, _: &Memory, _: Access) -> Result<Self, RailError> {
        Ok(self.clone())
    }

    fn open_rail(&self) -> Result<ModelRail, RailError> {
        Ok(ModelRail {
            nic: self.clone(),
            landing: STABLE + 1,
            receives: VecDeque::new(),
            steps: VecDeque::new(),
            closed: false,
        })
    }
}

impl Region for Model {
    fn remote(&self, address: usize) -> Remote {
        let address = address as u64;
        Remote { address, key: 0 }
    }
}

impl Directory for Model {
    type Peer = u8;

    fn resolve(&self, address: &Address) -> Result<u8, RailError> {
        Ok(address.as_bytes()[0])
    }
}

/// What a poll has yet to do. User memory is touched as late as a rail may.
#[derive(Debug)]
enum Step {
    Report(Completion),
    Write {
        endpoint: u8,
        source: usize,
        target: usize,
        landed: Completion,
        token: Token,
    },
    Read(usize, Token),
}

#[derive(Debug)]
pub struct ModelRail {
    nic: Model,
    landing: u8,
    receives: VecDeque<(usize, Token)>,
    steps: VecDeque<Step>,
    closed: bool,
}

impl ModelRail {
    fn check_open(&self) -> Result<(), RailError> {
        let closed = RailError::new("post", 2, "the rail is closed");
        if self.closed { Err(closed) } else { Ok(()) }
    }

    fn start(&mut self, step: Step) -> Result<Post, RailError> {
        self.check_open()?;
        self.steps.push_back(step);
        Ok(Post::Accepted)
    }
}

fn done(token: Token, len: usize) -> Completion {
    let len = len as u32;
    Completion::Done { token, len }
}

fn buffer_at<'a>(address: usize) -> &'a Buffer {
    // SAFETY: the models register only `Buffer`s, which outlive their engine.
    unsafe { &*ptr::with_exposed_provenance(address) }
}

// SAFETY: an operation touches memory only in its post, or in the poll that reports it. A write
// checks its endpoint as it lands, and `close` forgets every step.
unsafe impl Rail for ModelRail {
    type Region = Model;
    type Directory = Model;

    fn limits(&self) -> Limits {
        Limits {
            message_bytes: 8192,
            write_bytes: Buffer::LEN,
            transmits: 4,
            receives: 3,
            immediates: 8,
        }
    }

    fn directory(&self) -> Model {
        self.nic.clone()
    }

    fn address(&self) -> Address {
        Address::new(&[STABLE]).expect("one byte fits")
    }

    fn landing_address(&self) -> Address {
        Address::new(&[self.landing]).expect("one byte fits")
    }

    unsafe fn post_receive(
        &mut self,
        packet: Local<'_, Model>,
        token: Token,
    ) -> Result<Post, RailError> {
        self.check_open()?;
        self.receives.push_back((packet.address, token));
        Ok(Post::Accepted)
    }

    unsafe fn post_send(
        &mut self,
        _: &u8,
        packet: Local<'_, Model>,
        _: Confirm,
        token: Token,
    ) -> Result<Post, RailError> {
        self.check_open()?;
        let Some((address, receive)) = self.receives.pop_front() else {
            return Ok(Post::Refused);
        };
        let source = ptr::with_exposed_provenance::<u8>(packet.address);
        // SAFETY: both are packets that were lent to the rail, and all packets have one size.
        unsafe { source.copy_to(ptr::with_exposed_provenance_mut(address), packet.len) };
        self.steps
            .push_back(Step::Report(done(receive, packet.len)));
        self.start(Step::Report(done(token, 0)))
    }

    unsafe fn post_write(
        &mut self,
        &endpoint: &u8,
        source: Local<'_, Model>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        // A NIC may copy the source inline, even into a post that it then refuses.
        buffer_at(source.address).read();
        if self.nic.refuses() {
            return Ok(Post::Refused);
        }
        let (len, immediate) = (
            source.len as u32,
            immediate.expect("the models have credit"),
        );
        self.start(Step::Write {
            endpoint,
            source: source.address,
            target: target.address as usize,
            landed: Completion::Landed { immediate, len },
            token,
        })
    }

    unsafe fn post_read(
        &mut self,
        _: &u8,
        _: Local<'_, Model>,
        source: Remote,
        token: Token,
    ) -> Result<Post, RailError> {
        if self.nic.refuses() {
            return Ok(Post::Refused);
        }
        self.start(Step::Read(source.address as usize, token))
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        completions[0] = match self.steps.pop_front() {
            None => return Ok(0),
            Some(Step::Report(completion)) => completion,
            Some(Step::Write {
                endpoint,
                source,
                target,
                landed,
                token,
            }) => {
                let value = buffer_at(source).read();
                if endpoint != self.landing {
                    return Err(Failure::Operation(token, FENCED));
                }
                buffer_at(target).write(value);
                self.steps.push_front(Step::Report(done(token, 0)));
                landed
            }
            Some(Step::Read(source, token)) => {
                buffer_at(source).read();
                done(token, 0)
            }
        };
        Ok(1)
    }

    fn fence(&mut self) -> Result<(), RailError> {
        self.landing += 1;
        Ok(())
    }

    fn close(&mut self) {
        self.closed = true;
        self.steps.clear();
    }
}
