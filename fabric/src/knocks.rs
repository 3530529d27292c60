//! Asks an EFA NIC whether it is there, without the help of any process on its host.
//!
//! A message to a paused process hangs once its receives are used up, just as one on a dead path does.
//! But a NIC itself turns down a message for a queue pair that does not exist.
//!
//! No document promises that for a number which was never given out. So silence counts only once some
//! knock has been answered, for which our own NIC gets one too.
#![allow(unsafe_code)]

use std::ffi::c_void;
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

/// Stands for the rail's own endpoint, which its address book need not have.
const OURSELVES: Slot = Slot::NONE;

/// Whether any NIC has answered this process. One that has died cannot, but its like speak for it.
static ARE_ANSWERED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Due,
    InFlight,
    EndedAt(Instant),
}

#[derive(Debug)]
struct Knock {
    /// The peer that is being asked after, until that stops.
    about: Option<Slot>,
    stage: Stage,
    /// What has been learnt since the last question.
    news: Option<Sounding>,
    nobody: Option<Peer>,
}

#[derive(Debug)]
pub(crate) struct Knocks {
    places: Vec<Option<Knock>>,
    /// One for each place.
    contexts: Contexts,
}

impl Knocks {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            places: std::iter::repeat_with(|| None).take(count).collect(),
            contexts: Contexts::new(count),
        }
    }

    fn about(&mut self, peer: Slot) -> Option<&mut Knock> {
        (self.places.iter_mut().flatten()).find(|knock| knock.about == Some(peer))
    }

    /// As [`Rail::sound`](multirail_core::rail::Rail::sound). Each answer is reported once.
    pub(crate) fn sound(&mut self, peer: Slot) -> Sounding {
        if ARE_ANSWERED.load(Ordering::Relaxed) {
            self.stop(OURSELVES);
            return self.ask_after(peer);
        }
        self.ask_after(OURSELVES);
        Sounding::Unknown
    }

    fn ask_after(&mut self, peer: Slot) -> Sounding {
        if let Some(knock) = self.about(peer) {
            if matches!(knock.stage, Stage::EndedAt(time) if time.elapsed() >= REST) {
                knock.stage = Stage::Due;
            }
            return knock.news.take().unwrap_or(Sounding::Silent);
        }
        if let Some(place) = self.places.iter_mut().find(|place| place.is_none()) {
            *place = Some(Knock {
                about: Some(peer),
                stage: Stage::Due,
                news: None,
                nobody: None,
            });
        }
        Sounding::Unknown
    }

    pub(crate) fn stop(&mut self, peer: Slot) {
        if let Some(knock) = self.about(peer) {
            knock.about = None;
        }
    }

    pub(crate) fn wants_mending(&self) -> bool {
        (self.places.iter().flatten()).any(|knock| knock.stage == Stage::Due || knock.is_spent())
    }

    /// Posts those that are due. It may block, as the address book does.
    pub(crate) fn mend(&mut self, from: &Endpoint, book: &Directory) {
        for (index, place) in (0..).zip(&mut self.places) {
            place.take_if(|knock| knock.is_spent());
            let Some(knock) = place.as_mut().filter(|knock| knock.stage == Stage::Due) else {
                continue;
            };
            if knock.nobody.is_none() {
                let address = knock.about.and_then(|peer| match peer {
                    OURSELVES => Some(book.own_address()),
                    _ => book.address_at(peer),
                });
                knock.nobody = address.and_then(|it| book.resolve(&nobody_beside(it)?).ok());
            }
            let context = self.contexts.get(index);
            // SAFETY: the peer and the context stay in their place while it is in flight, and the
            // rail closes its endpoints before it drops this.
            match (knock.nobody.as_ref()).map(|to| unsafe { from.send_a_byte(to.slot, context) }) {
                Some(Status::ACCEPTED) => knock.stage = Stage::InFlight,
                Some(Status::AGAIN) => knock.news = Some(Sounding::Unknown),
                _ => knock.end(Sounding::Unknown),
            }
        }
    }

    /// Ends the knock that has `context`, and returns whether there is one.
    pub(crate) fn end(&mut self, context: *mut c_void, error: Option<&RailError>) -> bool {
        let place = self.contexts.index_of(context).map(usize::from);
        if let Some(knock) = place.and_then(|place| self.places[place].as_mut()) {
            knock.end(match error {
                Some(error) if error::is_closed_endpoint(error) => Sounding::Answers,
                Some(error) if error::concerns_peer(error) => Sounding::Silent,
                _ => Sounding::Unknown,
            });
        }
        place.is_some()
    }
}

impl Knock {
    fn end(&mut self, news: Sounding) {
        ARE_ANSWERED.fetch_or(news == Sounding::Answers, Ordering::Relaxed);
        (self.stage, self.news) = (Stage::EndedAt(Instant::now()), Some(news));
    }

    fn is_spent(&self) -> bool {
        self.about.is_none() && self.stage != Stage::InFlight
    }
}

/// An endpoint that does not exist, on the same NIC.
fn nobody_beside(address: Address) -> Option<Address> {
    let mut name = address.as_bytes().to_vec();
    name.get_mut(QUEUE_PAIR)?.fill(0xff);
    Address::new(&name)
}
