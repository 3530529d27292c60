//! A NIC whose cable is plugged into itself: each operation is a copy, done as it is posted.
//! Needs no `std`.

use alloc::collections::VecDeque;
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering};

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{
    Access, Address, Completion, Confirm, Directory, Domain, Failure, Limits, Local, Post, Rail,
    RailError, Region, Remote, Token,
};

const LIMITS: Limits = Limits {
    message_bytes: 16 << 10,
    write_bytes: 1 << 30,
    transmits: 64,
    receives: 64,
    immediates: 256,
};

const UNREACHABLE: RailError = RailError::new("post", 1, "this rail has no such endpoint");

pub(crate) struct Nic;

// SAFETY: every rail reaches all host memory, so any region serves any rail.
unsafe impl Domain for Nic {
    type Region = HostMemory;
    type Rail = Loopback;

    unsafe fn register(&self, memory: &Memory, _: Access) -> Result<HostMemory, RailError> {
        match memory.kind {
            MemoryKind::Host => Ok(HostMemory),
            _ => Err(RailError::new("register", 2, "the CPU cannot reach it")),
        }
    }

    fn open_rail(&self) -> Result<Loopback, RailError> {
        Ok(Loopback {
            stable: fresh_name(),
            landing: fresh_name(),
            closed: false,
            receives: VecDeque::with_capacity(LIMITS.receives),
            completions: VecDeque::with_capacity(
                LIMITS.transmits + LIMITS.receives + LIMITS.immediates,
            ),
        })
    }
}

/// A real NIC's region would hold a key. This one reaches all host memory by its address.
pub(crate) struct HostMemory;

impl Region for HostMemory {
    fn remote(&self, address: usize) -> Remote {
        Remote {
            address: address as u64,
            key: 0,
        }
    }
}

/// An endpoint's name is all that it takes to reach it.
pub(crate) struct Names;

impl Directory for Names {
    type Peer = Address;

    fn resolve(&self, address: &Address) -> Result<Address, RailError> {
        Ok(*address)
    }
}

fn fresh_name() -> Address {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Address::new(&NEXT.fetch_add(1, Ordering::Relaxed).to_le_bytes()).expect("four bytes fit")
}

pub(crate) struct Loopback {
    stable: Address,
    landing: Address,
    closed: bool,
    /// The address, length and token of each posted receive.
    receives: VecDeque<(usize, usize, Token)>,
    completions: VecDeque<Completion>,
}

impl Loopback {
    fn reach(&self, endpoint: &Address) -> Result<(), RailError> {
        let ours = !self.closed && [self.stable, self.landing].contains(endpoint);
        ours.then_some(()).ok_or(UNREACHABLE)
    }

    fn complete(&mut self, token: Token, len: usize) -> Post {
        let len = len as u32;
        self.completions.push_back(Completion::Done { token, len });
        Post::Accepted
    }
}

/// # Safety
///
/// Both ranges are lent to the rail.
unsafe fn copy(from: usize, to: usize, len: usize) {
    let from = ptr::with_exposed_provenance::<u8>(from);
    // SAFETY: the caller's contract.
    unsafe { from.copy_to(ptr::with_exposed_provenance_mut(to), len) };
}

// SAFETY: a transmit touches memory only while it is being posted, and a receive only until its
// completion is queued. Nothing gets past `reach` to a fenced endpoint or a closed rail.
unsafe impl Rail for Loopback {
    type Region = HostMemory;
    type Directory = Names;

    fn limits(&self) -> Limits {
        LIMITS
    }

    fn directory(&self) -> Names {
        Names
    }

    fn address(&self) -> Address {
        self.stable
    }

    fn landing_address(&self) -> Address {
        self.landing
    }

    unsafe fn post_receive(
        &mut self,
        buffer: Local<'_, HostMemory>,
        token: Token,
    ) -> Result<Post, RailError> {
        self.reach(&self.stable)?;
        self.receives.push_back((buffer.address, buffer.len, token));
        Ok(Post::Accepted)
    }

    unsafe fn post_send(
        &mut self,
        to: &Address,
        message: Local<'_, HostMemory>,
        _: Confirm,
        token: Token,
    ) -> Result<Post, RailError> {
        self.reach(to)?;
        let Some((buffer, room, receive)) = self.receives.pop_front() else {
            return Ok(Post::Refused);
        };
        let len = message.len.min(room);
        // SAFETY: the message and the receive's buffer were both posted.
        unsafe { copy(message.address, buffer, len) };
        _ = self.complete(receive, len);
        Ok(self.complete(token, len))
    }

    unsafe fn post_write(
        &mut self,
        to: &Address,
        source: Local<'_, HostMemory>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        self.reach(to)?;
        // SAFETY: the source was posted. The only peer is this engine, which advertised the target
        // and fences this rail before it takes that back.
        unsafe { copy(source.address, target.address as usize, source.len) };
        let len = source.len as u32;
        self.completions
            .extend(immediate.map(|immediate| Completion::Landed { immediate, len }));
        Ok(self.complete(token, source.len))
    }

    unsafe fn post_read(
        &mut self,
        from: &Address,
        buffer: Local<'_, HostMemory>,
        source: Remote,
        token: Token,
    ) -> Result<Post, RailError> {
        self.reach(from)?;
        // SAFETY: the buffer was posted. The only peer is this engine, which holds the source.
        unsafe { copy(source.address as usize, buffer.address, buffer.len) };
        Ok(self.complete(token, buffer.len))
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        let count = completions.len().min(self.completions.len());
        for (place, completion) in completions.iter_mut().zip(self.completions.drain(..count)) {
            *place = completion;
        }
        Ok(count)
    }

    fn fence(&mut self) -> Result<(), RailError> {
        self.landing = fresh_name();
        Ok(())
    }

    fn close(&mut self) {
        self.closed = true;
        self.completions.clear();
    }
}
