//! Turns a packet's bytes into a message, and back.

use static_assertions::const_assert;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes, KnownLayout, Unaligned};

use super::messages::*;
use super::ring;
use crate::base::{MAX_EAGER_BYTES, MAX_GROUP, MAX_NOTIFICATION_BYTES, MAX_REGIONS, MAX_SENDS};

/// What comes before an eager message's payload.
pub(crate) const EAGER_HEADER_BYTES: usize = size_of::<Header>() + size_of::<Eager>();
/// The longest message.
pub(crate) const PACKET_BYTES: usize = EAGER_HEADER_BYTES + MAX_EAGER_BYTES;
/// The longest message that carries no user data.
pub(crate) const CONTROL_BYTES: usize =
    size_of::<Header>() + size_of::<Close>() + MAX_SENDS * size_of::<Filled>();

/// The longest message on a link, which is a `Routing` that lists every region.
pub(crate) const LINK_MESSAGE_BYTES: usize =
    size_of::<Header>() + size_of::<Routing>() + MAX_REGIONS * size_of::<U32>();
const ADVERT_HEADER_BYTES: usize = size_of::<Header>() + size_of::<Advert>();

const_assert!(EAGER_HEADER_BYTES.is_multiple_of(8));
const_assert!(size_of::<Header>() + size_of::<Routing>() <= CONTROL_BYTES);
const_assert!(ADVERT_HEADER_BYTES + MAX_GROUP * size_of::<BufferDesc>() <= CONTROL_BYTES);
const_assert!(CONTROL_BYTES <= PACKET_BYTES && LINK_MESSAGE_BYTES <= PACKET_BYTES);
const_assert!(
    size_of::<Header>() + size_of::<Notice>() + MAX_NOTIFICATION_BYTES <= LINK_MESSAGE_BYTES
);

/// Defines [`Message`], given the messages that are a body and nothing more.
macro_rules! messages {
    ($($body:ident),*) => {
        /// A message whose shape has been checked. Its contents have not.
        #[derive(Clone, Debug)]
        #[allow(dead_code, reason = "some bodies say nothing")]
        pub(crate) enum Message<'a> {
            Advert(&'a Advert),
            Eager(&'a Eager, &'a [u8]),
            Bundle(BundledSends<'a>),
            Close(&'a Close, &'a [u8]),
            Routing(&'a Routing, &'a [U32]),
            Notice(&'a Notice, &'a [u8]),
            $($body(&'a $body),)*
        }

        fn decode_body(kind: u8, bytes: &[u8]) -> Option<Message<'_>> {
            match kind {
                $($body::KIND => $body::ref_from_bytes(bytes).ok().map(Message::$body),)*
                _ => None,
            }
        }
    };
}

messages! {
    Connect, Reject, Ready, Ring, Filled, Recall, Fence, RailDown, Probe, Credit, Deferred, Announce, Barrier,
    Window, Settled, Released, Traffic
}

/// Returns whom `bytes` are for, and what they say.
#[inline(always)]
pub(crate) fn decode(bytes: &[u8]) -> Option<(u64, Message<'_>)> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
    let message = match header.kind {
        Advert::KIND | ADVERT_RUN => {
            let (advert, buffers) = Advert::ref_from_prefix(rest).ok()?;
            let buffers = <[BufferDesc]>::ref_from_bytes(buffers).ok()?;
            ((1..=MAX_GROUP).contains(&buffers.len())).then_some(Message::Advert(advert))?
        }
        Eager::KIND => {
            let (eager, payload) = Eager::ref_from_prefix(rest).ok()?;
            Message::Eager(eager, payload)
        }
        Close::KIND => {
            let (close, trailer) = Close::ref_from_prefix(rest).ok()?;
            Message::Close(close, trailer)
        }
        Routing::KIND => {
            let (routing, serials) = Routing::ref_from_prefix(rest).ok()?;
            Message::Routing(routing, <[U32]>::ref_from_bytes(serials).ok()?)
        }
        Notice::KIND => {
            let (notice, bytes) = Notice::ref_from_prefix(rest).ok()?;
            Message::Notice(notice, bytes)
        }
        BUNDLE => Message::Bundle(BundledSends::new(rest)?),
        kind => decode_body(kind, rest)?,
    };
    Some((header.to.get(), message))
}

/// How many buffers an advertisement of `len` bytes describes, once [`decode`] has accepted it.
pub(crate) fn advert_buffer_count(len: usize) -> usize {
    (len - ADVERT_HEADER_BYTES) / size_of::<BufferDesc>()
}

/// Where the descriptors lie in a whole packet that holds an advertisement.
pub(crate) fn advert_buffers(packet: &[u8]) -> &[BufferDesc; MAX_GROUP] {
    let buffers = FromBytes::ref_from_prefix(&packet[ADVERT_HEADER_BYTES..]);
    buffers.expect("a packet has room for a full group").0
}

/// The parts of an eager message that [`decode`] has accepted.
#[inline(always)]
pub(crate) fn eager_parts(message: &[u8]) -> (&Eager, &[u8]) {
    Eager::ref_from_prefix(&message[size_of::<Header>()..]).expect("it has been decoded")
}

/// The parts of a notice that [`decode`] has accepted.
pub(crate) fn notice_parts(message: &[u8]) -> (&Notice, &[u8]) {
    Notice::ref_from_prefix(&message[size_of::<Header>()..]).expect("it has been decoded")
}

/// The sends in a bundle, each with its payload.
#[derive(Clone, Debug)]
pub(crate) struct BundledSends<'a>(&'a [u8]);

impl<'a> BundledSends<'a> {
    #[inline(never)]
    fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = Self(bytes);
        (rest.by_ref().count() > 0 && rest.0.is_empty()).then_some(Self(bytes))
    }
}

