//! What an operation does when it reaches its target: the only code here that moves bytes.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ops::Range;
use core::{ptr, slice};

use super::Kind;
use super::mailroom::KEPT_BYTES_MAX;
use super::world::{Bytes, Event, GONE, Operation, World};
use crate::rail::{Access, Completion, Failure, Limits, RailError, Remote, Token};

const DENIED: RailError = RailError::new("transmit", 22, "the peer's NIC refused the access");

impl World {
    /// A copy of `operation` that is already on the wire. There is no wire from a NIC to itself.
    pub(super) fn straggler(&self, operation: Operation) -> Option<Event> {
        let is_loopback = self.endpoints[operation.to].port == operation.port;
        if operation.kind == Kind::Read
            || is_loopback
            || self.target_of(&operation).is_none()
            || !self.is_registered(operation.port, operation.local)
        {
            return None;
        }
        let Bytes { address, len, .. } = operation.local;
        // SAFETY: the poster keeps its bytes mapped while they are registered.
        let bytes = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) };
        Some(Event::Straggle(operation, bytes.to_vec()))
    }

    fn assert_unguarded(&self, address: usize, len: usize) {
        let nearest = self.guards.range(..address + len).next_back();
        assert!(
            len == 0 || nearest.is_none_or(|(_, &end)| end <= address),
            "a NIC touched a guarded buffer"
        );
    }

    /// Nobody is left to try again, so what its target cannot take at once is dropped.
    pub(super) fn land_straggler(&mut self, operation: &Operation, bytes: &[u8]) {
        let Some(target) = self.target_of(operation) else {
            return;
        };
        match operation.kind {
            Kind::Send => _ = self.deliver(target, bytes),
            Kind::TaggedSend => _ = self.deliver_tagged(target, operation.remote.address, bytes),
            Kind::Write if self.permits(target, operation) => {
                let to = ptr::with_exposed_provenance_mut(operation.remote.address as usize);
                self.assert_unguarded(operation.remote.address as usize, bytes.len());
                // SAFETY: the target's bytes lie in a region open to peers.
                unsafe { ptr::copy(bytes.as_ptr(), to, bytes.len()) };
                self.announce(target, operation);
            }
            _ => {}
        }
    }

    fn target_of(&self, operation: &Operation) -> Option<usize> {
        let nic = self.ports[operation.port].nic;
        self.port_of(operation.to)
            .filter(|&target| self.ports[target].nic == nic)
    }

    fn announce(&mut self, target: usize, write: &Operation) {
        if let Some(immediate) = write.immediate {
            let len = write.local.len as u32;
            self.report(target, Ok(Completion::Landed { immediate, len }));
        }
    }

    pub(super) fn step(&mut self, operation: Operation, mut parts: Vec<Range<usize>>) {
        let Operation {
            kind,
            port,
            local,
            remote,
            ..
        } = operation;
        self.assert_registered(port, local);
        let Some(target) = self.target_of(&operation) else {
            return self.schedule(Event::End(operation, Err(GONE)));
        };
        let ours = ptr::with_exposed_provenance_mut::<u8>(local.address);
        if matches!(kind, Kind::Send | Kind::TaggedSend) {
            // SAFETY: the poster keeps its bytes mapped and unchanged until the operation ends.
            let message = unsafe { slice::from_raw_parts(ours, local.len) };
            let delivered = match kind {
                Kind::Send => self.deliver(target, message),
                _ => self.deliver_tagged(target, remote.address, message),
            };
            if delivered {
                return self.schedule(Event::End(operation, Ok(())));
            }
            return self
                .not_ready
                .entry(target)
                .or_default()
                .push(Event::Move(operation, parts));
        }
        if !self.permits(target, &operation) {
            return self.schedule(Event::End(operation, Err(DENIED)));
        }
        let part = parts.pop().expect("an operation has a part");
        let theirs = ptr::with_exposed_provenance_mut::<u8>(remote.address as usize);
        let (from, to) = if kind == Kind::Write {
            (ours, theirs)
        } else {
            (theirs, ours)
        };
        for start in [from, to] {
            self.assert_unguarded(start.addr() + part.start, part.len());
        }
        // SAFETY: the poster lends its bytes, and the target's lie in a region open to peers.
        unsafe { ptr::copy(from.add(part.start), to.add(part.start), part.len()) };
        if !parts.is_empty() {
            return self.schedule(Event::Move(operation, parts));
        }
        self.announce(target, &operation);
        self.schedule(Event::End(operation, Ok(())));
    }

    /// As on EFA, the target must know the initiator as well as the key.
    fn permits(&self, target: usize, operation: &Operation) -> bool {
        let (target, Remote { address, key }) = (&self.ports[target], operation.remote);
        target
            .known
            .contains_key(&self.ports[operation.port].stable)
            && self.regions.get(&key).is_some_and(|region| {
                region.domain == target.domain
                    && region.access == Access::Remote
                    && region
                        .memory
                        .contains(address as usize, operation.local.len)
            })
    }

    /// Returns false if `port` has no receive posted.
    pub(super) fn deliver(&mut self, port: usize, message: &[u8]) -> bool {
        let receive = self.ports[port].receives.pop_front();
        receive.is_some_and(|(buffer, token)| {
            self.fill(port, buffer, token, message);
            true
        })
    }

    /// Returns false if the message must wait at its sender.
    fn deliver_tagged(&mut self, port: usize, tag: u64, message: &[u8]) -> bool {
        if let Some((buffer, token)) = self.ports[port].mailroom.take_receive(tag) {
            self.fill(port, buffer, token, message);
            return true;
        }
        assert!(
            self.conditions.tagged.unexpected > 0,
            "an unexpected message would hold up all behind it"
        );
        let is_kept = message.len() <= KEPT_BYTES_MAX;
        if is_kept {
            self.ports[port].mailroom.keep(tag, message);
            self.usage.unexpected += 1;
        }
        is_kept
    }

    /// Ends a receive with `message`.
    pub(super) fn fill(&mut self, port: usize, buffer: Bytes, token: Token, message: &[u8]) {
        self.assert_registered(port, buffer);
        if message.len() > buffer.len {
            let Limits {
                transmits,
                receives,
                ..
            } = self.conditions.limits;
            let failure = if usize::from(token.0) < transmits + receives {
                Failure::Operation(token, RailError::new("receive", 90, "message too long"))
            } else {
                Failure::Overflowed(token)
            };
            return self.report(port, Err(failure));
        }
        self.assert_unguarded(buffer.address, message.len());
        // SAFETY: the buffer is lent until its completion is polled, and the message fits.
        unsafe {
            ptr::copy(
                message.as_ptr(),
                ptr::with_exposed_provenance_mut(buffer.address),
                message.len(),
            )
        };
        self.report(
            port,
            Ok(Completion::Done {
                token,
                len: message.len() as u32,
            }),
        );
    }
}
