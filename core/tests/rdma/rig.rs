//! Engines on a simulated network, stepped by one thread.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::platform::Platform;
use multirail_core::rdma::{
    self, ConnectOptions, Device, Error, HostName, Options, Protocol, RequestId,
};
use multirail_core::sim::{Conditions, Fate, Kind, Network, Nic, NicId, Outage, Posting};

pub(crate) type Engine = rdma::Engine<Network>;
pub(crate) type Sender = rdma::Sender<Network>;
pub(crate) type Receiver = rdma::Receiver<Network>;
pub(crate) type Registration = rdma::Registration<Network>;
pub(crate) type Slice<'a> = rdma::Slice<'a, Network>;

/// The first byte of some kinds of message.
pub(crate) const CONNECT: u8 = 1;
pub(crate) const ROUTING: u8 = 2;
pub(crate) const ADVERT: u8 = 3;
pub(crate) const EAGER: u8 = 4;
pub(crate) const LANDED: u8 = 5;
pub(crate) const CLOSE: u8 = 7;
pub(crate) const CREDIT: u8 = 9;
pub(crate) const ADVERT_RUN: u8 = 13;
pub(crate) const BUNDLE: u8 = 14;
pub(crate) const READY: u8 = 15;
pub(crate) const WINDOW: u8 = 20;
pub(crate) const NOTICE: u8 = 22;

const STEP: Duration = Duration::from_micros(2);
const STEPS_PER_UPKEEP: u32 = 100;

/// After this many steps with no result, `until` assumes a wait for a timer, and takes longer
/// steps.
const STEPS_BEFORE_STRIDING: u32 = 2000;
const STRIDE: Duration = Duration::from_millis(2);

/// How long `until` waits, in simulated time, before it reports a stall.
const STALL_TIMEOUT: Duration = Duration::from_secs(100);

pub(crate) struct Host {
    pub(crate) engine: Engine,
    pub(crate) nics: Vec<NicId>,
}

pub(crate) struct Rig {
    pub(crate) network: Network,
    pub(crate) engines: RefCell<Vec<Engine>>,
    pub(crate) offloaded: bool,
    pub(crate) steps_before_striding: u32,
    steps: Cell<u32>,
}

impl Rig {
    pub(crate) fn new(seed: u64, conditions: Conditions) -> Self {
        Self {
            network: Network::new(seed, conditions),
            engines: RefCell::default(),
            offloaded: conditions.offloaded,
            steps_before_striding: STEPS_BEFORE_STRIDING,
            steps: Cell::new(0),
        }
    }

    pub(crate) fn calm() -> Self {
        Self::new(0, Conditions::calm())
    }

    pub(crate) fn hostile(seed: u64) -> Self {
        Self::new(seed, Conditions::hostile())
    }

    pub(crate) fn engine(&self, rails: usize) -> Engine {
        self.engine_with(rails, Options::default())
    }

    /// An engine of one rail that speaks SENDRECV.
    pub(crate) fn tagged_engine(&self) -> Engine {
        let mut options = Options::default();
        options.protocol = Protocol::SendRecv;
        self.engine_with(1, options)
    }

    pub(crate) fn engine_with(&self, rails: usize, options: Options) -> Engine {
        self.host("", rails, options).engine
    }

    pub(crate) fn host(&self, name: &str, rails: usize, mut options: Options) -> Host {
        options.host = HostName::new(name);
        let nics = self.network.nics(rails);
        let ids = nics.iter().map(Nic::id).collect();
        let device = Device::new(self.network.clone(), nics, options).unwrap();
        let engine = device.open_engine().unwrap();
        self.engines.borrow_mut().push(engine.clone());
        Host { engine, nics: ids }
    }

    /// A connection between two new engines of four rails, which do not fail over.
    pub(crate) fn pair_without_failover(&self) -> (Sender, Receiver) {
        let mut options = Options::default();
        options.failover = false;
        self.connect(&self.engine_with(4, options), &self.engine_with(4, options))
    }

    /// Kills `rail` between two hosts, both ways.
    pub(crate) fn cut(&self, [one, other]: [&Host; 2], rail: usize, outage: Outage) {
        self.network.cut(one.nics[rail], other.nics[rail], outage);
        self.network.cut(other.nics[rail], one.nics[rail], outage);
    }

    pub(crate) fn mend(&self, [one, other]: [&Host; 2], rail: usize) {
        self.network.mend(one.nics[rail], other.nics[rail]);
        self.network.mend(other.nics[rail], one.nics[rail]);
    }

