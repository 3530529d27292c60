//! The all-gather by which a group connects and registers. NCCL lends no channel for it.
//!
//! Each rank sends a notification straight to every rank, so that any rank that is lost is known by
//! name to all the others. No thread of NCCL's may be polling yet, so the caller does.
//!
//! # Evidence
//!
//! The tests in `lost_ranks`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{mem, thread};

use multirail_telemetry::tag::Kind;

use crate::error::TransferError;
use crate::identity;
use crate::nccl::failure::{Failure, Result};
use crate::raw::{Agent, Link, Queue, Transfer, TransferId};

/// Stands for a connection's name in the report of a stalled exchange.
const STALL_ID: &str = "collective";

/// The stream of every link that no context gets.
pub(super) const STREAM: u16 = 0;
/// An idle link notices nothing, so a rank that is awaited is sent an empty notification this often.
const PING_PERIOD: Duration = Duration::from_secs(1);
/// Long enough for ranks that call together.
const SPIN_TIME: Duration = Duration::from_micros(200);
/// After that, polls are spaced out, since each takes the engine from any thread that makes data calls.
const POLL_PERIOD: Duration = Duration::from_micros(50);
const LAST_MESSAGES: Duration = Duration::from_millis(50);

pub(super) struct Exchange {
    queue: Queue,
    rank: u32,
    round: u32,
    /// By round and rank. A faster rank's message for the next round may come during this one.
    received: BTreeMap<(u32, u32), Vec<u8>>,
    stall_after: Option<Duration>,
    agent: Agent,
}

impl Exchange {
    pub(super) fn new(agent: Agent, rank: u32, stall_after: Option<Duration>) -> Result<Self> {
        Ok(Self {
            queue: agent.engine().open_queue()?,
            rank,
            round: 0,
            received: BTreeMap::new(),
            stall_after,
            agent,
        })
    }

    /// Gives every rank `ours`, and returns what each gave. It waits for as long as they are alive,
    /// and after a while says for whom, and for what `purpose`.
    pub(super) fn all_gather(
        &mut self,
        links: &[Link],
        ours: &[u8],
        purpose: &str,
    ) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let message = [&self.round.to_le_bytes(), &self.rank.to_le_bytes(), ours].concat();
        // All are told, even if one link has failed, so that no other rank waits for this one.
        let sent = Vec::from_iter(links.iter().map(|link| self.notify(link, &message)));
        let mut awaited = Vec::new();
        for ((rank, link), sent) in (0..).zip(links).zip(sent) {
            awaited.push((rank, link, Some(sent.map_err(|it| lost(rank, link, it))?)));
        }
        let (start, mut ping_after, mut stall_after) =
            (Instant::now(), PING_PERIOD, self.stall_after);
        loop {
            self.queue.progress();
            self.take_messages();
            let waited = start.elapsed();
            let is_ping_due = waited >= ping_after;
            if is_ping_due {
                ping_after = waited + PING_PERIOD;
            }
            for (rank, link, mut sent) in mem::take(&mut awaited) {
                let outcome = self.poll_rank(rank, link, &mut sent, is_ping_due);
                if !outcome.map_err(|error| lost(rank, link, error))? {
                    awaited.push((rank, link, sent));
                }
            }
            let Some(&(rank, link, _)) = awaited.first() else {
                break;
            };
            if stall_after.take_if(|it| waited >= *it).is_some() {
                let (here, there) = (self.agent.engine().host(), link.peer().host());
                let tag = identity::tag_about(Kind::PeerStall, there, link.peer().process());
                let tag = identity::of_stall(tag, STALL_ID, waited);
                multirail_telemetry::warn!(
                    "Stall on {here}: rank {} has waited {waited:.1?} to {purpose}, for rank {rank} on {there} \
                     and {} more {tag}",
                    self.rank,
                    awaited.len() - 1
                );
            }
            if waited >= SPIN_TIME {
                thread::sleep(POLL_PERIOD);
            }
        }
        if stall_after != self.stall_after {
            let tag = identity::resumed(STALL_ID);
            multirail_telemetry::warn!("The wait to {purpose} is over {tag}");
        }
        let later = self.received.split_off(&(self.round + 1, 0));
        let mut messages = mem::replace(&mut self.received, later);
        let of_rank = |rank| messages.remove(&(self.round, rank));
        Ok((0..links.len() as u32).filter_map(of_rank).collect())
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
        if delivery.is_err() {
            self.take_last_messages(rank);
        }
        let has_answered = self.received.contains_key(&(self.round, rank));
        match delivery {
            Ok(false) => return Ok(false),
            Ok(true) => *sent = None,
            // It may have had all that it needed, and closed before a ping reached it.
            Err(TransferError::PeerClosed | TransferError::PeerAborted) if has_answered => {}
            Err(error) => return Err(error),
        }
        if !has_answered && is_ping_due {
            *sent = Some(self.notify(link, &[])?);
        }
        Ok(has_answered)
    }

    /// A proxy thread that has the engine's lock hides what `rank` said before it closed, so this tries for a while.
    fn take_last_messages(&mut self, rank: u32) {
        let start = Instant::now();
        while !self.received.contains_key(&(self.round, rank)) && start.elapsed() < LAST_MESSAGES {
            self.take_messages();
            thread::yield_now();
        }
    }

    fn notify(&mut self, link: &Link, bytes: &[u8]) -> Result<TransferId, TransferError> {
        (self.queue).submit(link, STREAM, Transfer::put(&[]).with_notification(bytes))
    }

    /// A message starts with its round and its sender's rank. A ping has neither.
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
