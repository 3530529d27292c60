//! What a NIC admits only once an endpoint is open.

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

use crate::domain::Domain;
use crate::endpoints::Bindings;
use crate::error;
use crate::nic::Nic;
use crate::ofi::{Class, IN_ORDER_CALL};

/// Opens an endpoint on one of `nics`, which are alike, and notes in each whether it grants
/// [`ordered_blocks`](crate::Description::ordered_blocks).
///
/// # Errors
///
/// None can be opened. The code is `EOPNOTSUPP` if they cannot do what they offered: EFA would
/// emulate RDMA writes, or cannot reach GPU memory.
pub fn probe(nics: &mut [Nic]) -> Result<(), RailError> {
    let mut outcome = Ok(false);
    // Processes start at different NICs, as each has few endpoints for all of them.
    let first = std::process::id() as usize % nics.len().max(1);
    for nic in nics.iter().cycle().skip(first).take(nics.len()) {
        outcome = grants_order(nic);
        if !outcome.is_err_and(|error| !error::is(&error, sys::FI_EOPNOTSUPP)) {
            break;
        }
    }
    let granted = outcome?;
    for nic in nics {
        nic.description.ordered_blocks = granted;
    }
    Ok(())
}

fn grants_order(nic: &Nic) -> Result<bool, RailError> {
    if nic.description.is_efa() {
        let mut ordered = nic.clone();
        ordered.description.ordered_blocks = true;
        // Any other error is no answer, and a guess could differ from the other ranks'.
        let is_refusal = |error: &RailError| {
            error.call == IN_ORDER_CALL
                && (error::is(error, sys::FI_EOPNOTSUPP) || error::is(error, sys::FI_ENOPROTOOPT))
        };
        match open_endpoint(&ordered) {
            Err(error) if is_refusal(&error) => {}
            outcome => return outcome.map(|()| true),
        }
    } else if !nic.description.gpu_memory {
        return Ok(false);
    }
    open_endpoint(nic).map(|()| false)
}

fn open_endpoint(nic: &Nic) -> Result<(), RailError> {
    let domain = Domain::open(nic, Domain::DEFAULT_QUEUE_DEPTH)?;
    Bindings::open(&domain)?.open_any(Class::Default).map(drop)
}
