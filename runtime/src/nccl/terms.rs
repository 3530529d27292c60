//! What the two ends of a connection must agree on.
//!
//! Each rank chooses a collective's algorithm and protocol alone, and a job whose ranks differ hangs.
//! So the two ends exchange what their choices depend on as the connection's private data.

use std::fmt;

use multirail_core::rdma::HostName;

use super::protocols::{self, PROTO, Protocols};
use super::tuner_lookup::{Lookup, TUNER_PLUGIN};
use super::tuning::Tuning;
use crate::tuning::Table;

/// From the low end: the [`Protocols`], three flags, the table's digest and that of AWS's tuner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms(pub(super) u64);

const WITHHOLDS_LL: u64 = 1 << Protocols::BITS;
const HAS_OTHER_TUNER: u64 = WITHHOLDS_LL << 1;
const HAS_AWS_TUNER: u64 = WITHHOLDS_LL << 2;
/// A digest of 0 stands for no table.
const TABLE_SHIFT: u32 = Protocols::BITS + 3;
const AWS_SHIFT: u32 = TABLE_SHIFT + Table::DIGEST_BITS;

static_assertions::const_assert_eq!(AWS_SHIFT + u16::BITS, u64::BITS);

impl Terms {
    pub(super) fn new(protocols: Protocols, tuning: &Tuning) -> Self {
        let mut bits = u64::from(protocols.0);
        if let Lookup::Other(_) = tuning.lookup {
            bits |= HAS_OTHER_TUNER;
        }
        if let Some(sources) = &tuning.sources {
            if !tuning.carries_ll() && protocols.offers_simple_beside_ll() {
                bits |= WITHHOLDS_LL;
            }
            if let Some((_, table)) = &sources.table {
                bits |= u64::from(table.digest()) << TABLE_SHIFT;
            }
            if let Ok(aws) = &sources.aws {
                bits |= HAS_AWS_TUNER | u64::from(aws.digest) << AWS_SHIFT;
            }
        }
        Self(bits)
    }

    pub(super) fn protocols(self) -> Protocols {
        Protocols((self.0 % WITHHOLDS_LL) as u32)
    }

    fn sources(self) -> SourceBits {
        SourceBits(self.0 & !(HAS_OTHER_TUNER - 1))
    }
}

/// The bits of [`Terms`] that say where choices come from.
#[derive(Clone, Copy, PartialEq, Eq)]
struct SourceBits(u64);

impl SourceBits {
    fn table(self) -> u64 {
        (self.0 >> TABLE_SHIFT) % (1 << Table::DIGEST_BITS)
    }

    /// What would make it the same as `other`.
    fn fix(self, other: Self) -> String {
        if (self.0 ^ other.0) & HAS_OTHER_TUNER != 0 {
            format!("Give every rank the same {TUNER_PLUGIN}")
        } else if self.table() != other.table() {
            "Give every rank the same table in MULTIRAIL_TUNING".into()
        } else {
            "Install the same aws-ofi-nccl on every host. OFI_NCCL_TUNER_TYPE=INTERNAL suits any mix of hosts".into()
        }
    }
}

/// Writes the digests as each rank logs them at `init`, beside their files.
impl fmt::Display for SourceBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = (self.table() != 0).then(|| format!("table {:06x}", self.table()));
        let aws = (self.0 & HAS_AWS_TUNER != 0)
            .then(|| format!("AWS's tuner {:04x}", self.0 >> AWS_SHIFT));
        match (table, aws) {
            _ if self.0 & HAS_OTHER_TUNER != 0 => f.write_str("a tuner that is not multirail's"),
            (Some(table), Some(aws)) => write!(f, "{table} with {aws}"),
            (Some(only), None) | (None, Some(only)) => f.write_str(&only),
            (None, None) => f.write_str("NCCL's own choice"),
        }
    }
}

/// Tells the operator how this host's terms differ from its peer's, and what to set.
pub(super) fn disagreement(
    (here, ours): (HostName, Terms),
    (there, theirs): (HostName, Terms),
) -> String {
    if ours.sources() != theirs.sources() {
        let (ours, theirs) = (ours.sources(), theirs.sources());
        return format!(
            "collectives are tuned by {ours} here on {here}, and by {theirs} on {there}, so NCCL \
             would hang. {}",
            ours.fix(theirs)
        );
    }
    if ours.protocols() != theirs.protocols() {
        return protocols::disagreement((here, ours.protocols()), (there, theirs.protocols()));
    }
    let (without, with) = match ours.0 & WITHHOLDS_LL {
        0 => (there, here),
        _ => (here, there),
    };
    format!(
        "LL and LL128 would cross the network from {with}, and not from {without}, whose NICs lack \
         their order, so NCCL would hang. Set {PROTO}=simple on every rank"
    )
}
