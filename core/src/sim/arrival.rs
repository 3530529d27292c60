//! What an operation does when it reaches its target: the only code here that moves bytes.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ops::Range;
use core::{ptr, slice};

use super::world::{Action, Buffer, Event, Operation, Receive, World};
use crate::rail::{Access, Completion, Failure, RailError};

pub(super) const GONE: RailError = RailError::new("transmit", 107, "the peer's endpoint is gone");
const DENIED: RailError = RailError::new("transmit", 22, "the peer's NIC refused the access");

/// The longest unexpected message that is buffered. A longer one waits at its sender, as on EFA.
const UNEXPECTED_BYTES_MAX: usize = 4096;

impl Buffer {
    /// # Safety
    ///
    /// The bytes stay mapped and unchanged for as long as the slice is used.
    pub(super) unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

impl World {
    /// Moves the next of the `parts` of `operation`, and schedules what follows.
    pub(super) fn step(&mut self, operation: Operation, mut parts: Vec<Range<usize>>) {
        for buffer in operation.buffers() {
            self.assert_registered(operation.rail, buffer);
        }
        let Some(target) = self.target_of(&operation) else {
            return self.schedule(Event::End(operation, Err(GONE)));
        };
        match operation.action {
            _ if !self.permits(target, &operation) => {
                return self.schedule(Event::End(operation, Err(DENIED)));
            }
            Action::Write(..) | Action::ControlWrite(_) | Action::Read(_) => {}
            // SAFETY: the poster keeps its bytes mapped and unchanged until the operation ends.
            send if self.deliver(target, send, unsafe { operation.local.bytes() }) => {
                return self.schedule(Event::End(operation, Ok(())));
            }
            _ => return (self.rails[target].not_ready).push(Event::Move(operation, parts)),
        }
        let (part, mut before) = (parts.pop().expect("an operation has a part"), 0);
        for (local, remote) in operation.segments() {
            let [start, end] =
                [part.start, part.end].map(|it| it.saturating_sub(before).min(local.len));
            let (from, to) = match operation.action {
                Action::Read(_) => (remote.address as usize, local.address),
                _ => (local.address, remote.address as usize),
            };
            self.assert_unguarded(from + start, end - start);
            let source = ptr::with_exposed_provenance(from + start);
            // SAFETY: the poster lends its bytes, and the target's lie in a region open to peers.
            unsafe { self.place(source, to + start, end - start) };
            before += local.len;
        }
        if !parts.is_empty() {
            return self.schedule(Event::Move(operation, parts));
        }
        self.report_immediate(target, &operation);
        self.schedule(Event::End(operation, Ok(())));
    }

    /// A copy of `operation` that is already on the wire. There is no wire from a NIC to itself.
    pub(super) fn late_copy(&self, operation: Operation) -> Option<Event> {
        let target = self.target_of(&operation)?;
        self.access_to(operation.rail, operation.local)?;
        let is_on_wire = target != operation.rail && !matches!(operation.action, Action::Read(_));
        // SAFETY: the poster keeps its bytes mapped while they are registered.
        let bytes = operation.buffers().map(|it| unsafe { it.bytes() }.to_vec());
        is_on_wire.then(|| Event::Late(operation, Vec::from_iter(bytes).concat()))
    }

    /// Lands a late copy. Nothing retransmits it, so it is dropped if its target is not ready.
    pub(super) fn land_late(&mut self, operation: &Operation, mut bytes: &[u8]) {
        let Some(target) = self.target_of(operation) else {
            return;
        };
        if operation.action.target().is_none() {
            self.deliver(target, operation.action, bytes);
        } else if self.permits(target, operation) {
            for (local, remote) in operation.segments() {
                let segment = bytes
                    .split_off(..local.len)
                    .expect("the copy has every segment");
                // SAFETY: the target's bytes lie in a region open to peers.
                unsafe { self.place(segment.as_ptr(), remote.address as usize, segment.len()) };
            }
            self.report_immediate(target, operation);
        }
    }

    /// Gives `message` to a receive on `rail`. Returns false if it must wait at its sender.
    pub(super) fn deliver(&mut self, rail: usize, send: Action, message: &[u8]) -> bool {
        let queues = &mut self.rails[rail].queues;
        let receive = match send {
            Action::TaggedSend(tag) => queues.tagged_receives.remove(&tag),
            _ => queues.receives.pop_front(),
        };
        if let Some(receive) = receive {
            self.complete_receive(rail, receive, message);
            return true;
        }
        let Action::TaggedSend(tag) = send else {
            return false;
        };
        assert!(
            self.conditions.tagged.unexpected > 0,
            "an unexpected message would hold up all behind it"
        );
        let is_buffered = message.len() <= UNEXPECTED_BYTES_MAX;
        if is_buffered {
            // A rail promises no order between equal tags, so the protocol may never use any.
            let duplicate = queues.unexpected.insert(tag, message.to_vec());
            assert!(duplicate.is_none(), "two messages have one tag");
        }
        is_buffered
    }

    pub(super) fn complete_receive(&mut self, rail: usize, receive: Receive, message: &[u8]) {
        let Receive {
            buffer,
            token,
            is_tagged,
        } = receive;
        self.assert_registered(rail, buffer);
        let len = message.len() as u32;
        let outcome = if message.len() <= buffer.len {
            // SAFETY: the buffer is lent until its completion is polled, and the message fits.
            unsafe { self.place(message.as_ptr(), buffer.address, message.len()) };
            Ok(Completion::Done { token, len })
        } else if !is_tagged {
            let cause = RailError::new("receive", 90, "message too long");
            Err(Failure::Operation(token, cause))
        } else {
            Err(Failure::Overflowed(token))
        };
        self.report(rail, outcome);
    }

    /// The rail that `operation` reaches: one with an open endpoint, on a NIC of the same index.
    fn target_of(&self, operation: &Operation) -> Option<usize> {
        let index = self.rails[operation.rail].nic.index;
        self.rail_of(operation.to)
            .filter(|&target| self.rails[target].nic.index == index)
    }

    /// As on EFA, the target of a write or a read must have resolved the initiator, and the key must be valid.
    fn permits(&self, target: usize, operation: &Operation) -> bool {
        // Any address of the NIC serves for a probe, and after a cancel.
        let from = &self.rails[operation.rail];
        let is_data =
            operation.local.len > 0 && !matches!(operation.action, Action::ControlWrite(_));
        let initiator = from
            .initiator
            .filter(|_| is_data)
            .unwrap_or(from.message_endpoint);
        operation.segments().all(|(local, remote)| {
            let bytes = Buffer {
                address: remote.address as usize,
                len: local.len,
                key: remote.key,
            };
            matches!(self.rails[target].address_vector.get(&initiator), Some(1..))
                && self.access_to(target, bytes) == Some(Access::Remote)
        })
    }

    fn report_immediate(&mut self, target: usize, operation: &Operation) {
        if let Action::Write(_, Some(immediate)) = operation.action {
            let len = operation.len() as u32;
            self.report(target, Ok(Completion::Landed { immediate, len }));
        }
    }

    /// # Safety
    ///
    /// `len` bytes may be read at `from` and written at `to`.
    unsafe fn place(&self, from: *const u8, to: usize, len: usize) {
        self.assert_unguarded(to, len);
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(from, ptr::with_exposed_provenance_mut(to), len) };
    }

    fn assert_unguarded(&self, address: usize, len: usize) {
        let nearest = self.guards.range(..address + len).next_back();
        assert!(
            len == 0 || nearest.is_none_or(|(_, &end)| end <= address),
            "a NIC touched a guarded buffer"
        );
    }
}
