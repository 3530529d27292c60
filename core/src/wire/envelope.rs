//! The envelope of what users carry between hosts: handles, remote buffers and remote regions.

use crc::{CRC_32_ISCSI, Crc, Table};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::base::{HandleError, VERSION};

/// The length of an envelope in bytes.
pub(super) const LEN: usize = 128;

static CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

/// Every version has this layout.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Envelope {
    magic: [u8; 4],
    version: U16,
    contents: [u8; LEN - 10],
    checksum: U32,
}

impl Envelope {
    fn expected_checksum(&self) -> u32 {
        CRC.checksum(&self.as_bytes()[..LEN - size_of::<U32>()])
    }
}

pub(super) fn encode<T: IntoBytes + Immutable>(
    magic: [u8; 4],
    version: u16,
    contents: &T,
) -> [u8; LEN] {
    let mut envelope = Envelope {
        magic,
        version: version.into(),
        contents: [0; _],
        checksum: 0.into(),
    };
    envelope.contents[..size_of::<T>()].copy_from_slice(contents.as_bytes());
    envelope.checksum = envelope.expected_checksum().into();
    zerocopy::transmute!(envelope)
}

/// Returns the envelope's version, which may not be ours, and the start of its contents.
pub(super) fn decode<T: FromBytes>(
    magic: [u8; 4],
    bytes: &[u8; LEN],
) -> Result<(u16, T), HandleError> {
    let envelope: Envelope = zerocopy::transmute!(*bytes);
    let version = envelope.version.get();
    if envelope.magic != magic {
        return Err(HandleError::Foreign);
    }
    match T::read_from_prefix(&envelope.contents) {
        Ok((contents, _)) if envelope.checksum == envelope.expected_checksum() => {
            Ok((version, contents))
        }
        _ if version != VERSION => Err(HandleError::Version(version)),
        _ => Err(HandleError::Garbled),
    }
}

/// As [`decode`], but refuses any other version than ours.
pub(super) fn decode_ours<T: FromBytes>(
    magic: [u8; 4],
    bytes: &[u8; LEN],
) -> Result<T, HandleError> {
    match decode(magic, bytes)? {
        (VERSION, contents) => Ok(contents),
        (other, _) => Err(HandleError::Version(other)),
    }
}
