//! Take an id and free it, in an empty pool and in a nearly exhausted one.

use std::hint::black_box;
use std::sync::Mutex;

use crossbeam_queue::ArrayQueue;
use multirail_benches::{on_one_and_two_threads, run};
use multirail_core::idpool::IdPool;

const IDS: u32 = 65_536;

struct LockedBitmap(Mutex<Vec<u64>>);

impl LockedBitmap {
    fn take(&self) -> Option<u32> {
        let mut words = self.0.lock().unwrap();
        let index = words.iter().position(|word| *word != u64::MAX)?;
        let bit = words[index].trailing_ones();
        words[index] |= 1 << bit;
        Some(index as u32 * 64 + bit)
    }

    fn free(&self, id: u32) {
        self.0.lock().unwrap()[id as usize / 64] &= !(1 << (id % 64));
    }
}

fn main() {
    run(|criterion| {
        for taken in [0, IDS - 100] {
            let pool = IdPool::new(IDS);
            let bitmap = LockedBitmap(Mutex::new(vec![0; IDS as usize / 64]));
            for _ in 0..taken {
                assert_eq!(pool.take().ok(), bitmap.take());
            }
            // A queue neither prefers low ids nor notices a double free.
            let queue = ArrayQueue::new(IDS as usize * 2);
            (taken..IDS).for_each(|id| queue.push(id).unwrap());

            let name = |alternative| format!("idpool/{taken} taken/{alternative}");
            on_one_and_two_threads(criterion, &name("ours"), |_, _| {
                pool.free(black_box(pool.take().unwrap())).unwrap();
            });
            on_one_and_two_threads(criterion, &name("mutex"), |_, _| {
                bitmap.free(black_box(bitmap.take().unwrap()));
            });
            on_one_and_two_threads(criterion, &name("crossbeam-queue"), |_, _| {
                queue.push(black_box(queue.pop().unwrap())).unwrap();
            });
        }
    });
}
