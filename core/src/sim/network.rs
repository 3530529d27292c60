//! The controls that a test has over a network.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ops::Range;
use core::time::Duration;

use spin::Mutex;

use super::conditions::{Conditions, Fate, Outage, Posting};
use super::world::{Event, NicId, World};
use crate::rail::Address;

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
    /// Tagged messages that are buffered until their receive is posted.
    pub unexpected: usize,
}

/// A simulated network, and the [`Platform`](crate::platform::Platform) of every host on it. Clones are the same network.
#[derive(Clone, derive_more::Debug)]
#[debug("Network")]
pub struct Network(pub(super) Arc<Mutex<World>>);

impl Network {
    /// A network whose every choice follows from `seed`.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed, conditions))))
    }

    /// Lets `time` pass.
    pub fn advance(&self, time: Duration) {
        self.0.lock().advance(time);
    }

    /// Lets `script` see, and decide the fate of, every transmit from now on. It must not call
    /// this network.
    pub fn script(&self, script: impl FnMut(&Posting<'_>) -> Fate + Send + 'static) {
        self.0.lock().script = Box::new(script);
    }

    /// Runs `wait`. Each time that it pauses, `others` does what other threads and hosts would meanwhile.
    pub fn meanwhile<T>(
        &self,
        others: impl FnMut() + Send + 'static,
        wait: impl FnOnce() -> T,
    ) -> T {
        self.0.lock().on_pause = Some(Box::new(others));
        let result = wait();
        // Dropped outside the lock, as it may hold engines.
        let others = self.0.lock().on_pause.take();
        drop(others);
        result
    }

    /// Starts the operations that a script has held, and returns how many there were.
    pub fn release(&self) -> usize {
        let mut world = self.0.lock();
        let held = core::mem::take(&mut world.held);
        held.iter().for_each(|&operation| world.launch(operation));
        held.len()
    }

    /// Kills the path for the operations of `from` towards `to`, those under way included.
    pub fn cut(&self, from: NicId, to: NicId, outage: Outage) {
        self.0.lock().outages.insert((from, to), outage);
    }

    /// Restores that path. Each operation that was stalled on it either fails or continues.
    pub fn mend(&self, from: NicId, to: NicId) {
        self.0.lock().restore((from, to));
    }

    /// Closes every endpoint on `nic`, as the death of its process would.
    pub fn kill(&self, nic: NicId) {
        let mut world = self.0.lock();
        for rail in 0..world.rails.len() {
            if world.rails[rail].nic == nic {
                world.close(rail);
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
        let guards = &mut self.0.lock().guards;
        guards.extract_if(addresses, |_, _| true).for_each(drop);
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

    /// Delivers `message` to the endpoint `to`, though no rail has sent it.
    pub fn inject(&self, to: &Address, message: &[u8]) {
        let mut world = self.0.lock();
        let endpoint = world.endpoint_at(to).expect("no such endpoint");
        world.schedule(Event::Injected(endpoint, message.to_vec()));
    }

    /// How many calls have been made that may block or enter the kernel, as no data call may.
    pub fn blocking_calls(&self) -> u64 {
        self.0.lock().blocking_calls
    }

    /// How many times any rail has been polled.
    pub fn polls(&self) -> u64 {
        self.0.lock().polls
    }

    /// How many messages are being held back, as their target has no receive posted.
    pub fn messages_without_a_receive(&self) -> usize {
        let rails = &self.0.lock().rails;
        rails.iter().map(|rail| rail.not_ready.len()).sum()
    }

    /// What is in use.
    pub fn usage(&self) -> Usage {
        let world = self.0.lock();
        let rails = || world.rails.iter();
        Usage {
            endpoints: world.endpoints.iter().filter(|it| it.is_open).count(),
            regions: world.regions.len(),
            peers: rails().flat_map(|rail| rail.address_vector.values()).sum(),
            page_bytes: world.mapped_bytes,
            unexpected: rails().map(|rail| rail.queues.unexpected.len()).sum(),
        }
    }
}
