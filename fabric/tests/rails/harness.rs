//! Two rails on one thread, each with one registered buffer.
#![allow(unsafe_code)]
#![allow(dead_code, reason = "the unit tests use only part of it")]

use std::cell::Cell;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{
    Access, Address, Completion, Confirm, Directory as _, Domain as _, Failure, Local,
    MAX_WRITE_SEGMENTS, Post, Rail as _, RailError, Region as _, Remote, Token,
};
use multirail_core::rdma::Protocol;
use multirail_fabric::{
    AddressFamily, Description, Domain, Nic, Peer, Query, Rail, Region, find_nics,
};

/// Polls after which something that should have happened is taken to be stuck.
const PATIENCE: usize = 5_000_000;

fn is_loopback(nic: &Description) -> bool {
    nic.domain == "lo" && nic.family == AddressFamily::Ipv4
}

pub(crate) fn only_provider(name: &str) -> Query<'_> {
    Query {
        provider: Some(name),
        ..Query::default()
    }
}

/// The `tcp` provider on 127.0.0.1.
pub(crate) fn loopback() -> Nic {
    loopback_for(Protocol::Rdma)
}

pub(crate) fn loopback_for(protocol: Protocol) -> Nic {
    let query = Query {
        protocol,
        ..only_provider("tcp")
    };
    let mut nics = find_nics(&query).unwrap().into_iter();
    nics.find(|nic| nic.description().provider == "tcp" && is_loopback(nic.description()))
        .expect("tcp on the loopback interface")
}

/// Runs `test` on each kind of NIC at hand. `shm` has virtual addresses and names that are text.
pub(crate) fn on_each_provider(test: impl Fn(&Nic)) {
    let mut nics = find_nics(&Query::default()).unwrap();
    nics.retain(|nic| match &*nic.description().provider {
        "efa" | "shm" => true,
        "tcp" | "tcp;ofi_rxm" => is_loopback(nic.description()),
        _ => false,
    });
    let kind = |nic: &Nic| {
        (
            nic.description().provider.clone(),
            nic.description().fabric.clone(),
        )
    };
    nics.sort_by_key(kind);
    nics.dedup_by_key(|nic| kind(nic));
    assert!(!nics.is_empty());
    for nic in &nics {
        println!("on {nic:?}");
        test(nic);
    }
}

/// Bytes that are never zero, and differ with `seed` and position.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed) % 251 + 1) as u8).collect()
}

pub(crate) type Event = Result<Completion, Failure>;

/// An operation on the first `len` bytes of a node's buffer. Peers are indexes from `resolve`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Receive {
        len: usize,
    },
    Send {
        to: usize,
        len: usize,
        confirm: Confirm,
    },
    Write {
        to: usize,
        len: usize,
        target: Remote,
        immediate: u32,
    },
    /// A write of segments, each with its local offset, its length and its target.
    Gather {
        to: usize,
        segments: [(usize, usize, Remote); MAX_WRITE_SEGMENTS],
        immediate: u32,
    },
    Read {
        from: usize,
        len: usize,
        source: Remote,
    },
}

/// A rail and all that its operations need. The rail is dropped first.
pub(crate) struct Node {
    pub(crate) rail: Rail,
    pub(crate) region: Region,
    pub(crate) events: Vec<Event>,
    pub(crate) peers: Vec<Peer>,
    bytes: Vec<Cell<u8>>,
}

impl Node {
    pub(crate) fn new(domain: &Domain, len: usize) -> Self {
        let bytes = vec![Cell::new(0); len];
        let memory = Memory::new(bytes.as_ptr().expose_provenance(), len, MemoryKind::Host);
        Self {
            // SAFETY: the bytes are cells, and outlive the region.
            region: unsafe { domain.register(&memory, Access::Remote) }.unwrap(),
            rail: domain.open_rail().unwrap(),
            events: Vec::new(),
            peers: Vec::new(),
            bytes,
        }
    }

    pub(crate) fn resolve(&mut self, address: Address) -> usize {
        self.peers
            .push(self.rail.directory().resolve(&address).unwrap());
        self.peers.len() - 1
    }

    pub(crate) fn fill(&mut self, contents: &[u8]) {
        let start = self.bytes[..contents.len()].as_ptr().cast_mut().cast();
        // SAFETY: the bytes are cells, and no test lets an operation on them run meanwhile.
        unsafe { contents.as_ptr().copy_to(start, contents.len()) }
    }

    pub(crate) fn contents(&self) -> Vec<u8> {
        // SAFETY: as in `fill`.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr().cast(), self.bytes.len()) }.to_vec()
    }

    pub(crate) fn has_first_byte(&self) -> bool {
        self.bytes[0].get() != 0
    }

    pub(crate) fn remote(&self, offset: usize) -> Remote {
        self.region.remote(self.bytes.as_ptr().addr() + offset)
    }

