//! Finding NICs, and what is known of one before it is opened.

use std::sync::Arc;

use multirail_core::rail::TAG_BITS;
use multirail_core::rdma::Protocol;

use crate::error::{RailError, Result};
use crate::ofi::{Description, Info, Offer, Query, Version};
use crate::provider::{self, Profile};

const OLDEST_LIBFABRIC: Version = Version(1, 22);

/// A NIC as one provider offers it.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}", profile.nic)]
pub struct Nic {
    pub(crate) info: Arc<Info>,
    pub(crate) profile: Profile,
}

impl Nic {
    pub(crate) fn new(info: Info, query: &Query<'_>) -> Self {
        Self {
            profile: Profile::new(info.describe(query), query.one_traffic_class),
            info: Arc::new(info),
        }
    }

    /// Plain facts about the NIC.
    pub fn description(&self) -> &Description {
        &self.profile.nic
    }

    /// Whether its rails [can fence](multirail_core::rail::Capabilities::can_fence), and so fail over.
    pub fn can_fence(&self) -> bool {
        self.profile.capabilities.can_fence
    }

    /// The same NIC as its provider offers it for the RDMA protocol, if it does. Where the device has no
    /// RDMA write, the `efa` fabric carries each write as messages.
    #[doc(hidden)]
    pub fn with_writes(&self, one_traffic_class: bool) -> Result<Option<Self>> {
        let ours = self.description();
        let query = Query {
            provider: Some(&ours.provider),
            protocol: Protocol::Rdma,
            gpu_memory: ours.gpu_memory,
            one_traffic_class,
        };
        let mut offers = find_nics(&query)?.into_iter();
        let mut found = offers.find(|nic| nic.description().is_same_nic(ours));
        if let Some(nic) = &mut found {
            nic.profile.allow_emulated_writes();
        }
        Ok(found)
    }
}

impl AsRef<Description> for Nic {
    fn as_ref(&self) -> &Description {
        &self.profile.nic
    }
}

/// Lists the NICs that offer reliable messages, and for RDMA writes with 32 bits of immediate data,
/// or for SENDRECV tagged messages.
///
/// A NIC appears once for each provider, fabric and address that reach it: `efa-direct` first, and
/// then in libfabric's order. Finding none is not an error.
pub fn find_nics(query: &Query<'_>) -> Result<Vec<Nic>> {
    if Version::loaded() < OLDEST_LIBFABRIC {
        let reason = "libfabric 1.22 or later is needed";
        return Err(RailError::new("fi_version", libc::ENOSYS, reason));
    }
    let ask = |offer| -> Result<Vec<Nic>> {
        let entries = query.run(offer)?.into_iter();
        let nics = entries.map(|info| Nic::new(info, query));
        let usable = nics.filter(|nic| nic.profile.is_usable());
        Ok(usable.collect())
    };
    let mut nics = ask(Offer::EndpointRegions)?;
    if query.protocol != Protocol::Rdma {
        nics.retain(|nic| nic.description().tag_bits >= TAG_BITS);
        return Ok(nics);
    }
    if provider::needs_second_offer(&nics) {
        let second = ask(Offer::ReceivePerImmediate)?.into_iter();
        nics.extend(second.filter(|nic| nic.description().immediates_consume_receives));
    }
    nics.sort_by_key(|nic| !nic.description().is_preferred());
    Ok(nics)
}

/// Opens an endpoint on one of `nics`, which are alike, and notes in each whether it grants
/// [`ordered_blocks`](Description::ordered_blocks). `fi_getinfo` tells neither that nor the errors below.
///
/// # Errors
///
/// None can be opened. The code is `EOPNOTSUPP` if they cannot do what they offered: EFA would
/// emulate RDMA writes, or cannot reach GPU memory.
pub fn try_open(nics: &mut [Nic]) -> Result<()> {
    let mut outcome = Ok(false);
    // Processes start at different NICs, as each has few endpoints for all of them.
    let first = std::process::id() as usize % nics.len().max(1);
    for nic in nics.iter().cycle().skip(first).take(nics.len()) {
        outcome = provider::grants_order(&nic.profile, &nic.info);
        if !outcome.is_err_and(|error| error.code != libc::EOPNOTSUPP) {
            break;
        }
    }
    let granted = outcome?;
    for nic in nics {
        nic.profile.nic.ordered_blocks = granted;
    }
    Ok(())
}
