//! What a NIC admits only once an endpoint is open.

use multirail_core::rail::RailError;

use crate::domain::Domain;
use crate::endpoints::Bindings;
use crate::nic::Nic;
use crate::ofi::IN_ORDER_CALL;

/// Opens an endpoint on the first of `nics`, which are alike, and notes in each whether it grants
/// [`ordered_blocks`](crate::Description::ordered_blocks).
///
/// # Errors
///
/// The NIC cannot be opened. The code is `EOPNOTSUPP` if it cannot do what it offered: EFA would
/// emulate RDMA writes, or cannot reach GPU memory.
pub fn probe(nics: &mut [Nic]) -> Result<(), RailError> {
    let may_refuse = |nic: &&Nic| nic.description.is_efa() || nic.description.gpu_memory;
    let Some(mut first) = nics.first().filter(may_refuse).cloned() else {
        return Ok(());
    };
    first.description.ordered_blocks = first.description.is_efa();
    match open_endpoint(&first) {
        Err(error) if error.call == IN_ORDER_CALL => {
            first.description.ordered_blocks = false;
            open_endpoint(&first)?;
        }
        outcome => outcome?,
    }
    for nic in nics {
        nic.description.ordered_blocks = first.description.ordered_blocks;
    }
    Ok(())
}

fn open_endpoint(nic: &Nic) -> Result<(), RailError> {
    let domain = Domain::open(nic, Domain::DEFAULT_QUEUE_DEPTH)?;
    Bindings::open(&domain)?.open_stable().map(drop)
}
