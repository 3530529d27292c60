//! The IP interfaces, as the kernel has them. libfabric hides those that cannot carry traffic.

use std::collections::BTreeMap;
use std::fmt;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use crate::config::Config;

/// An IP interface of this thread's network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    flags: InterfaceFlags,
    has_address: bool,
}

/// An interface that cannot carry traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadInterface {
    /// Such as `eth0`.
    pub name: String,
    lack: Lack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lack {
    Up,
    Carrier,
    Address,
}

impl Interface {
    /// All of them, by name. There are none if the kernel cannot be asked.
    #[doc(hidden)]
    pub fn all() -> Vec<Self> {
        let mut all = BTreeMap::new();
        for entry in getifaddrs().into_iter().flatten() {
            let interface = all.entry(entry.interface_name.clone()).or_insert(Self {
                name: entry.interface_name,
                flags: entry.flags,
                has_address: false,
            });
            interface.has_address |= (entry.address)
                .is_some_and(|it| it.as_sockaddr_in().is_some() || it.as_sockaddr_in6().is_some());
        }
        all.into_values().collect()
    }

    /// Why it cannot carry traffic, if it cannot.
    pub fn fault(&self) -> Option<DeadInterface> {
        let lack = if !self.flags.contains(InterfaceFlags::IFF_UP) {
            Lack::Up
        } else if !self.flags.contains(InterfaceFlags::IFF_RUNNING) {
            Lack::Carrier
        } else if !self.has_address {
            Lack::Address
        } else {
            return None;
        };
        let name = self.name.clone();
        Some(DeadInterface { name, lack })
    }
}

impl DeadInterface {
    /// Those that `config` names, or if it names none, those with an address that it would use.
    pub(super) fn wanted_by(config: &Config) -> Vec<Self> {
        let is_wanted = |it: &&Interface| match &config.tcp_interface {
            _ if !config.interfaces.is_empty() => config.interfaces.contains(&it.name),
            Some(named) => *named == it.name,
            None => it.has_address && !config.excluded_tcp_interfaces.contains(&it.name),
        };
        let all = Interface::all();
        (all.iter().filter(is_wanted).filter_map(Interface::fault)).collect()
    }

    /// What would mend it.
    pub fn fix(&self) -> String {
        let name = &self.name;
        match self.lack {
            Lack::Up => format!("sudo ip link set {name} up"),
            Lack::Carrier => format!("check the cable of {name}, and the port at its other end"),
            Lack::Address => format!("give {name} an IP address"),
        }
    }
}

impl fmt::Display for DeadInterface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lack = match self.lack {
            Lack::Up => "is down",
            Lack::Carrier => "has no carrier",
            Lack::Address => "has no address",
        };
        write!(f, "the interface {} {lack}", self.name)
    }
}
