//! Messages that the `efa` fabric acknowledges, and will never deliver.
//!
//! It numbers its messages to each peer, and the peer holds back all that follow one that was lost.
//! Those still succeed here. So a message's success is reported only after that of every earlier
//! one to its peer, and once one has failed we fail all later ones ourselves, until a
//! [courier](crate::couriers) takes them.

use std::collections::VecDeque;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, RailError, Token};

use crate::error::{self, refusal};
use crate::ofi::{SLOTS, Slot};

/// The most couriers that a rail has at once.
pub(crate) const COURIERS: usize = 4;

/// How many peers can wait for one. The others ask again.
const REQUESTS_MAX: usize = 4096;

pub(crate) const BEHIND_A_GAP: RailError = refusal(
    "send",
    sys::FI_ECONNABORTED,
    "an earlier message to this peer was lost",
);

/// How messages get to a peer, if they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Way(u8);

impl Way {
    /// By the rail's own endpoints.
    pub(crate) const DIRECT: Self = Self(0);
    const CUT: Self = Self(u8::MAX);
    /// Cut, and among the requests.
    const REQUESTED: Self = Self(u8::MAX - 1);
    /// The peer's endpoint is closed, so no courier would help.
    const CLOSED: Self = Self(u8::MAX - 2);

    pub(crate) fn courier(place: usize) -> Self {
        Self(place as u8 + 1)
    }

    /// The place of its courier, if it has one.
    pub(crate) fn place(self) -> Option<usize> {
        (usize::from(self.0).checked_sub(1)).filter(|&place| place < COURIERS)
    }
}

/// The messages that one endpoint numbers together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Sequence(Slot, Way);

#[derive(Clone, Copy, Debug)]
struct Message {
    token: Token,
    to: Sequence,
    is_acknowledged: bool,
    follows_gap: bool,
}

/// None of its collections ever grows.
#[derive(Debug)]
pub(crate) struct Gaps {
    /// By token, where the transmit that has it goes, if that is a message.
    addressees: Vec<Sequence>,
    /// By slot. Pages that are never written cost nothing.
    ways: Vec<u8>,
    /// How many slots each courier serves.
    served: [usize; COURIERS],
    /// The peers that have been refused a message since they were cut off.
    requests: Vec<Slot>,
    /// Whether a peer has been cut off for the first time, since requests were last taken.
    has_new_trouble: bool,
    /// The messages whose end has yet to be decided, oldest first.
    undecided: VecDeque<Message>,
    decided: VecDeque<Message>,
}

impl Gaps {
    pub(crate) fn new(tokens: usize) -> Self {
        Self {
            addressees: vec![Sequence(Slot::NONE, Way::DIRECT); tokens],
            ways: vec![0; SLOTS],
            served: [0; COURIERS],
            requests: Vec::with_capacity(REQUESTS_MAX),
            has_new_trouble: false,
            undecided: VecDeque::with_capacity(tokens),
            decided: VecDeque::with_capacity(tokens),
        }
    }

    #[inline]
    pub(crate) fn way(&self, to: Slot) -> Way {
        (self.ways.get(to.index())).map_or(Way::DIRECT, |&way| Way(way))
    }

    /// Notes where the operation with `token` sends a message, if anywhere, and returns by which way.
    #[inline]
    pub(crate) fn admit(&mut self, token: Token, to: Slot) -> Way {
        let way = self.way(to);
        self.addressees[usize::from(token.0)] = Sequence(to, way);
        if way == Way::CUT && self.requests.len() < REQUESTS_MAX {
            self.requests.push(to);
            self.redirect(to, Way::REQUESTED);
        }
        way
    }

    pub(crate) fn redirect(&mut self, to: Slot, way: Way) {
        let old = Way(std::mem::replace(&mut self.ways[to.index()], way.0));
        (old.place().into_iter()).for_each(|place| self.served[place] -= 1);
        (way.place().into_iter()).for_each(|place| self.served[place] += 1);
    }

    pub(crate) fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub(crate) fn has_new_trouble(&self) -> bool {
        self.has_new_trouble
    }

