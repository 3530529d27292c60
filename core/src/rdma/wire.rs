//! The bytes that peers exchange. `docs/protocol.md` tells what they mean.
//!
//! All numbers are little-endian and nothing is padded. Receives and eager messages are numbered
//! in 64 bits, so a message that comes very late, or twice, is never taken for a newer one.

use static_assertions::{assert_eq_size, const_assert};
use zerocopy::little_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::remote_buffer::Location;
use super::{HostName, MAX_EAGER_BYTES, MAX_GROUP, MAX_RECEIVES, MAX_SENDS, ProtocolId};
use crate::rail::{Address, MAX_RAILS, TAG_BITS};

/// Raised with any change to this module or to the handle.
pub(super) const VERSION: u16 = 7;

/// The longest message.
pub(super) const PACKET_BYTES: usize = EAGER_HEADER_BYTES + MAX_EAGER_BYTES;

/// What comes before an eager message's payload.
pub(super) const EAGER_HEADER_BYTES: usize = size_of::<Header>() + size_of::<Eager>();

/// The longest message that is not eager.
pub(super) const CONTROL_BYTES: usize =
    size_of::<Header>() + size_of::<Close>() + MAX_SENDS * size_of::<Landed>();

/// Names one end of a connection: a table index in the low bits, and above it bits that no other
/// connection of that engine has had or will have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ConnectionId(pub(super) u64);

impl ConnectionId {
    pub(super) fn new(index: u16, serial: u64) -> Self {
        Self(serial << u16::BITS | u64::from(index))
    }

    pub(super) fn index(self) -> u16 {
        self.0 as u16
    }

    /// The tag of this receiver's SENDRECV message `number`: `serial:40 | number:8`.
    #[inline(always)]
    pub(super) fn tag(self, number: u64) -> u64 {
        (self.0 >> u16::BITS << u8::BITS | u64::from(number as u8)) % (1 << TAG_BITS)
    }
}

/// Names a buffer that the receiver has advertised, in few enough bits for immediate data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ticket {
    pub(super) slot: u16,
    pub(super) generation: u8,
}

impl Ticket {
    /// In place of a slot: the buffer's writes carry no immediates, and a `Landed` follows them.
    pub(super) const NO_SLOT: u16 = u16::MAX;
}

/// A write's immediate data: `slot:16 | generation:8 | piece:4 | last_piece:4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Immediate {
    pub(super) ticket: Ticket,
    pub(super) piece: u8,
    pub(super) last_piece: u8,
}

impl Immediate {
    #[inline(always)]
    pub(super) fn to_bits(self) -> u32 {
        let Ticket { slot, generation } = self.ticket;
        u32::from(slot) << 16
            | u32::from(generation) << 8
            | u32::from(self.piece << 4 | self.last_piece)
    }

    #[inline(always)]
    pub(super) fn from_bits(bits: u32) -> Self {
        let ticket = Ticket {
            slot: (bits >> 16) as u16,
            generation: (bits >> 8) as u8,
        };
        Self {
            ticket,
            piece: bits as u8 >> 4,
            last_piece: bits as u8 & 0xf,
        }
    }
}

/// The fixed part of a message.
pub(super) trait Body:
    Copy + FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned
{
    const KIND: u8;
}

