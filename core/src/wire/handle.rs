//! What a listener hands out, by some other channel, so that a peer can connect to it.

use arrayvec::ArrayVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::envelope;
use crate::base::{HandleError, HostName, ProtocolId, bits};
use crate::rail::{Address, MAX_RAILS};

const MAGIC: [u8; 4] = *b"MRAI";

const PACKED_BYTES: usize = 91;

/// Addresses after the first leave this much for the host's name.
const HOST_BYTES_MIN: usize = 8;

/// Every version has this layout, so that a peer of another version can name the mismatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Contents {
    token: U64,
    protocol: ProtocolId,
    /// The addresses and the host's name, as [`pack`] made them.
    packed: [u8; PACKED_BYTES],
}

/// Where a listener is, and the secret that it asks of those who connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(Contents);

type Addresses = ArrayVec<Address, MAX_RAILS>;

impl Handle {
    /// The length of a handle in bytes.
    pub const LEN: usize = envelope::LEN;

    /// `addresses` are the listener's message endpoints, at least one.
    pub(crate) fn new(
        token: u64,
        protocol: ProtocolId,
        addresses: &[Address],
        host: HostName,
    ) -> Self {
        Self(Contents {
            token: token.into(),
            protocol,
            packed: pack(addresses, host),
        })
    }

    pub(crate) fn token(&self) -> u64 {
        self.0.token.get()
    }

    pub(crate) fn protocol(&self) -> ProtocolId {
        self.0.protocol
    }

    /// The listener's first rails, as many as fitted, and its host.
    pub(crate) fn addresses(&self) -> (Addresses, HostName) {
        unpack(&self.0.packed).expect("checked when the handle was read")
    }

    /// The handle, ready to be sent to a peer.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        envelope::encode(MAGIC, self.0.protocol.version.get(), &self.0)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in any version.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self, HandleError> {
        let (version, mut contents) = envelope::decode::<Contents>(MAGIC, bytes)?;
        contents.protocol.version = version.into();
        unpack(&contents.packed).ok_or(HandleError::Garbled)?;
        Ok(Self(contents))
    }
}

/// A peer needs every rail's address, since any rail may be dead, but four of EFA's would fill a
/// handle. So an address is packed as its length, a bit for each byte that differs from the address
/// before, and those bytes. A length of 0 ends the addresses, and the host's name has the rest.
fn pack(addresses: &[Address], host: HostName) -> [u8; PACKED_BYTES] {
    let (mut packed, mut before) = (ArrayVec::<u8, PACKED_BYTES>::new(), [0; Address::MAX_LEN]);
    for name in addresses.iter().map(Address::as_bytes) {
        let bit = |at: usize| u64::from(name[at] != before[at]) << at;
        let changed: u64 = (0..name.len()).map(bit).sum();
        let set = &changed.to_le_bytes()[..name.len().div_ceil(8)];
        let needed = 2 + set.len() + changed.count_ones() as usize;
        if needed + HOST_BYTES_MIN > packed.remaining_capacity() {
            break;
        }
        packed.push(name.len() as u8);
        packed.extend(set.iter().copied().chain(bits(changed).map(|at| name[at])));
        before[..name.len()].copy_from_slice(name);
    }
    packed.push(0);
    let host = HostName::within(host.as_bytes(), packed.remaining_capacity());
    packed.extend(host.as_bytes().iter().copied());
    core::array::from_fn(|at| packed.get(at).copied().unwrap_or(0))
}

fn unpack(mut packed: &[u8]) -> Option<(Addresses, HostName)> {
    let (mut addresses, mut name) = (Addresses::new(), [0; Address::MAX_LEN]);
    while let len @ 1.. = usize::from(*packed.split_off_first()?) {
        let (name, set) = (name.get_mut(..len)?, packed.split_off(..len.div_ceil(8))?);
        let set = (set.iter().rev()).fold(0, |set, &byte| set << 8 | u64::from(byte));
        for at in bits(set).take_while(|&at| at < len) {
            name[at] = *packed.split_off_first()?;
        }
        addresses.try_push(Address::new(name)?).ok()?;
    }
    let host = packed.split(|&byte| byte == 0).next()?;
    (!addresses.is_empty()).then(|| (addresses, HostName::within(host, HostName::MAX_LEN)))
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::base::{Protocol, VERSION};

    fn handle(addresses: &[Address], host: &str) -> Handle {
        let protocol = ProtocolId::new(Protocol::SendRecv, "efa");
        Handle::new(
            0x1122_3344_5566_7788,
            protocol,
            addresses,
            HostName::new(host),
        )
    }

    #[test]
    fn four_of_efas_addresses_fit_beside_an_ec2_name() {
        // A link-local GID from the MAC address, a queue pair number, padding and a random key.
        let efa = |x: u8| {
            let gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, x, x, x, 0xff, 0xfe, x, x, x];
            Address::new(&[&gid[..], &[x, x, 0, 0, x, x, x, x], &[0; 8]].concat()).unwrap()
        };
        let addresses = [1, 2, 3, 4].map(efa);
        let handle = handle(&addresses, "ip-172-131-110-200.us-west-2.compute.internal");
        let (read, host) = Handle::from_bytes(&handle.to_bytes()).unwrap().addresses();
        assert_eq!(
            (&read[..], host),
            (&addresses[..], HostName::new("ip-172-131-110-200"))
        );
    }

    #[test]
    fn any_flipped_bit_is_refused_with_its_cause() {
        for bit in 0..Handle::LEN * 8 {
            let mut bytes = handle(&[Address::new(&[7; 56]).unwrap()], "host").to_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let expected = match bit / 8 {
                0..4 => HandleError::Foreign,
                4..6 => HandleError::Version(VERSION ^ (1 << (bit - 32))),
                _ => HandleError::Garbled,
            };
            assert_eq!(Handle::from_bytes(&bytes), Err(expected), "bit {bit}");
        }
    }

    proptest! {
        #[test]
        fn the_first_addresses_survive_the_trip(
            names in vec(vec(prop_oneof![0..2u8, any::<u8>()], 1..=Address::MAX_LEN), 1..=MAX_RAILS),
        ) {
            let addresses: Vec<_> = names.iter().map(|name| Address::new(name).unwrap()).collect();
            let handle = handle(&addresses, "host-123");
            prop_assert_eq!(Handle::from_bytes(&handle.to_bytes()), Ok(handle));
            let (read, host) = handle.addresses();
            prop_assert!(addresses.starts_with(&read) && host == HostName::new("host-123"));
        }

        #[test]
        fn any_bytes_unpack_to_some_addresses_or_to_nothing(
            bytes in vec(prop_oneof![0..9u8, any::<u8>()], PACKED_BYTES),
        ) {
            prop_assert!(unpack(&bytes).is_none_or(|(addresses, _)| !addresses.is_empty()));
        }
    }
}
