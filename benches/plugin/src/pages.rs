//! Lists of scattered pages, through the transfer API of the `multirail` crate. One thread runs both ends.
//!
//! `bindings/python/bench/rails.py` does the same from Python.

use std::collections::VecDeque;

use anyhow::Result;
use multirail::Runtime;
use multirail::config::Config;
use multirail::transfer::{Agent, Batch, Peer, Region, RemoteRegion};

use crate::workload::shuffled;

/// The pages that each end has.
pub(crate) const POOL: usize = 1024;
/// The pages in a list.
pub(crate) const LISTED: usize = 512;
const LISTS_IN_FLIGHT: usize = 4;

/// The pages of a list, at the source and at the destination.
pub(crate) fn list() -> [Vec<usize>; 2] {
    let mut ours = shuffled(POOL);
    let theirs = ours.split_off(LISTED);
    [ours, theirs]
}

pub(crate) struct Pages {
    list: [Vec<usize>; 2],
    source: Region,
    peer: Peer,
    remote: RemoteRegion,
    decode: Agent,
    _cache: Region,
}

impl Pages {
    pub(crate) fn new(page_bytes: usize) -> Result<Self> {
        let runtime = Runtime::new(Config::from_env()?)?;
        let (prefill, decode) = (runtime.agent(0, "prefill")?, runtime.agent(0, "decode")?);
        let cache = decode.allocate(POOL * page_bytes, page_bytes)?;
        let peer = prefill.add_peer(&decode.address())?;
        let pages = Self {
            list: list(),
            source: prefill.allocate(POOL * page_bytes, page_bytes)?,
            remote: peer.region(&cache.descriptor())?,
            peer,
            decode,
            _cache: cache,
        };
        // The first list connects, and the first few grow the engine's tables.
        pages.write(2 * LISTS_IN_FLIGHT)?;
        Ok(pages)
    }

    /// Writes `count` lists, each made anew and with a notification, until both ends have seen them all end.
    #[inline(never)]
    pub(crate) fn write(&self, count: usize) -> Result<()> {
        let (mut in_flight, mut started, mut notified) = (VecDeque::new(), 0, 0);
        let [ours, theirs] = &self.list;
        while notified < count || !in_flight.is_empty() {
            if started < count && in_flight.len() < LISTS_IN_FLIGHT {
                let mut batch = Batch::new();
                batch.pages(&self.source, ours, &self.remote, theirs)?;
                in_flight.push_back(self.peer.write(batch.notify(b"done")?));
                started += 1;
            }
            if let Some(oldest) = in_flight.front()
                && oldest.test()?
            {
                in_flight.pop_front();
            }
            notified += usize::from(self.decode.try_notification()?.is_some());
        }
        Ok(())
    }
}
