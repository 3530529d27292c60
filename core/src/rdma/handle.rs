//! What a listener hands out, by some other channel, so that a peer can connect to it.

use static_assertions::assert_eq_size;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::{VERSION, WireAddress};
use crate::rail::Address;

const MAGIC: [u8; 4] = *b"MRAI";

const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);

/// The magic number and version stay where they are in every version.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Body {
    magic: [u8; 4],
    version: U16,
    token: U64,
    address: WireAddress,
    reserved: [u8; 53],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Sealed {
    body: Body,
    checksum: U32,
}

assert_eq_size!(Sealed, [u8; Handle::LEN]);

/// Why bytes are not a [`Handle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandleError {
    /// They were made by something else.
    #[error("the connection handle is not multirail's: do all ranks load the same plugin?")]
    Foreign,
    /// They were made by a multirail that speaks another version of the protocol.
    #[error("the peer speaks version {0} of multirail's protocol, and we speak version {VERSION}")]
    Version(u16),
    /// They were changed on the way.
    #[error("the connection handle is garbled")]
    Garbled,
}

/// Where a listener is, and the secret that it asks of those who connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(super) token: u64,
    /// The stable endpoint of the listener's first rail.
    pub(super) address: Address,
}

impl Handle {
    /// The length of a handle in bytes.
    pub const LEN: usize = 128;

    /// The handle, ready to be sent to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let body = Body {
            magic: MAGIC,
            version: VERSION.into(),
            token: self.token.into(),
            address: WireAddress::new(&self.address),
            reserved: [0; _],
        };
        let checksum = CRC.checksum(body.as_bytes()).into();
        zerocopy::transmute!(Sealed { body, checksum })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self, HandleError> {
        let Sealed { body, checksum } = zerocopy::transmute!(*bytes);
        if body.magic != MAGIC {
            return Err(HandleError::Foreign);
        }
        if body.version != VERSION {
            return Err(HandleError::Version(body.version.get()));
        }
        if checksum != CRC.checksum(body.as_bytes()) {
            return Err(HandleError::Garbled);
        }
        let address = body.address.get().ok_or(HandleError::Garbled)?;
        Ok(Self {
            token: body.token.get(),
            address,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn handle() -> Handle {
        Handle {
            token: 0x1122_3344_5566_7788,
            address: Address::new(&[7; Address::MAX_LEN]).unwrap(),
        }
    }

    #[test]
    fn a_handle_survives_the_trip() {
        assert_eq!(Handle::from_bytes(&handle().to_bytes()), Ok(handle()));
    }

    #[test]
    fn any_flipped_bit_is_refused_with_its_cause() {
        for bit in 0..Handle::LEN * 8 {
            let mut bytes = handle().to_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let expected = match bit / 8 {
                0..4 => HandleError::Foreign,
                4..6 => HandleError::Version(VERSION ^ (1 << (bit - 32))),
                _ => HandleError::Garbled,
            };
            assert_eq!(Handle::from_bytes(&bytes), Err(expected), "bit {bit}");
        }
    }
}
