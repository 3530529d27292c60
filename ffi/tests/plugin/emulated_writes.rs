//! An embedder's one-sided transfers on devices whose protocol is SENDRECV. A p4d's NICs have no RDMA
//! write, so libfabric carries each as messages.

use std::sync::atomic::{AtomicU64, Ordering};

use multirail::config::{Config, Protocol};
use multirail::raw::{self, ExportOptions, MemoryKind, RemoteRegion, Segment, Signal, Transfer};
use multirail::{Handle, Runtime, TransferError};

use crate::buffers::Memory;
use crate::cuda::{Allocation, Gpu};
use crate::job::{Job, finish_all};
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::die_here;
use crate::traffic::{poll, until};

/// One packet, several, and more than a stripe.
const PAGE_BYTES: [u32; 4] = [1, 4096, 20_000, 300_000];
const LEN: usize = 1 << 19;

/// One rank's agent, with a region in the setup's memory and a counter in the host's.
struct Party {
    link: raw::Link,
    queue: raw::Queue,
    region: raw::Region,
    _counter_region: raw::Region,
    agent: raw::Agent,
    counter: &'static AtomicU64,
    on_gpu: Option<Allocation>,
    their_region: RemoteRegion,
    their_counter: RemoteRegion,
    _context: raw::Context,
}

impl Party {
    fn meet(rank: &Rank, content: Vec<u8>) -> Self {
        let runtime = Runtime::new(Config::from_env().unwrap()).unwrap();
        assert_eq!(runtime.devices()[0].protocol, Protocol::SendRecv);
        let context = runtime.context_for_transfers();
        let engine = context.engine(0).unwrap();
        let export = |memory: raw::Memory| {
            let mut options = ExportOptions::default();
            options.needs_flush = memory.kind != MemoryKind::Host;
            // SAFETY: it outlives the region, and is read only while no transfer names it.
            let registration = unsafe { engine.register(memory) }.unwrap();
            registration.export(options).unwrap()
        };
        let on_host = |start, len| raw::Memory::new(start, len, MemoryKind::Host);
        let on_gpu = (Setup::current().memory != Memory::Host).then(|| Gpu::enter().allocate(LEN));
        let region = export(match &on_gpu {
            Some(it) => {
                Gpu::enter().write(it.start(), &content);
                let gpu = runtime.devices()[0].gpu.unwrap();
                gpu.memory_at(it.start(), LEN).unwrap()
            }
            None => on_host(content.leak().as_mut_ptr().expose_provenance(), LEN),
        });
        let counter: &AtomicU64 = Box::leak(Box::default());
        let counter_region = export(on_host(counter.as_ptr().expose_provenance(), 8));
        let agent = engine.open_agent(rank.number as u32).unwrap();
        let exchange = |topic: &str, ours: &[u8]| {
            rank.tell(&format!("{topic}-{}", rank.number), ours);
            rank.hear(&format!("{topic}-{}", 1 - rank.number))
        };
        let theirs = |topic, ours: &raw::Region| {
            let bytes = exchange(topic, &ours.descriptor().to_bytes());
            RemoteRegion::from_bytes(&bytes.try_into().unwrap()).unwrap()
        };
        let handle = exchange("agent", &agent.handle().to_bytes());
        let handle = Handle::from_bytes(&handle.try_into().unwrap()).unwrap();
        Self {
            link: agent.link(&handle).unwrap(),
            queue: engine.open_queue().unwrap(),
            their_region: theirs("region", &region),
            their_counter: theirs("counter", &counter_region),
            region,
            _counter_region: counter_region,
            agent,
            counter,
            on_gpu,
            _context: context,
        }
    }

    fn content(&self) -> Vec<u8> {
        let start = self.region.memory().start;
        match self.on_gpu {
            Some(_) => Gpu::enter().read(start, LEN),
            // SAFETY: the memory was leaked, and no transfer names it now.
            None => unsafe { std::slice::from_raw_parts(start as *const u8, LEN) }.to_vec(),
        }
    }

    /// The first bytes of both regions, in pages of each size.
    fn pages(&self) -> Vec<Segment> {
        let mut offset = 0;
        let page = |len: u32| {
            let at = offset;
            offset += u64::from(len);
            Segment::new(&self.region, at, &self.their_region, at, len).unwrap()
        };
        PAGE_BYTES.map(page).into()
    }

