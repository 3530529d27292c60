//! What simulated devices say to each other. Every request gets one reply.

use multirail_core::sim::faults::Loss;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::cuts::Outage;
use crate::hosts::Host;
use crate::rules::Status;

/// An endpoint's address, laid out as EFA's. `host` and `nic` make up the GID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Name {
    pub(crate) host: Host,
    pub(crate) nic: u64,
    pub(crate) queue_pair: u16,
    pub(crate) padding: u16,
    pub(crate) queue_key: u32,
    pub(crate) spare: u64,
}

impl Name {
    pub(crate) fn gid(&self) -> (Host, u64) {
        (self.host, self.nic)
    }
}

static_assertions::assert_eq_size!(Name, [u8; 32]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Kind {
    #[default]
    Send,
    Write,
    Read,
    /// Follows the whole payload of a write that has an immediate.
    Immediate,
    /// A whole message. This kind and those below go to the `efa` fabric's software.
    Eager,
    /// Announces a long message, and waits for a grant.
    Rts,
    Data,
    /// Follows all of a long message's data.
    End,
    /// Follows an emulated write, and waits for a grant.
    Sync,
    Grant,
    /// Asks for a handshake.
    Trigger,
    Handshake,
}

/// What the sending endpoint expects of writes and messages that come to it.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub(crate) struct Features {
    pub(crate) unsolicited_writes: bool,
    pub(crate) zero_copy: bool,
}

/// How the aligned 128-byte blocks of an operation are placed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Blocks {
    /// In any pieces, and perhaps twice.
    #[default]
    Torn,
    /// Each whole and in order, and perhaps twice.
    Ordered,
    OrderedAndOnce,
}

impl Blocks {
    pub(crate) fn are_ordered(self) -> bool {
        self != Self::Torn
    }

    pub(crate) fn may_repeat(self) -> bool {
        self != Self::OrderedAndOnce
    }
}

#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) from: Name,
    pub(crate) to: Name,
    /// The initiator's number for the operation.
    pub(crate) operation: u64,
    /// In a grant, the other end's number for the operation granted.
    pub(crate) subject: u64,
    /// A message's place among those between its two endpoints.
    pub(crate) sequence: u64,
    pub(crate) tag: u64,
    pub(crate) key: u64,
    /// The remote range of the whole operation.
    pub(crate) address: usize,
    pub(crate) len: usize,
    /// The part of that range which this packet covers.
    pub(crate) part_offset: usize,
    pub(crate) part_len: usize,
    pub(crate) immediate: u32,
    /// Set in replies.
    pub(crate) status: Status,
    pub(crate) has_immediate: bool,
    pub(crate) is_tagged: bool,
    pub(crate) blocks: Blocks,
    /// It is a write that the target's provider places.
    pub(crate) emulated: bool,
    pub(crate) features: Features,
    pub(crate) kind: Kind,
    /// Counts from one in `Loss::ALL`, and may have [`SILENT`] added.
    pub(crate) outage_code: u8,
}

const SILENT: u8 = 0x80;

impl Header {
    /// In a request, what a dead path out of its NIC does with it. In a reply, what became of it.
    pub(crate) fn outage(&self) -> Option<Outage> {
        Some(Outage {
            loss: Loss::ALL[usize::from((self.outage_code & !SILENT).checked_sub(1)?)],
            is_silent: self.outage_code & SILENT != 0,
        })
    }

    pub(crate) fn set_outage(&mut self, outage: Option<Outage>) {
        self.outage_code = outage.map_or(0, |outage| {
            let earlier = Loss::ALL
                .iter()
                .take_while(|&&it| it != outage.loss)
                .count();
            earlier as u8 + 1 + u8::from(outage.is_silent) * SILENT
        });
    }

    /// Whether it goes from a NIC to that same NIC.
    pub(crate) fn is_loopback(&self) -> bool {
        self.from.gid() == self.to.gid()
    }

    pub(crate) fn is_self_read(&self) -> bool {
        self.kind == Kind::Read && self.is_loopback()
    }

    /// Whether it does nothing at its target, and so only asks for an answer.
    pub(crate) fn is_probe(&self) -> bool {
        self.kind == Kind::Write && self.len == 0 && !self.has_immediate && !self.emulated
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub(crate) header: Header,
    pub(crate) payload: Vec<u8>,
}

impl Packet {
    pub(crate) fn encode(&self, stream: &mut Vec<u8>) {
        stream.extend_from_slice(self.header.as_bytes());
        stream.extend_from_slice(self.payload.len().as_bytes());
        stream.extend_from_slice(&self.payload);
    }

    /// Takes a packet from the front of `stream`, once all of it is there.
    pub(crate) fn decode(stream: &mut &[u8]) -> Option<Self> {
        let (header, rest) = Header::try_read_from_prefix(stream).ok()?;
        let (len, rest) = usize::read_from_prefix(rest).ok()?;
        let (payload, rest) = rest.split_at_checked(len)?;
        *stream = rest;
        let payload = payload.to_vec();
        Some(Self { header, payload })
    }
}
