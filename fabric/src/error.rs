//! libfabric's error numbers as [`RailError`]s.

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

const EFA_BAD_KEY_OR_RANGE: i32 = 7;
const EFA_RESET_BY_PEER: i32 = 8;
const EFA_NO_SUCH_QUEUE_PAIR: i32 = 9;
const EFA_NEVER_ANSWERED: i32 = 15;

/// An error that we raise ourselves, under libfabric's nearest number.
pub(crate) const fn refusal(call: &'static str, code: u32, reason: &'static str) -> RailError {
    RailError::new(call, code as i32, reason)
}

/// The error for libfabric's number `code`, of either sign.
#[cold]
pub(crate) fn from_code(call: &'static str, code: i32) -> RailError {
    let code = code.unsigned_abs();
    refusal(call, code, reason(code))
}

/// The error of a completion or an event.
#[cold]
pub(crate) fn from_codes(call: &'static str, code: i32, provider_code: i32) -> RailError {
    // libfabric 1.22 has no number for it, and later releases give it this one.
    let code = match (code.unsigned_abs(), provider_code) {
        (sys::FI_EOTHER, EFA_NEVER_ANSWERED) => libc::EHOSTUNREACH,
        _ => code,
    };
    from_code(call, code).with_provider_code(provider_code)
}

/// Turns the negative status of a libfabric call into an error.
pub(crate) fn check(call: &'static str, status: i32) -> Result<(), RailError> {
    if status < 0 {
        return Err(from_code(call, status));
    }
    Ok(())
}

/// Whether `error` has libfabric's number `code`.
pub(crate) fn is(error: &RailError, code: u32) -> bool {
    error.code.unsigned_abs() == code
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

/// Whether an EFA NIC has answered that the endpoint is closed, or has no such key. Either way the path works.
pub(crate) fn is_turned_down(error: &RailError) -> bool {
    [
        EFA_RESET_BY_PEER,
        EFA_NO_SUCH_QUEUE_PAIR,
        EFA_BAD_KEY_OR_RANGE,
    ]
    .contains(&error.provider_code)
}

/// Whether `error` is about our NIC, and so would not happen on another rail.
pub(crate) fn concerns_nic(error: &RailError) -> bool {
    matches!(
        error.code,
        libc::EADDRNOTAVAIL | libc::EIO | libc::ENETDOWN | libc::ENODEV | libc::ENXIO
    )
}

/// `fi_strerror` would not do: its text is not always static, and rarely says what to check.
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
