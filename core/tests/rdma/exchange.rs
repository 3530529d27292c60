//! Random one-sided transfers on one link, with every signal checked inside the call that applies it.
//!
//! From then on the bytes that it vouches for are guarded, so the network panics if a NIC touches them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{self, Counters, Error, ExportOptions, Signal, Transfer, TransferId};
use multirail_core::sim::Network;

use crate::party::{Link, Shared};
use crate::rig::{Arena, Engine, Rig, pattern};

const STREAMS: u16 = 3;

/// One transfer.
struct Planned {
    stream: u16,
    is_get: bool,
    /// Whether it uses the pair of regions of which one may be withdrawn.
    is_at_risk: bool,
    is_cancelled: bool,
    has_signal: bool,
    has_notification: bool,
    /// Where its segments lie, in the regions at both ends.
    ranges: Vec<Range<usize>>,
    /// The addresses of its sources, and of its destinations.
    ends: Vec<[Range<usize>; 2]>,
    signalled: bool,
    notified: bool,
    result: Option<Result<(), Error>>,
}

impl Planned {
    fn has_landed(&self) -> bool {
        // SAFETY: the arenas outlive the regions, and nothing else runs during the call.
        let bytes = |at: &Range<usize>| unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(at.start), at.len())
        };
        self.ends.iter().all(|[from, to]| bytes(from) == bytes(to))
    }

    fn guard(&self, network: &Network, end: usize) {
        self.ends
            .iter()
            .for_each(|it| network.guard(it[end].clone()));
    }
}

struct Ledger {
    transfers: Vec<Planned>,
    /// Whether transfers that are at risk may fail, and so be passed by later signals.
    has_withdrawn: bool,
    network: Network,
}

impl Ledger {
    /// The signal or the notification of transfer `number` is being applied.
    fn check(&self, number: usize) {
        let own = &self.transfers[number];
        // What came before the last signal of the stream was checked then.
        let is_checked = |it: &Planned| it.stream == own.stream && it.signalled;
        let first = self.transfers[..number]
            .iter()
            .rposition(is_checked)
            .unwrap_or(0);
        for (earlier, it) in (first..).zip(&self.transfers[first..=number]) {
            let is_excused =
                earlier != number && (it.is_cancelled || (it.is_at_risk && self.has_withdrawn));
            if it.stream == own.stream && !is_excused {
                let is_in_order = earlier == number || it.signalled || !it.has_signal;
                assert!(is_in_order && it.has_landed(), "a signal is early");
                // A get's source, or a put's destination, is the target's to reuse. A withdrawal has guarded more.
                if !(it.is_at_risk && self.has_withdrawn) {
                    it.guard(&self.network, usize::from(!it.is_get));
                }
            }
        }
    }
}

/// A signal adds its transfer's number.
struct Checker(Arc<Mutex<Ledger>>, Rng);

impl Counters for Checker {
    fn try_add(&mut self, _: u64, number: u64) -> Result<bool, Error> {
        if self.1.u8(..16) == 0 {
            return Ok(false);
        }
        let (ledger, number) = (&mut *self.0.lock().unwrap(), number as usize);
        assert!(
            !ledger.transfers[number].signalled,
            "a signal is applied twice"
        );
        ledger.check(number);
        ledger.transfers[number].signalled = true;
        Ok(true)
    }
}

/// Declared in the order in which they are dropped.
pub(crate) struct Exchange {
    /// The initiator's and the target's.
    queues: [rdma::Queue<Network>; 2],
    link: Link,
    /// For each end, a region that stays and one that is at risk.
    regions: [[Shared; 2]; 2],
    counters: Shared,
    agents: [rdma::Agent<Network>; 2],
    ledger: Arc<Mutex<Ledger>>,
    in_flight: Vec<(usize, TransferId)>,
    submitted: usize,
    window: usize,
    /// By stream, the last transfer whose notification has come.
    last_notified: [Option<usize>; STREAMS as usize],
}

