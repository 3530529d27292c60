//! The all-gather by which a group connects and registers. NCCL lends no channel for it.
//!
//! Each rank sends a notification straight to every rank, so that any rank that is lost is known by
//! name to all the others. No thread of NCCL's may be polling yet, so the caller does.
//!
//! # Evidence
//!
//! The tests in `lost_ranks`.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::TransferError;
use crate::nccl::failure::{Failure, Result};
use crate::raw::{Agent, Link, Queue, Transfer, TransferId};

/// The stream of every link that no context gets.
pub(super) const STREAM: u16 = 0;
/// An idle link notices nothing, so a rank that is awaited is sent an empty notification this often.
const PING_PERIOD: Duration = Duration::from_secs(1);
/// Each poll takes the engine from the thread that makes data calls, if there is one.
const POLL_PERIOD: Duration = Duration::from_micros(50);

/// A message starts with the number of its round, and then its sender's rank.
type Header = [[u8; 4]; 2];

pub(super) struct Exchange {
    queue: Queue,
    rank: u32,
    round: u32,
    /// By round and rank. A faster rank's message for the next round may come during this one.
    received: BTreeMap<(u32, u32), Vec<u8>>,
    agent: Agent,
}

impl Exchange {
    pub(super) fn new(agent: Agent, queue: Queue, rank: u32) -> Self {
        Self {
            queue,
            rank,
            round: 0,
            received: BTreeMap::new(),
            agent,
        }
    }

    /// Gives every rank `ours`, and returns what each gave. It waits for as long as they are alive.
    pub(super) fn all_gather(&mut self, links: &[Link], ours: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let header: Header = [self.round, self.rank].map(u32::to_le_bytes);
        let message = [header.as_flattened(), ours].concat();
        let mut awaited = Vec::new();
        for (rank, link) in (0..).zip(links) {
            let sent = self.notify(link, &message);
            awaited.push((rank, Some(sent.map_err(|it| lost(rank, link, it))?)));
        }
        let mut pinged_at = Instant::now();
        while !awaited.is_empty() {
            self.queue.progress();
            let is_ping_due = pinged_at.elapsed() >= PING_PERIOD;
            if is_ping_due {
                pinged_at = Instant::now();
            }
            for (rank, mut sent) in std::mem::take(&mut awaited) {
                let link = &links[rank as usize];
                let outcome = self.poll_rank(rank, link, &mut sent, is_ping_due);
                if !outcome.map_err(|error| lost(rank, link, error))? {
                    awaited.push((rank, sent));
                }
            }
            if !awaited.is_empty() {
                thread::sleep(POLL_PERIOD);
            }
        }
        let later = self.received.split_off(&(self.round + 1, 0));
        let mut messages = std::mem::replace(&mut self.received, later);
        let ranks = 0..links.len() as u32;
        Ok(Vec::from_iter(
            ranks.filter_map(|rank| messages.remove(&(self.round, rank))),
        ))
    }

    /// Returns whether `rank` has our message, and we have its.
    fn poll_rank(
        &mut self,
        rank: u32,
        link: &Link,
        sent: &mut Option<TransferId>,
        is_ping_due: bool,
    ) -> Result<bool, TransferError> {
        let delivery = sent.map_or(Ok(true), |id| self.queue.test(id));
        self.take_messages();
        let has_answered = self.received.contains_key(&(self.round, rank));
        match delivery {
            Ok(false) => return Ok(false),
            Ok(true) => *sent = None,
            // It may have had all that it needed, and closed before it confirmed our message.
            Err(TransferError::PeerClosed | TransferError::PeerAborted) if has_answered => {}
            Err(error) => return Err(error),
        }
        if !has_answered && is_ping_due {
            *sent = Some(self.notify(link, &[])?);
        }
        Ok(has_answered)
    }

    fn notify(&mut self, link: &Link, bytes: &[u8]) -> Result<TransferId, TransferError> {
        (self.queue).submit(link, STREAM, Transfer::put(&[]).with_notification(bytes))
    }

    fn take_messages(&mut self) {
        self.agent.take_notifications(|_, bytes| {
            if let Some((round, rest)) = bytes.split_first_chunk()
                && let Some((rank, body)) = rest.split_first_chunk()
            {
                let key = (u32::from_le_bytes(*round), u32::from_le_bytes(*rank));
                self.received.insert(key, body.to_vec());
            }
        });
    }
}

fn lost(rank: u32, link: &Link, error: TransferError) -> Failure {
    Failure::of_rank(rank, Some(link.peer()), error)
}