    /// Those that are not then [redirected](Self::redirect) will ask again.
    pub(crate) fn take_requests(&mut self) -> Vec<Slot> {
        let requests: Vec<_> = self.requests.drain(..).collect();
        (requests.iter()).for_each(|&slot| self.redirect(slot, Way::CUT));
        self.has_new_trouble = false;
        requests
    }

    /// Whether the courier at `place` serves a peer, or has a message in flight.
    pub(crate) fn uses_courier(&self, place: usize) -> bool {
        self.served[place] > 0 || (self.undecided.iter()).any(|it| it.to.1 == Way::courier(place))
    }

    /// Has the success of a message that was just posted wait for those before it. Not for a tagged
    /// one, which may itself wait for as long as the peer's user likes.
    pub(crate) fn keep_in_order(&mut self, token: Token) {
        self.undecided.push_back(Message {
            token,
            to: self.addressees[usize::from(token.0)],
            is_acknowledged: false,
            follows_gap: false,
        });
    }

    /// Whether there are any such messages, whose ends need its help.
    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        !(self.undecided.is_empty() && self.decided.is_empty())
    }

    /// Takes the successes of such messages out of `completions`, and returns how many are left.
    pub(crate) fn withhold(&mut self, completions: &mut [Completion]) -> usize {
        let mut left = 0;
        for next in 0..completions.len() {
            match completions[next] {
                Completion::Done { token, .. } if let Some(place) = self.place_of(token) => {
                    self.undecided[place].is_acknowledged = true;
                    self.decide(self.undecided[place].to);
                }
                other => {
                    completions[left] = other;
                    left += 1;
                }
            }
        }
        left
    }

    /// Notes that the operation has failed. Returns false if there is no room to.
    pub(crate) fn note_failure(&mut self, token: Token, error: &RailError) -> bool {
        let to @ Sequence(slot, way) = self.addressees[usize::from(token.0)];
        if let Some(place) = self.place_of(token) {
            self.undecided.remove(place);
            let later = self.undecided.range_mut(place..);
            later.for_each(|message| message.follows_gap |= message.to == to);
            self.decide(to);
        }
        if slot.index() >= SLOTS {
            return slot == Slot::NONE;
        }
        if self.way(slot) != way {
            return true;
        }
        if error::is_closed_endpoint(error) {
            self.redirect(slot, Way::CLOSED);
        } else {
            self.has_new_trouble |= way == Way::DIRECT;
            self.redirect(slot, Way::CUT);
        }
        true
    }

    /// As [`Rail::poll`](multirail_core::rail::Rail::poll), for the messages that were withheld.
    pub(crate) fn release(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        if let Some(Message { token, .. }) = self.decided.pop_front_if(|first| first.follows_gap) {
            return Err(Failure::Operation(token, BEHIND_A_GAP));
        }
        let delivered = std::iter::from_fn(|| self.decided.pop_front_if(|next| !next.follows_gap));
        let places = completions.iter_mut().zip(delivered);
        let fill = |(place, Message { token, .. }): (&mut Completion, _)| {
            *place = Completion::Done { token, len: 0 };
        };
        Ok(places.map(fill).count())
    }

    fn place_of(&self, token: Token) -> Option<usize> {
        let is_message = self.addressees[usize::from(token.0)].0 != Slot::NONE;
        is_message.then(|| self.undecided.iter().position(|it| it.token == token))?
    }

    /// Passes on the oldest messages to `peer`, as far as they are acknowledged.
    fn decide(&mut self, peer: Sequence) {
        while let Some(oldest) = self.undecided.iter().position(|it| it.to == peer)
            && self.undecided[oldest].is_acknowledged
        {
            self.decided.extend(self.undecided.remove(oldest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Messages with tokens 0, 1 and so on are in flight to these peers.
    fn in_flight_to(peers: &[u64]) -> Gaps {
        let mut gaps = Gaps::new(8);
        for (token, &peer) in (0..).map(Token).zip(peers) {
            assert_eq!(gaps.admit(token, Slot::numbered(peer)), Way::DIRECT);
            gaps.keep_in_order(token);
        }
        gaps
    }

    fn done(token: u16) -> Completion {
        let token = Token(token);
        Completion::Done { token, len: 0 }
    }

    fn released(gaps: &mut Gaps) -> Result<Vec<Completion>, Failure> {
        let mut room = [done(u16::MAX); 2];
        gaps.release(&mut room).map(|len| room[..len].to_vec())
    }

    #[test]
    fn a_success_waits_for_earlier_messages_to_its_own_peer_alone() {
        let mut gaps = in_flight_to(&[1, 1, 2, 1]);
        let mut read = [done(1), done(7), done(2), done(3)];
        assert_eq!((gaps.withhold(&mut read), read[0]), (1, done(7)));
        assert_eq!(released(&mut gaps), Ok(vec![done(2)]));
        assert_eq!(gaps.withhold(&mut [done(0)]), 0);
        assert_eq!(released(&mut gaps), Ok(vec![done(0), done(1)]));
        assert_eq!(released(&mut gaps), Ok(vec![done(3)]));
        assert_eq!(released(&mut gaps), Ok(vec![]));
    }

    #[test]
    fn what_follows_a_lost_message_fails_but_only_once_the_nic_is_done_with_it() {
        let behind = |token| Err(Failure::Operation(Token(token), BEHIND_A_GAP));
        let mut gaps = in_flight_to(&[1, 1, 1, 1, 2]);
        gaps.withhold(&mut [done(2)]);
        assert!(gaps.note_failure(Token(1), &BEHIND_A_GAP));
        assert_eq!(released(&mut gaps), Ok(vec![]));
        gaps.withhold(&mut [done(0), done(4)]);
        assert_eq!(released(&mut gaps), Ok(vec![done(0)]));
        assert_eq!(released(&mut gaps), behind(2));
        assert_eq!(released(&mut gaps), Ok(vec![done(4)]));
        gaps.withhold(&mut [done(3)]);
        assert_eq!(released(&mut gaps), behind(3));
        assert_eq!(gaps.admit(Token(0), Slot::numbered(1)), Way::CUT);
        assert_eq!(gaps.admit(Token(0), Slot::numbered(2)), Way::DIRECT);
    }

    #[test]
    fn a_couriers_messages_do_not_depend_on_those_that_went_the_old_way() {
        let (mut gaps, peer) = (in_flight_to(&[1, 1]), Slot::numbered(1));
        gaps.note_failure(Token(0), &BEHIND_A_GAP);
        assert!(!gaps.has_requests());
        (2..4).for_each(|token| _ = gaps.admit(Token(token), peer));
        assert_eq!(gaps.take_requests(), [peer]);
        gaps.redirect(peer, Way::courier(0));

        assert_eq!(gaps.admit(Token(2), peer), Way::courier(0));
        gaps.keep_in_order(Token(2));
        gaps.withhold(&mut [done(2)]);
        assert_eq!(released(&mut gaps), Ok(vec![done(2)]));
        gaps.note_failure(Token(1), &BEHIND_A_GAP);
        assert_eq!(gaps.way(peer), Way::courier(0));
    }

    #[test]
    fn a_courier_is_in_use_until_its_last_message_has_ended() {
        let (mut gaps, peer) = (Gaps::new(8), Slot::numbered(1));
        gaps.redirect(peer, Way::courier(2));
        for token in [0, 1].map(Token) {
            gaps.admit(token, peer);
            gaps.keep_in_order(token);
        }
        gaps.note_failure(Token(0), &BEHIND_A_GAP);
        assert!(gaps.uses_courier(2));
        gaps.withhold(&mut [done(1)]);
        assert!(!gaps.uses_courier(2));
    }

    #[test]
    fn no_courier_is_requested_for_an_endpoint_that_has_closed() {
        let mut gaps = in_flight_to(&[1]);
        gaps.note_failure(Token(0), &BEHIND_A_GAP.with_provider_code(9));
        assert_eq!(gaps.admit(Token(0), Slot::numbered(1)), Way::CLOSED);
        assert!(!gaps.has_requests());
    }
}