macro_rules! layouts {
    ($($(#[$doc:meta])* struct $name:ident[$bytes:expr] $(= $kind:literal)? {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(super) struct $name {
            $($(#[$field_doc])* pub(super) $field: $type,)*
        }
        assert_eq_size!($name, [u8; $bytes]);
        $(impl Body for $name {
            const KIND: u8 = $kind;
        })?
    )*};
}

layouts! {
    struct Header[9] {
        kind: u8,
        /// The connection that the message is for. In a `Connect` or an `Objection`, the listener's token.
        to: U64,
    }

    struct WireAddress[57] {
        len: u8,
        bytes: [u8; Address::MAX_LEN],
    }

    /// What an engine says of itself.
    struct Introduction[82] {
        rails: u8,
        host: HostName,
        /// On offloaded rails, memory that holds nothing, for probes to write no bytes to.
        beacon: Location,
    }

    /// Sender to listener: asks for a connection.
    struct Connect[326] = 1 {
        version: U16,
        from: U64,
        /// Modulo the number of shared rails, the rail for messages and small writes.
        home: u8,
        stable: [WireAddress; MAX_RAILS],
        introduction: Introduction,
        private_data: U32,
        /// Not 0 if the connection opens only with a `Ready`.
        is_tentative: u8,
    }

    /// One of the receiver's rails.
    struct Endpoints[118] {
        stable: WireAddress,
        /// Empty if the rail takes no writes for now.
        landing: WireAddress,
        /// How many times the landing endpoint has been replaced.
        epoch: U32,
    }

    /// What has arrived of the open receives.
    struct Receipt[264] {
        /// Every receive before this one is complete.
        oldest: U64,
        /// For the receives from `oldest` on, and each of their buffers, a bit per piece.
        pieces: [[u8; MAX_GROUP]; MAX_RECEIVES],
    }

    /// Receiver to sender: where to write. Accepts a connection, and follows each fence.
    struct Routing[848] = 2 {
        from: U64,
        rails: u8,
        home: u8,
        /// As in an `Advert` or a `Credit`.
        credit: U64,
        /// The key with which it signs the descriptions of exported buffers.
        secret: U64,
        endpoints: [Endpoints; MAX_RAILS],
        receipt: Receipt,
        introduction: Introduction,
        private_data: U32,
    }

    /// Receiver to sender: a receive. An `Offer` for each of its buffers follows.
    struct Advert[20] = 3 {
        number: U64,
        /// Eager messages numbered below this may be sent.
        credit: U64,
        /// The sum of the receiver's epochs. A sender that knows of fewer awaits a `Routing`.
        fences: U32,
    }

    struct Offer[54] {
        tag: I32,
        capacity: U32,
        location: Location,
        slot: U16,
        generation: u8,
        /// The most pieces it may be written in: 0 if it is empty, or already filled eagerly.
        pieces: u8,
        /// Not 0 if the CPU can fill it, so that its send may come in a bundle.
        in_host_memory: u8,
    }

    /// Sender to receiver: a small message ahead of its advertisement. The payload follows.
    struct Eager[23] = 4 {
        number: U64,
        /// It fills the first free buffer with its tag, from this receive on.
        first_receive: U64,
        tag: I32,
        /// Aligns the payload.
        reserved: [u8; 3],
    }

    /// Sender to receiver: a buffer is filled, whatever became of its immediates.
    struct Landed[13] = 5 {
        number: U64,
        buffer: u8,
        /// `Sizes::RETURNED` for a recalled buffer that no send will meet.
        size: U32,
    }

    /// Sender to receiver: this landing endpoint must be replaced.
    struct Fence[6] = 6 {
        rail: u8,
        epoch: U32,
        /// Not 0 if a write has failed there. Otherwise the sender has cancelled it.
        has_failed: u8,
    }

    /// Either way: this end is gone. A sender that has `FINISHED` adds a `Landed` for each of its
    /// latest writes, since it will not be there to answer a fence.
    struct Close[9] = 7 {
        reason: u8,
        /// If `FINISHED`, how many receives this end saw through.
        receives: U64,
    }

    /// Sender to listener: cannot connect, as it has other terms. The same in every version.
    struct Objection[19] = 8 {
        terms: ProtocolId,
    }

    /// Receiver to sender, under SENDRECV: tagged messages numbered below this may be sent.
    struct Credit[8] = 9 {
        limit: U64,
    }

    /// Either way, for no connection: that it gets through is all that matters.
    struct Probe[1] = 10 {
        reserved: u8,
    }

    /// Either way: this rail has failed between us.
    struct Shun[1] = 11 {
        rail: u8,
    }

    /// Sender to receiver: its owner has taken the connection of a tentative `Connect`.
    struct Ready[1] = 15 {
        reserved: u8,
    }

    /// Receiver to sender: the receives before this one are not to cut a send or hold it up.
    struct Recall[8] = 16 {
        before: U64,
    }

    /// Receiver to sender, under SENDRECV: this receive is posted only once its message is announced.
    struct Deferred[8] = 17 {
        number: U64,
    }

    /// Sender to receiver, in answer: that message has been sent, or waits for credit.
    struct Announce[8] = 18 {
        number: U64,
    }
}

const_assert!(EAGER_HEADER_BYTES.is_multiple_of(8));
const_assert!(size_of::<Header>() + size_of::<Routing>() <= CONTROL_BYTES);
const_assert!(OFFERS_AT + MAX_GROUP * size_of::<Offer>() <= CONTROL_BYTES);
const_assert!(CONTROL_BYTES <= PACKET_BYTES);
// Sets of pieces and of buffers are bytes, and no set of pieces is `Receipt::ALL`.
const_assert!(MAX_RAILS < u8::BITS as usize);
const_assert!(MAX_GROUP <= u8::BITS as usize);

impl WireAddress {
    pub(super) fn new(address: &Address) -> Self {
        let (name, mut bytes) = (address.as_bytes(), [0; Address::MAX_LEN]);
        bytes[..name.len()].copy_from_slice(name);
        Self {
            len: name.len() as u8,
            bytes,
        }
    }

    pub(super) fn get(&self) -> Option<Address> {
        Address::new(self.bytes.get(..self.len.into())?)
    }
}

impl Routing {
    pub(super) fn fences(&self) -> u32 {
        self.endpoints
            .iter()
            .fold(0, |sum, rail| sum.wrapping_add(rail.epoch.get()))
    }
}

impl Receipt {
    /// In place of a buffer's pieces: it is complete.
    pub(super) const ALL: u8 = u8::MAX;

    /// The pieces that have arrived in one buffer of receive `number`.
    pub(super) fn arrived(&self, number: u64, buffer: usize) -> u8 {
        match number.checked_sub(self.oldest.get()) {
            None => Self::ALL,
            Some(ahead) if ahead < MAX_RECEIVES as u64 => self.pieces[ahead as usize][buffer],
            Some(_) => 0,
        }
    }
}

impl Close {
    pub(super) const FINISHED: u8 = 0;
    pub(super) const ABORTED: u8 = 1;
    pub(super) const REFUSED: u8 = 2;
    /// The answer to a `Routing` for a connection that no longer exists.
    pub(super) const UNKNOWN: u8 = 3;
    /// The listener has closed while it waited for a `Ready`.
    pub(super) const UNACCEPTED: u8 = 4;
    /// As `FINISHED`, but its owner is aborting other connections.
    pub(super) const FINISHED_IN_ABORT: u8 = 5;
    /// It met an error, whereas `ABORTED` is its owner's doing.
    pub(super) const FAILED: u8 = 6;

    /// Whether its sender had nothing in flight.
    pub(super) fn is_orderly(&self) -> bool {
        matches!(self.reason, Self::FINISHED | Self::FINISHED_IN_ABORT)
    }
}

/// The kind of an `Advert` for a run of receives, which have one `Offer` each.
pub(super) const ADVERT_RUN: u8 = 13;

/// The kind of a message that holds whole sends: for each a `Landed`, and then its bytes.
pub(super) const BUNDLE: u8 = 14;

/// The sends in a bundle.
#[derive(Clone, Debug)]
pub(super) struct Bundled<'a>(&'a [u8]);

impl<'a> Bundled<'a> {
    #[inline(never)]
    fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = Self(bytes);
        (rest.by_ref().count() > 0 && rest.0.is_empty()).then_some(Self(bytes))
    }
}

