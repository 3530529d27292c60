//! The error numbers of EFA devices, which libfabric passes on as `prov_errno`.

use libfabric_sys::bindgen as sys;

use crate::error::{RailError, from_code};

const BAD_KEY_OR_RANGE: i32 = 7;
const RESET_BY_PEER: i32 = 8;
const NO_SUCH_QUEUE_PAIR: i32 = 9;
const NEVER_ANSWERED: i32 = 15;

/// libfabric 1.22 reports a peer that never answered as `FI_EOTHER`. This turns that into the
/// `FI_EHOSTUNREACH` of later releases.
pub(crate) fn normalize(error: RailError) -> RailError {
    match error.code == sys::FI_EOTHER as i32 && error.provider_code == NEVER_ANSWERED {
        true => from_code(error.call, libc::EHOSTUNREACH).with_provider_code(NEVER_ANSWERED),
        false => error,
    }
}

/// Whether the peer's NIC answered that the endpoint is closed, or has no such key. Either way the
/// path works.
pub(super) fn is_rejected_by_peer(error: &RailError) -> bool {
    [RESET_BY_PEER, NO_SUCH_QUEUE_PAIR, BAD_KEY_OR_RANGE].contains(&error.provider_code)
}
