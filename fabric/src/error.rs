//! libfabric's error numbers as [`RailError`]s.

use libfabric_sys::bindgen as sys;
pub(crate) use multirail_core::rail::RailError;

pub(crate) type Result<T, E = RailError> = std::result::Result<T, E>;

/// What a post or a read of a queue returns to say "not now".
pub(crate) const AGAIN: isize = -(sys::FI_EAGAIN as isize);
/// What a read of a queue returns when an error entry comes next.
pub(crate) const ERROR_AVAILABLE: isize = -(sys::FI_EAVAIL as isize);

/// The error for libfabric's number `code`, of either sign.
#[cold]
pub(crate) fn from_code(call: &'static str, code: i32) -> RailError {
    RailError::new(call, code.wrapping_abs(), reason(code.unsigned_abs()))
}

/// The error of any call on a closed rail.
#[cold]
pub(crate) fn closed(call: &'static str) -> RailError {
    RailError::new(call, sys::FI_EOPBADSTATE as i32, "the rail is closed")
}

/// Turns the negative status of a libfabric call into an error.
pub(crate) fn check(call: &'static str, status: i32) -> Result<()> {
    if status < 0 {
        return Err(from_code(call, status));
    }
    Ok(())
}

/// Whether `error` is about one peer, and says nothing of our own endpoint.
pub(crate) fn concerns_peer(error: &RailError) -> bool {
    matches!(
        error.code,
        libc::ECONNABORTED
            | libc::ECONNREFUSED
            | libc::ECONNRESET
            | libc::EHOSTDOWN
            | libc::EHOSTUNREACH
            | libc::ENETUNREACH
            | libc::ENOTCONN
            | libc::EPIPE
            | libc::ETIMEDOUT
    )
}

/// Whether `error` is about our NIC, and so would not happen on another rail.
pub(crate) fn concerns_nic(error: &RailError) -> bool {
    matches!(
        error.code,
        libc::EADDRNOTAVAIL | libc::EIO | libc::ENETDOWN | libc::ENODEV | libc::ENXIO
    )
}

/// What `code` means. This is not `fi_strerror`, whose text is not always static, and rarely says what to check.
fn reason(code: u32) -> &'static str {
    match code {
        sys::FI_EHOSTUNREACH => {
            "the peer never answered; on EFA, check that both hosts are in one Availability Zone \
             and that their security group allows all traffic to and from itself"
        }
        sys::FI_ENETUNREACH => "there is no route to the peer",
        sys::FI_ENETDOWN => "the link is down",
        sys::FI_ETIMEDOUT | sys::FI_ECONNABORTED => "the peer stopped answering",
        sys::FI_ECONNREFUSED | sys::FI_ECONNRESET | sys::FI_ENOTCONN => {
            "the peer's endpoint is gone, or does not know ours"
        }
        sys::FI_ECANCELED | sys::FI_EHOSTDOWN => "cut short, as an endpoint or connection closed",
        sys::FI_ENORX => "the peer had no receive posted",
        sys::FI_ETRUNC => "the message is too long for the receive that it met",
        sys::FI_EMSGSIZE => "the message is too long",
        sys::FI_EOVERRUN => "the completion queue overran",
        sys::FI_ENOMEM => "out of memory or of NIC resources; check `ulimit -l`",
        sys::FI_EMFILE => "too many open files; check `ulimit -n`",
        sys::FI_EADDRINUSE | sys::FI_EADDRNOTAVAIL => "the address is not available",
        sys::FI_EACCES | sys::FI_EPERM => "access denied",
        sys::FI_EFAULT => "the memory is not mapped",
        sys::FI_ENOKEY | sys::FI_EKEYREJECTED => "the memory key was refused",
        sys::FI_EINVAL => "an argument, key or address is not valid",
        sys::FI_ENOSYS | sys::FI_EOPNOTSUPP | sys::FI_ENOPROTOOPT => {
            "the provider does not support this"
        }
        sys::FI_ENODEV | sys::FI_ENODATA => "no such device",
        sys::FI_EBUSY => "still in use",
        sys::FI_EIO => "input or output failed",
        _ => "see fi_errno(3)",
    }
}
