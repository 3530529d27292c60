//! A warm data path allocates nothing. This counts Rust's heap; the provider's own is not ours.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use multirail::config::{Config, Protocol};
use multirail::raw::{Segment, Signal, Transfer};

use crate::rig::{self, Link, SLOT_BYTES, four_rails, retry};

/// Several times round every window and pool.
const MESSAGES: usize = 300;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator. The other methods go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_of(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[track_caller]
fn assert_allocates_nothing(config: Config, message: impl Fn(&mut Link)) {
    let (_process, runtime) = rig::start(config);
    let (here, there) = (runtime.context(), runtime.context());
    let mut link = None;
    let set_up = allocations_of(|| {
        link = Some(Link::new(
            &here.engine(0).unwrap(),
            &there.engine(0).unwrap(),
        ))
    });
    assert!(set_up > 0, "the counter is not counting");
    let mut link = link.unwrap();
    (0..MESSAGES / 10).for_each(|_| message(&mut link));
    assert_eq!(
        allocations_of(|| (0..MESSAGES).for_each(|_| message(&mut link))),
        0
    );
}

#[test]
fn eager_messages() {
    assert_allocates_nothing(four_rails(), |link| {
        // Only an eager send is taken before its receive is posted.
        let send = link.send(0, 4096);
        let receive = link.receive::<1>();
        link.finish(receive, [send], [4096]);
    });
}

#[test]
fn small_writes() {
    let mut config = four_rails();
    config.eager_bytes_max = None;
    assert_allocates_nothing(config, |link| link.carry([64]));
}

#[test]
fn striped_messages() {
    assert_allocates_nothing(four_rails(), |link| link.carry([SLOT_BYTES]));
}

#[test]
fn grouped_receives() {
    assert_allocates_nothing(four_rails(), |link| {
        link.carry([0, 1, 64, 8192, 8193, 300_000, 5, 20_000])
    });
}

#[test]
fn tagged_messages() {
    let mut config = four_rails();
    config.protocol = Some(Protocol::SendRecv);
    assert_allocates_nothing(config, |link| {
        link.carry([0]);
        link.carry([20_000]);
    });
}

#[test]
fn flushes() {
    assert_allocates_nothing(four_rails(), |link| {
        let flush = link
            .receiver
            .flush(link.into.slice(0, 64))
            .unwrap()
            .unwrap();
        retry(|| link.receiver.test(flush));
    });
}

#[test]
fn one_sided_transfers() {
    let (_process, runtime) = rig::start(four_rails());
    let contexts = [(); 2].map(|()| runtime.context());
    let engines = contexts.each_ref().map(|it| it.engine(0).unwrap());
    let memory = Link::new(&engines[0], &engines[1]);
    let agents = engines.each_ref().map(|it| it.open_agent(0).unwrap());
    let mut queues = engines.each_ref().map(|it| it.open_queue().unwrap());
    let link = agents[0].link(&agents[1].handle()).unwrap();
    let (local, target) = (memory.from.export(), memory.into.export());
    let remote = target.descriptor();
    let segments =
        [(8, 8), (16, 5000)].map(|(at, len)| Segment::new(&local, at, &remote, at, len).unwrap());
    let mut round = |count: usize| {
        let put = Transfer::put(&segments).with_signal(Signal::new(&remote, 0, 1).unwrap());
        let get = Transfer::get(&segments).with_notification(&[1; MESSAGES][..count]);
        for transfer in [put, get] {
            let id = queues[0].submit(&link, count as u16 % 4, transfer).unwrap();
            retry(|| {
                queues[1].progress();
                Ok(queues[0].test(id)?.then_some(()))
            });
        }
        retry(|| {
            let mut length = None;
            queues[1].progress();
            agents[1].take_notifications(|_, bytes| length = Some(bytes.len()));
            Ok(length)
        });
    };
    (MESSAGES - 100..MESSAGES).for_each(&mut round);
    assert_eq!(allocations_of(|| (0..MESSAGES).for_each(round)), 0);
}
