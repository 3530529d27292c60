//! The traffic of a mixture of experts: each rank dispatches tokens to every rank, which sends them
//! back to be combined. The data is checked at the moment that its signal shows.

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::rma::{Context, Proxy, Request, Signal, Window};
use multirail_nccl_abi::rma::MrFlags;

use super::member::{Member, SIGNALS, counter, read, register, span, write};
use crate::rank::Rank;
use crate::traffic::{KIB, assert_filled, poll};

pub(crate) const CONTEXTS: usize = 3;

/// The sizes of the tokens that go to one rank. Together they fit a slot.
const BATCHES: [&[usize]; 5] = [
    &[],
    &[8],
    &[1, 7 * KIB, 100],
    &[14 * KIB; 3],
    &[144 * KIB, 8],
];
const SLOT_BYTES: usize = 160 * KIB;

/// A window has these areas, each with a slot and a counter for every rank.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Area {
    Tokens,
    Dispatched,
    Combined,
}

pub(crate) struct Experts<'a> {
    rank: &'a Rank,
    data: Window,
    signals: Window,
    rounds: usize,
}

impl<'a> Experts<'a> {
    pub(crate) fn new(rank: &'a Rank, member: &Member) -> Result<Self> {
        Ok(Self {
            rank,
            data: register(&member.comm, 3 * rank.count * SLOT_BYTES, MrFlags::empty())?,
            signals: register(&member.comm, 3 * rank.count * 8, SIGNALS)?,
            rounds: 0,
        })
    }

    /// One dispatch and one combine.
    pub(crate) fn round(&mut self, Member { proxy, set, .. }: &mut Member) -> Result<()> {
        self.rounds += 1;
        let (me, mut requests, mut awaited) = (self.rank.number, Vec::new(), Vec::new());
        for peer in 0..self.rank.count {
            let (seed, batch) = self.batch(me, peer);
            write(
                &self.data,
                self.slot(Area::Tokens, peer),
                batch.iter().sum(),
                seed,
            );
            requests.extend(self.send(proxy, set, peer, batch, Area::Dispatched)?);
            awaited.extend([(Area::Dispatched, peer), (Area::Combined, peer)]);
        }
        poll(|| {
            proxy.progress(set)?;
            for (area, peer) in awaited.extract_if(.., |it| self.has_come(it.0, it.1)) {
                if area == Area::Dispatched {
                    let batch = self.batch(peer, me).1;
                    requests.extend(self.send(proxy, set, peer, batch, Area::Combined)?);
                }
            }
            for mut request in std::mem::take(&mut requests) {
                if !proxy.test(&mut request)? {
                    requests.push(request);
                }
            }
            Ok((awaited.is_empty() && requests.is_empty()).then_some(()))
        })
    }

    /// Checks that no signal was applied twice. No rank may start another round.
    pub(crate) fn finish(self) {
        self.rank.barrier("combined");
        for area in [Area::Dispatched, Area::Combined] {
            for peer in 0..self.rank.count {
                assert_eq!(self.signalled(area, peer), self.rounds);
            }
        }
        self.rank.barrier("counted");
    }

    /// Whether this round's signal shows. If so, all that it vouches for must be there.
    fn has_come(&self, area: Area, peer: usize) -> bool {
        let signalled = self.signalled(area, peer);
        // A peer sends nothing of the next round to this area until we have answered.
        assert!(signalled <= self.rounds, "a signal was applied twice");
        if signalled == self.rounds {
            let (seed, batch) = match area {
                Area::Dispatched => self.batch(peer, self.rank.number),
                _ => self.batch(self.rank.number, peer),
            };
            assert_filled(
                &read(&self.data, self.slot(area, peer), batch.iter().sum()),
                seed,
            );
        }
        signalled == self.rounds
    }

    /// Puts each token into `area` at `peer`, from the area before it here, and signals.
    fn send<'c>(
        &self,
        proxy: &mut Proxy,
        set: &'c Context,
        peer: usize,
        batch: &[usize],
        area: Area,
    ) -> Result<Vec<Request<'c>>> {
        let source = match area {
            Area::Dispatched => Area::Tokens,
            _ => Area::Dispatched,
        };
        let (me, mut offset) = (self.rank.number, 0);
        let (from, to) = (self.slot(source, peer), self.slot(area, me));
        let mut tokens = Vec::from_iter(batch.iter().map(|&len| {
            offset += len;
            span(&self.data, from + offset - len, to + offset - len, len)
        }));
        // NCCL sends a signal with the last put, or apart and yet marked weak.
        let last = tokens.pop_if(|_| self.rounds.is_multiple_of(2));
        let mut signal = Signal::increment(self.signals.at(8 * self.index(area, me)));
        signal.is_strong = last.is_some();
        let target = set.to((self.rounds + peer) % CONTEXTS, peer);
        let put = |token| proxy.iput(target.with_more_to_follow(), Some(token));
        let mut requests = tokens.into_iter().map(put).collect::<Result<Vec<_>>>()?;
        requests.push(proxy.iput_signal(target, last, signal)?);
        Ok(requests)
    }

    /// The seed and the sizes of what `from` dispatches to `to` in this round.
    fn batch(&self, from: usize, to: usize) -> (usize, &'static [usize]) {
        let seed = (self.rounds * self.rank.count + from) * self.rank.count + to;
        (seed, BATCHES[(self.rounds + 2 * from + to) % BATCHES.len()])
    }

    fn signalled(&self, area: Area, peer: usize) -> usize {
        counter(&self.signals, 8 * self.index(area, peer)) as usize
    }

    fn slot(&self, area: Area, peer: usize) -> usize {
        SLOT_BYTES * self.index(area, peer)
    }

    fn index(&self, area: Area, peer: usize) -> usize {
        area as usize * self.rank.count + peer
    }
}
