//! The ports that a NIC's endpoints had last, which late traffic may still be bound for.
//!
//! A port is the part of a name that the NIC or the kernel hands out again: on EFA the GID and queue
//! pair number, without the random Q_Key. Unless its NIC has no other, a new endpoint gets none of
//! the ports that this process closed there last.
//!
//! # Evidence
//!
//! `retired_ports::tests`, and on simulated EFA, `queue_pairs::*`.

use std::collections::VecDeque;
use std::sync::Mutex;

use multirail_core::rail::Address;

use crate::error::Result;
use crate::sync::lock;

/// The names of one NIC's closed endpoints, oldest first.
#[derive(Debug, Default)]
pub(super) struct RetiredPorts(Mutex<VecDeque<Address>>);

/// Which retired ports a new endpoint avoids. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Avoid {
    /// How many of the latest ports to avoid. Each try that is rejected holds an endpoint meanwhile.
    count: usize,
    /// How much of a name is its port.
    port_bytes: usize,
}

impl Avoid {
    pub(super) const QUEUE_PAIRS: Self = Self {
        count: 8,
        port_bytes: 18,
    };
    pub(super) const SOCKETS: Self = Self {
        count: 256,
        port_bytes: Address::MAX_LEN,
    };

    fn port(self, name: &Address) -> &[u8] {
        let name = name.as_bytes();
        name.get(..self.port_bytes).unwrap_or(name)
    }
}

impl RetiredPorts {
    pub(super) fn push(&self, name: Address) {
        let mut names = lock(&self.0);
        if names.len() == Avoid::SOCKETS.count {
            names.pop_front();
        }
        names.push_back(name);
    }

    /// How many endpoints have closed since the last one with this port, if it is to be avoided.
    fn age(&self, name: &Address, avoid: Avoid) -> Option<usize> {
        let names = lock(&self.0);
        let mut latest = names.iter().rev().take(avoid.count);
        latest.position(|old| avoid.port(old) == avoid.port(name))
    }

    /// Calls `open` until it gives a port that is not retired. If the NIC runs out of endpoints
    /// first, this settles for the port that was retired longest ago.
    pub(super) fn open_fresh<T>(
        &self,
        avoid: Avoid,
        mut open: impl FnMut() -> Result<T>,
        name: impl Fn(&T) -> Address,
    ) -> Result<T> {
        // Rejected endpoints stay open meanwhile, so that each try gets another port.
        let mut rejected = Vec::new();
        let error = loop {
            match open() {
                Ok(opened) => match self.age(&name(&opened), avoid) {
                    Some(age) if rejected.len() < avoid.count => rejected.push((age, opened)),
                    _ => return Ok(opened),
                },
                Err(error) => break error,
            }
        };
        let oldest = rejected.into_iter().max_by_key(|&(age, _)| age);
        oldest.map(|(_, opened)| opened).ok_or(error)
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    const FULL: RailError = RailError::new("open", libc::ENOMEM, "none is left");

    fn name(port: usize) -> Address {
        Address::new(&port.to_le_bytes()).unwrap()
    }

    /// The port that is chosen where the lowest free one of `ports` is handed out.
    fn choose(retired: impl IntoIterator<Item = usize>, ports: usize) -> Result<Address> {
        let (names, held) = (RetiredPorts::default(), Rc::new(()));
        retired.into_iter().for_each(|port| names.push(name(port)));
        let open = || {
            let port = Some(Rc::strong_count(&held) - 1).filter(|&port| port < ports);
            Ok((Rc::clone(&held), name(port.ok_or(FULL)?)))
        };
        let (_endpoint, chosen) = names.open_fresh(Avoid::SOCKETS, open, |opened| opened.1)?;
        assert_eq!(Rc::strong_count(&held), 2, "the rejected ones are closed");
        Ok(chosen)
    }

    #[test]
    fn only_the_oldest_ports_come_back() {
        assert_eq!(choose(0..256, 1000), Ok(name(256)));
        assert_eq!(choose(0..257, 1000), Ok(name(0)));
    }

    #[test]
    fn a_nic_with_only_retired_ports_gives_the_one_retired_first() {
        assert_eq!(choose([0, 1, 2, 0], 3), Ok(name(1)));
        assert_eq!(choose([0], 0), Err(FULL));
    }
}