impl<'a> Iterator for Bundled<'a> {
    type Item = (&'a Landed, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let (label, rest) = Landed::ref_from_prefix(self.0).ok()?;
        let (payload, rest) = rest.split_at_checked(label.size.get() as usize)?;
        self.0 = rest;
        Some((label, payload))
    }
}

/// A message whose shape has been checked. Its contents have not.
#[derive(Clone, Debug)]
pub(super) enum Message<'a> {
    Connect(&'a Connect),
    Routing(&'a Routing),
    Advert(&'a Advert),
    Eager(&'a Eager, &'a [u8]),
    Landed(&'a Landed),
    Bundle(Bundled<'a>),
    Fence(&'a Fence),
    Close(&'a Close, &'a [Landed]),
    Objection(&'a Objection),
    Credit(&'a Credit),
    Probe,
    Shun(&'a Shun),
    Ready,
    Recall(&'a Recall),
    Deferred(&'a Deferred),
    Announce(&'a Announce),
}

/// Returns whom `bytes` are for, and what they say.
#[inline(always)]
pub(super) fn decode(bytes: &[u8]) -> Option<(u64, Message<'_>)> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
    let message = match header.kind {
        Advert::KIND | ADVERT_RUN => {
            let (advert, offers) = Advert::ref_from_prefix(rest).ok()?;
            let offers = <[Offer]>::ref_from_bytes(offers).ok()?;
            (1..=MAX_GROUP)
                .contains(&offers.len())
                .then_some(Message::Advert(advert))?
        }
        Eager::KIND => {
            let (eager, payload) = Eager::ref_from_prefix(rest).ok()?;
            Message::Eager(eager, payload)
        }
        Connect::KIND => Message::Connect(exactly(rest)?),
        Routing::KIND => Message::Routing(exactly(rest)?),
        Landed::KIND => Message::Landed(exactly(rest)?),
        BUNDLE => Message::Bundle(Bundled::new(rest)?),
        Objection::KIND => Message::Objection(exactly(rest)?),
        Credit::KIND => Message::Credit(exactly(rest)?),
        Probe::KIND => exactly::<Probe>(rest).and(Some(Message::Probe))?,
        Ready::KIND => exactly::<Ready>(rest).and(Some(Message::Ready))?,
        Recall::KIND => Message::Recall(exactly(rest)?),
        Deferred::KIND => Message::Deferred(exactly(rest)?),
        Announce::KIND => Message::Announce(exactly(rest)?),
        Shun::KIND => Message::Shun(exactly(rest)?),
        Fence::KIND => Message::Fence(exactly(rest)?),
        Close::KIND => {
            let (close, landed) = Close::ref_from_prefix(rest).ok()?;
            Message::Close(close, <[Landed]>::ref_from_bytes(landed).ok()?)
        }
        _ => return None,
    };
    Some((header.to.get(), message))
}

const OFFERS_AT: usize = size_of::<Header>() + size_of::<Advert>();

/// How many offers there are in an advertisement of `len` bytes that [`decode`] has accepted.
#[inline(always)]
pub(super) fn offer_count(len: usize) -> usize {
    (len - OFFERS_AT) / size_of::<Offer>()
}

/// The places of the offers in a buffer of [`PACKET_BYTES`] that holds an advertisement.
#[inline(always)]
pub(super) fn offers(buffer: &[u8]) -> &[Offer; MAX_GROUP] {
    FromBytes::ref_from_prefix(&buffer[OFFERS_AT..])
        .expect("a packet has room for a full group")
        .0
}

/// The parts of an eager message that [`decode`] has accepted.
#[inline(always)]
pub(super) fn eager(message: &[u8]) -> (&Eager, &[u8]) {
    Eager::ref_from_prefix(&message[size_of::<Header>()..]).expect("it has been decoded")
}

fn exactly<B: Body>(bytes: &[u8]) -> Option<&B> {
    B::ref_from_bytes(bytes).ok()
}

/// Writes a message into a buffer of [`PACKET_BYTES`], which any message fits.
pub(super) struct Encoder<'a> {
    buffer: &'a mut [u8; PACKET_BYTES],
    len: usize,
}

impl<'a> Encoder<'a> {
    #[inline(always)]
    pub(super) fn new<B: Body>(buffer: &'a mut [u8], to: u64, body: &B) -> Self {
        let mut encoder = Self::after(buffer, 0);
        *encoder.push() = Header {
            kind: B::KIND,
            to: to.into(),
        };
        *encoder.push() = *body;
        encoder
    }

    /// Adds to a message of `len` bytes.
    #[inline(always)]
    pub(super) fn after(buffer: &'a mut [u8], len: usize) -> Self {
        let buffer = buffer
            .first_chunk_mut()
            .expect("a buffer of a packet's size");
        Self { buffer, len }
    }

    /// Makes it another kind of message with the same body.
    #[inline(always)]
    pub(super) fn set_kind(&mut self, kind: u8) {
        self.buffer[0] = kind;
    }

    /// Adds a part for the caller to fill. Until then it holds what the buffer did.
    #[inline(always)]
    pub(super) fn push<T: FromBytes + IntoBytes + KnownLayout + Unaligned>(&mut self) -> &mut T {
        T::mut_from_bytes(self.extend(size_of::<T>()))
            .unwrap_or_else(|_| unreachable!("it has its size"))
    }

    /// Adds `len` bytes for the caller to fill.
    #[inline(always)]
    pub(super) fn extend(&mut self, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        &mut self.buffer[start..][..len]
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn immediate_data_has_the_documented_layout() {
        let ticket = Ticket {
            slot: 0x1234,
            generation: 0x56,
        };
        let immediate = Immediate {
            ticket,
            piece: 7,
            last_piece: 8,
        };
        assert_eq!(immediate.to_bits(), 0x1234_5678);
        assert_eq!(Immediate::from_bits(0x1234_5678), immediate);
    }

    #[test]
    fn a_message_has_the_documented_layout() {
        let mut buffer = [0; PACKET_BYTES];
        let len = Encoder::new(
            &mut buffer,
            0x0807,
            &Fence {
                rail: 3,
                epoch: 0x0a09.into(),
                has_failed: 1,
            },
        )
        .len();
        assert_eq!(
            buffer[..len],
            [6, 7, 8, 0, 0, 0, 0, 0, 0, 3, 9, 10, 0, 0, 1]
        );
    }

    proptest! {
        #[test]
        fn a_message_is_accepted_only_at_a_length_that_its_kind_has(
            kind in 0..20u8,
            len in prop_oneof![0..40usize, 0..900usize],
            filler: u8,
        ) {
            let mut bytes = std::vec![filler; len];
            bytes.iter_mut().take(1).for_each(|first| *first = kind);
            let fits = match (kind, len.checked_sub(9)) {
                (1, Some(326)) | (2, Some(848)) | (10 | 11 | 15, Some(1)) | (4, Some(23..)) => true,
                (5, Some(13)) | (6, Some(6)) | (8, Some(19)) | (9 | 16..=18, Some(8)) => true,
                (7, Some(body @ 9..)) => (body - 9) % 13 == 0,
                (3 | 13, Some(body)) => (1..=8).any(|offers| body == 20 + 54 * offers),
                (14, Some(body @ 1..)) => filler == 0 && body % 13 == 0,
                _ => false,
            };
            prop_assert_eq!(decode(&bytes).is_some(), fits);
        }
    }
}