    fn run(&mut self, transfer: Transfer<'_>) -> Result<(), TransferError> {
        let id = self.queue.submit(&self.link, 0, transfer)?;
        let outcome = poll(|| Ok(self.queue.test(id).map(|it| it.then_some(())).transpose()));
        outcome.unwrap()
    }

    fn next_notification(&self) -> (u32, Vec<u8>) {
        let mut found = None;
        until(|| {
            (self.agent).take_notifications(|from, bytes| found = Some((from, bytes.to_vec())));
            found.is_some()
        });
        found.unwrap()
    }
}

fn pattern(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn setups() -> Vec<Setup> {
    let p4d = [Setup::P4D, Setup::P4D_OLD];
    let on_gpu = p4d.map(|it| it.with(Memory::GpuPointer));
    [&p4d[..], &on_gpu, &[Setup::TCP_SENDRECV]].concat()
}

#[test]
fn puts_gets_signals_and_notifications_work_where_the_protocol_is_sendrecv() {
    let scenario = |rank: &Rank| {
        let mut party = Party::meet(rank, pattern(rank.number as u64));
        let (pages, moved) = (party.pages(), PAGE_BYTES.iter().sum::<u32>() as usize);
        let expected = [&pattern(0)[..moved], &pattern(1)[moved..]].concat();
        if rank.number == 0 {
            let signal = Signal::new(&party.their_counter, 0, 7).unwrap();
            let put = Transfer::put(&pages).with_signal(signal);
            party.run(put.with_notification(b"put")).unwrap();
            rank.hear("checked");
            let all = Segment::new(&party.region, 0, &party.their_region, 0, LEN as u32).unwrap();
            (party.run(Transfer::get(&[all]).with_notification(b"got"))).unwrap();
            assert!(party.content() == expected);
        } else {
            until(|| party.counter.load(Ordering::Acquire) == 7);
            assert!(party.content() == expected);
            assert_eq!(party.next_notification(), (0, b"put".into()));
            rank.tell("checked", &[]);
            assert_eq!(party.next_notification(), (0, b"got".into()));
        }
        rank.barrier("done");
        Ok(())
    };
    let job = |setup| Job::of(2).on(setup).start(scenario);
    finish_all(setups().into_iter().map(job));
}

/// The NIC serves a read by itself, so that overtakes a write which the provider has only buffered.
#[test]
fn an_emulated_put_that_is_done_is_in_place() {
    Job::of(2).on(Setup::P4D).run(|rank| {
        let mut party = Party::meet(rank, pattern(rank.number as u64));
        if rank.number == 0 {
            for at in (0..20).map(|it| 64 * it) {
                let page = [Segment::new(&party.region, at, &party.their_region, at, 64).unwrap()];
                party.run(Transfer::put(&page)).unwrap();
                party.run(Transfer::get(&page)).unwrap();
            }
            assert!(party.content() == pattern(0));
        }
        rank.barrier("done");
        Ok(())
    });
}

/// Runs `transfer` until its peer has died. Returns whether the engine has closed, once the memory is given back.
fn closes_after_a_death(rank: &Rank, transfer: fn(&[Segment]) -> Transfer<'_>) -> bool {
    let mut party = Party::meet(rank, pattern(0));
    let pages = party.pages();
    if rank.number == 1 {
        rank.hear("linked");
        die_here();
    }
    party.run(transfer(&pages)).unwrap();
    rank.tell("linked", &[]);
    let error = std::iter::repeat_with(|| party.run(transfer(&pages))).find_map(Result::err);
    assert!(
        matches!(error, Some(TransferError::Lost { .. })),
        "{error:?}"
    );
    let engine = party.agent.engine().clone();
    drop((party.link, party.region));
    engine.is_closed()
}

/// The provider keeps a write that has failed, so only closing the engine frees its source.
#[test]
fn an_emulated_put_to_a_dead_peer_fails_and_closes_the_engine() {
    Job::of(2).on(Setup::P4D).victim(1).run(|rank| {
        assert!(closes_after_a_death(rank, |it| Transfer::put(it)));
        Ok(())
    });
}

#[test]
fn a_get_from_a_dead_peer_fails_and_leaves_the_engine_to_other_peers() {
    for setup in [Setup::P4D, Setup::P4D_OLD] {
        Job::of(2).on(setup).victim(1).run(|rank| {
            assert!(!closes_after_a_death(rank, |it| Transfer::get(it)));
            Ok(())
        });
    }
}
