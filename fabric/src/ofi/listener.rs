//! The listening socket of a `tcp` endpoint, whose kernel [vouches](crate::lookout) for this process.
//!
//! It must not vouch for a process that can never answer. The provider leaves it open across `fork`
//! and `exec`, so a child would keep it after our death. And the provider only logs a failure to
//! accept, so a process with no descriptors left would look paused for ever.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use multirail_core::rail::RailError;
use socket2::SockRef;

use super::tcp;
use crate::error::from_code;
use crate::lock;

/// How long a connection may wait for a descriptor to be freed.
const STARVATION_MAX: Duration = Duration::from_secs(2);

/// A bit for each listener's descriptor, up to Linux's usual `nr_open`. A forked child reads it, so
/// it has no lock. It orders nothing.
static LISTENERS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];

/// The provider's socket, which outlives this.
#[derive(Debug)]
pub(super) struct Listener {
    descriptor: RawFd,
    starved_since: Mutex<Option<Instant>>,
}

impl Listener {
    /// Finds the socket that listens at `address`, and keeps it from this process's children.
    pub(super) fn adopt(address: SocketAddr) -> Option<Self> {
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe after a fork.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let is_it = |socket: &TcpStream| {
            tcp::is_at(socket.local_addr(), address)
                && SockRef::from(socket).is_listener().unwrap_or(false)
        };
        let mut newest_first = tcp::descriptors().ok()?.into_iter().rev();
        let listener = Self {
            descriptor: newest_first.find(|&descriptor| tcp::inspect(descriptor, is_it))?,
            starved_since: Mutex::new(None),
        };
        // For `posix_spawn` and `vfork`, which run no handlers.
        _ = SockRef::from(&listener.socket()).set_cloexec(true);
        if let Some((word, bit)) = listener.mark() {
            word.fetch_or(bit, Ordering::Relaxed);
        }
        Some(listener)
    }

    fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until the endpoint closes, which drops this first.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let index = self.descriptor as usize;
        Some((LISTENERS.get(index / 64)?, 1 << (index % 64)))
    }

    /// Fails once a connection has waited too long for a descriptor. Call it now and then.
    pub(super) fn check(&self) -> Result<(), RailError> {
        let mut waiting = libc::pollfd {
            fd: self.socket().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it is given one entry, and does not wait.
        let is_starved = unsafe { libc::poll(&raw mut waiting, 1, 0) } == 1
            && self.socket().try_clone_to_owned().is_err();
        let mut since = lock(&self.starved_since);
        *since = is_starved.then(|| since.unwrap_or_else(Instant::now));
        if since.is_none_or(|since| since.elapsed() < STARVATION_MAX) {
            return Ok(());
        }
        // There may be no connection yet to report it.
        let error = from_code("accept", libc::EMFILE);
        multirail_telemetry::warn!("A peer cannot connect: {error}");
        Err(error)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.mark() {
            word.fetch_and(!bit, Ordering::Relaxed);
        }
    }
}

/// Puts a socket that leads nowhere in each listener's place. If the number were freed instead, the
/// child's copy of the provider might close whatever took it next.
extern "C" fn close_in_child() {
    for (index, word) in LISTENERS.iter().enumerate() {
        let mut bits = word.load(Ordering::Relaxed);
        if bits != 0 {
            word.store(0, Ordering::Relaxed);
        }
        while bits != 0 {
            let descriptor = (index * 64) as RawFd + bits.trailing_zeros() as RawFd;
            bits &= bits - 1;
            // The kernel copies descriptors before memory, so a mark may be newer than its descriptor.
            if !tcp::inspect(descriptor, |it| {
                SockRef::from(it).is_listener().unwrap_or(false)
            }) {
                continue;
            }
            // SAFETY: this is the child's only thread, and the descriptor is its copy of a listener's.
            unsafe {
                libc::close(descriptor);
                let dud = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
                if dud != descriptor {
                    libc::dup3(dud, descriptor, libc::O_CLOEXEC);
                    libc::close(dud);
                }
            }
        }
    }
}
