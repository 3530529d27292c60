//! The four structures alone, with no rail and no protocol: two threads hand each other numbered
//! blocks in pooled buffers, as the two halves of a KV-cache mover might.
//!
//! Run it with `cargo run -p multirail-core --example structures`.

use std::error::Error;
use std::ptr::NonNull;
use std::thread;

use multirail_core::freelist::{Config, FreeList, Guard, Hooks};
use multirail_core::idpool::{self, IdPool};
use multirail_core::memory::{HeapPages, Memory, MemoryKind};
use multirail_core::mr_cache::{AcquireError, Lease, MrCache};
use multirail_core::msgbuff::{MsgBuff, Seq, Status};

const PAGE_BYTES: usize = 4096;
const BLOCK_BYTES: usize = 1024;
const BLOCKS: u16 = 1000;
const WINDOW: usize = 8;
const IDLE_REGISTRATIONS: usize = 4;

/// Stands for a NIC's registration: a key from a limited supply, which goes back on drop.
struct Key<'a> {
    id: u32,
    keys: &'a IdPool,
}

impl Drop for Key<'_> {
    fn drop(&mut self) {
        self.keys.free(self.id).expect("a key has one owner");
    }
}

/// Registers each range once, however many users it has.
struct Nic<'a> {
    keys: &'a IdPool,
    cache: MrCache<Key<'a>>,
}

impl<'a> Hooks for Nic<'a> {
    type Item = ();
    type Registration = Lease<Key<'a>>;
    type Error = AcquireError<idpool::Error>;

    fn register(&self, bytes: NonNull<[u8]>) -> Result<Self::Registration, Self::Error> {
        let memory = Memory::new(bytes.addr().get(), bytes.len(), MemoryKind::Host);
        let keys = self.keys;
        self.cache
            .acquire(&memory, |_| keys.take().map(|id| Key { id, keys }))
    }

    fn init(&self) -> Result<(), Self::Error> {
        Ok(())
    }
}

type Pool<'a> = FreeList<Nic<'a>, HeapPages>;
type Block<'p, 'a> = Guard<Nic<'a>, HeapPages, &'p Pool<'a>>;
/// Blocks meet the names of those who wait for them.
type Window<'p, 'a> = MsgBuff<Block<'p, 'a>, &'static str>;

fn produce<'p, 'a>(pool: &'p Pool<'a>, window: &Window<'p, 'a>) {
    for seq in (0..BLOCKS).map(Seq) {
        while window.status(seq) == Status::OutOfWindow {
            thread::yield_now();
        }
        // Taking never allocates or registers: growing is the caller's choice.
        let mut block = loop {
            match Guard::take(pool) {
                Some(block) => break block,
                None => _ = pool.grow().expect("there are keys and memory left"),
            }
        };
        block.bytes_mut().fill(seq.0 as u8);
        assert!(window.publish(seq, block).is_ok(), "{seq:?} was refused");
    }
}

fn consume(nic: &Nic, window: &Window) -> Result<(), Box<dyn Error>> {
    for seq in (0..BLOCKS).map(Seq) {
        let block = loop {
            match window.claim(seq) {
                Some(block) => break block,
                None => thread::yield_now(),
            }
        };
        assert_eq!(block.bytes(), [seq.0 as u8; BLOCK_BYTES]);

        // These bytes lie in registered pages, so the cache answers without taking a key.
        let lease = nic.register(block.bytes().into())?;
        assert_eq!(lease.id, block.registration().id);

        // The guard puts the block back, as it would have on the way out of an error.
        drop(block);
        window.complete(seq)?;
    }
    Ok(())
}

/// Registers the caller's own memory for each use, and pays for that only once.
fn reuse_a_registration(nic: &Nic) -> Result<(), Box<dyn Error>> {
    let tensor = vec![0_u8; 4 * PAGE_BYTES];
    let memory = Memory::new(tensor.as_ptr().addr(), tensor.len(), MemoryKind::Host);
    let is_cached = || nic.cache.acquire(&memory, |_| Err("a miss")).is_ok();

    drop(nic.register(tensor.as_slice().into())?);
    assert!(is_cached());
    // The cache does not watch the address space, so it is told before the memory is freed.
    nic.cache.invalidate(&memory);
    assert!(!is_cached());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let keys = IdPool::new(16);
    let nic = Nic {
        keys: &keys,
        cache: MrCache::keeping_idle(PAGE_BYTES, IDLE_REGISTRATIONS),
    };
    reuse_a_registration(&nic)?;

    let pool = FreeList::new(Config::new(BLOCK_BYTES, 4), nic, HeapPages::new(PAGE_BYTES))?;
    let window = MsgBuff::new(WINDOW, Seq(0));

    // A request that is cancelled leaves its block to whoever asks next.
    assert!(window.wait(Seq(0), "an impatient reader").is_ok());
    assert_eq!(window.withdraw(Seq(0)), Some("an impatient reader"));

    thread::scope(|scope| {
        scope.spawn(|| produce(&pool, &window));
        consume(pool.hooks(), &window)
    })?;
    println!("{BLOCKS} blocks went through {} buffers", pool.capacity());

    drop(window);
    drop(pool);
    assert!((0..keys.count()).all(|id| keys.take() == Ok(id)));
    Ok(())
}