impl Exchange {
    pub(crate) fn new(rig: &Rig, engines: [&Engine; 2], seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (count, window, bytes_max) =
            [(300, 200, 40), (40, 8, 9000), (12, 3, 70_000)][random.usize(..3)];
        let mut len = 1;
        let mut transfers: Vec<_> = (0..count)
            .map(|_| plan(&mut random, bytes_max, &mut len))
            .collect();
        let regions = engines.map(|engine| {
            [(); 2].map(|()| {
                let mut options = ExportOptions::default();
                options.needs_flush = random.u8(..8) == 0;
                let kind =
                    [MemoryKind::Host, MemoryKind::Cuda(0)][usize::from(random.u8(..4) == 0)];
                let arena = Arena::of_kind(engine, len, kind);
                arena.write(0, &pattern(random.u64(..), len));
                Shared::with(engine, arena, options)
            })
        });
        for it in &mut transfers {
            let [ours, theirs] = regions
                .each_ref()
                .map(|end| &end[usize::from(it.is_at_risk)]);
            let ends = if it.is_get {
                [theirs, ours]
            } else {
                [ours, theirs]
            };
            let addresses = |range: &Range<usize>| ends.map(|end| end.addresses(range.clone()));
            it.ends = it.ranges.iter().map(addresses).collect();
        }
        let ledger = Arc::new(Mutex::new(Ledger {
            transfers,
            has_withdrawn: false,
            network: rig.network.clone(),
        }));
        let mut options = ExportOptions::default();
        options.counters = Some(Box::new(Checker(Arc::clone(&ledger), random)));
        let agents = engines.map(|it| it.open_agent(7).unwrap());
        Self {
            queues: engines.map(|it| it.open_queue().unwrap()),
            link: agents[0].link(&agents[1].handle()).unwrap(),
            regions,
            counters: Shared::with(engines[1], Arena::new(engines[1], 8), options),
            agents,
            ledger,
            in_flight: Vec::new(),
            submitted: 0,
            window,
            last_notified: [None; _],
        }
    }

    /// Withdraws the initiator's (0) or the target's (1) region that is at risk.
    pub(crate) fn withdraw(&mut self, end: usize) {
        self.ledger.lock().unwrap().has_withdrawn = true;
        let shared = &mut self.regions[end][1];
        shared.withdraw();
        let all = shared.addresses(0..shared.remote.size() as usize);
        let network = &self.ledger.lock().unwrap().network;
        network.unguard(all.clone());
        network.guard(all);
    }

    /// Cancels one of the transfers in flight, if there is any.
    pub(crate) fn cancel(&mut self, random: &mut Rng) {
        if let Some(&(number, id)) = random.choice(&self.in_flight) {
            self.ledger.lock().unwrap().transfers[number].is_cancelled = true;
            self.queues[0].cancel(id);
        }
    }

    pub(crate) fn step(&mut self) -> Result<(), Error> {
        self.step_initiator()?;
        self.queues[1].progress();
        self.agents[1].take_notifications(|from, bytes| {
            let ledger = &mut *self.ledger.lock().unwrap();
            let number = usize::from_ne_bytes(bytes.try_into().unwrap());
            ledger.check(number);
            let it = &mut ledger.transfers[number];
            let last = self.last_notified[usize::from(it.stream)].replace(number);
            assert!(from == 7 && it.has_notification && last < Some(number));
            it.notified = true;
        });
        Ok(())
    }

