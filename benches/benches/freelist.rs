//! Take an entry, touch it and put it back.

use std::convert::Infallible;
use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::Mutex;

use crossbeam_queue::ArrayQueue;
use multirail_benches::{on_one_and_two_threads, run};
use multirail_core::freelist::{Config, FreeList, Hooks};
use multirail_core::memory::HeapPages;

const ENTRIES: usize = 256;

/// About the size of a request.
type Item = [usize; 16];

struct Requests;

impl Hooks for Requests {
    type Item = Item;
    type Registration = ();
    type Error = Infallible;

    fn register(&self, _: NonNull<[u8]>) -> Result<(), Infallible> {
        Ok(())
    }

    fn init(&self) -> Result<Item, Infallible> {
        Ok(Item::default())
    }
}

fn main() {
    let list = FreeList::new(Config::new(64, ENTRIES), Requests, HeapPages::new(4096)).unwrap();
    list.grow().unwrap();
    let stack = Mutex::new(vec![Box::<Item>::default(); ENTRIES]);
    let queue = ArrayQueue::new(ENTRIES * 2);
    (0..ENTRIES).for_each(|_| queue.push(Box::<Item>::default()).unwrap());

    run(|criterion| {
        on_one_and_two_threads(criterion, "freelist/ours", |_, n| {
            let mut entry = list.take().unwrap();
            entry[0] = n;
            list.put(black_box(entry));
        });
        on_one_and_two_threads(criterion, "freelist/mutex", |_, n| {
            let mut entry = stack.lock().unwrap().pop().unwrap();
            entry[0] = n;
            stack.lock().unwrap().push(black_box(entry));
        });
        on_one_and_two_threads(criterion, "freelist/crossbeam-queue", |_, n| {
            let mut entry = queue.pop().unwrap();
            entry[0] = n;
            queue.push(black_box(entry)).unwrap();
        });
    });
}
