//! The listening socket of a `tcp` endpoint, which peers' [keep-alive probes](super::path)
//! connect to.
//!
//! The kernel must not answer probes for a process that will never accept. The provider leaves the socket open
//! across `fork` and `exec`, so a child would keep it after our death. And the provider only logs a
//! failure to accept, so a process with no descriptors left would look paused for ever.
//!
//! # Access rules
//!
//! 1. The provider's descriptor is borrowed only while its endpoint is open.
//! 2. The fork handler takes no lock, and replaces only descriptors that are marked and still listen.
//!
//! # Evidence
//!
//! The plugin's `orphans::*` and `limits::*`.
#![allow(unsafe_code)]

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::sockets;
use crate::error::{Result, from_code};
use crate::sync::lock;

/// How long a connection may wait for a descriptor to be freed.
const STARVATION_MAX: Duration = Duration::from_secs(2);

/// By descriptor, up to Linux's usual `nr_open`, whether it is a listener's. A forked child reads it, so
/// it has no lock. It orders nothing. Pages that are never written cost nothing.
static MARKS: [AtomicBool; 1 << 20] = [const { AtomicBool::new(false) }; _];
/// No descriptor from this one on was ever marked, so a child need not look further.
static MARKS_END: AtomicUsize = AtomicUsize::new(0);

/// The provider's socket, which outlives this.
#[derive(Debug)]
pub(crate) struct Listener {
    descriptor: RawFd,
    starved_since: Mutex<Option<Instant>>,
}

impl Listener {
    /// Finds the socket that listens at `address`, and keeps it from this process's children.
    pub(crate) fn adopt(address: SocketAddr) -> Option<Self> {
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe after a fork.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let is_it = |it: &TcpStream| sockets::is_at(it.local_addr(), address) && is_listening(it);
        let mut newest_first = sockets::descriptors().ok()?.into_iter().rev();
        let listener = Self {
            descriptor: newest_first.find(|&descriptor| sockets::inspect(descriptor, is_it))?,
            starved_since: Mutex::new(None),
        };
        // `posix_spawn` and `vfork` run no fork handlers.
        _ = SockRef::from(&listener.socket()).set_cloexec(true);
        listener.mark(true);
        Some(listener)
    }

    fn socket(&self) -> BorrowedFd<'_> {
        // SAFETY: rule 1. The endpoint drops this before it closes.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    fn mark(&self, is_listener: bool) {
        if let Some(mark) = MARKS.get(self.descriptor as usize) {
            MARKS_END.fetch_max(self.descriptor as usize + 1, Ordering::Relaxed);
            mark.store(is_listener, Ordering::Relaxed);
        }
    }

    /// Fails once a connection has waited too long for a descriptor. Call it now and then.
    pub(crate) fn check(&self) -> Result<()> {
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
        // Log it here, as there may be no connection yet to fail with it.
        let error = from_code("accept", libc::EMFILE);
        multirail_telemetry::warn!("A peer cannot connect: {error}");
        Err(error)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.mark(false);
    }
}

fn is_listening(socket: &TcpStream) -> bool {
    SockRef::from(socket).is_listener().unwrap_or(false)
}

/// Puts an unconnected socket in each listener's place. If the number were freed instead, the
/// child's copy of the provider might close whatever took it next.
extern "C" fn close_in_child() {
    for (descriptor, mark) in (0..).zip(&MARKS[..MARKS_END.load(Ordering::Relaxed)]) {
        // The kernel copies descriptors before memory, so a mark may be newer than its descriptor.
        if mark.load(Ordering::Relaxed)
            && mark.swap(false, Ordering::Relaxed)
            && sockets::inspect(descriptor, is_listening)
        {
            // SAFETY: this is the child's only thread, and the descriptor is its copy of a listener's.
            unsafe {
                libc::close(descriptor);
                let spare = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
                if spare != descriptor {
                    libc::dup3(spare, descriptor, libc::O_CLOEXEC);
                    libc::close(spare);
                }
            }
        }
    }
}
