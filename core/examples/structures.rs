//! The four structures alone, with no rail and no protocol: two threads hand each other numbered
//! blocks in pooled buffers, as the two halves of a KV-cache mover might.
//!
//! Run it with `cargo run -p multirail-core --example structures`.

use std::error::Error;
use std::ptr::NonNull;
use std::thread;

use multirail_core::freelist::{Config, EntryOf, FreeList, Hooks};
use multirail_core::idpool::{self, IdPool};
use multirail_core::memory::{HeapPages, Memory, MemoryKind};
use multirail_core::mr_cache::{AcquireError, Lease, MrCache};
use multirail_core::msgbuff::{MsgBuff, Seq, Status};

const PAGE_BYTES: usize = 4096;
const BLOCK_BYTES: usize = 1024;
const BLOCKS: u16 = 1000;
const WINDOW: usize = 8;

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
type Window<'a> = MsgBuff<EntryOf<Nic<'a>>, ()>;

fn produce<'a>(pool: &Pool<'a>, window: &Window<'a>) {
    for seq in (0..BLOCKS).map(Seq) {
        while window.status(seq) == Status::OutOfWindow {
            thread::yield_now();
        }
        // Taking never allocates or registers: growing is the caller's choice.
        let mut block = loop {
            match pool.take() {
                Some(block) => break block,
                None => _ = pool.grow().expect("there are keys and memory left"),
            }
        };
        block.bytes_mut().fill(seq.0 as u8);
        assert!(window.publish(seq, block).is_ok(), "{seq:?} was refused");
    }
}

fn consume<'a>(pool: &Pool<'a>, window: &Window<'a>) -> Result<(), Box<dyn Error>> {
    for seq in (0..BLOCKS).map(Seq) {
        let block = loop {
            match window.claim(seq) {
                Some(block) => break block,
                None => thread::yield_now(),
            }
        };
        assert_eq!(block.bytes(), [seq.0 as u8; BLOCK_BYTES]);

        // These bytes lie in registered pages, so the cache answers without taking a key.
        let lease = pool.hooks().register(block.bytes().into())?;
        assert_eq!(lease.id, block.registration().id);

        pool.put(block);
        window.complete(seq)?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let keys = IdPool::new(16);
    let nic = Nic {
        keys: &keys,
        cache: MrCache::new(PAGE_BYTES),
    };
    let pool = FreeList::new(Config::new(BLOCK_BYTES, 4), nic, HeapPages::new(PAGE_BYTES))?;
    let window = MsgBuff::new(WINDOW, Seq(0));

    thread::scope(|scope| {
        scope.spawn(|| produce(&pool, &window));
        consume(&pool, &window)
    })?;
    println!("{BLOCKS} blocks went through {} buffers", pool.capacity());

    drop((window, pool));
    assert!((0..keys.count()).all(|id| keys.take() == Ok(id)));
    Ok(())
}
