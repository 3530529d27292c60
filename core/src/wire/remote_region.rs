//! What the owner of a region hands out, so that any peer with a link to its engine can reach it.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::envelope;
use super::messages::{Location, RegionId};
use crate::base::{HandleError, VERSION};

const MAGIC: [u8; 4] = *b"MRAR";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    id: RegionId,
    len: U64,
    location: Location,
    needs_flush: u8,
    has_counters: u8,
}

/// The descriptor of a [`Region`](crate::rdma::Region). It serves any number of peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion(Contents);

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = envelope::LEN;

    pub(crate) fn new(
        id: RegionId,
        location: Location,
        len: usize,
        needs_flush: bool,
        has_counters: bool,
    ) -> Self {
        Self(Contents {
            id,
            len: (len as u64).into(),
            location,
            needs_flush: needs_flush.into(),
            has_counters: has_counters.into(),
        })
    }

    /// The size of the region in bytes.
    pub fn size(&self) -> u64 {
        self.0.len.get()
    }

    /// This descriptor, ready to be sent to peers. Whoever has it can reach the region.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        envelope::encode(MAGIC, VERSION, &self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::ENCODED_LEN]) -> Result<Self, HandleError> {
        envelope::decode_ours(MAGIC, bytes).map(Self)
    }

    pub(crate) fn id(&self) -> RegionId {
        self.0.id
    }

    pub(crate) fn location(&self) -> &Location {
        &self.0.location
    }

    pub(crate) fn needs_flush(&self) -> bool {
        self.0.needs_flush != 0
    }

    pub(crate) fn has_counters(&self) -> bool {
        self.0.has_counters != 0
    }
}
