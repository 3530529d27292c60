//! Tracing for Nsight Systems, which is built only with the `nvtx` feature.

#[cfg(feature = "nvtx")]
mod ranges;

#[cfg(feature = "nvtx")]
pub(crate) use self::ranges::tracer;

#[cfg(not(feature = "nvtx"))]
pub(crate) fn tracer() -> Option<multirail_core::rdma::Tracer> {
    log::warn!("MULTIRAIL_NVTX has no effect: multirail was built without its `nvtx` feature");
    None
}
