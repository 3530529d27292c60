//! A network in memory, with a virtual clock, that behaves as badly as a rail is allowed to.
//!
//! From one seed it delays and reorders everything, reads sources late, lands writes in parts and
//! twice, refuses posts, and loses unread immediates at a fence. It panics when its user breaks a
//! rule: a queue overrun, a token in use, or memory deregistered under an operation.
//!
//! ```
//! use multirail_core::rdma::{Device, Options};
//! use multirail_core::sim::{Conditions, Network};
//!
//! let network = Network::new(7, Conditions::hostile());
//! let engine = Device::new(network.clone(), network.nics(4), Options::default())?.open_engine()?;
//! let mut listener = engine.listen()?;
//! let mut connecting = engine.connect(&listener.handle())?;
//! let (mut sender, mut receiver) = (None, None);
//! while sender.is_none() || receiver.is_none() {
//!     if sender.is_none() {
//!         sender = connecting.poll()?;
//!     }
//!     receiver = receiver.or(listener.accept()?);
//!     network.advance(core::time::Duration::from_micros(10));
//! }
//! assert_eq!(sender.unwrap().rails(), 4);
//! # Ok::<(), multirail_core::rdma::Error>(())
//! ```

mod arrival;
pub mod faults;
mod mailroom;
mod nic;
mod outage;
mod world;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;
use core::time::Duration;

use spin::Mutex;

pub use self::nic::{Nic, NicId, SimDirectory, SimPeer, SimRail, SimRegion};
pub use self::outage::Outage;
use self::world::World;
use crate::platform::Platform;
use crate::rail::{Address, Limits, TaggedLimits};
use crate::time::Instant;

/// How the network behaves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conditions {
    /// The least time that anything takes, one way.
    pub delay: Duration,
    /// The most that is usually added to that. One operation in 16 may take 40 times as much.
    pub jitter: Duration,
    /// The share of posts that are refused.
    pub refusals: f32,
    /// What each rail carries.
    pub limits: Limits,
    /// What each carries as tagged messages. With none `unexpected`, one that is panics.
    pub tagged: TaggedLimits,
    /// The size of a page.
    pub page_bytes: usize,
    /// Whether the rails are [offloaded](crate::rail::Capabilities::is_offloaded), as EFA's are. If not,
    /// they can probe a host and abort a path, as `tcp`'s can.
    pub offloaded: bool,
    /// Whether the rails [can fence](crate::rail::Capabilities::can_fence).
    pub fences: bool,
    /// Whether a rail whose fence has failed can be sealed.
    pub seals: bool,
    /// Whether a fence stops anything. Switch it off to see that a test would notice.
    pub fences_work: bool,
}

impl Conditions {
    /// A fixed delay, and no refusals.
    pub const fn calm() -> Self {
        Self {
            delay: Duration::from_micros(1),
            jitter: Duration::ZERO,
            refusals: 0.0,
            limits: Limits {
                message_bytes: 8928,
                write_bytes: 1 << 30,
                transmits: 2048,
                receives: 64,
                immediates: 10_000,
            },
            tagged: TaggedLimits {
                message_bytes: 1 << 30,
                receives: 4096,
                unexpected: 16,
            },
            page_bytes: 4096,
            offloaded: false,
            fences: true,
            seals: true,
            fences_work: true,
        }
    }

    /// Heavy reordering, refusals and shallow queues.
    pub const fn hostile() -> Self {
        let calm = Self::calm();
        Self {
            jitter: Duration::from_micros(5),
            refusals: 0.05,
            limits: Limits {
                transmits: 24,
                receives: 8,
                immediates: 600,
                ..calm.limits
            },
            tagged: TaggedLimits {
                receives: 48,
                ..calm.tagged
            },
            ..calm
        }
    }
}

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Sends a message.
    Send,
    /// Writes, with or without immediate data.
    Write,
    /// Reads.
    Read,
    /// Sends a tagged message.
    TaggedSend,
}

/// A transmit that a rail is about to accept, as a [script](Network::script) sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Posting<'a> {
    /// What it does.
    pub kind: Kind,
    /// The index of the NICs that it travels between.
    pub nic: usize,
    /// The endpoint that it goes to.
    pub to: Address,
    /// The address that it writes or reads, the tag of a tagged send, or else 0.
    pub remote_address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The message of a send.
    pub message: &'a [u8],
}

