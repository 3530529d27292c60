//! One rail with its memory, behind calls that are safe in any order.

use std::collections::{HashSet, VecDeque};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail, ensure};
use multirail::gpu::GpuDirect;
use multirail_core::memory::{DmaBuf, Memory as Extent, MemoryKind};
use multirail_core::rail::{
    Access, Address, Completion, Confirm, Directory as _, Domain as _, Failure, Local, Post,
    Rail as _, Region as _, Remote, Token,
};
use multirail_fabric::{Domain, Nic, Peer, Rail, Region};
use serde::{Deserialize, Serialize};

use super::GpuBuffer;
use crate::qualify::memory::{Area, Memory, WORD_BYTES, Words};

/// An operation. Data goes from a source to the same area of a target.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Op {
    Write(Area),
    Read(Area),
    /// Of the small area, as are those that name the GPU.
    WriteWithImmediate,
    WriteToGpu {
        has_immediate: bool,
    },
    ReadIntoGpu,
    /// A read of one word of GPU memory.
    Flush,
    /// Of a message, as are the next two.
    ControlWrite,
    Send,
    Receive,
}

/// How to reach a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    /// The names of its endpoints.
    pub(crate) message: Vec<u8>,
    pub(crate) target: Vec<u8>,
    initiator: Option<Vec<u8>>,
    /// The address and key of its memory.
    host: (u64, u64),
    gpu: Option<(u64, u64)>,
}

/// What has become of a port's operations.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) pending: usize,
    pub(crate) succeeded: usize,
    pub(crate) failed: usize,
    /// The peer's immediates.
    pub(crate) landed: usize,
    /// Reports of operations that were no longer in flight.
    pub(crate) stale: usize,
    /// The last failure, and the provider's number for it.
    pub(crate) error: String,
    pub(crate) provider_code: i32,
}

struct Route {
    message: Peer,
    target: Peer,
    _initiator: Option<Peer>,
    card: Card,
}

pub(crate) struct Port {
    /// It comes first, for rule 2.
    rail: Rail,
    is_closed: bool,
    /// Operations take the last.
    routes: Vec<Route>,
    host: Option<Region>,
    gpu: Option<(Region, GpuBuffer)>,
    domain: Domain,
    memory: Memory,
    free: Vec<Token>,
    in_flight: HashSet<Token>,
    /// What the rail has not taken yet, each with its route.
    backlog: VecDeque<(Op, usize)>,
    tally: Tally,
}

impl Port {
    pub(crate) fn open(nic: &Nic, memory: Memory) -> Result<Self> {
        let domain = Domain::open(nic, Domain::DEFAULT_QUEUE_DEPTH)?;
        let rail = domain.open_rail()?;
        let whole = memory.whole();
        let extent = Extent::new(whole.address(), whole.bytes(), MemoryKind::Host);
        // SAFETY: rule 1.
        let region = unsafe { domain.register(&extent, Access::Remote) };
        Ok(Self {
            free: (0..rail.limits().transmits as u16).map(Token).collect(),
            rail,
            is_closed: false,
            routes: Vec::new(),
            host: Some(region.context("cannot register 64 MiB: see ulimit -l")?),
            gpu: None,
            domain,
            memory,
            in_flight: HashSet::new(),
            backlog: VecDeque::new(),
            tally: Tally::default(),
        })
    }

    /// Registers `buffer` as the plugin would.
    pub(crate) fn add_gpu(&mut self, buffer: GpuBuffer, direct: GpuDirect) -> Result<()> {
        ensure!(self.gpu.is_none(), "the port has GPU memory already");
        let addresses = buffer.addresses();
        let extent = direct.memory_at(addresses.start, addresses.len());
        let mut extent = extent.context("CUDA does not know its own memory")?;
        let dmabuf = direct.export_dmabuf(addresses).ok().flatten();
        if let Some((file, offset)) = &dmabuf {
            let (fd, offset) = (file.as_raw_fd(), *offset);
            extent = extent.with_dmabuf(DmaBuf { fd, offset });
        }
        // SAFETY: rule 1.
        let region = unsafe { self.domain.register(&extent, Access::Remote) }?;
        self.gpu = Some((region, buffer));
        Ok(())
    }

    /// Whether the provider emulates writes, and reads.
    pub(crate) fn emulates_rma(&self) -> (bool, bool) {
        self.rail.emulates_rma()
    }

