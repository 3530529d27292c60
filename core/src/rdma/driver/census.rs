//! Looks over the connections for stalls, and posts the engine's figures where others can read them.

use arrayvec::ArrayVec;

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::rdma::connection::{Connection, Role};
use crate::rdma::io::Io;
use crate::rdma::journal::Ring;
use crate::rdma::metrics::{Counts, RailCounts};
use crate::rdma::{ConnectionName, Event, HostName, Stall, Step, Work};
use crate::time::Instant;

/// Every connection is looked at within this many ticks.
const TICKS_PER_CENSUS: usize = 32;

/// The most connections of a journal whose peers are named.
const HOSTS_MAX: usize = 64;

/// What the driver last posted.
pub(in crate::rdma) struct Bulletin {
    pub(in crate::rdma) counts: Counts,
    pub(in crate::rdma) rails: [RailCounts; MAX_RAILS],
    /// The rails that take no writes, a bit for each.
    pub(in crate::rdma) sealed: u8,
    pub(in crate::rdma) heads: Heads,
    pub(in crate::rdma) ring: Ring,
    pub(in crate::rdma) hosts: ArrayVec<(ConnectionName, HostName), HOSTS_MAX>,
}

impl Bulletin {
    pub(super) fn new() -> Self {
        Self {
            counts: Counts::default(),
            rails: Default::default(),
            sealed: 0,
            heads: Heads::default(),
            ring: Ring::new(),
            hosts: ArrayVec::new(),
        }
    }
}

/// A count of connections.
#[derive(Clone, Copy, Default)]
pub(in crate::rdma) struct Heads {
    pub(in crate::rdma) open: u64,
    pub(in crate::rdma) stalled: u64,
}

#[derive(Default)]
pub(super) struct Census {
    next: usize,
    so_far: Heads,
    last_whole: Heads,
}

/// Since when a connection's oldest wait has been the same one.
#[derive(Clone, Copy)]
pub(in crate::rdma) struct Vigil {
    awaited: (Work, u64),
    since: Instant,
    is_reported: bool,
}

impl<P: Platform> Driver<P> {
    pub(super) fn take_census(&mut self) {
        let count = self.connections.len();
        let share = count.div_ceil(TICKS_PER_CENSUS).max(64);
        let (first, end) = (self.census.next, count.min(self.census.next + share));
        for index in first..end {
            let Some(connection) = (self.connections[index].as_mut()).filter(|it| !it.has_ended())
            else {
                continue;
            };
            let stall = new_stall(connection, &mut self.io);
            if connection.vigil.is_some() {
                self.calm.disturb();
            }
            self.census.so_far.open += 1;
            self.census.so_far.stalled +=
                u64::from(connection.vigil.is_some_and(|vigil| vigil.is_reported));
            if let Some(stall) = stall {
                // First, as whoever hears of it may want the journal.
                self.post_bulletin();
                drop(self.mailbox.jobs.push(Job::Report(Event::Stall(stall))));
            }
        }
        self.census.next = end;
        if end == count {
            self.census = Census {
                last_whole: self.census.so_far,
                ..Census::default()
            };
        }
    }

    /// Does nothing, and returns false, while the last one is being read.
    pub(in crate::rdma) fn post_bulletin(&mut self) -> bool {
        let (observer, Some(mut bulletin)) = (&self.io.observer, self.mailbox.bulletin.try_lock())
        else {
            return false;
        };
        (bulletin.counts, bulletin.rails) = (observer.counts, observer.rails);
        bulletin.heads = self.census.last_whole;
        bulletin.sealed = (self.io.lanes.iter().rev())
            .fold(0, |sealed, lane| sealed << 1 | u8::from(lane.is_sealed()));
        if bulletin.ring.catch_up_with(&observer.ring) {
            bulletin.hosts.clear();
            for name in observer.ring.iter().rev().map(|record| record.connection) {
                if !bulletin.hosts.iter().any(|&(known, _)| known == name)
                    && let Some(Some(connection)) = self.connections.get(usize::from(name.index()))
                    && ConnectionName::of(connection.link.id) == name
                    && (bulletin.hosts.try_push((name, connection.link.route.host))).is_err()
                {
                    break;
                }
            }
        }
        true
    }
}

/// The connection's stall, if it has only now lasted long enough, and is its peer's first.
fn new_stall<P: Platform>(connection: &mut Connection<P>, io: &mut Io<P>) -> Option<Stall> {
    let (limit, link, before) = (
        io.bounds.stall_after?,
        &connection.link,
        connection.vigil.take(),
    );
    let wait = match &connection.role {
        Role::Sender(outgoing) => outgoing.oldest_wait(link, io),
        Role::Receiver(incoming) => incoming.oldest_wait(link),
    }?;
    let awaited = (wait.work, wait.number);
    let same = before.filter(|vigil| vigil.awaited == awaited);
    let vigil = connection.vigil.insert(same.unwrap_or(Vigil {
        awaited,
        since: io.clock,
        is_reported: false,
    }));
    let time = io.clock.since(vigil.since);
    if time < limit || core::mem::replace(&mut vigil.is_reported, true) {
        return None;
    }
    io.observer.counts.stalls += 1;
    (io.observer).note(link, Step::Stalled, wait.number, wait.bytes);
    let is_news = link.route.neighbour.claim_stall(vigil.since, io.clock);
    is_news.then(|| Stall {
        wait,
        time,
        host: io.introduction.host,
        peer_host: link.route.host,
        peer_rank: link.route.neighbour.rank(),
        connection: ConnectionName::of(link.id),
        peer_connection: link.peer.map(ConnectionName::of),
        rails: link.route.rails(),
        rails_down: link.route.neighbour.shunned(),
    })
}
