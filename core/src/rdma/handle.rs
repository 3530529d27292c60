//! What a listener hands out, by some other channel, so that a peer can connect to it.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Terms;
use super::sealed::{self, HandleError};
use super::wire::WireAddress;
use crate::rail::Address;

const MAGIC: [u8; 4] = *b"MRAI";

/// Every version starts with these, so that a peer of any other can say that it disagrees.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    token: U64,
    address: WireAddress,
    terms: Terms,
}

/// Where a listener is, and the secret that it asks of those who connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle {
    pub(super) token: u64,
    /// The stable endpoint of the listener's first rail.
    pub(super) address: Address,
    pub(super) terms: Terms,
}

impl Handle {
    /// The length of a handle in bytes.
    pub const LEN: usize = sealed::LEN;

    /// The handle, ready to be sent to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        sealed::seal(
            MAGIC,
            self.terms.version.get(),
            &Contents {
                token: self.token.into(),
                address: WireAddress::new(&self.address),
                terms: self.terms,
            },
        )
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in any version.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self, HandleError> {
        let (version, mut contents) = sealed::unseal::<Contents>(MAGIC, bytes)?;
        contents.terms.version = version.into();
        Ok(Self {
            token: contents.token.get(),
            address: contents.address.get().ok_or(HandleError::Garbled)?,
            terms: contents.terms,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::Protocol;
    use crate::rdma::wire::VERSION;

    fn handle() -> Handle {
        Handle {
            token: 0x1122_3344_5566_7788,
            address: Address::new(&[7; Address::MAX_LEN]).unwrap(),
            terms: Terms::new(Protocol::SendRecv, "efa"),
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
