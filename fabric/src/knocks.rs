//! Asks an EFA NIC whether it is there, without the help of any process on its host.
//!
//! A message to a paused process hangs once its receives are used up, just as one on a dead path does.
//! But a NIC itself turns down a message for a queue pair that does not exist.
//!
//! No document promises that for a number which was never given out. So silence counts only once some
//! knock has been answered, for which our own NIC gets one too.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use multirail_core::rail::{Address, Directory as _, RailError, Sounding};

use crate::contexts::Contexts;
use crate::directory::{Directory, Peer};
use crate::error;
use crate::ofi::{Endpoint, Slot, Status};

/// Where an address has its queue pair number. A NIC has a few hundred, counted from 0.
const QUEUE_PAIR: std::ops::Range<usize> = 16..18;

/// Between knocks at one host. The `efa` fabric keeps a record of each send that fails.
const REST: Duration = Duration::from_secs(5);

/// A knock that has not left by then has found no place, so its peer's silence means nothing.
const WAIT_MAX: Duration = Duration::from_secs(3);

/// Stands for the rail's own endpoint, which its address book need not have.
const OURSELVES: Slot = Slot::NONE;

/// Whether any NIC has answered this process. One that has died cannot, but its like speak for it.
static ARE_ANSWERED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    DueSince(Instant),
    /// In that place.
    InFlight(u16),
    EndedAt(Instant),
}

/// What is known of a peer that is being asked after.
#[derive(Debug)]
struct Inquiry {
    stage: Stage,
    /// What has been learnt since the last question.
    news: Option<Sounding>,
}

#[derive(Debug)]
struct Knock {
    about: Slot,
    has_ended: bool,
    /// Letting go of it may block, so an ended knock keeps its place until the rail is mended.
    _nobody: Peer,
}

#[derive(Debug)]
pub(crate) struct Knocks {
    /// Only [`mend`](Self::mend) makes it grow.
    inquiries: HashMap<Slot, Inquiry>,
    wants_room: bool,
    /// Grows up to `places_max`.
    places: Vec<Option<Knock>>,
    places_max: usize,
    /// One for each place.
    contexts: Contexts,
}

impl Knocks {
    pub(crate) fn new(places_max: usize) -> Self {
        Self {
            inquiries: HashMap::new(),
            wants_room: false,
            places: Vec::new(),
            places_max,
            contexts: Contexts::new(places_max),
        }
    }

    /// As [`Rail::sound`](multirail_core::rail::Rail::sound). Each answer is reported once.
    pub(crate) fn sound(&mut self, peer: Slot) -> Sounding {
        if self.places_max == 0 {
            return Sounding::Unknown;
        }
        if ARE_ANSWERED.load(Ordering::Relaxed) {
            self.stop(OURSELVES);
            return self.ask_after(peer);
        }
        self.ask_after(OURSELVES);
        Sounding::Unknown
    }

    fn ask_after(&mut self, peer: Slot) -> Sounding {
        let now = Instant::now();
        if let Some(inquiry) = self.inquiries.get_mut(&peer) {
            match inquiry.stage {
                Stage::DueSince(time) if now - time >= WAIT_MAX => return Sounding::Unknown,
                Stage::EndedAt(time) if now - time >= REST => inquiry.stage = Stage::DueSince(now),
                _ => {}
            }
            return inquiry.news.take().unwrap_or(Sounding::Silent);
        }
        if self.inquiries.len() < self.inquiries.capacity() {
            let (stage, news) = (Stage::DueSince(now), None);
            self.inquiries.insert(peer, Inquiry { stage, news });
        } else {
            self.wants_room = true;
        }
        Sounding::Unknown
    }

    pub(crate) fn stop(&mut self, peer: Slot) {
        self.inquiries.remove(&peer);
    }

    pub(crate) fn wants_mending(&self) -> bool {
        let knocks = || self.places.iter().flatten();
        self.wants_room
            || knocks().any(|knock| knock.has_ended)
            || (knocks().count() < self.places_max && self.due().next().is_some())
    }

    fn due(&self) -> impl Iterator<Item = (Instant, Slot)> {
        (self.inquiries.iter()).filter_map(|(&peer, inquiry)| match inquiry.stage {
            Stage::DueSince(time) => Some((time, peer)),
            Stage::InFlight(_) | Stage::EndedAt(_) => None,
        })
    }

    /// Posts those that are due, oldest first. It may block, as the address book does.
    pub(crate) fn mend(&mut self, from: &Endpoint, book: &Directory) {
        if mem::take(&mut self.wants_room) {
            // Thousands of peers can fall silent together, and each try for room delays their errors.
            let more = (3 * self.inquiries.len()).max(self.places_max);
            self.inquiries.reserve(more);
        }
        for place in &mut self.places {
            place.take_if(|knock| knock.has_ended);
        }
        let mut due = Vec::from_iter(self.due());
        due.sort_unstable_by_key(|&(since, _)| since);
        let wanted = (self.places.iter().flatten().count() + due.len()).min(self.places_max);
        (self.places).resize_with(wanted.max(self.places.len()), || None);

        let free = (0..).zip(&mut self.places).filter(|(_, it)| it.is_none());
        for ((index, place), (_, about)) in free.zip(due) {
            let inquiry = self.inquiries.get_mut(&about).expect("it is due");
            let Some(nobody) = nobody_beside(about, book) else {
                inquiry.end(Sounding::Unknown);
                continue;
            };
            // SAFETY: the peer and the context stay in their place while it is in flight, and the
            // rail closes its endpoints before it drops this.
            match unsafe { from.send_a_byte(nobody.slot, self.contexts.get(index)) } {
                Status::ACCEPTED => {
                    inquiry.stage = Stage::InFlight(index);
                    *place = Some(Knock {
                        about,
                        has_ended: false,
                        _nobody: nobody,
                    });
                }
                Status::AGAIN => {}
                _ => inquiry.end(Sounding::Unknown),
            }
        }
    }

    /// Ends the knock that has `context`, and returns whether there is one.
    pub(crate) fn end(&mut self, context: *mut c_void, error: Option<&RailError>) -> bool {
        let Some(index) = self.contexts.index_of(context) else {
            return false;
        };
        let news = match error {
            Some(error) if error::is_closed_endpoint(error) => Sounding::Answers,
            Some(error) if error::concerns_peer(error) => Sounding::Silent,
            _ => Sounding::Unknown,
        };
        if let Some(Some(knock)) = self.places.get_mut(usize::from(index)) {
            knock.has_ended = true;
            ARE_ANSWERED.fetch_or(news == Sounding::Answers, Ordering::Relaxed);
            // Its slot may be another peer's by now.
            let inquiry = self.inquiries.get_mut(&knock.about);
            if let Some(inquiry) = inquiry.filter(|it| it.stage == Stage::InFlight(index)) {
                inquiry.end(news);
            }
        }
        true
    }
}

impl Inquiry {
    fn end(&mut self, news: Sounding) {
        (self.stage, self.news) = (Stage::EndedAt(Instant::now()), Some(news));
    }
}

/// An endpoint that does not exist, on the same NIC as `peer`.
fn nobody_beside(peer: Slot, book: &Directory) -> Option<Peer> {
    let address = match peer {
        OURSELVES => book.own_address(),
        _ => book.address_at(peer)?,
    };
    let mut name = address.as_bytes().to_vec();
    name.get_mut(QUEUE_PAIR)?.fill(0xff);
    book.resolve(&Address::new(&name)?).ok()
}
