//! What `init` and `listen` make. NCCL holds each by an id, and `finalize` ends all that is left.
//!
//! # Evidence
//!
//! `finalize_reclaims_groups_and_listeners_that_were_never_closed`.

use std::mem;
use std::sync::{Arc, Mutex};

use multirail_core::rdma::Handle;

use super::group::{Endpoints, Group};
use super::support::{Unsupported, check_support};
use crate::lock::lock;
use crate::nccl::failure::{Cause, Failure, Result};
use crate::nccl::id_table::IdTable;
use crate::nccl::objects::Objects;
use crate::nccl::plugin::Plugin;

static INSTANCES: Mutex<IdTable<Arc<Instance>>> = Mutex::new(IdTable::rma_instances());
static LISTENERS: Mutex<IdTable<Listener>> = Mutex::new(IdTable::rma_listeners());

/// One `init`. It opens nothing, as NCCL makes two for each communicator and seldom uses them.
pub struct Instance {
    groups: Objects,
    /// NCCL finalizes the net table first.
    plugin: Arc<Plugin>,
}

impl Instance {
    /// The groups that it owns.
    pub fn groups(&self) -> &Objects {
        &self.groups
    }
}

struct Listener {
    endpoints: Endpoints,
    instance: Arc<Instance>,
}

/// Makes an instance and returns its id, or declines.
pub fn init() -> Result<usize> {
    let plugin = Plugin::current().ok().filter(|it| !it.is_inherited());
    let plugin = plugin.ok_or_else(|| decline(Unsupported::OtherNetwork))?;
    check_support(plugin.runtime.devices()).map_err(decline)?;
    let groups = Objects::default();
    Ok(lock(&INSTANCES).insert(Arc::new(Instance { groups, plugin })))
}

/// Most jobs need no one-sided operations, so this is no warning. It is said once, though NCCL tries
/// each table.
fn decline(reason: Unsupported) -> Failure {
    static LAST: Mutex<Option<Unsupported>> = Mutex::new(None);
    if lock(&LAST).replace(reason.clone()).as_ref() != Some(&reason) {
        log::info!("One-sided operations (RMA and GIN) are off: {reason}");
    }
    Cause::Declined.into()
}

/// Ends the instance with `id`, and all that was made from it.
pub fn finalize(id: usize) -> Result {
    let Some(instance) = lock(&INSTANCES).remove(id)? else {
        return Ok(());
    };
    if instance.plugin.is_inherited() {
        mem::forget(instance);
        return Ok(());
    }
    let belongs = |_: &_, it: &mut Listener| Arc::ptr_eq(&it.instance, &instance);
    let listeners = Vec::from_iter(lock(&LISTENERS).live.extract_if(.., belongs));
    drop(listeners);
    instance.groups.drop_all();
    Ok(())
}

/// Opens endpoints on `device`. Returns the listener's id, and the handle for every rank.
///
/// Each group has its own, as NCCL may poll each from another thread.
pub fn listen(instance: usize, device: usize) -> Result<(usize, Handle)> {
    let instance = lock(&INSTANCES).get(instance)?.cloned();
    let instance = instance.ok_or_else(|| Failure::argument("the context has been finalized"))?;
    let runtime = &instance.plugin.runtime;
    let context = runtime.context();
    let engine = context.engine(device)?;
    let endpoints = Endpoints {
        // A rank's number is not known until it connects, so its messages carry that instead.
        agent: engine.open_agent(0)?,
        engine,
        gpu: runtime.device(device)?.gpu,
        stall_after: runtime.config().stall_after,
        context,
    };
    let handle = endpoints.agent.handle();
    let listener = Listener {
        endpoints,
        instance,
    };
    Ok((lock(&LISTENERS).insert(listener), handle))
}

/// Makes a group from a listener's endpoints. Returns it with the instance that is to own it, since
/// the context that NCCL passes to this call may be the net table's.
pub fn connect(
    listener: usize,
    handles: &[[u8; Handle::LEN]],
    rank: u32,
) -> Result<(Group, Arc<Instance>)> {
    let listener = lock(&LISTENERS).remove(listener)?;
    let listener = listener.ok_or_else(|| {
        Failure::argument("the listener has been closed, or has connected already")
    })?;
    let group = Group::connect(listener.endpoints, handles, rank)?;
    Ok((group, listener.instance))
}

/// Closes the listener, unless it has become a group.
pub fn close_listener(id: usize) -> Result {
    let listener = lock(&LISTENERS).remove(id)?;
    drop(listener);
    Ok(())
}
