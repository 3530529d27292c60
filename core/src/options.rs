//! How a device behaves.

use core::time::Duration;

use crate::base::{Error, HostName, MAX_EAGER_BYTES, ProcessName, Protocol, ProtocolId};
use crate::stats::Tracer;

/// How a [`Device`](crate::rdma::Device) behaves. The two ends of a connection need agree only on the protocol.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What carries the data.
    pub protocol: Protocol,
    /// The longest message to send eagerly, held to [`MAX_EAGER_BYTES`]. With `None`, eager
    /// messages are neither sent nor taken.
    pub eager_bytes_max: Option<usize>,
    /// The shortest message to stripe.
    pub stripe_bytes_min: u32,
    /// Whether a range that is already registered is found rather than registered again.
    pub cache_registrations: bool,
    /// Whether a [flush](crate::rdma::Receiver::flush) reads through the NICs. If not, it does nothing.
    pub flush_by_read: bool,
    /// Whether RDMA carries on over the other rails when one fails.
    pub failover: bool,
    /// What peers call this host in their errors.
    pub host: HostName,
    /// What peers call this process in their reports.
    pub process: ProcessName,
    /// How long a request or a connect waits before that is reported as a [`Stall`](crate::rdma::Stall), if it is.
    pub stall_after: Option<Duration>,
    /// Who is told of every step as it happens.
    pub tracer: Option<Tracer>,
    /// Whether a receive's tag is its sender's rank, as under NCCL. Reports then name that rank.
    pub tags_are_ranks: bool,
    /// Whether connections are closed only once all the engine's requests have been reported done, as
    /// under NCCL, unless their owner is aborting. Peers then hear of an abort on the idle ones too,
    /// and a run of aborts is given longer pauses before the remaining connections carry on.
    pub closes_together: bool,
    /// Whether a send that is done has always reached the peer. If not, on rails that
    /// [confirm in order](crate::rail::Capabilities::confirms_in_order) and cannot fail over, a small one may
    /// only have left its buffer, which is all that NCCL asks. Close its connection before its engine.
    pub confirms_sends: bool,
    /// What an [`Error::Mismatch`] tells the user to do, given our protocol and the peer's.
    pub mismatch_advice: fn(&ProtocolId, &ProtocolId) -> &'static str,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            protocol: Protocol::Rdma,
            eager_bytes_max: Some(MAX_EAGER_BYTES),
            stripe_bytes_min: 128 << 10,
            cache_registrations: true,
            flush_by_read: true,
            failover: true,
            host: HostName::new(""),
            process: ProcessName::default(),
            stall_after: Some(Duration::from_secs(60)),
            tracer: None,
            tags_are_ranks: false,
            closes_together: false,
            confirms_sends: true,
            mismatch_advice: |_, _| "both ends need the same multirail, protocol and kind of NIC",
        }
    }
}

impl Options {
    pub(crate) fn mismatch(&self, ours: ProtocolId, theirs: ProtocolId) -> Error {
        Error::Mismatch {
            ours,
            theirs,
            advice: (self.mismatch_advice)(&ours, &theirs),
        }
    }
}
