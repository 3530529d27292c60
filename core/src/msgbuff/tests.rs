use alloc::collections::VecDeque;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;

use proptest::prelude::*;
use static_assertions::{assert_impl_all, assert_not_impl_any};

use super::*;
use crate::testing::{on_flaky_threads, seeded};

assert_impl_all!(MsgBuff<core::cell::Cell<u8>, u8>: Send, Sync);
assert_not_impl_any!(MsgBuff<Rc<u8>, u8>: Send, Sync);
assert_not_impl_any!(MsgBuff<u8, Rc<u8>>: Send, Sync);
#[cfg(not(loom))]
static_assertions::const_assert_eq!(size_of::<Slot<u64, u8>>(), 24);

#[test]
fn refuses_bad_windows() {
    for window in [0, 3, WINDOW_MAX * 2] {
        let made = MsgBuff::<(), ()>::try_new(window, Seq(0));
        assert_eq!(made.err(), Some(NewError::BadWindow));
    }
}

#[test]
fn drain_gives_back_what_is_parked_oldest_first() {
    let mut buff = MsgBuff::new(4, Seq(u16::MAX));
    buff.publish(Seq(1), 'm').unwrap();
    buff.wait(Seq(u16::MAX), 7).unwrap();
    buff.publish(Seq(0), 'c').unwrap();
    assert_eq!(buff.claim(Seq(0)), Some('c'));
    assert_eq!(
        buff.drain().collect::<Vec<_>>(),
        [
            (Seq(u16::MAX), Parked::Request(7)),
            (Seq(1), Parked::Message('m'))
        ]
    );
    assert_eq!(buff.drain().count(), 0);
    assert_eq!(buff.status(Seq(0)), Status::InProgress);
    assert_eq!(buff.status(Seq(1)), Status::NotStarted);
}

#[test]
fn withdraws_only_the_request_of_that_number() {
    let buff = MsgBuff::new(2, Seq(0));
    buff.wait(Seq(0), 7).unwrap();
    buff.publish(Seq(1), 'm').unwrap();
    // The first of these shares a slot with the request.
    let withdrawn = [2, 1, 0, 0].map(|seq| buff.withdraw(Seq(seq)));
    assert_eq!(withdrawn, [None, None, Some(7), None]);
    assert_eq!(buff.status(Seq(0)), Status::NotStarted);
    assert_eq!(buff.claim(Seq(1)), Some('m'));
}

#[test]
fn drops_each_value_once() {
    let value = Rc::new(());
    let buff = MsgBuff::new(4, Seq(0));
    buff.publish(Seq(0), value.clone()).unwrap();
    buff.wait(Seq(1), value.clone()).unwrap();
    buff.publish(Seq(2), value.clone()).unwrap();
    buff.wait(Seq(2), value.clone()).unwrap();
    buff.wait(Seq(3), value.clone()).unwrap();
    buff.withdraw(Seq(3)).unwrap();
    assert_eq!(Rc::strong_count(&value), 3);
    drop(buff);
    assert_eq!(Rc::strong_count(&value), 1);
}

#[test]
fn two_threads_pair_every_number_through_many_wraps() {
    const NUMBERS: u32 = 5 << 16;
    let buff = MsgBuff::new(1024, Seq(0));
    let meetings = AtomicU32::new(0);
    on_flaky_threads(2, |thread| {
        let arrive = [MsgBuff::publish, MsgBuff::wait][thread];
        for number in 0..NUMBERS {
            let seq = Seq(number as u16);
            let pair = loop {
                match arrive(&buff, seq, number) {
                    Ok(pair) => break pair,
                    Err(refused) => assert_eq!(refused.reason, Reason::OutOfWindow),
                }
                std::thread::yield_now();
            };
            if let Some(pair) = pair {
                assert_eq!(pair, (number, number));
                meetings.fetch_add(1, Ordering::Relaxed);
                buff.complete(seq).unwrap();
            }
        }
    });
    assert_eq!(meetings.into_inner(), NUMBERS);
    assert_eq!(buff.tail(), Seq(0));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Vacant,
    Message(usize),
    Request(usize),
    Met,
    Done,
}

/// The window as a queue of stages that starts at the tail.
struct Model {
    tail: Seq,
    stages: VecDeque<Stage>,
}

type Arrival = Result<Option<(usize, usize)>, Refused<usize>>;

impl Model {
    fn stage(&mut self, seq: Seq) -> Result<&mut Stage, Reason> {
        let behind = usize::from(self.tail.since(seq)) <= self.stages.len();
        match self.stages.get_mut(usize::from(seq.since(self.tail))) {
            Some(Stage::Done) => Err(Reason::Completed),
            Some(stage) => Ok(stage),
            None if behind => Err(Reason::Completed),
            None => Err(Reason::OutOfWindow),
        }
    }

