//! The bytes that agents exchange: addresses, descriptors, and what comes before a notification.

use multirail_core::rdma::{self, Handle, HandleError};
use siphasher::sip::SipHasher13;

use crate::error::Error;

/// The longest name of an agent.
pub const MAX_NAME_BYTES: usize = 119;
/// The longest notification. Its sender's address travels with it.
pub const MAX_NOTIFICATION_BYTES: usize = rdma::MAX_NOTIFICATION_BYTES - ADDRESS_BYTES_MAX;

const SIGNATURE_BYTES: usize = size_of::<u64>();
const ADDRESS_BYTES_MAX: usize = Handle::LEN + 1 + MAX_NAME_BYTES + SIGNATURE_BYTES;

/// An agent's handle and name. As bytes it is the handle, the name's length, the name and a signature.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) handle: Handle,
    pub(super) name: String,
}

impl Address {
    pub(super) fn check_name(name: &str) -> Result<(), Error> {
        match name.len() {
            1..=MAX_NAME_BYTES => Ok(()),
            len => Err(Error::Argument(format!(
                "an agent's name has 1 to {MAX_NAME_BYTES} bytes, not {len}"
            ))),
        }
    }

    /// Its handle holds a secret, so nobody else can sign, and nothing signed serves another agent.
    fn sign(&self, bytes: &[u8]) -> [u8; SIGNATURE_BYTES] {
        let key = SipHasher13::new().hash(&self.handle.to_bytes());
        SipHasher13::new_with_keys(key, 0).hash(bytes).to_le_bytes()
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let name = self.name.as_bytes();
        [
            &self.handle.to_bytes()[..],
            &[name.len() as u8],
            name,
            &self.sign(name),
        ]
        .concat()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        match Self::split_from(bytes).map_err(Error::Address)? {
            (address, []) => Ok(address),
            _ => Err(Error::Address("other bytes follow it")),
        }
    }

    /// Reads the address at the start of `bytes`, and returns the rest too.
    fn split_from(bytes: &[u8]) -> Result<(Self, &[u8]), &'static str> {
        const SHORT: &str = "it is cut short";
        let (handle, rest) = bytes.split_first_chunk().ok_or(SHORT)?;
        let handle = Handle::from_bytes(handle).map_err(cause_of)?;
        let (&len, rest) = rest.split_first().ok_or(SHORT)?;
        let (name, rest) = rest.split_at_checked(len.into()).ok_or(SHORT)?;
        let (signature, rest) = rest.split_first_chunk().ok_or(SHORT)?;
        let name = str::from_utf8(name).map_err(|_| GARBLED)?.to_owned();
        let address = Self { handle, name };
        let is_genuine = address.sign(address.name.as_bytes()) == *signature;
        is_genuine.then_some((address, rest)).ok_or(GARBLED)
    }

    /// The descriptor of one of this agent's regions: the core's, the size of a page and a signature.
    /// The signature keeps safe code from editing its bounds.
    pub(super) fn describe(&self, region: &rdma::RemoteRegion, page_bytes: usize) -> Vec<u8> {
        let signed = [&region.to_bytes()[..], &(page_bytes as u64).to_le_bytes()].concat();
        [&signed[..], &self.sign(&signed)].concat()
    }

    /// Reads what this agent has [described](Self::describe).
    pub(super) fn read_descriptor(
        &self,
        descriptor: &[u8],
    ) -> Result<(rdma::RemoteRegion, usize), Error> {
        let wrong_length = || Error::Descriptor("it is cut short, or other bytes follow it");
        let (signed, signature) = descriptor.split_last_chunk().ok_or_else(wrong_length)?;
        let (region, page_bytes) = signed.split_last_chunk().ok_or_else(wrong_length)?;
        let region = rdma::RemoteRegion::from_bytes(region.try_into().map_err(|_| wrong_length())?)
            .map_err(|it| Error::Descriptor(cause_of(it)))?;
        match self.sign(signed) == *signature {
            true => Ok((region, u64::from_le_bytes(*page_bytes) as usize)),
            false => Err(Error::Descriptor("it is garbled, or is another peer's")),
        }
    }
}

const GARBLED: &str = "it is garbled";

fn cause_of(error: HandleError) -> &'static str {
    match error {
        HandleError::Foreign => "it is something else",
        HandleError::Version(_) => "it is of another version of multirail",
        _ => GARBLED,
    }
}

/// What a peer has said with a [`Batch`](super::Batch), whose pages are in place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    sender: Address,
    bytes: Vec<u8>,
}

impl Notification {
    /// Returns `None` unless `message` starts with an address.
    pub(super) fn read(message: &[u8]) -> Option<Self> {
        let (sender, bytes) = Address::split_from(message).ok()?;
        let bytes = bytes.to_vec();
        Some(Self { sender, bytes })
    }

    /// The name of the agent that sent it.
    pub fn sender(&self) -> &str {
        &self.sender.name
    }

    /// That agent's address. To answer, pass it to [`Agent::add_peer`](super::Agent::add_peer).
    pub fn address(&self) -> Vec<u8> {
        self.sender.to_bytes()
    }

    /// What it said.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
