//! What a receiver hands out so that its sender can read and write a buffer unasked.

use core::mem::offset_of;

use siphasher::sip::SipHasher13;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Error;
use super::sealed::{self, HandleError};
use super::wire::VERSION;
use crate::rail::{MAX_RAILS, Region, Remote};
use crate::scheduler::CUT_ALIGNMENT;

const MAGIC: [u8; 4] = *b"MRAB";

/// Where something lies in a peer's memory.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub(super) struct Location {
    pub(super) address: U64,
    pub(super) keys: [U64; MAX_RAILS],
    /// The true address modulo 128, which `address` hides if it is an offset.
    pub(super) phase: u8,
}

impl Location {
    /// The place of the byte at `start` in `regions`, one for each rail.
    #[inline(always)]
    pub(super) fn of(regions: &[impl Region], start: usize) -> Self {
        let mut location = Self {
            phase: (start % CUT_ALIGNMENT as usize) as u8,
            ..Self::default()
        };
        for (key, region) in location.keys.iter_mut().zip(regions) {
            *key = region.remote(start).key.into();
        }
        location.address = regions[0].remote(start).address.into();
        location
    }

    /// How `rail` names the byte at `offset` from here.
    #[inline(always)]
    pub(super) fn at(&self, rail: usize, offset: u32) -> Remote {
        Remote {
            address: self.address.get().wrapping_add(offset.into()),
            key: self.keys[rail].get(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    len: U64,
    location: Location,
    /// Not 0 unless it is a GPU's memory.
    is_host: u8,
    /// The sum of the exporter's epochs at the time.
    fences: U32,
    /// A keyed hash of the above. The sender's check of bounds is all that keeps safe code from
    /// reaching the rest of the registration, so the bounds must be the exporter's own.
    signature: U64,
}

impl Contents {
    fn true_signature(&self, secret: u64) -> u64 {
        SipHasher13::new_with_keys(secret, 0).hash(&self.as_bytes()[..offset_of!(Self, signature)])
    }
}

/// A buffer that a [`Receiver`](super::Receiver) has exported, as its [`Sender`](super::Sender)
/// names it. It is good for that one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer(Contents);

impl RemoteBuffer {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = sealed::LEN;

    pub(super) fn new(
        (location, is_host): (Location, bool),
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
        contents.signature = contents.true_signature(secret).into();
        Self(contents)
    }

    /// The size of the buffer in bytes.
    pub fn size(&self) -> u64 {
        self.0.len.get()
    }

    /// This description, ready to be sent to the peer. Whoever has it can reach the buffer.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        sealed::seal(MAGIC, VERSION, &self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::ENCODED_LEN]) -> Result<Self, HandleError> {
        match sealed::unseal(MAGIC, bytes)? {
            (VERSION, contents) => Ok(Self(contents)),
            (other, _) => Err(HandleError::Version(other)),
        }
    }

    pub(super) fn is_signed_with(&self, secret: u64) -> bool {
        self.0.signature == self.0.true_signature(secret)
    }

    pub(super) fn is_host(&self) -> bool {
        self.0.is_host != 0
    }

    pub(super) fn fences(&self) -> u32 {
        self.0.fences.get()
    }

    /// Where `len` bytes from `offset` lie, if they are in the buffer.
    pub(super) fn locate(&self, offset: u64, len: usize) -> Result<Location, Error> {
        let (
            size,
            Location {
                address,
                keys,
                phase,
            },
        ) = (self.size(), self.0.location);
        if offset.checked_add(len as u64).is_none_or(|end| end > size) {
            return Err(Error::OutsideRemoteBuffer { offset, len, size });
        }
        let phase = (u64::from(phase).wrapping_add(offset) % u64::from(CUT_ALIGNMENT)) as u8;
        Ok(Location {
            address: address.get().wrapping_add(offset).into(),
            keys,
            phase,
        })
    }
}