    fn arrive(&mut self, seq: Seq, arriving: Stage, value: usize) -> Arrival {
        let refuse = |reason| Refused { value, reason };
        let stage = self.stage(seq).map_err(refuse)?;
        let (next, pair) = match (*stage, arriving) {
            (Stage::Vacant, _) => (arriving, None),
            (Stage::Message(m), Stage::Request(r)) | (Stage::Request(r), Stage::Message(m)) => {
                (Stage::Met, Some((m, r)))
            }
            _ => return Err(refuse(Reason::Repeat)),
        };
        *stage = next;
        Ok(pair)
    }

    fn claim(&mut self, seq: Seq) -> Option<usize> {
        let stage = self.stage(seq).ok()?;
        let Stage::Message(message) = *stage else {
            return None;
        };
        *stage = Stage::Met;
        Some(message)
    }

    fn withdraw(&mut self, seq: Seq) -> Option<usize> {
        let stage = self.stage(seq).ok()?;
        let Stage::Request(request) = *stage else {
            return None;
        };
        *stage = Stage::Vacant;
        Some(request)
    }

    fn complete(&mut self, seq: Seq) -> Result<(), Reason> {
        match self.stage(seq)? {
            stage @ Stage::Met => *stage = Stage::Done,
            _ => return Err(Reason::NotMet),
        }
        while self.stages[0] == Stage::Done {
            self.stages.pop_front();
            self.stages.push_back(Stage::Vacant);
            self.tail = self.tail.next();
        }
        Ok(())
    }

    fn skip(&mut self, seq: Seq) -> bool {
        let Ok(stage @ Stage::Vacant) = self.stage(seq) else {
            return false;
        };
        *stage = Stage::Met;
        self.complete(seq).is_ok()
    }

    fn status(&mut self, seq: Seq) -> Status {
        match self.stage(seq) {
            Ok(Stage::Vacant) => Status::NotStarted,
            Ok(_) => Status::InProgress,
            Err(Reason::Completed) => Status::Completed,
            Err(_) => Status::OutOfWindow,
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn agrees_with_a_queue_of_stages(
        window in prop::sample::select(&[1, 2, 4, 8][..]),
        before_wrap in 0..12u16,
        steps in prop::collection::vec((0..14, prop_oneof![3 => 0..3i16, 1 => -10..10i16]), 0..800),
    ) {
        let first = Seq(before_wrap.wrapping_neg());
        let mut buff = MsgBuff::new(window, first);
        let mut model = Model { tail: first, stages: alloc::vec![Stage::Vacant; window].into() };
        for (value, (operation, offset)) in steps.into_iter().enumerate() {
            let seq = model.tail.plus(offset.cast_unsigned());
            match operation {
                0 => prop_assert_eq!(
                    buff.publish(seq, value),
                    model.arrive(seq, Stage::Message(value), value)
                ),
                1 => prop_assert_eq!(
                    buff.wait(seq, value),
                    model.arrive(seq, Stage::Request(value), value)
                ),
                2 => prop_assert_eq!(buff.claim(seq), model.claim(seq)),
                3 => prop_assert_eq!(buff.complete(seq), model.complete(seq)),
                4 => prop_assert_eq!(buff.status(seq), model.status(seq)),
                5 => prop_assert_eq!(buff.tail(), model.tail),
                6 => prop_assert_eq!(
                    buff.exclusive(seq).publish(value),
                    model.arrive(seq, Stage::Message(value), value)
                ),
                7 => prop_assert_eq!(
                    buff.exclusive(seq).wait(value),
                    model.arrive(seq, Stage::Request(value), value)
                ),
                8 => prop_assert_eq!(buff.exclusive(seq).claim(), model.claim(seq)),
                9 => prop_assert_eq!(buff.exclusive(seq).complete(), model.complete(seq)),
                10 => prop_assert_eq!(buff.exclusive(seq).skip(), model.skip(seq)),
                11 => prop_assert_eq!(buff.withdraw(seq), model.withdraw(seq)),
                12 => prop_assert_eq!(buff.exclusive(seq).withdraw(), model.withdraw(seq)),
                _ => prop_assert_eq!(
                    buff.exclusive(seq).peek().map(|&message| Stage::Message(message)),
                    model.stage(seq).ok().copied().filter(|it| matches!(it, Stage::Message(_)))
                ),
            }
        }
    }
}