    pub(crate) fn card(&self) -> Result<Card> {
        self.card_of(&self.rail)
    }

    /// Opens another rail in this domain, whose address vector stays empty. The card serves while that rail lives.
    pub(crate) fn open_bare_rail(&self) -> Result<(impl Drop + use<>, Card)> {
        let rail = self.domain.open_rail()?;
        let card = self.card_of(&rail)?;
        Ok((rail, card))
    }

    fn card_of(&self, rail: &Rail) -> Result<Card> {
        let place = |region: &Region, address| {
            let Remote { address, key } = region.remote(address);
            (address, key)
        };
        let host = self.host.as_ref().context("the memory was deregistered")?;
        Ok(Card {
            message: rail.address().as_bytes().into(),
            target: rail.landing_address().as_bytes().into(),
            initiator: rail.initiator_address().map(|it| it.as_bytes().into()),
            host: place(host, self.memory.whole().address()),
            gpu: (self.gpu.as_ref()).map(|(region, it)| place(region, it.addresses().start)),
        })
    }

    /// Sends later operations to `card`, and takes those of its owner.
    pub(crate) fn aim(&mut self, card: &Card) -> Result<()> {
        let resolve = |name: &[u8]| {
            let address = Address::new(name).context("the peer's address is garbled")?;
            anyhow::Ok(self.rail.directory().resolve(&address)?)
        };
        self.routes.push(Route {
            message: resolve(&card.message)?,
            target: resolve(&card.target)?,
            _initiator: card.initiator.as_deref().map(resolve).transpose()?,
            card: card.clone(),
        });
        Ok(())
    }

    pub(crate) fn route_count(&self) -> usize {
        self.routes.len()
    }

    /// Sends later operations through its own message endpoint, as flushes and eager copies go.
    pub(crate) fn aim_at_itself(&mut self) -> Result<()> {
        let mut card = self.card()?;
        card.target.clone_from(&card.message);
        self.aim(&card)
    }

    pub(crate) fn post(&mut self, op: Op, count: u8) -> Result<()> {
        let route = self
            .routes
            .len()
            .checked_sub(1)
            .context("the port has no peer")?;
        self.backlog.extend((0..count).map(|_| (op, route)));
        self.post_backlog()
    }

    pub(crate) fn has_posted_all(&self) -> bool {
        self.backlog.is_empty()
    }

    fn post_backlog(&mut self) -> Result<()> {
        while let (Some(&(op, route)), Some(&token)) = (self.backlog.front(), self.free.last())
            && self.try_post(op, route, token)? == Post::Accepted
        {
            self.backlog.pop_front();
            self.in_flight.extend(self.free.pop());
        }
        Ok(())
    }

    fn try_post(&mut self, op: Op, route: usize, token: Token) -> Result<Post> {
        let (rail, memory) = (&mut self.rail, self.memory);
        let Route {
            message,
            target,
            card,
            ..
        } = &self.routes[route];
        let region = self.host.as_ref().context("the memory was deregistered")?;
        let local = |words: Words| Local {
            address: words.address(),
            len: words.bytes(),
            region,
        };
        let remote = |words: Words| Remote {
            address: (card.host.0)
                .wrapping_add((words.address() - memory.whole().address()) as u64),
            key: card.host.1,
        };
        let gpu = card.gpu.map(|(address, key)| Remote { address, key });
        let gpu = || gpu.context("the target has no GPU memory");
        let area = match op {
            Op::Write(area) | Op::Read(area) => area,
            Op::ControlWrite | Op::Send | Op::Receive => Area::Message,
            _ => Area::Small,
        };
        let (from, to) = (memory.source(area), memory.target(area));
        // SAFETY: rules 1 to 3. Each local range lies in its region, and the peers are this rail's.
        let post = unsafe {
            match op {
                Op::Write(_) => rail.post_write(target, local(from), remote(to), None, token),
                Op::WriteWithImmediate => {
                    rail.post_write(target, local(from), remote(to), Some(1), token)
                }
                Op::WriteToGpu { has_immediate } => rail.post_write(
                    target,
                    local(from),
                    gpu()?,
                    has_immediate.then_some(1),
                    token,
                ),
                Op::ControlWrite => {
                    rail.post_control_write(message, local(from), remote(to), token)
                }
                Op::Read(_) => rail.post_read(target, local(to), remote(from), token),
                Op::Flush => rail.post_read(
                    target,
                    Local {
                        len: WORD_BYTES,
                        ..local(to)
                    },
                    gpu()?,
                    token,
                ),
                Op::ReadIntoGpu => {
                    let (region, buffer) = self.gpu.as_ref().context("there is no GPU memory")?;
                    let (address, len) = (buffer.addresses().start, from.bytes());
                    rail.post_read(
                        target,
                        Local {
                            address,
                            len,
                            region,
                        },
                        remote(from),
                        token,
                    )
                }
                Op::Send => rail.post_send(message, local(from), Confirm::Delivered, token),
                Op::Receive => rail.post_receive(local(to), token),
            }
        };
        Ok(post?)
    }

