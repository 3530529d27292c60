//! The sockets between a rail and one `tcp` peer.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use multirail_core::rail::{Address, Liveness};

use super::keepalive::KeepaliveProbe;
use super::sockets::{abort_path, socket_address};
use crate::provider::profile::Profile;
use crate::sync::lock;

/// The path to one peer.
#[derive(Debug)]
pub(crate) struct Path {
    ours: IpAddr,
    listener: SocketAddr,
    /// Set while the peer's host is being probed.
    probe: Mutex<Option<KeepaliveProbe>>,
}

impl Path {
    /// The path between the endpoints with these names, if they are `tcp`'s.
    pub(crate) fn between(profile: &Profile, ours: &Address, theirs: &Address) -> Option<Self> {
        Some(Self {
            ours: socket_address(ours).filter(|_| profile.is_tcp)?.ip(),
            listener: socket_address(theirs)?,
            probe: Mutex::new(None),
        })
    }

    /// Makes the transmits that are queued on the path fail.
    pub(crate) fn abort(&self) {
        abort_path(self.ours, self.listener);
    }

    pub(crate) fn probe_host(&self) -> Liveness {
        KeepaliveProbe::poll(&mut lock(&self.probe), self.ours, self.listener)
    }

    pub(crate) fn stop_host_probe(&self) {
        *lock(&self.probe) = None;
    }
}