    pub(crate) fn step_initiator(&mut self) -> Result<(), Error> {
        let count = self.ledger.lock().unwrap().transfers.len();
        while self.in_flight.len() < self.window && self.submitted < count {
            self.submit()?;
        }
        for (number, id) in std::mem::take(&mut self.in_flight) {
            match self.queues[0].test(id) {
                Ok(false) => self.in_flight.push((number, id)),
                Ok(true) => self.end(number, Ok(())),
                Err(error @ (Error::RegionWithdrawn | Error::Cancelled)) => {
                    self.end(number, Err(error))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<(), Error> {
        let (number, ledger) = (self.submitted, self.ledger.lock().unwrap());
        self.submitted += 1;
        let it = &ledger.transfers[number];
        let [ours, theirs] = self
            .regions
            .each_ref()
            .map(|end| &end[usize::from(it.is_at_risk)]);
        if ours.is_withdrawn() {
            drop(ledger);
            self.end(number, Err(Error::RegionWithdrawn));
            return Ok(());
        }
        let segments = Vec::from_iter(it.ranges.iter().map(|it| ours.segment(theirs, it.clone())));
        let (mut transfer, bytes) = (Transfer::put(&segments), number.to_ne_bytes());
        if it.is_get {
            transfer = Transfer::get(&segments);
        }
        if it.has_signal {
            transfer = transfer.with_signal(Signal::new(&self.counters.remote, 0, number as u64)?);
        }
        if it.has_notification {
            transfer = transfer.with_notification(&bytes);
        }
        let id = self.queues[0].submit(&self.link, it.stream, transfer)?;
        self.in_flight.push((number, id));
        Ok(())
    }

    fn end(&self, number: usize, result: Result<(), Error>) {
        let ledger = &mut *self.ledger.lock().unwrap();
        let it = &mut ledger.transfers[number];
        match result {
            Ok(()) => assert!(it.has_landed(), "a transfer is done early"),
            Err(Error::Cancelled) => assert!(it.is_cancelled),
            Err(_) => assert!(
                it.is_at_risk && ledger.has_withdrawn,
                "a bystander has failed"
            ),
        }
        if !it.is_at_risk && !it.is_cancelled {
            (0..2).for_each(|end| it.guard(&ledger.network, end));
        }
        it.result = Some(result);
    }

    pub(crate) fn progress(&self) -> usize {
        let count = |it: &Planned| {
            usize::from(it.signalled) + usize::from(it.notified) + it.result.iter().count()
        };
        self.ledger
            .lock()
            .unwrap()
            .transfers
            .iter()
            .map(count)
            .sum()
    }

    pub(crate) fn has_signalled(&self) -> bool {
        self.ledger
            .lock()
            .unwrap()
            .transfers
            .iter()
            .any(|it| it.signalled)
    }

    pub(crate) fn has_all_results(&self) -> bool {
        let ledger = self.ledger.lock().unwrap();
        ledger.transfers.iter().all(|it| it.result.is_some())
    }

    /// Whether every transfer has ended, and each that succeeded has been applied.
    pub(crate) fn is_done(&self) -> bool {
        let is_applied =
            |it: &Planned| it.signalled == it.has_signal && it.notified == it.has_notification;
        let is_done = |it: &Planned| {
            it.result
                .is_some_and(|result| result.is_err() || is_applied(it))
        };
        self.ledger.lock().unwrap().transfers.iter().all(is_done)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.counters.withdraw();
        self.regions.iter_mut().flatten().for_each(Shared::withdraw);
        let network = &self.ledger.lock().unwrap().network;
        for shared in self.regions.iter().flatten() {
            network.unguard(shared.addresses(0..shared.remote.size() as usize));
        }
    }
}

/// A transfer whose segments lie from `used` on.
fn plan(random: &mut Rng, bytes_max: usize, used: &mut usize) -> Planned {
    let ranges = (0..[0, 1, 1, 1, 3][random.usize(..5)]).map(|_| {
        let start = *used;
        *used += random.usize(8..bytes_max);
        start..*used
    });
    Planned {
        ranges: ranges.collect(),
        stream: random.u16(..STREAMS),
        is_get: random.u8(..6) == 0,
        is_at_risk: random.u8(..4) == 0,
        has_signal: random.bool(),
        has_notification: random.u8(..4) == 0,
        is_cancelled: false,
        ends: Vec::new(),
        signalled: false,
        notified: false,
        result: None,
    }
}
