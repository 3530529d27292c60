//! One rank of a group, and its windows in whichever memory the job's setup names.

use std::thread;

use multirail_nccl_abi::client::rma::{
    CollComm, Context, Instance, Listener, Proxy, Request, Signal, Span, Window,
};
use multirail_nccl_abi::client::{self, Handle, Result};
use multirail_nccl_abi::rma::{MrFlags, Version};

use crate::buffers::{Memory, Unregistered};
use crate::cuda::Gpu;
use crate::rank::Rank;
use crate::setup::Setup;
use crate::traffic::{fill, poll, until};

/// As NCCL registers its arrays of signals.
pub(crate) const SIGNALS: MrFlags = MrFlags::FORCE_SO.union(MrFlags::SIGNAL_NEVER_RESET);
pub(crate) const P5_GPU: Setup = Setup::P5.with(Memory::GpuPointer);

/// Starts the net table and then the one of `version`, as NCCL does.
pub(crate) fn init(rank: &Rank, version: Version) -> Result<(client::Context, Instance)> {
    let plugin = rank.load();
    Ok((plugin.init(1)?, plugin.rma(Some(version))?.init(1)?))
}

/// Listens, and gathers every rank's handle.
pub(crate) fn listen(rank: &Rank, instance: &Instance) -> Result<(Listener, Vec<Handle>)> {
    let listener = instance.listen(Setup::current().device)?;
    rank.tell(&format!("rma-{}", rank.number), &listener.handle().0);
    let hear = |other| Handle(rank.hear(&format!("rma-{other}")).try_into().unwrap());
    Ok((listener, (0..rank.count).map(hear).collect()))
}

/// Runs `work` for each item at once, as a collective call needs.
pub(crate) fn at_once<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let (items, work) = (items.into_iter().enumerate(), &work);
        let threads = Vec::from_iter(items.map(|(at, it)| scope.spawn(move || work(at, it))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub(crate) struct Member {
    pub(crate) proxy: Proxy,
    pub(crate) set: Context,
    pub(crate) comm: CollComm,
}

impl Member {
    /// Joins the job's other ranks, with one context, through the newest table.
    pub(crate) fn join(rank: &Rank) -> Result<Self> {
        Self::join_as(rank, Version::V16, 1)
    }

    /// The net context is finalized at once: NCCL too ends it first.
    pub(crate) fn join_as(rank: &Rank, version: Version, contexts: usize) -> Result<Self> {
        let (listener, handles) = listen(rank, &init(rank, version)?.1)?;
        Self::new(listener.connect(&handles, rank.number)?, contexts)
    }

    /// All the ranks of a group, in this process.
    pub(crate) fn group<const N: usize>(instances: [&Instance; N]) -> Result<[Self; N]> {
        let listen = |it: &Instance| it.listen(Setup::current().device);
        let listeners = instances
            .map(listen)
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let handles = Vec::from_iter(listeners.iter().map(Listener::handle));
        let members = at_once(listeners, |rank, it| {
            Self::new(it.connect(&handles, rank)?, 1)
        })?;
        Ok(members.try_into().ok().unwrap())
    }

    fn new((comm, proxy): (CollComm, Proxy), contexts: usize) -> Result<Self> {
        let set = comm.create_context(contexts.try_into().unwrap())?;
        Ok(Self { proxy, set, comm })
    }

    /// Signals `to` once, and waits until that is done.
    pub(crate) fn signal(&mut self, to: usize, signal: Signal<'_>) -> Result<()> {
        let request = self.proxy.iput_signal(self.set.to(0, to), None, signal)?;
        finish(&mut self.proxy, [request])
    }

    /// Makes progress until `condition` holds.
    pub(crate) fn until(&mut self, mut condition: impl FnMut() -> bool) -> Result<()> {
        poll(|| {
            self.proxy.progress(&self.set)?;
            Ok(condition().then_some(()))
        })
    }
}

/// Tests each request until it is done, and calls nothing else.
pub(crate) fn finish<'c>(
    proxy: &mut Proxy,
    requests: impl IntoIterator<Item = Request<'c>>,
) -> Result<()> {
    (requests.into_iter()).try_for_each(|mut it| poll(|| Ok(proxy.test(&mut it)?.then_some(()))))
}

/// Registers `len` zeroes, or as a dmabuf the whole pages that hold them.
pub(crate) fn register(comm: &CollComm, len: usize, flags: MrFlags) -> Result<Window> {
    match Unregistered::new(len) {
        Unregistered::Host(len) => comm.register(len, flags),
        Unregistered::Gpu(memory) => comm.register_gpu(memory, flags),
        // SAFETY: the dmabuf was exported from those pages.
        Unregistered::Exported(pages, fd) => unsafe { comm.register_dma_buf(pages, fd, flags) },
    }
}

/// `len` bytes of one window, at `local` here and `remote` at the peer.
pub(crate) fn span(window: &Window, local: usize, remote: usize, len: usize) -> Span<'_> {
    Span {
        local: window.at(local),
        remote: window.at(remote),
        len,
    }
}

/// Puts `len` bytes of message `seed` at `offset`.
pub(crate) fn write(window: &Window, offset: usize, len: usize, seed: usize) {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    match Setup::current().memory {
        Memory::Host => window.write(offset, &bytes),
        _ => Gpu::enter().write(window.as_ptr().addr() + offset, &bytes),
    }
}

/// What the memory's owner sees, with no flush.
pub(crate) fn read(window: &Window, offset: usize, len: usize) -> Vec<u8> {
    match Setup::current().memory {
        Memory::Host => window.read(offset, len),
        _ => Gpu::enter().read(window.as_ptr().addr() + offset, len),
    }
}

/// A signal is done once it has reached its target, which may apply it a little later.
#[track_caller]
pub(crate) fn assert_reaches(window: &Window, offset: usize, sum: u64) {
    until(|| counter(window, offset) >= sum);
    assert_eq!(counter(window, offset), sum);
}

pub(crate) fn counter(window: &Window, offset: usize) -> u64 {
    match Setup::current().memory {
        Memory::Host => window.counter(offset),
        _ => u64::from_ne_bytes(read(window, offset, 8).try_into().unwrap()),
    }
}
