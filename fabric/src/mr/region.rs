//! One registration, as posts and peers name it.

use allocator_api2::boxed::Box;
use multirail_core::rail::{self, Remote};

use super::bound::{Binding, BoundRegions};
use super::keys::Key;
use crate::error::{RailError, Result};
use crate::ofi::{Descriptor, Registration};

/// Memory registered with a domain. Dropping it deregisters the memory.
#[derive(Debug)]
pub struct Region {
    pub(crate) descriptor: Descriptor,
    key: u64,
    /// The local address that peers call zero.
    origin: usize,
    _owner: Owner,
}

/// What must live as long as a region. A cache holds thousands of regions, so what only some
/// providers need is boxed.
#[derive(Debug)]
#[expect(dead_code, reason = "the fields are only dropped")]
enum Owner {
    Plain(Registration),
    /// The key comes last, so that it is free only once the registration is gone.
    Boxed(Box<(Option<Registration>, Option<Binding>, Option<Key>)>),
}

impl Region {
    /// Takes over `registration`, first handing it to `bind_to` if the provider needs that.
    pub(super) fn new(
        own_key: Option<Key>,
        registration: Registration,
        origin: usize,
        bind_to: Option<&BoundRegions>,
    ) -> Result<Self> {
        let ((descriptor, key), registration, binding) = match bind_to {
            None => (registration.handles(), Some(registration), None),
            Some(regions) => {
                let (handles, binding) = regions.bind(registration)?;
                (handles, None, Some(binding))
            }
        };
        let exhausted = |_| RailError::new("register", libc::ENOMEM, "the heap is exhausted");
        let _owner = match (registration, binding, own_key) {
            (Some(registration), None, None) => Owner::Plain(registration),
            parts => Owner::Boxed(Box::try_new(parts).map_err(exhausted)?),
        };
        Ok(Self {
            descriptor,
            key,
            origin,
            _owner,
        })
    }
}

impl rail::Region for Region {
    fn remote(&self, address: usize) -> Remote {
        Remote {
            address: address.wrapping_sub(self.origin) as u64,
            key: self.key,
        }
    }
}
