//! Keeps the `efa` fabric from reporting success for a message that it will never deliver.
//!
//! The provider numbers its messages to each peer, and the peer holds back all that follow a lost
//! one. The peer's NIC still acknowledges those, so they succeed here. So we report a message's
//! success only after that of every earlier one to its peer, and once one has failed we fail all
//! later ones ourselves.
//!
//! # Evidence
//!
//! `send_order::tests`, `ofi::tests::on_efa_no_message_follows_one_that_failed`, and the plugin's
//! `one_lost_message_fails_both_ends`.

use std::collections::VecDeque;

use multirail_core::rail::{Completion, Failure, Token};

use crate::error::{RailError, Result};
use crate::ofi::FiAddr;

pub(crate) const EARLIER_MESSAGE_LOST: RailError = RailError::new(
    "send",
    libc::ECONNABORTED,
    "an earlier message to this peer was lost",
);

#[derive(Clone, Copy, Debug)]
struct Message {
    token: Token,
    to: FiAddr,
    is_acknowledged: bool,
    follows_loss: bool,
}

/// The order of one rail's messages to each peer. None of its collections ever grows.
#[derive(Debug)]
pub(super) struct SendOrder {
    /// By token, the peer of the operation if it is a send, and otherwise `NONE`.
    destinations: Vec<FiAddr>,
    /// By `FiAddr`, whether a message to that peer was lost. Pages that are never written cost nothing.
    has_lost_message: Vec<bool>,
    /// The messages that are not acknowledged, or follow one to their peer that is not. Oldest first.
    in_flight: VecDeque<Message>,
    /// The messages whose outcome is known, for `release` to report.
    ready: VecDeque<Message>,
}

impl SendOrder {
    pub(super) fn new(tokens: usize) -> Self {
        Self {
            destinations: vec![FiAddr::NONE; tokens],
            has_lost_message: vec![false; FiAddr::TABLE_LEN],
            in_flight: VecDeque::with_capacity(tokens),
            ready: VecDeque::with_capacity(tokens),
        }
    }

    /// Notes the operation's peer if it is a send. Returns false if a message to that peer was lost.
    pub(super) fn admit(&mut self, token: Token, to: FiAddr) -> bool {
        self.destinations[usize::from(token.0)] = to;
        self.has_lost_message.get(to.index()) != Some(&true)
    }

    /// Makes the success of the message that was just posted wait for earlier ones to its peer.
    pub(super) fn keep_in_order(&mut self, token: Token) {
        self.in_flight.push_back(Message {
            token,
            to: self.destinations[usize::from(token.0)],
            is_acknowledged: false,
            follows_loss: false,
        });
    }

    /// Whether any message that is kept in order has yet to be reported.
    pub(super) fn has_messages(&self) -> bool {
        !(self.in_flight.is_empty() && self.ready.is_empty())
    }

    /// Takes the successes of ordered messages out of `completions`, and returns how many are left.
    pub(super) fn withhold(&mut self, completions: &mut [Completion]) -> usize {
        let mut left = 0;
        for next in 0..completions.len() {
            match completions[next] {
                Completion::Done { token, .. } if let Some(place) = self.place_of(token) => {
                    self.in_flight[place].is_acknowledged = true;
                    self.advance(self.in_flight[place].to);
                }
                other => {
                    completions[left] = other;
                    left += 1;
                }
            }
        }
        left
    }

    /// Notes that the operation has failed. Returns false if its peer is beyond the table.
    pub(super) fn note_failure(&mut self, token: Token) -> bool {
        let to = self.destinations[usize::from(token.0)];
        if let Some(place) = self.place_of(token) {
            self.in_flight.remove(place);
            let later = self.in_flight.range_mut(place..);
            later.for_each(|message| message.follows_loss |= message.to == to);
            self.advance(to);
        }
        let Some(has_lost_message) = self.has_lost_message.get_mut(to.index()) else {
            return to == FiAddr::NONE;
        };
        *has_lost_message = true;
        true
    }

    /// As [`Rail::poll`](multirail_core::rail::Rail::poll), for the messages that were withheld.
    pub(super) fn release(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        if let Some(Message { token, .. }) = self.ready.pop_front_if(|first| first.follows_loss) {
            return Err(Failure::Operation(token, EARLIER_MESSAGE_LOST));
        }
        let delivered = std::iter::from_fn(|| self.ready.pop_front_if(|next| !next.follows_loss));
        let places = completions.iter_mut().zip(delivered);
        let fill = |(place, Message { token, .. }): (&mut Completion, _)| {
            *place = Completion::Done { token, len: 0 };
        };
        Ok(places.map(fill).count())
    }

    fn place_of(&self, token: Token) -> Option<usize> {
        let is_message = self.destinations[usize::from(token.0)] != FiAddr::NONE;
        is_message.then(|| self.in_flight.iter().position(|it| it.token == token))?
    }

    /// Moves the oldest messages to `peer` to `ready`, as far as they are acknowledged.
    fn advance(&mut self, peer: FiAddr) {
        while let Some(oldest) = self.in_flight.iter().position(|it| it.to == peer)
            && self.in_flight[oldest].is_acknowledged
        {
            self.ready.extend(self.in_flight.remove(oldest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Messages with tokens 0, 1 and so on are in flight to these peers.
    fn in_flight_to(peers: &[u64]) -> SendOrder {
        let mut order = SendOrder::new(8);
        for (token, &peer) in (0..).map(Token).zip(peers) {
            assert!(order.admit(token, FiAddr(peer)));
            order.keep_in_order(token);
        }
        order
    }

    fn done(token: u16) -> Completion {
        let token = Token(token);
        Completion::Done { token, len: 0 }
    }

    fn released(order: &mut SendOrder) -> Result<Vec<Completion>, Failure> {
        let mut room = [done(u16::MAX); 2];
        order.release(&mut room).map(|len| room[..len].to_vec())
    }

    #[test]
    fn a_success_waits_for_earlier_messages_to_its_own_peer_alone() {
        let mut order = in_flight_to(&[1, 1, 2, 1]);
        let mut read = [done(1), done(7), done(2), done(3)];
        assert_eq!((order.withhold(&mut read), read[0]), (1, done(7)));
        assert_eq!(released(&mut order), Ok(vec![done(2)]));
        assert_eq!(order.withhold(&mut [done(0)]), 0);
        assert_eq!(released(&mut order), Ok(vec![done(0), done(1)]));
        assert_eq!(released(&mut order), Ok(vec![done(3)]));
        assert_eq!(released(&mut order), Ok(vec![]));
    }

    #[test]
    fn what_follows_a_lost_message_fails_but_only_once_the_nic_is_done_with_it() {
        let behind = |token| Err(Failure::Operation(Token(token), EARLIER_MESSAGE_LOST));
        let mut order = in_flight_to(&[1, 1, 1, 1, 2]);
        order.withhold(&mut [done(2)]);
        assert!(order.note_failure(Token(1)));
        assert_eq!(released(&mut order), Ok(vec![]));
        order.withhold(&mut [done(0), done(4)]);
        assert_eq!(released(&mut order), Ok(vec![done(0)]));
        assert_eq!(released(&mut order), behind(2));
        assert_eq!(released(&mut order), Ok(vec![done(4)]));
        order.withhold(&mut [done(3)]);
        assert_eq!(released(&mut order), behind(3));
        assert!(!order.admit(Token(0), FiAddr(1)));
        assert!(order.admit(Token(0), FiAddr(2)));
    }
}
