//! One message's way through all four structures.

use core::ptr::NonNull;

use multirail_core::freelist::{Config, FreeList, Hooks};
use multirail_core::idpool::{self, IdPool};
use multirail_core::memory::{Memory, MemoryKind, Pages};
use multirail_core::mr_cache::{AcquireError, Lease, MrCache};
use multirail_core::msgbuff::{MsgBuff, Seq};

use crate::machine::PAGES;

/// Gives each registered range a key.
struct Keys(MrCache<u32>, IdPool);

impl Hooks for Keys {
    type Item = ();
    type Registration = Lease<u32>;
    type Error = AcquireError<idpool::Error>;

    fn register(&self, bytes: NonNull<[u8]>) -> Result<Lease<u32>, Self::Error> {
        let memory = Memory::new(bytes.addr().get(), bytes.len(), MemoryKind::Host);
        self.0.acquire(&memory, |_| self.1.take())
    }

    fn init(&self) -> Result<(), Self::Error> {
        Ok(())
    }
}

pub(crate) fn exercise() {
    // With one key, a second registration can only be a cache hit.
    let keys = Keys(MrCache::new(PAGES.page_size()), IdPool::new(1));
    let list = FreeList::new(Config::new(5, 1), keys, PAGES).unwrap();
    list.grow().unwrap();
    let mut sent = list.take().unwrap();
    sent.bytes_mut().copy_from_slice(b"hello");

    let window = MsgBuff::<_, ()>::new(2, Seq(0));
    assert!(window.publish(Seq(0), sent).is_ok());
    let received = window.claim(Seq(0)).unwrap();
    assert_eq!(received.bytes(), b"hello");
    assert_eq!(*list.hooks().register(received.bytes().into()).unwrap(), 0);
    list.put(received);
}
