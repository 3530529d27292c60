//! Messages whose every byte is checked, and ways to wait. The job's watchdog bounds every wait.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;
use std::{slice, thread};

use multirail_nccl_abi::client::{
    Buffer, Comm, Context, Receiving, RecvComm, Request, Result, SendComm, Sending,
};

use crate::buffers::{flush, read, register, write};
use crate::rank::pair;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Empty, eager, single-write and striped messages.
pub(crate) const MIXED: &[usize] = &[0, 1, 64, 8 * KIB, 8 * KIB + 1, 100_000, MIB + 3];

/// Repeats `attempt` until it gives something.
pub(crate) fn poll<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut attempts = 0_u64;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        attempts += 1;
        // A peer may need this core. Yielding would hand it to any busy process for much longer.
        if attempts.is_multiple_of(16) {
            thread::sleep(Duration::from_micros(20));
        }
    }
}

pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn finish(request: &mut Request) -> Result<()> {
    poll(|| Ok(request.test()?.then_some(())))
}

/// The stretch of noise that message `seed` repeats. Its length is prime, so no shift by whole
/// blocks or pages goes unseen.
fn period(seed: usize) -> &'static [u8] {
    const LEN: usize = 65521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 2 * LEN];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    &NOISE[seed % LEN..][..LEN]
}

pub(crate) fn fill(bytes: &mut [u8], seed: usize) {
    let period = period(seed);
    for chunk in bytes.chunks_mut(period.len()) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

#[track_caller]
pub(crate) fn assert_filled(bytes: &[u8], seed: usize) {
    let period = period(seed);
    let wrong = bytes
        .chunks(period.len())
        .position(|chunk| !period.starts_with(chunk));
    assert_eq!(
        wrong,
        None,
        "a chunk of message {seed}, of {} bytes, is wrong",
        bytes.len()
    );
}

/// Puts message `seed` at the start of `buffer`.
pub(crate) fn put_message(buffer: &mut Buffer, size: usize, seed: usize) {
    write(buffer, size, |bytes| fill(bytes, seed));
}

/// What both ends of a [`Stream`] agree on.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// Taken in turn.
    pub(crate) sizes: &'static [usize],
    pub(crate) count: usize,
    pub(crate) window: usize,
    /// Of the first message. Connections that could be confused get different ones.
    pub(crate) seed: usize,
}

impl Plan {
    pub(crate) const fn once(sizes: &'static [usize]) -> Self {
        Self {
            sizes,
            count: sizes.len(),
            window: 8,
            seed: 0,
        }
    }

    pub(crate) const fn endless(sizes: &'static [usize]) -> Self {
        Self {
            count: usize::MAX,
            ..Self::once(sizes)
        }
    }

    fn size(&self, message: usize) -> usize {
        self.sizes[message % self.sizes.len()]
    }
}

/// What differs between the two ends of a stream.
pub(crate) trait Direction: Sized {
    fn prepare(_buffer: &mut Buffer, _size: usize, _seed: usize) {}
    fn start(comm: &Comm<Self>, buffer: &mut Buffer, size: usize) -> Result<Option<Request>>;
    fn conclude(_comm: &Comm<Self>, _buffer: &mut Buffer, _size: usize) -> Result<()> {
        Ok(())
    }
}

impl Direction for Sending {
    fn prepare(buffer: &mut Buffer, size: usize, seed: usize) {
        put_message(buffer, size, seed);
    }

    fn start(comm: &SendComm, buffer: &mut Buffer, size: usize) -> Result<Option<Request>> {
        comm.isend(buffer, ..size, 0)
    }
}

impl Direction for Receiving {
    fn start(comm: &RecvComm, buffer: &mut Buffer, _: usize) -> Result<Option<Request>> {
        comm.irecv(&mut [buffer.slot(.., 0)])
    }

    fn conclude(comm: &RecvComm, buffer: &mut Buffer, size: usize) -> Result<()> {
        flush(comm, slice::from_mut(buffer), &[size])
    }
}

