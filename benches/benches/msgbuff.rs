//! Publish, claim and complete a message. With two threads, one publishes and the other claims.

use std::hint::spin_loop;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};

use criterion::Criterion;
use dashmap::DashMap;
use multirail_benches::{run, time_threads};
use multirail_core::msgbuff::{MsgBuff, Seq};

const WINDOW: u16 = 64;

/// The alternatives do only what this benchmark needs: no requests, and completions in order.
trait Window: Sync {
    fn new() -> Self;
    /// False if `seq` is not yet in the window.
    fn publish(&self, seq: Seq, message: u64) -> bool;
    fn claim(&self, seq: Seq) -> Option<u64>;
    fn complete(&self, seq: Seq);
}

impl Window for MsgBuff<u64, u8> {
    fn new() -> Self {
        Self::new(WINDOW.into(), Seq(0))
    }

    fn publish(&self, seq: Seq, message: u64) -> bool {
        self.publish(seq, message).is_ok()
    }

    fn claim(&self, seq: Seq) -> Option<u64> {
        self.claim(seq)
    }

    fn complete(&self, seq: Seq) {
        self.complete(seq).unwrap();
    }
}

struct Locked(Mutex<(Seq, [Option<u64>; WINDOW as usize])>);

impl Window for Locked {
    fn new() -> Self {
        Self(Mutex::new((Seq(0), [None; WINDOW as usize])))
    }

    fn publish(&self, seq: Seq, message: u64) -> bool {
        let (tail, slots) = &mut *self.0.lock().unwrap();
        seq.since(*tail) < WINDOW
            && slots[usize::from(seq.0 % WINDOW)]
                .replace(message)
                .is_none()
    }

    fn claim(&self, seq: Seq) -> Option<u64> {
        self.0.lock().unwrap().1[usize::from(seq.0 % WINDOW)].take()
    }

    fn complete(&self, seq: Seq) {
        self.0.lock().unwrap().0 = seq.next();
    }
}

struct Mapped {
    tail: AtomicU16,
    messages: DashMap<Seq, u64>,
}

impl Window for Mapped {
    fn new() -> Self {
        Self {
            tail: AtomicU16::new(0),
            messages: DashMap::new(),
        }
    }

    fn publish(&self, seq: Seq, message: u64) -> bool {
        let tail = Seq(self.tail.load(Ordering::Acquire));
        seq.since(tail) < WINDOW && self.messages.insert(seq, message).is_none()
    }

    fn claim(&self, seq: Seq) -> Option<u64> {
        self.messages.remove(&seq).map(|(_, message)| message)
    }

    fn complete(&self, seq: Seq) {
        self.tail.store(seq.next().0, Ordering::Release);
    }
}

fn produce(window: &impl Window, n: u64) {
    while !window.publish(Seq(n as u16), n) {
        spin_loop();
    }
}

fn consume(window: &impl Window, n: u64) {
    while window.claim(Seq(n as u16)) != Some(n) {
        spin_loop();
    }
    window.complete(Seq(n as u16));
}

fn measure<W: Window>(criterion: &mut Criterion, name: &str) {
    for threads in [1, 2] {
        criterion.bench_function(&format!("msgbuff/{name}/threads/{threads}"), |bencher| {
            bencher.iter_custom(|messages| {
                let window = W::new();
                time_threads(threads, |thread| {
                    for n in 0..messages {
                        if thread == 0 {
                            produce(&window, n);
                        }
                        if thread == threads - 1 {
                            consume(&window, n);
                        }
                    }
                })
            });
        });
    }
}

fn main() {
    run(|criterion| {
        measure::<MsgBuff<u64, u8>>(criterion, "ours");
        measure::<Locked>(criterion, "mutex");
        measure::<Mapped>(criterion, "dashmap");
    });
}
