//! Finds a listed range that covers a given one, with little sharing between threads.
//!
//! Each *level* cuts the address space into cells of 2^level bytes. A range belongs to the lowest
//! level whose cells are at least as long as it is, so however large, it touches one or two cells.
//! It is listed in the shards of the buckets that those hash to. A search looks at the cell of its
//! first byte, on its own level and each higher one in use.
//!
//! A bucket gets the next unused shard when it first lists a range. Most shards are not in the
//! CPU's cache. This way a miss reads no unused shard, and insertions touch new shards in sequence,
//! which the CPU prefetches.
//!
//! Lock order: `editing`, then one shard. Nothing is allocated or dropped under either.

use alloc::boxed::Box;

use allocator_api2::alloc::AllocError;

use super::span::Span;
use super::tree::{Node, Tree};
use crate::sync::{AtomicU16, AtomicU64, Mutex, Ordering};

/// Enough that 10,000 ranges seldom share a shard.
const SHARD_BITS: u32 = if cfg!(loom) { 1 } else { 15 };
const LEVELS: usize = u64::BITS as usize;
const NO_SHARD: u16 = u16::MAX;
static_assertions::const_assert!(SHARD_BITS < u16::BITS);

/// Fibonacci hashing, which spreads evenly spaced cells evenly.
fn bucket_of(address: u64, level: u32) -> usize {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let cell = (address >> level) ^ u64::from(level) << 32;
    (cell.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - SHARD_BITS)) as usize
}

/// The one or two buckets that list `span`.
fn buckets_of(span: Span) -> [Option<usize>; 2] {
    let [first, last] = [span.first, span.last].map(|address| bucket_of(address, span.level()));
    [Some(first), (last != first).then_some(last)]
}

/// Even a hit writes to the lock. On a shared cache line, threads that never ask for the same range
/// would still take that line from each other. `CachePadded` aligns to 128 bytes, which would double
/// the 2 MiB that the shards take.
#[repr(align(64))]
struct Shard<V>(Mutex<Tree<V>>);

struct Counts {
    ranges_on_level: [usize; LEVELS],
    shards_in_use: u16,
}

pub(super) struct Index<V> {
    /// Each bucket's shard, which is set once, under `editing`. A search that reads this or `levels`
    /// stale misses only a range whose insertion it raced, and `insert` searches again under that lock.
    buckets: Box<[AtomicU16]>,
    shards: Box<[Shard<V>]>,
    /// A bit for each level in use. Written under `editing`.
    levels: AtomicU64,
    /// Held while adding or removing a range, never for a hit.
    editing: Mutex<Counts>,
}

impl<V: Clone> Index<V> {
    pub(super) fn new() -> Self {
        let all = || 0..1 << SHARD_BITS;
        Self {
            buckets: all().map(|_| AtomicU16::new(NO_SHARD)).collect(),
            shards: all().map(|_| Shard(Mutex::new(Tree::EMPTY))).collect(),
            levels: AtomicU64::new(0),
            editing: Mutex::new(Counts {
                ranges_on_level: [0; LEVELS],
                shards_in_use: 0,
            }),
        }
    }

    fn shard(&self, bucket: usize) -> Option<&Shard<V>> {
        (self.shards).get(usize::from(self.buckets[bucket].load(Ordering::Relaxed)))
    }

    #[inline(always)]
    pub(super) fn find(&self, span: Span) -> Option<V> {
        let mut levels = self.levels.load(Ordering::Relaxed) & u64::MAX << span.level();
        while levels != 0 {
            if let Some(shard) = self.shard(bucket_of(span.first, levels.trailing_zeros()))
                && let Some(value) = shard.0.lock().find_covering(span.bounds())
            {
                return Some(value.clone());
            }
            levels &= levels - 1;
        }
        None
    }

    /// Lists `span`, unless a listed range covers it: then it returns that range's value.
    pub(super) fn insert(&self, span: Span, value: &V) -> Result<Option<V>, AllocError> {
        let mut nodes = [None, None];
        for (node, bucket) in nodes.iter_mut().zip(buckets_of(span).into_iter().flatten()) {
            *node = Some((bucket, Node::try_new(span.bounds(), value.clone())?));
        }
        // Declared after `nodes`, so unlocked before unused ones are freed.
        let mut counts = self.editing.lock();
        if let Some(winner) = self.find(span) {
            return Ok(Some(winner));
        }
        for (bucket, node) in nodes.iter_mut().filter_map(Option::take) {
            let shard = self.shard(bucket).unwrap_or_else(|| {
                let unused = counts.shards_in_use;
                counts.shards_in_use += 1;
                self.buckets[bucket].store(unused, Ordering::Relaxed);
                &self.shards[usize::from(unused)]
            });
            shard.0.lock().insert(node);
        }
        let on_level = &mut counts.ranges_on_level[span.level() as usize];
        *on_level += 1;
        if *on_level == 1 {
            self.levels.fetch_or(1 << span.level(), Ordering::Relaxed);
        }
        Ok(None)
    }

    /// Undoes the `insert` that added `span`.
    pub(super) fn remove(&self, span: Span) {
        let mut counts = self.editing.lock();
        let nodes =
            buckets_of(span).map(|bucket| self.shard(bucket?)?.0.lock().remove(span.bounds()));
        let on_level = &mut counts.ranges_on_level[span.level() as usize];
        *on_level -= 1;
        if *on_level == 0 {
            self.levels
                .fetch_and(!(1 << span.level()), Ordering::Relaxed);
        }
        drop(counts);
        drop(nodes);
    }
}