/// One end's part in a [`Plan`]. As NCCL does, it tests only its oldest request.
pub(crate) struct Stream<'a, D> {
    comm: &'a Comm<D>,
    plan: Plan,
    requests: VecDeque<Request>,
    buffers: Vec<Buffer>,
    prepared: usize,
    pub(crate) finished: usize,
}

impl<'a, D: Direction> Stream<'a, D> {
    pub(crate) fn new(comm: &'a Comm<D>, plan: Plan) -> Result<Self> {
        let room = plan.sizes.iter().fold(1, |room, &size| size.max(room));
        let buffers = (0..plan.window.min(plan.count)).map(|_| register(comm, room));
        Ok(Self {
            comm,
            plan,
            requests: VecDeque::new(),
            buffers: buffers.collect::<Result<_>>()?,
            prepared: 0,
            finished: 0,
        })
    }

    /// Fills the window as far as the plugin lets it.
    pub(crate) fn post(&mut self) -> Result<()> {
        let end = self.plan.count.min(self.finished + self.plan.window);
        for message in self.finished + self.requests.len()..end {
            let (buffer, size) = (
                &mut self.buffers[message % self.plan.window],
                self.plan.size(message),
            );
            if self.prepared == message {
                D::prepare(buffer, size, self.plan.seed + message);
                self.prepared += 1;
            }
            match D::start(self.comm, buffer, size)? {
                Some(request) => self.requests.push_back(request),
                None => break,
            }
        }
        Ok(())
    }

    /// Checks what has finished and posts more. Returns whether the plan is complete.
    pub(crate) fn step(&mut self) -> Result<bool> {
        while let Some(oldest) = self.requests.front_mut()
            && oldest.test()?
        {
            let (message, size) = (self.finished, self.plan.size(self.finished));
            assert_eq!(oldest.sizes(), [size], "the size of message {message}");
            let buffer = &mut self.buffers[message % self.plan.window];
            D::conclude(self.comm, buffer, size)?;
            assert_filled(&read(buffer, size), self.plan.seed + message);
            self.requests.pop_front();
            self.finished += 1;
        }
        self.post()?;
        Ok(self.finished == self.plan.count)
    }

    /// Steps until `count` messages have finished, or all.
    pub(crate) fn run_to(&mut self, count: usize) -> Result<()> {
        poll(|| Ok((self.step()? || self.finished >= count).then_some(())))
    }

    /// Ends an endless plan. Neither end may have posted more than `count` messages.
    pub(crate) fn end_at(&mut self, count: usize) {
        assert!(self.prepared <= count);
        self.plan.count = count;
    }

    /// Gives up the requests in flight.
    pub(crate) fn into_buffers(self) -> Vec<Buffer> {
        self.buffers
    }
}

/// Does one end's part, while another process or thread does the other's.
pub(crate) fn stream<D: Direction>(comm: &Comm<D>, plan: Plan) -> Result<()> {
    Stream::new(comm, plan)?.run_to(plan.count)
}

/// Does both ends' parts on this thread.
pub(crate) fn exchange((sender, receiver): &(SendComm, RecvComm), plan: Plan) -> Result<()> {
    let (mut out, mut into) = (Stream::new(sender, plan)?, Stream::new(receiver, plan)?);
    poll(|| Ok((out.step()? & into.step()?).then_some(())))
}

/// Carries the first `size` bytes of `from`, and neither flushes nor reads them.
pub(crate) fn carry(
    (sender, receiver): &(SendComm, RecvComm),
    from: &Buffer,
    into: &mut Buffer,
    size: usize,
) -> Result<()> {
    let mut receive = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
    let mut send = poll(|| sender.isend(from, ..size, 0))?;
    poll(|| Ok((send.test()? & receive.test()?).then_some(())))?;
    assert_eq!([send.sizes(), receive.sizes()], [[size]; 2]);
    Ok(())
}

/// Fails unless `context` can still make a connection that carries every size.
pub(crate) fn assert_usable(context: &Context) -> Result<()> {
    exchange(&pair(context, context)?, Plan::once(MIXED))
}
