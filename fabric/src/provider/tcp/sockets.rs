//! Makes an endpoint of the `tcp` provider safe to close while its domain lives on.
//!
//! The provider (1.22 to 2.7; see the note in `xnet_pep_close`) accepts a socket in one round of
//! progress and reads its connection request in a later one. If the endpoint is closed in between, the socket
//! stays in the domain's poll set, and its next event follows a pointer to the freed endpoint.
//!
//! libfabric has no call that ends those sockets. So we find them by their local address, and shut
//! them down, which makes the provider let go of them while the endpoint is still there.
//!
//! We never close a descriptor that is not ours, and only shut down one that we have seen to be a TCP
//! socket with the endpoint's address at one end. We do that through a duplicate, so that its number
//! cannot change hands meanwhile, unless the process has none to spare.
//!
//! # Trusted
//!
//! `/proc` is mounted. Without it, closing an endpoint logs a warning and skips this step.
//!
//! An address names one socket: the process has none with the same address in another network namespace.
//!
//! # Evidence
//!
//! `fencing::on_tcp_a_connection_may_be_at_any_stage_when_its_endpoint_closes`, which crashes without
//! this, and the plugin's `limits::*`.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{FromRawFd, RawFd};
use std::{fs, io};

use multirail_core::rail::Address;
use multirail_telemetry::warn;

/// Half as many ready sockets as the provider handles in one round of progress.
const SOCKETS_PER_ROUND: usize = 64;

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn socket_address(name: &Address) -> Option<SocketAddr> {
    let (family, rest) = name.as_bytes().split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

/// Leaves the provider with no half-made connection to `listener`, and no way to accept another.
pub(crate) fn end_half_made_connections(listener: SocketAddr, progress: impl Fn()) {
    // The second pass catches what another thread accepted during the first.
    for _ in 0..2 {
        let is_its = |socket: &TcpStream| is_at(socket.local_addr(), listener);
        let rounds = match shut_down(is_its, Shutdown::Read) {
            Ok(descriptors) => descriptors.div_ceil(SOCKETS_PER_ROUND),
            Err(error) => return warn!("Cannot list the sockets of {listener}: {error}"),
        };
        (0..=rounds).for_each(|_| progress());
    }
}

/// Ends the connections that this process has made from `ours` to `listener`, so that the provider
/// fails what is queued on them. With the link down, nothing else would for many minutes.
///
/// A connection that the peer made stays: it looks like those of other processes on that host.
pub(super) fn abort_path(ours: IpAddr, listener: SocketAddr) {
    let is_on_path = |socket: &TcpStream| {
        is_at(socket.peer_addr(), listener) && socket.local_addr().is_ok_and(|it| it.ip() == ours)
    };
    if let Err(error) = shut_down(is_on_path, Shutdown::Both) {
        warn!("Cannot list the sockets to {listener}: {error}");
    }
}

pub(super) fn is_at(end: io::Result<SocketAddr>, wanted: SocketAddr) -> bool {
    end.is_ok_and(|address| (address.ip(), address.port()) == (wanted.ip(), wanted.port()))
}

/// Shuts down every TCP socket that is `wanted`. Returns how many descriptors are open.
fn shut_down(wanted: impl Fn(&TcpStream) -> bool, how: Shutdown) -> io::Result<usize> {
    let is_match = |socket: &TcpStream| wanted(socket) && socket.nodelay().is_ok();
    let descriptors = descriptors()?;
    for &descriptor in &descriptors {
        inspect(descriptor, |theirs| {
            if is_match(theirs) {
                let ours = theirs.try_clone();
                let socket = ours.as_ref().unwrap_or(theirs);
                // It fails only if the socket has ended already.
                _ = is_match(socket).then(|| socket.shutdown(how));
            }
        });
    }
    Ok(descriptors.len())
}

/// This process's open descriptors, in ascending order.
pub(super) fn descriptors() -> io::Result<Vec<RawFd>> {
    let entries = match fs::read_dir("/proc/self/fd") {
        // The process is out of descriptors, so every number up to its limit is open.
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
            // SAFETY: it only reads this process's limit.
            return Ok((0..unsafe { libc::sysconf(libc::_SC_OPEN_MAX) } as RawFd).collect());
        }
        entries => entries?,
    };
    Ok((entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())).collect())
}

/// Shows `query` a descriptor that is not ours, as a socket.
pub(super) fn inspect<T>(descriptor: RawFd, query: impl FnOnce(&TcpStream) -> T) -> T {
    // SAFETY: the stream is never dropped. If its owner has closed it, calls fail or concern another file.
    query(&ManuallyDrop::new(unsafe {
        TcpStream::from_raw_fd(descriptor)
    }))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use socket2::{Domain, Socket, Type};

    use super::*;

    #[test]
    fn aborting_a_path_spares_other_listeners_and_other_interfaces() {
        let [dead, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [ours, another] = [[127, 0, 0, 2], [127, 0, 0, 3]].map(IpAddr::from);
        let connect = |from, to: &TcpListener| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
            socket.connect(&to.local_addr().unwrap().into()).unwrap();
            TcpStream::from(socket)
        };
        let sockets = [
            connect(ours, &dead),
            connect(another, &dead),
            connect(ours, &other),
        ];
        abort_path(ours, dead.local_addr().unwrap());
        assert_eq!(
            sockets.map(|mut it| it.write(b"?").is_ok()),
            [false, true, true]
        );
    }
}