impl<'a> Iterator for BundledSends<'a> {
    type Item = (&'a Filled, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let (filled, rest) = Filled::ref_from_prefix(self.0).ok()?;
        let (payload, rest) = rest.split_at_checked(filled.size.get() as usize)?;
        self.0 = rest;
        Some((filled, payload))
    }
}

/// Writes a message into a buffer of [`PACKET_BYTES`], which any message fits.
pub(crate) struct Encoder<'a> {
    buffer: &'a mut [u8; PACKET_BYTES],
    len: usize,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new<B: Body>(buffer: &'a mut [u8], to: u64, body: &B) -> Self {
        let (mut encoder, kind, to) = (Self::after(buffer, 0), B::KIND, to.into());
        *encoder.push() = Header { kind, to };
        *encoder.push() = *body;
        encoder
    }

    /// Adds to a message of `len` bytes.
    pub(crate) fn after(buffer: &'a mut [u8], len: usize) -> Self {
        let buffer = buffer.first_chunk_mut().expect("a packet's buffer");
        Self { buffer, len }
    }

    /// Makes this another kind of message with the same body.
    pub(crate) fn set_kind(&mut self, kind: u8) {
        self.buffer[0] = kind;
    }

    /// Adds the one `buffer` of this `advert`, and a ring entry's checksum. That lies beyond the message's
    /// length, so that a write which fails can be sent as a message.
    #[inline(always)]
    pub(crate) fn finish_ring_entry(&mut self, advert: &Advert, buffer: BufferDesc) {
        *self.push() = buffer;
        *Encoder::after(self.buffer, self.len).push() = ring::checksum(advert, &buffer);
    }

    /// Adds a part for the caller to fill. Until then the part holds what the buffer did.
    pub(crate) fn push<T: FromBytes + IntoBytes + KnownLayout + Unaligned>(&mut self) -> &mut T {
        T::mut_from_bytes(self.extend(size_of::<T>()))
            .unwrap_or_else(|_| unreachable!("the part has its type's size"))
    }

    /// Adds `len` bytes for the caller to fill.
    pub(crate) fn extend(&mut self, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        &mut self.buffer[start..][..len]
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
                stripes: 2.into(),
            },
        )
        .len();
        assert_eq!(
            buffer[..len],
            [6, 7, 8, 0, 0, 0, 0, 0, 0, 3, 9, 10, 0, 0, 1, 2, 0, 0, 0]
        );
    }

    proptest! {
        #[test]
        fn a_message_is_accepted_only_at_a_length_that_its_kind_has(
            kind in 0..26u8,
            len in prop_oneof![0..40usize, 0..1200usize],
            filler: u8,
        ) {
            let mut bytes = std::vec![filler; len];
            bytes.iter_mut().take(1).for_each(|first| *first = kind);
            let fits = match (kind, len.checked_sub(9)) {
                (1, Some(560)) | (7, Some(9..)) | (10 | 11 | 15, Some(1)) | (4, Some(23..)) => true,
                (5, Some(13)) | (6, Some(10)) | (12, Some(41)) | (8, Some(19)) | (9 | 16..=19, Some(8)) => true,
                (20, Some(34)) | (21, Some(24)) | (22, Some(60..)) | (23, Some(4)) | (24, Some(96)) => true,
                (2, Some(body @ 1126..)) => (body - 1126) % 4 == 0,
                (3 | 13, Some(body)) => (1..=8).any(|offers| body == 23 + 56 * offers),
                (14, Some(body @ 1..)) => filler == 0 && body % 13 == 0,
                _ => false,
            };
            prop_assert_eq!(decode(&bytes).is_some(), fits);
        }
    }
}