    /// Tries once. Tests give each operation in flight its own token.
    pub(crate) fn post(&mut self, operation: Operation, token: u16) -> Result<Post, RailError> {
        let (rail, peers, token) = (&mut self.rail, &self.peers, Token(token));
        let local = |len| {
            assert!(len <= self.bytes.len());
            Local {
                address: self.bytes.as_ptr().addr(),
                len,
                region: &self.region,
            }
        };
        // SAFETY: the bytes, region and peers are this node's, and outlive its rail.
        unsafe {
            match operation {
                Operation::Receive { len } => rail.post_receive(local(len), token),
                Operation::Send { to, len, confirm } => {
                    rail.post_send(&peers[to], local(len), confirm, token)
                }
                Operation::Write {
                    to,
                    len,
                    target,
                    immediate,
                } => rail.post_write(&peers[to], local(len), target, Some(immediate), token),
                Operation::Gather {
                    to,
                    segments,
                    immediate,
                } => {
                    let segments = segments.map(|(offset, len, target)| {
                        let all = local(offset + len);
                        let address = all.address + offset;
                        (
                            Local {
                                address,
                                len,
                                ..all
                            },
                            target,
                        )
                    });
                    rail.post_gathered_write(&peers[to], &segments, Some(immediate), token)
                }
                Operation::Read { from, len, source } => {
                    rail.post_read(&peers[from], local(len), source, token)
                }
            }
        }
    }

    /// Polls once, and adds what it reports to `events`.
    pub(crate) fn poll(&mut self) {
        let mut room = [Completion::Landed {
            immediate: 0,
            len: 0,
        }; 4];
        match self.rail.poll(&mut room) {
            Ok(filled) => self.events.extend(room[..filled].iter().copied().map(Ok)),
            Err(failure) => self.events.push(Err(failure)),
        }
    }

    /// Takes the events, which must be exactly one.
    pub(crate) fn only_event(&mut self) -> Event {
        assert_eq!(self.events.len(), 1, "{:?}", self.events);
        self.events.remove(0)
    }

    /// Takes the one event, which must be a success of ours, and returns its token.
    pub(crate) fn only_done(&mut self) -> u16 {
        match self.only_event() {
            Ok(Completion::Done { token, .. }) => token.0,
            other => panic!("expected a completion, got {other:?}"),
        }
    }
}

/// `near` transmits, and knows `far`'s endpoints as [`MESSAGE`] and [`TARGET`].
pub(crate) struct Pair {
    pub(crate) near: Node,
    pub(crate) far: Node,
}

pub(crate) const MESSAGE: usize = 0;
pub(crate) const TARGET: usize = 1;

pub(crate) fn open(nic: &Nic) -> Domain {
    Domain::open(nic, Domain::DEFAULT_QUEUE_DEPTH).unwrap()
}

impl Pair {
    /// With a domain each, so that polling one does not drive the other.
    pub(crate) fn new(nic: &Nic, len: usize) -> Self {
        Self::on(&open(nic), &open(nic), len)
    }

    pub(crate) fn on(near: &Domain, far: &Domain, len: usize) -> Self {
        let (mut near, mut far) = (Node::new(near, len), Node::new(far, len));
        near.resolve(far.rail.address());
        near.resolve(far.rail.landing_address());
        far.resolve(near.rail.address());
        Self { near, far }
    }

    /// Polls both until `reached`.
    pub(crate) fn run_until(&mut self, mut reached: impl FnMut(&mut Self) -> bool) {
        for _ in 0..PATIENCE {
            if reached(self) {
                return;
            }
            self.near.poll();
            self.far.poll();
            // `ofi_rxm` makes its connections on a thread of its own.
            std::thread::yield_now();
        }
        panic!(
            "stuck with {:?} and {:?}",
            self.near.events, self.far.events
        );
    }

    pub(crate) fn run_for(&mut self, polls: usize) {
        let mut left = 0..polls;
        self.run_until(|_| left.next().is_none());
    }

    /// Polls both until each has that many events.
    pub(crate) fn await_events(&mut self, near: usize, far: usize) {
        self.run_until(|pair| pair.near.events.len() >= near && pair.far.events.len() >= far);
    }

    /// Posts on `near` until it is accepted.
    pub(crate) fn post(&mut self, operation: Operation, token: u16) {
        self.run_until(|pair| pair.near.post(operation, token).unwrap() == Post::Accepted);
    }

    /// A write to the start of `far`'s buffer.
    pub(crate) fn write(&self, to: usize, len: usize, immediate: u32) -> Operation {
        Operation::Write {
            to,
            len,
            target: self.far.remote(0),
            immediate,
        }
    }

    /// Checks that a write through `to` lands and completes.
    pub(crate) fn assert_write_lands(&mut self, to: usize, immediate: u32) {
        let sent = pattern(immediate as usize, 100);
        self.near.fill(&sent);
        self.post(self.write(to, 100, immediate), 9);
        self.await_events(1, 1);
        assert_eq!(self.near.only_done(), 9);
        assert_eq!(
            self.far.only_event(),
            Ok(Completion::Landed {
                immediate,
                len: 100
            })
        );
        assert_eq!(self.far.contents()[..100], sent);
    }
}
