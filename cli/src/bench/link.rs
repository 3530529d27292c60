//! A connection through the plugin in each direction, and the loop that moves batches over them.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use multirail_nccl_abi::client::{self, Handle, RecvComm, Request, SendComm};

use super::args::FollowerArgs;
use super::batch::Batch;
use super::channel::{Channel, Message};
use super::gpu::Gpu;
use super::memory::Memory;
use super::watchdog::Heartbeat;
use crate::pattern::Pattern;
use crate::plugin::Device;
use crate::units::format_bytes;

/// Spinning for a whole time slice would starve a peer that shares this core.
const IDLE_POLLS_PER_YIELD: u32 = 16;
/// Connecting is not timed, and on a dead rail it goes on until the timeout.
const CONNECT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How one side sets up its link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Setup {
    /// Where its buffers are, if not on the host.
    gpu: Option<Gpu>,
    /// A limit below the watchdog's, which must allow for the plugin's start.
    connect_timeout: Option<Duration>,
}

impl Setup {
    /// It serves only this thread.
    pub(super) fn new(args: &FollowerArgs) -> Result<Self> {
        Ok(Self {
            gpu: args.gpu.as_deref().map(Gpu::enter).transpose()?,
            connect_timeout: args.connect_timeout,
        })
    }
}

#[derive(Debug)]
pub(super) struct Link<'a> {
    sender: SendComm,
    receiver: RecvComm,
    outgoing: Memory,
    incoming: Memory,
    /// 0 or 1. As under NCCL, a message's tag is its sender's rank, which plugins may name in errors.
    rank: c_int,
    /// How many messages have been filled and checked. Each count is the next message's number.
    filled: u64,
    checked: u64,
    heartbeat: &'a Heartbeat,
}

impl<'a> Link<'a> {
    /// Connects to a peer that does the same.
    ///
    /// Only [`Self::close`] closes the link. After a failure, closing it could hang in the plugin
    /// or fail the peer, and either would hide the cause.
    pub(super) fn connect(
        device: &Device,
        setup: Setup,
        channel: &Channel,
        rank: c_int,
        buffer_bytes: usize,
        heartbeat: &'a Heartbeat,
    ) -> Result<ManuallyDrop<Self>> {
        heartbeat.begin("exchanging handles with the peer");
        let mut listener = device.context.listen(device.identity.device)?;
        channel.send(&Message::Handle(listener.handle().0.into()))?;
        let handle = match channel.receive()? {
            Message::Handle(bytes) => Handle(
                bytes[..]
                    .try_into()
                    .context("the peer sent a garbled handle")?,
            ),
            other => return Err(other.out_of_turn()),
        };

        heartbeat.begin("connecting through the plugin");
        let mut connector = device.context.connector(device.identity.device, handle);
        let (sender, receiver) = {
            let (mut ends, start) = ((None, None), Instant::now());
            loop {
                ends = match ends {
                    (Some(sender), Some(receiver)) => break (sender, receiver),
                    (None, None) => (connector.connect()?, listener.accept()?),
                    (None, receiver) => (connector.connect()?, receiver),
                    (sender, None) => (sender, listener.accept()?),
                };
                let is_connected = matches!(ends, (Some(_), Some(_)));
                if let Some(time) = setup
                    .connect_timeout
                    .filter(|&it| !is_connected && start.elapsed() > it)
                {
                    bail!(
                        "no connection through the plugin in {}",
                        humantime::format_duration(time)
                    );
                }
                thread::sleep(CONNECT_POLL_INTERVAL);
            }
        };
        listener.close()?;

        heartbeat.begin("registering memory");
        let (outgoing, incoming) = (
            Memory::register(device, &sender, setup.gpu, buffer_bytes)?,
            Memory::register(device, &receiver, setup.gpu, buffer_bytes)?,
        );
        Ok(ManuallyDrop::new(Self {
            sender,
            receiver,
            outgoing,
            incoming,
            rank,
            filled: 0,
            checked: 0,
            heartbeat,
        }))
    }

    /// Fills the messages to send and readies the slots to receive into, lets `transfer` move
    /// them, and checks what arrived.
    pub(super) fn checked<T>(
        &mut self,
        sends: Batch,
        receives: Batch,
        transfer: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.outgoing.write(sends.buffer_bytes(), |bytes| {
            for (slot, number) in bytes.chunks_mut(sends.slot_bytes()).zip(self.filled..) {
                Pattern::of_message(number).fill(slot);
            }
        })?;
        self.incoming.write(receives.buffer_bytes(), |bytes| {
            for (slot, number) in bytes.chunks_mut(receives.slot_bytes()).zip(self.checked..) {
                Pattern::of_message(number).complement().fill(slot);
            }
        })?;
        self.heartbeat.beat();

        let outcome = transfer(self)?;

        self.flush(receives)?;
        let bytes = self.incoming.read(receives.buffer_bytes())?;
        for (slot, number) in bytes.chunks(receives.slot_bytes()).zip(self.checked..) {
            Pattern::of_message(number)
                .check(slot, receives.size)
                .with_context(|| {
                    format!(
                        "wrong data in message {number}, of {}",
                        format_bytes(receives.size)
                    )
                })?;
        }
        self.filled += sends.count as u64;
        self.checked += receives.count as u64;
        Ok(outcome)
    }

