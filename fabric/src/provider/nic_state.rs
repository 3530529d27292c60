//! What this process's endpoints on one NIC share, whichever domains they are in.

use std::collections::BTreeMap;
use std::sync::{Mutex, RwLock};

use super::efa::quota::Quota;
use super::retired_ports::RetiredPorts;
use crate::ofi::Description;
use crate::sync::lock;

#[derive(Debug, Default)]
pub(super) struct NicState {
    pub(super) retired: RetiredPorts,
    /// Set on EFA. Other providers state a count of endpoints that is only advice.
    pub(super) quota: Option<Quota>,
    /// Where closing an endpoint races opening another, opens write-lock this and closes read-lock it.
    pub(super) queue_pairs: RwLock<()>,
}

impl NicState {
    /// The state of `nic`, which has `endpoints` for all processes if it has a hard limit.
    pub(super) fn of(nic: &Description, endpoints: Option<usize>) -> &'static Self {
        static NICS: Mutex<BTreeMap<(String, String), &NicState>> = Mutex::new(BTreeMap::new());
        let key = (nic.provider.clone(), nic.domain.clone());
        lock(&NICS).entry(key).or_insert_with(|| {
            Box::leak(Box::new(Self {
                quota: endpoints.map(Quota::new),
                ..Self::default()
            }))
        })
    }
}
