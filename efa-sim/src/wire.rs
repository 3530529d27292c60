//! What simulated devices say to each other. Every request gets one reply.

use multirail_core::sim::faults::Loss;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::rules::Status;

/// Names one process, which stands for one machine. Never zero.
pub(crate) type Host = u64;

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
    /// A whole message, for `efa` to match. The rest are `efa`'s too.
    Eager,
    /// Announces a long message, and waits for a grant.
    Offer,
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
    pub(crate) block_order: bool,
    /// It is a write that the target's provider places.
    pub(crate) emulated: bool,
    pub(crate) features: Features,
    pub(crate) kind: Kind,
    /// Counts from one in `Loss::ALL`.
    pub(crate) loss_number: u8,
}

impl Header {
    /// What a dead path out of its NIC does with it.
    pub(crate) fn loss(&self) -> Option<Loss> {
        Some(Loss::ALL[usize::from(self.loss_number.checked_sub(1)?)])
    }

    pub(crate) fn set_loss(&mut self, loss: Option<Loss>) {
        let index = Loss::ALL.iter().position(|&it| Some(it) == loss);
        self.loss_number = index.map_or(0, |index| index as u8 + 1);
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