    /// Stops the upkeep of the `index`-th engine, as if its process were paused, until the result is dropped.
    pub(crate) fn pause(&self, index: usize) -> impl Drop {
        struct Paused<'a>(&'a Rig, usize, Engine);
        impl Drop for Paused<'_> {
            fn drop(&mut self) {
                self.0.engines.borrow_mut().insert(self.1, self.2.clone());
            }
        }
        Paused(self, index, self.engines.borrow_mut().remove(index))
    }

    /// A connection between two new engines of four rails.
    pub(crate) fn pair(&self) -> (Sender, Receiver) {
        self.connect(&self.engine(4), &self.engine(4))
    }

    pub(crate) fn connect(&self, from: &Engine, to: &Engine) -> (Sender, Receiver) {
        self.connect_with(from, to, ConnectOptions::default())
    }

    pub(crate) fn connect_with(
        &self,
        from: &Engine,
        to: &Engine,
        options: ConnectOptions,
    ) -> (Sender, Receiver) {
        let mut listener = to.listen().unwrap();
        let mut connecting = from.connect_with(&listener.handle(), options).unwrap();
        let (mut sender, mut receiver) = (None, None);
        self.until(|| {
            if sender.is_none() {
                sender = connecting.poll().unwrap();
            }
            if receiver.is_none() {
                receiver = listener.accept().unwrap();
            }
            (sender.is_some() && receiver.is_some()).then_some(())
        });
        (sender.unwrap(), receiver.unwrap())
    }

    pub(crate) fn step(&self) {
        self.steps.set(self.steps.get() + 1);
        if self.steps.get().is_multiple_of(STEPS_PER_UPKEEP) {
            self.stride(STEP);
        } else {
            self.network.advance(STEP);
        }
    }

    /// Steps until `attempt` gives something.
    #[track_caller]
    pub(crate) fn until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = self.network.now();
        for steps in 0.. {
            if let Some(result) = attempt() {
                return result;
            }
            if steps < self.steps_before_striding {
                self.step();
            } else if self.network.now().since(start) < STALL_TIMEOUT {
                self.stride(STRIDE);
            } else {
                break;
            }
        }
        panic!("stalled");
    }

    /// Lets `time` pass at once, and gives each engine its upkeep.
    pub(crate) fn stride(&self, time: Duration) {
        self.network.advance(time);
        for engine in &*self.engines.borrow() {
            engine.upkeep().unwrap();
        }
    }

    /// Runs `wait`, which blocks, while the engines that are not paused have their upkeep.
    pub(crate) fn with_upkeep<T>(&self, wait: impl FnOnce() -> T) -> T {
        let engines = self.engines.borrow().clone();
        let upkeep = move || engines.iter().for_each(|it| _ = it.upkeep().unwrap());
        self.network.meanwhile(upkeep, wait)
    }

    /// Lets `time` pass with nothing but upkeep.
    pub(crate) fn idle(&self, time: Duration) {
        (0..time.as_millis().div_ceil(10)).for_each(|_| self.stride(Duration::from_millis(10)));
    }

    /// As [`until`](Self::until), for a call that says "not yet" with `Ok(None)`.
    #[track_caller]
    pub(crate) fn wait<T>(
        &self,
        mut call: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.until(|| call().transpose())
    }

    /// Lets everything that can happen without a call do so.
    pub(crate) fn settle(&self) {
        (0..20 * STEPS_PER_UPKEEP).for_each(|_| self.step());
    }

    #[track_caller]
    pub(crate) fn send(&self, sender: &mut Sender, data: Slice<'_>, tag: i32) -> RequestId {
        self.wait(|| sender.send(data, tag)).unwrap()
    }

    #[track_caller]
    pub(crate) fn receive(&self, receiver: &mut Receiver, group: &[(Slice<'_>, i32)]) -> RequestId {
        self.wait(|| receiver.receive(group)).unwrap()
    }

    #[track_caller]
    pub(crate) fn sent(&self, sender: &mut Sender, request: RequestId) -> Result<usize, Error> {
        self.wait(|| sender.test(request))
    }

    #[track_caller]
    pub(crate) fn received(
        &self,
        receiver: &mut Receiver,
        request: RequestId,
    ) -> Result<Vec<u32>, Error> {
        self.wait(|| receiver.test(request))
            .map(|sizes| sizes.to_vec())
    }

    /// Moves one message of `len` bytes and checks it.
    #[track_caller]
    pub(crate) fn transfer(&self, sender: &mut Sender, receiver: &mut Receiver, len: usize) {
        let (from, into) = (
            Arena::patterned(sender.engine(), len + 1),
            Arena::new(receiver.engine(), len + 1),
        );
        let receive = self.receive(receiver, &[(into.slice(0, len), 0)]);
        let send = self.send(sender, from.slice(0, len), 0);
        assert_eq!(self.received(receiver, receive), Ok(vec![len as u32]));
        assert_eq!(self.sent(sender, send), Ok(len));
        assert!(into.read(0..len) == from.read(0..len));
    }

    /// Records every transmit from now on, and lets `decide` choose what happens to it.
    pub(crate) fn watch(
        &self,
        mut decide: impl FnMut(&Posting<'_>) -> Fate + Send + 'static,
    ) -> Watch {
        let seen = Watch::default();
        let log = Arc::clone(&seen.0);
        self.network.script(move |posting| {
            let Posting {
                kind,
                nic,
                to,
                remote_address,
                is_confirmed,
                len,
                message,
                ..
            } = *posting;
            log.lock().unwrap().push(Seen {
                kind,
                nic,
                to,
                remote_address,
                is_confirmed,
                len,
                message: message.to_vec(),
            });
            decide(posting)
        });
        seen
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) kind: Kind,
    pub(crate) nic: usize,
    pub(crate) to: multirail_core::rail::Address,
    pub(crate) remote_address: u64,
    is_confirmed: bool,
    pub(crate) len: usize,
    pub(crate) message: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Watch(Arc<Mutex<Vec<Seen>>>);

impl Watch {
    /// How many transmits had their delivery confirmed.
    pub(crate) fn confirmed(&self) -> usize {
        let seen = self.0.lock().unwrap();
        seen.iter().filter(|it| it.is_confirmed).count()
    }

    pub(crate) fn of(&self, kind: Kind) -> Vec<Seen> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(|seen| seen.kind == kind)
            .cloned()
            .collect()
    }
}

/// A script that gives the writes with these ordinals `fate`.
pub(crate) fn nth_writes(
    ordinals: Range<usize>,
    fate: Fate,
) -> impl FnMut(&Posting<'_>) -> Fate + Send + 'static {
    let mut writes = 0;
    move |posting| {
        writes += usize::from(posting.kind == Kind::Write);
        if posting.kind == Kind::Write && ordinals.contains(&(writes - 1)) {
            fate
        } else {
            Fate::Deliver
        }
    }
}

/// `len` bytes that differ with `salt` and with their position.
pub(crate) fn pattern(salt: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(salt).fill(&mut bytes);
    bytes
}

/// Registered memory. The simulated network touches it only inside calls from this one thread.
pub(crate) struct Arena {
    registration: Option<Registration>,
    bytes: NonNull<[u8]>,
    kind: MemoryKind,
}

impl Arena {
    pub(crate) fn new(engine: &Engine, len: usize) -> Self {
        Self::of_kind(engine, len, MemoryKind::Host)
    }

    /// The simulated NICs treat every `kind` as host memory, but the protocol must not.
    pub(crate) fn of_kind(engine: &Engine, len: usize, kind: MemoryKind) -> Self {
        let bytes = NonNull::from(Box::leak(vec![0; len].into_boxed_slice()));
        let mut arena = Self {
            registration: None,
            bytes,
            kind,
        };
        arena.registration = Some(arena.register(engine, 0..len).unwrap());
        arena
    }

    pub(crate) fn patterned(engine: &Engine, len: usize) -> Self {
        let arena = Self::new(engine, len);
        arena.write(0, &pattern(len as u64, len));
        arena
    }

    /// Another registration, which must be dropped before the arena.
    pub(crate) fn register(
        &self,
        engine: &Engine,
        range: Range<usize>,
    ) -> Result<Registration, Error> {
        assert!(range.end <= self.bytes.len());
        // SAFETY: the range is in the arena, which outlives the registration.
        unsafe {
            engine.register(Memory::new(
                self.address(range.start),
                range.len(),
                self.kind,
            ))
        }
    }

    pub(crate) fn deregister(&mut self) {
        self.registration = None;
    }

    pub(crate) fn clear(&mut self) {
        self.registration.as_mut().unwrap().clear();
    }

    /// Has its registration cover `range` instead.
    pub(crate) fn reuse(&mut self, range: Range<usize>) -> Result<(), Error> {
        assert!(range.end <= self.bytes.len());
        let memory = Memory::new(self.address(range.start), range.len(), self.kind);
        // SAFETY: the range is in the arena, which outlives the registration.
        unsafe { self.registration.as_mut().unwrap().reuse(memory) }
    }

    pub(crate) fn registration(&self) -> &Registration {
        self.registration.as_ref().unwrap()
    }

    pub(crate) fn address(&self, offset: usize) -> usize {
        self.bytes.cast::<u8>().as_ptr().expose_provenance() + offset
    }

    pub(crate) fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        self.registration()
            .slice(self.address(offset), len)
            .unwrap()
    }

    pub(crate) fn all(&self) -> Slice<'_> {
        self.slice(0, self.bytes.len())
    }

    pub(crate) fn read(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: nothing else runs during the call.
        unsafe { self.bytes.as_ref()[range].to_vec() }
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: nothing else runs during the call.
        unsafe { (&mut *self.bytes.as_ptr())[offset..][..bytes.len()].copy_from_slice(bytes) };
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // An abort would run the network again, and could hide the first failure.
            return std::mem::forget(self.registration.take());
        }
        self.deregister();
        // SAFETY: it came from a box, and nothing is registered in it any more.
        drop(unsafe { Box::from_raw(self.bytes.as_ptr()) });
    }
}
