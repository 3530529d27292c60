//! What a listener hands out, by some other channel, so that a peer can connect to it.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::sealed::{self, HandleError};
use super::wire::WireAddress;
use crate::rail::Address;

const MAGIC: [u8; 4] = *b"MRAI";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    token: U64,
    address: WireAddress,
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
    pub const LEN: usize = sealed::LEN;

    /// The handle, ready to be sent to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        sealed::seal(
            MAGIC,
            &Contents {
                token: self.token.into(),
                address: WireAddress::new(&self.address),
            },
        )
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self, HandleError> {
        let Contents { token, address } = sealed::unseal(MAGIC, bytes)?;
        Ok(Self {
            token: token.get(),
            address: address.get().ok_or(HandleError::Garbled)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::wire::VERSION;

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
