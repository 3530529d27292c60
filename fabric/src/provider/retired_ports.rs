//! The ports that a NIC's endpoints had last, which late traffic may still be bound for.
//!
//! A port is the part of an endpoint's name that the NIC or the kernel hands out again.
//! Unless its NIC has no other, a new endpoint gets none of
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

/// The ports of one NIC's closed endpoints, oldest first.
#[derive(Debug, Default)]
pub(super) struct RetiredPorts(Mutex<VecDeque<Address>>);

impl RetiredPorts {
    pub(super) const CAPACITY: usize = 256;

    pub(super) fn push(&self, port: Address) {
        let mut ports = lock(&self.0);
        if ports.len() == Self::CAPACITY {
            ports.pop_front();
        }
        ports.push_back(port);
    }

    /// How many endpoints have closed since the last one with `port`, if fewer than `count` have.
    fn age(&self, port: Address, count: usize) -> Option<usize> {
        let ports = lock(&self.0);
        ports.iter().rev().take(count).position(|&old| old == port)
    }

    /// Calls `open` until its port is not among the last `count` retired. If the NIC runs out of
    /// endpoints first, this settles for the port that was retired longest ago.
    pub(super) fn open_fresh<T>(
        &self,
        count: usize,
        mut open: impl FnMut() -> Result<T>,
        port: impl Fn(&T) -> Address,
    ) -> Result<T> {
        // Rejected endpoints stay open meanwhile, so that each try gets another port.
        let mut rejected = Vec::new();
        let error = loop {
            match open() {
                Ok(opened) => match self.age(port(&opened), count) {
                    Some(age) if rejected.len() < count => rejected.push((age, opened)),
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
    use crate::error::RailError;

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
        let (_endpoint, chosen) =
            names.open_fresh(RetiredPorts::CAPACITY, open, |opened| opened.1)?;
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