/// What a script decides for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It goes its way.
    Deliver,
    /// It sets out after this long.
    Delay(Duration),
    /// It waits for [`Network::release`].
    Hold,
    /// It fails, and nothing of it arrives.
    Fail,
    /// It fails, and its path does this with it. What is late comes after a millisecond.
    Lose(faults::Loss),
    /// Its post returns an error.
    Reject,
}

/// What has been taken from the network and not given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Open endpoints.
    pub endpoints: usize,
    /// Live registrations, counting each NIC's.
    pub regions: usize,
    /// Resolved addresses.
    pub peers: usize,
    /// Mapped bytes.
    pub page_bytes: usize,
    /// Tagged messages that were kept for want of a receive.
    pub unexpected: usize,
}

/// A simulated network, and the [`Platform`] of every host on it. Clones are the same network.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

impl Network {
    /// A network whose every choice follows from `seed`.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed, conditions))))
    }

    /// The NICs of a new device. Each reaches only other devices' NICs of the same index.
    pub fn nics(&self, count: usize) -> Vec<Nic> {
        (0..count).map(|index| Nic::new(self, index)).collect()
    }

    /// Lets `time` pass.
    pub fn advance(&self, time: Duration) {
        self.0.lock().advance(time.as_nanos() as u64);
    }

    /// Lets `script` see, and decide the fate of, every transmit from now on. It must not call
    /// this network.
    pub fn script(&self, script: impl FnMut(&Posting<'_>) -> Fate + Send + 'static) {
        self.0.lock().script = Box::new(script);
    }

    /// Sends the operations that were held on their way, and returns how many there were.
    pub fn release(&self) -> usize {
        self.0.lock().release()
    }

    /// Kills the path for the operations of `from` towards `to`, those under way included.
    pub fn cut(&self, from: NicId, to: NicId, outage: Outage) {
        self.0.lock().outages.insert((from, to), outage);
    }

    /// Brings it back. What was stalled there fails, or goes on as if nothing had happened.
    pub fn mend(&self, from: NicId, to: NicId) {
        self.0.lock().mend(from, to);
    }

    /// Closes every endpoint on `nic`, as the death of its process would.
    pub fn kill(&self, nic: NicId) {
        let mut world = self.0.lock();
        for port in 0..world.ports.len() {
            if world.ports[port].domain == nic {
                world.close(port);
            }
        }
    }

    /// Panics from now on if a NIC moves a byte into or out of these addresses.
    pub fn guard(&self, addresses: Range<usize>) {
        if !addresses.is_empty() {
            self.0.lock().guards.insert(addresses.start, addresses.end);
        }
    }

    /// Lifts the guards that start among these addresses.
    pub fn unguard(&self, addresses: Range<usize>) {
        self.0
            .lock()
            .guards
            .extract_if(addresses, |_, _| true)
            .count();
    }

    /// Refuses the next `count` transmits.
    pub fn refuse(&self, count: usize) {
        self.0.lock().refusals_due = count;
    }

    /// Lets `count` more requests for pages, registrations, endpoints or addresses succeed, and
    /// fails the one after. Returns whether the failure last set up has yet to happen.
    pub fn fail_after(&self, count: Option<usize>) -> bool {
        core::mem::replace(&mut self.0.lock().failure_in, count).is_some()
    }

    /// Delivers `message`, from nobody, to the endpoint `to`.
    pub fn inject(&self, to: &Address, message: &[u8]) {
        self.0.lock().inject(to, message);
    }

    /// How many calls have been made that may block or enter the kernel, as no data call may.
    pub fn blocking_calls(&self) -> u64 {
        self.0.lock().blocking_calls
    }

    /// How many messages are being held back, as their target has no receive posted.
    pub fn messages_without_a_receive(&self) -> usize {
        self.0.lock().not_ready.values().map(Vec::len).sum()
    }

    /// What is in use.
    pub fn usage(&self) -> Usage {
        self.0.lock().usage
    }
}

impl Platform for Network {
    type Domain = Nic;

    fn now(&self) -> Instant {
        Instant(self.0.lock().now)
    }

    fn random(&self) -> u64 {
        self.0.lock().random.u64(..)
    }

    fn pause(&self) {
        self.advance(Duration::from_micros(20));
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}
