//! Messages that the `efa` fabric acknowledges, and will never deliver.
//!
//! It numbers its messages to each peer, and the peer holds back all that follow one that was lost.
//! Those still succeed here. So a message's success is reported only after that of every earlier
//! one to its peer, and once one has failed we fail all later ones ourselves.

use std::collections::VecDeque;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Completion, Failure, RailError, Token};

use crate::error::refusal;
use crate::ofi::{SLOTS, Slot};

pub(crate) const BEHIND_A_GAP: RailError = refusal(
    "send",
    sys::FI_ECONNABORTED,
    "an earlier message to this peer was lost",
);

#[derive(Clone, Copy, Debug)]
struct Message {
    token: Token,
    to: Slot,
    is_acknowledged: bool,
    follows_gap: bool,
}

/// None of its collections ever grows.
#[derive(Debug)]
pub(crate) struct Gaps {
    /// By token, where the transmit that has it goes, if that is a message.
    addressees: Vec<Slot>,
    /// By slot, whether a message to it was lost. Pages that are never written cost nothing.
    is_cut_off: Vec<bool>,
    /// The messages whose end has yet to be decided, oldest first.
    undecided: VecDeque<Message>,
    decided: VecDeque<Message>,
}

impl Gaps {
    pub(crate) fn new(tokens: usize) -> Self {
        Self {
            addressees: vec![Slot::NONE; tokens],
            is_cut_off: vec![false; SLOTS],
            undecided: VecDeque::with_capacity(tokens),
            decided: VecDeque::with_capacity(tokens),
        }
    }

    /// Notes where the operation with `token` sends a message, if anywhere, and returns whether it may.
    #[inline]
    pub(crate) fn admit(&mut self, token: Token, to: Slot) -> bool {
        self.addressees[usize::from(token.0)] = to;
        self.is_cut_off.get(to.index()) != Some(&true)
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
    pub(crate) fn note_failure(&mut self, token: Token) -> bool {
        let to = self.addressees[usize::from(token.0)];
        if let Some(place) = self.place_of(token) {
            self.undecided.remove(place);
            let later = self.undecided.range_mut(place..);
            later.for_each(|message| message.follows_gap |= message.to == to);
            self.decide(to);
        }
        let Some(is_cut_off) = self.is_cut_off.get_mut(to.index()) else {
            return to == Slot::NONE;
        };
        *is_cut_off = true;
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
        let is_message = self.addressees[usize::from(token.0)] != Slot::NONE;
        is_message.then(|| self.undecided.iter().position(|it| it.token == token))?
    }

    /// Passes on the oldest messages to `peer`, as far as they are acknowledged.
    fn decide(&mut self, peer: Slot) {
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
            assert!(gaps.admit(token, Slot::numbered(peer)));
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
        assert!(gaps.note_failure(Token(1)));
        assert_eq!(released(&mut gaps), Ok(vec![]));
        gaps.withhold(&mut [done(0), done(4)]);
        assert_eq!(released(&mut gaps), Ok(vec![done(0)]));
        assert_eq!(released(&mut gaps), behind(2));
        assert_eq!(released(&mut gaps), Ok(vec![done(4)]));
        gaps.withhold(&mut [done(3)]);
        assert_eq!(released(&mut gaps), behind(3));
        assert!(!gaps.admit(Token(0), Slot::numbered(1)));
        assert!(gaps.admit(Token(0), Slot::numbered(2)));
    }
}
