//! What a receiver hands out so that its sender can read and write a buffer unasked.

use core::mem::offset_of;

use siphasher::sip::SipHasher13;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::envelope;
use super::messages::Location;
use crate::base::{Error, HandleError, VERSION};

const MAGIC: [u8; 4] = *b"MRAB";

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    len: U64,
    location: Location,
    /// 0 for a GPU's memory.
    is_host: u8,
    /// The sum of the exporter's epochs at the time.
    fences: U32,
    /// A keyed hash of the above. The sender's check of bounds is all that keeps safe code from
    /// reaching the rest of the registration, so the bounds must be the exporter's own.
    signature: U64,
}

impl Contents {
    fn expected_signature(&self, secret: u64) -> u64 {
        SipHasher13::new_with_keys(secret, 0).hash(&self.as_bytes()[..offset_of!(Self, signature)])
    }
}

/// A buffer that a [`Receiver`](crate::rdma::Receiver) has exported, as its [`Sender`](crate::rdma::Sender)
/// names it. It is good for that one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer(Contents);

impl RemoteBuffer {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = envelope::LEN;

    pub(crate) fn new(
        location: Location,
        is_host: bool,
        len: usize,
        fences: u32,
        secret: u64,
    ) -> Self {
        let mut contents = Contents {
            len: (len as u64).into(),
            location,
            is_host: is_host.into(),
            fences: fences.into(),
            signature: 0.into(),
        };
        contents.signature = contents.expected_signature(secret).into();
        Self(contents)
    }

    /// The size of the buffer in bytes.
    pub fn size(&self) -> u64 {
        self.0.len.get()
    }

    /// This description, ready to be sent to the peer. Whoever has it can reach the buffer.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        envelope::encode(MAGIC, VERSION, &self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::ENCODED_LEN]) -> Result<Self, HandleError> {
        envelope::decode_ours(MAGIC, bytes).map(Self)
    }

    pub(crate) fn is_signed_with(&self, secret: u64) -> bool {
        self.0.signature == self.0.expected_signature(secret)
    }

    pub(crate) fn is_host(&self) -> bool {
        self.0.is_host != 0
    }

    pub(crate) fn fences(&self) -> u32 {
        self.0.fences.get()
    }

    /// Where `len` bytes from `offset` lie, if they are in the buffer.
    pub(crate) fn locate(&self, offset: u64, len: usize) -> Result<Location, Error> {
        let size = self.size();
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Error::OutsideRemoteBuffer { offset, len, size });
        }
        Ok(self.0.location.plus(offset))
    }
}
