//! Endpoints that carry the messages of peers which are cut off by a [gap](crate::gaps).
//!
//! The `efa` fabric numbers messages for each pair of endpoints, so a new sender starts afresh. The
//! peer need not know: a message says which connection it is for. A courier that meets a dead path has
//! a gap of its own, so there is one after another until the path is mended.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use multirail_core::rail::{Directory as _, RailError};

use crate::directory::{Directory, Peer};
use crate::endpoints::{Bindings, Named};
use crate::gaps::{COURIERS, Gaps, Way};
use crate::ofi::{CompletionQueue, Endpoint, Slot};

/// Opening one holds up the engine, so tries come more rarely the longer the trouble has lasted.
const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(8);
const TROUBLE_PER_PAUSE: u32 = 8;

#[derive(Debug)]
struct Courier {
    /// By the slot that each has on the rail.
    peers: HashMap<Slot, Peer>,
    directory: Directory,
    sender: Named,
}

impl Drop for Courier {
    fn drop(&mut self) {
        self.directory.close();
    }
}

#[derive(Debug)]
pub(crate) struct Couriers {
    places: [Option<Courier>; COURIERS],
    troubled_since: Instant,
    next_try: Instant,
}

impl Couriers {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        Self {
            places: Default::default(),
            troubled_since: now,
            next_try: now,
        }
    }

    /// The endpoint of the courier on that way, and its slot for `to`.
    #[cold]
    pub(crate) fn get(&self, way: Way, to: Slot) -> Option<(&Endpoint, Slot)> {
        let courier = self.places[way.place()?].as_ref()?;
        Some((&courier.sender.endpoint, courier.peers.get(&to)?.slot))
    }

    pub(crate) fn queues(&self) -> impl Iterator<Item = &Arc<CompletionQueue>> {
        (self.places.iter().flatten()).map(|courier| courier.sender.endpoint.completions())
    }

    pub(crate) fn wants_mending(&self, gaps: &Gaps) -> bool {
        let is_idle = |place: usize| self.places[place].is_some() && !gaps.uses_courier(place);
        (0..COURIERS).any(is_idle) || self.is_try_due(gaps)
    }

    fn is_try_due(&self, gaps: &Gaps) -> bool {
        gaps.has_requests() && (gaps.has_new_trouble() || Instant::now() >= self.next_try)
    }

    /// Closes those that are idle, and opens one for the peers that have been refused a message.
    pub(crate) fn mend(&mut self, gaps: &mut Gaps, bindings: &Bindings, book: &Directory) {
        for (place, courier) in self.places.iter_mut().enumerate() {
            courier.take_if(|_| !gaps.uses_courier(place));
        }
        if !self.is_try_due(gaps) {
            return;
        }
        let now = Instant::now();
        if gaps.has_new_trouble() || now > self.next_try + PAUSE_MAX {
            self.troubled_since = now;
        }
        let pause = (now - self.troubled_since) / TROUBLE_PER_PAUSE;
        self.next_try = now + pause.clamp(PAUSE_MIN, PAUSE_MAX);

        let mut slots = gaps.take_requests();
        let mut free = (0..COURIERS).filter(|&place| self.places[place].is_none());
        let Some(place) = free.next() else { return };
        // The last takes over from all others, which then drain and make room.
        if free.next().is_none() {
            for (place, courier) in self.places.iter().enumerate() {
                let known = courier.iter().flat_map(|courier| courier.peers.keys());
                slots.extend(known.filter(|&&slot| gaps.way(slot) == Way::courier(place)));
            }
        }
        match Courier::open(&slots, bindings, book) {
            Ok(courier) => {
                (courier.peers.keys()).for_each(|&slot| gaps.redirect(slot, Way::courier(place)));
                self.places[place] = Some(courier);
            }
            Err(error) => multirail_warnings::warn!(
                "A rail that has failed stays out of use for now, for want of an endpoint: {error}"
            ),
        }
    }
}

impl Courier {
    fn open(slots: &[Slot], bindings: &Bindings, book: &Directory) -> Result<Self, RailError> {
        let sender = bindings.open_courier()?;
        let addresses = Arc::clone(sender.endpoint.addresses());
        // SAFETY: dropping the courier closes the directory first.
        let directory = unsafe { Directory::new(&bindings.nic, addresses, sender.name) };
        let mut courier = Self {
            peers: HashMap::new(),
            directory,
            sender,
        };
        for &slot in slots {
            if let Some(address) = book.address_at(slot) {
                (courier.peers).insert(slot, courier.directory.resolve(&address)?);
            }
        }
        Ok(courier)
    }
}