    /// Makes what the NICs wrote visible to the GPU. A flush covers all earlier receives.
    fn flush(&mut self, received: Batch) -> Result<()> {
        if !self.incoming.is_on_gpu() || received.size == 0 || received.count == 0 {
            return Ok(());
        }
        let last = received.message(received.count - 1);
        let slot = self.incoming.buffer.slot(last, 1 - self.rank);
        if let Some(mut request) = self.receiver.iflush(&mut [slot])? {
            while !request.test()? {
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Sends one batch and receives another.
    pub(super) fn exchange(&mut self, sends: Batch, receives: Batch, window: usize) -> Result<()> {
        self.finish(Transfer::new(sends, receives, window))
    }

    /// Posts up to `sends` sends, and returns once `receives` receives are done.
    pub(super) fn advance(
        &mut self,
        transfer: &mut Transfer,
        sends: usize,
        receives: usize,
    ) -> Result<()> {
        self.poll_until(transfer, sends, |transfer| {
            transfer.receives.done >= receives
        })
    }

    /// Moves the rest of a transfer.
    pub(super) fn finish(&mut self, mut transfer: Transfer) -> Result<()> {
        self.poll_until(&mut transfer, usize::MAX, |transfer| {
            transfer.sends.is_done() && transfer.receives.is_done()
        })
    }

    fn poll_until(
        &mut self,
        transfer: &mut Transfer,
        sends: usize,
        reached: impl Fn(&Transfer) -> bool,
    ) -> Result<()> {
        let mut idle_polls = 0;
        loop {
            transfer.sends.post(sends, |range| {
                self.sender.isend(&self.outgoing.buffer, range, self.rank)
            })?;
            transfer.receives.post(usize::MAX, |range| {
                self.receiver
                    .irecv(&mut [self.incoming.buffer.slot(range, 1 - self.rank)])
            })?;
            if transfer.sends.reap()? | transfer.receives.reap()? {
                self.heartbeat.beat();
                idle_polls = 0;
            } else if idle_polls < IDLE_POLLS_PER_YIELD {
                idle_polls += 1;
            } else {
                thread::yield_now();
                idle_polls = 0;
            }
            if reached(transfer) {
                return Ok(());
            }
        }
    }

    pub(super) fn close(link: ManuallyDrop<Self>) -> Result<()> {
        let link = ManuallyDrop::into_inner(link);
        link.heartbeat.begin("closing the connections");
        link.outgoing.buffer.deregister()?;
        link.incoming.buffer.deregister()?;
        link.sender.close()?;
        Ok(link.receiver.close()?)
    }
}

/// How far a batch in each direction has come.
#[derive(Debug)]
pub(super) struct Transfer {
    sends: Flow,
    receives: Flow,
}

impl Transfer {
    pub(super) fn new(sends: Batch, receives: Batch, window: usize) -> Self {
        let flow = |batch| Flow {
            batch,
            window,
            in_flight: VecDeque::with_capacity(window),
            done: 0,
        };
        Self {
            sends: flow(sends),
            receives: flow(receives),
        }
    }
}

#[derive(Debug)]
struct Flow {
    batch: Batch,
    window: usize,
    in_flight: VecDeque<Request>,
    done: usize,
}

impl Flow {
    /// Starts messages below `limit` while the window and the plugin have room.
    fn post(
        &mut self,
        limit: usize,
        mut start: impl FnMut(Range<usize>) -> client::Result<Option<Request>>,
    ) -> Result<()> {
        let end = limit.min(self.batch.count).min(self.done + self.window);
        for index in self.done + self.in_flight.len()..end {
            let Some(request) = start(self.batch.message(index))? else {
                break;
            };
            self.in_flight.push_back(request);
        }
        Ok(())
    }

    /// Tests the oldest request, the only one that NCCL would, and tells whether it finished.
    fn reap(&mut self) -> Result<bool> {
        let Some(oldest) = self.in_flight.front_mut() else {
            return Ok(false);
        };
        if !oldest.test()? {
            return Ok(false);
        }
        let (reported, size) = (oldest.sizes()[0], self.batch.size);
        ensure!(
            reported == size,
            "the plugin reported {reported} bytes for a message of {size}"
        );
        self.in_flight.pop_front();
        self.done += 1;
        Ok(true)
    }

    fn is_done(&self) -> bool {
        self.done == self.batch.count
    }
}
