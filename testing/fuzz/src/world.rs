//! Engines and their memory on a simulated network, stepped by one thread.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, slice, thread};

use memmap2::{MmapMut, MmapRaw};
use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::Address;
use multirail_core::rdma::{self, ConnectOptions, Device, ExportOptions, Options, Protocol};
use multirail_core::sim::{Conditions, Fate, Kind, Network, Usage};

pub(crate) type Engine = rdma::Engine<Network>;
pub(crate) type Sender = rdma::Sender<Network>;
pub(crate) type Receiver = rdma::Receiver<Network>;

/// Where every message has the id of the connection that it is for, after its kind.
pub(crate) const ID: Range<usize> = 1..9;

const STEP: Duration = Duration::from_micros(50);
const STEPS_PER_UPKEEP: u32 = 4;
/// A minute, which is longer than any deadline.
const STEPS_MAX: u32 = 1_200_000;

#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) to: Address,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct World {
    pub(crate) network: Network,
    protocol: Protocol,
    engines: RefCell<Vec<Engine>>,
    sent: Arc<Mutex<Vec<Message>>>,
    is_slow: Arc<AtomicBool>,
    steps: Cell<u32>,
}

impl World {
    /// Runs `scenario`, and checks that it has left nothing behind.
    pub(crate) fn run<T>(seed: u8, tagged: bool, scenario: impl FnOnce(&Self) -> T) -> T {
        let network = Network::new(seed.into(), Conditions::hostile());
        let sent = Arc::<Mutex<Vec<_>>>::default();
        let is_slow = Arc::<AtomicBool>::default();
        let (record, delays) = (Arc::clone(&sent), Arc::clone(&is_slow));
        network.script(move |posting| {
            if posting.kind != Kind::Send {
                return Fate::Deliver;
            }
            let (to, bytes) = (posting.to, posting.message.to_vec());
            record.lock().unwrap().push(Message { to, bytes });
            match delays.load(Ordering::Relaxed) {
                true => Fate::Delay(3 * STEP),
                false => Fate::Deliver,
            }
        });
        let world = Self {
            network: network.clone(),
            protocol: [Protocol::Rdma, Protocol::SendRecv][usize::from(tagged)],
            engines: RefCell::default(),
            sent,
            is_slow,
            steps: Cell::new(0),
        };
        let result = scenario(&world);
        drop(world);
        assert_eq!(network.usage(), Usage::default());
        result
    }

    /// Opens an engine. Under SENDRECV it has one rail, whatever `rails` is.
    pub(crate) fn engine(&self, rails: usize) -> Engine {
        let mut options = Options::default();
        (options.protocol, options.stripe_bytes_min) = (self.protocol, 16 << 10);
        let nics = self.network.nics(match self.protocol {
            Protocol::Rdma => rails,
            _ => 1,
        });
        let device = Device::new(self.network.clone(), nics, options).unwrap();
        let engine = device.open_engine().unwrap();
        self.engines.borrow_mut().push(engine.clone());
        engine
    }

    pub(crate) fn connect(&self, from: &Engine, to: &Engine) -> (Sender, Receiver) {
        let mut listener = to.listen().unwrap();
        let mut connecting = from.connect_with(&listener.handle(), tentative()).unwrap();
        let mut receiver = None;
        let sender = self.until(|| {
            if receiver.is_none() {
                receiver = listener.accept().unwrap();
            }
            connecting.poll().unwrap()
        });
        (
            sender,
            self.until(|| receiver.take().or_else(|| listener.accept().unwrap())),
        )
    }

    /// The messages that engines have sent since the last call.
    pub(crate) fn take_sent(&self) -> Vec<Message> {
        mem::take(&mut self.sent.lock().unwrap())
    }

    /// Lets a forgery overtake its original, where it would otherwise be dropped as a repeat.
    pub(crate) fn slow_messages_down(&self) {
        self.is_slow.store(true, Ordering::Relaxed);
    }

    pub(crate) fn step(&self) {
        self.network.advance(STEP);
        self.steps.set(self.steps.get() + 1);
        if self.steps.get().is_multiple_of(STEPS_PER_UPKEEP) {
            for engine in &*self.engines.borrow() {
                engine.upkeep().unwrap();
            }
        }
    }

    /// Steps until `attempt` gives something.
    #[track_caller]
    pub(crate) fn until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let result = (0..STEPS_MAX).find_map(|_| {
            self.step();
            attempt()
        });
        result.expect("stalled")
    }
}

/// Registered pages of their own, with a margin at each end that nothing may write.
pub(crate) struct GuardedBuffer {
    /// Declared first, so that it ends before the pages do.
    registration: rdma::Registration<Network>,
    pages: MmapRaw,
    /// False where the writer may have been sent forged bounds.
    pub(crate) checks_margins: bool,
}

impl GuardedBuffer {
    const MARGIN: usize = 200;

    pub(crate) fn new(engine: &Engine, len: usize) -> Self {
        let pages = MmapRaw::from(MmapMut::map_anon(len + 2 * Self::MARGIN).unwrap());
        let start = pages.as_mut_ptr().expose_provenance();
        let memory = Memory::new(start, pages.len(), MemoryKind::Host);
        Self {
            // SAFETY: the pages outlive it, and the network touches them only in this thread's calls.
            registration: unsafe { engine.register(memory) }.unwrap(),
            pages,
            checks_margins: true,
        }
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        let start = self.pages.as_ptr().addr() as u64;
        start..start + self.pages.len() as u64
    }

    /// The last `len` bytes, so that an overrun meets the margin.
    pub(crate) fn slice(&self, len: usize) -> rdma::Slice<'_, Network> {
        let start = self.addresses().end as usize - Self::MARGIN - len;
        self.registration.slice(start, len).unwrap()
    }

    /// A region of what is between the margins, which must be dropped first.
    pub(crate) fn export(&self) -> rdma::Region<Network> {
        let start = self.addresses().start as usize + Self::MARGIN;
        let memory = Memory::new(start, self.pages.len() - 2 * Self::MARGIN, MemoryKind::Host);
        // SAFETY: as in `new`.
        let registration = unsafe { self.registration.engine().register(memory) }.unwrap();
        registration.export(ExportOptions::default()).unwrap()
    }

    /// What is between the margins, which it checks.
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the pages are ours, and nobody calls the network while holding the result.
        let all = unsafe { slice::from_raw_parts_mut(self.pages.as_mut_ptr(), self.pages.len()) };
        let (before, rest) = all.split_first_chunk_mut().unwrap();
        let (bytes, after) = rest.split_last_chunk_mut().unwrap();
        let is_clean = [*before, *after] == [[0; Self::MARGIN]; 2];
        assert!(
            is_clean || !self.checks_margins,
            "bytes landed outside their buffer"
        );
        bytes
    }
}

impl Drop for GuardedBuffer {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.bytes();
        }
    }
}

/// The options with which the plugin connects.
pub(crate) fn tentative() -> ConnectOptions {
    let mut options = ConnectOptions::default();
    options.is_tentative = true;
    options
}