    /// Posts what waits, and reads the queue.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.post_backlog()?;
        self.read_queue().map(drop)
    }

    /// Returns whether the queue is empty. It stops at a stray error, which a provider may repeat.
    fn read_queue(&mut self) -> Result<bool> {
        let mut room = [Completion::Landed {
            immediate: 0,
            len: 0,
        }];
        loop {
            let (token, error) = match self
                .rail
                .poll(&mut room)
                .map(|filled| room[..filled].first())
            {
                Ok(None) => return Ok(true),
                Ok(Some(Completion::Landed { .. })) => {
                    self.tally.landed += 1;
                    continue;
                }
                Ok(Some(&Completion::Done { token, .. })) => (token, None),
                Err(Failure::Operation(token, error)) => (token, Some(error)),
                // A peer's write that fails may be reported here too.
                Err(Failure::Stray(_)) => return Ok(false),
                Err(failure) => {
                    self.close();
                    bail!("the rail failed: {failure:?}")
                }
            };
            if !self.in_flight.remove(&token) {
                self.tally.stale += 1;
                continue;
            }
            self.free.push(token);
            match error {
                None => self.tally.succeeded += 1,
                Some(error) => {
                    self.tally.failed += 1;
                    (self.tally.error, self.tally.provider_code) =
                        (error.to_string(), error.provider_code);
                }
            }
        }
    }

    pub(crate) fn tally(&self) -> Tally {
        Tally {
            pending: self.in_flight.len() + self.backlog.len(),
            ..self.tally.clone()
        }
    }

    /// Closes the endpoint that takes the peer's writes at once. A fence first opens another, and a
    /// burst could end meanwhile.
    pub(crate) fn close_target(&mut self) -> Result<()> {
        if !self.rail.close_rma_target() {
            self.close();
        }
        Ok(())
    }

    /// Replaces the endpoint that takes the peer's writes, as a failover does, or closes the only one.
    pub(crate) fn fence(&mut self) -> Result<()> {
        match self.rail.capabilities().can_fence {
            true => self.rail.fence()?,
            false => self.close(),
        }
        Ok(())
    }

    /// Closes the endpoint that posts writes and reads, as an abort does.
    pub(crate) fn cancel(&mut self) -> Result<()> {
        self.backlog.clear();
        match self.rail.capabilities().can_fence {
            true => self.rail.cancel_rma()?,
            false => self.close(),
        }
        Ok(())
    }

    /// After a cancel, empties the queue and gives up what it did not report. Any later report of that is stale.
    pub(crate) fn forget_cancelled(&mut self) -> Result<()> {
        while !self.read_queue()? {}
        self.in_flight.clear();
        Ok(())
    }

    fn close(&mut self) {
        self.rail.close();
        self.is_closed = true;
        self.backlog.clear();
        self.in_flight.clear();
    }

    /// Gives a port whose only endpoint was closed another, with the same peer and keys.
    pub(crate) fn reopen_if_closed(&mut self) -> Result<()> {
        if !self.is_closed {
            return Ok(());
        }
        self.rail = self.domain.open_rail()?;
        self.is_closed = false;
        let last = std::mem::take(&mut self.routes).pop();
        last.map_or(Ok(()), |route| self.aim(&route.card))
    }

    /// Closes the registration of the host's memory.
    pub(crate) fn deregister(&mut self) -> Result<()> {
        let is_idle = self.free.len() == self.rail.limits().transmits;
        ensure!(is_idle, "the port's own operations are in flight");
        self.host = None;
        Ok(())
    }
}
