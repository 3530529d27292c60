//! The sockets between a rail and one `tcp` peer, and whether that peer's host is up.
//!
//! libfabric cannot tell a paused peer from a dead one, as both are silent. But the peer's kernel
//! accepts a connection to its endpoint, and answers keep-alives on it, whatever its process is doing.
//! A [`KeepaliveProbe`] is such a connection. Nothing is ever sent on it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use multirail_core::rail::{Address, Liveness};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::sockets::{abort_path, socket_address};
use crate::provider::profile::Profile;
use crate::sync::lock;

const KEEPALIVE: Duration = Duration::from_secs(1);

/// After this long, a new connection is quicker than the kernel's next retry of the SYN.
const CONNECTING_MAX: Duration = Duration::from_secs(3);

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

    /// Reports what the probe has found, first opening one if there is none. Never blocks.
    pub(crate) fn probe_host(&self) -> Liveness {
        let mut kept = lock(&self.probe);
        let open = || KeepaliveProbe::open(self.ours, self.listener);
        let probe = kept.take().map_or_else(open, Ok);
        match probe.and_then(|probe| Ok((probe.is_connected()?, probe))) {
            Ok((true, probe)) => {
                *kept = Some(probe);
                Liveness::Answers
            }
            Ok((false, probe)) => {
                *kept = (probe.opened_at.elapsed() < CONNECTING_MAX).then_some(probe);
                Liveness::Silent
            }
            Err(error) => match error.kind() {
                ErrorKind::ConnectionRefused => Liveness::Gone,
                ErrorKind::AddrNotAvailable
                | ErrorKind::ConnectionReset
                | ErrorKind::HostUnreachable
                | ErrorKind::NetworkDown
                | ErrorKind::NetworkUnreachable
                | ErrorKind::TimedOut => Liveness::Silent,
                // A local error, such as a lack of descriptors, says nothing of the peer.
                _ => Liveness::Unknown,
            },
        }
    }

    pub(crate) fn stop_host_probe(&self) {
        *lock(&self.probe) = None;
    }
}

/// A connection to a peer's listening socket, made or being made.
#[derive(Debug)]
struct KeepaliveProbe {
    socket: Socket,
    opened_at: Instant,
}

impl KeepaliveProbe {
    fn open(ours: IpAddr, peer: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(peer), Type::STREAM.nonblocking(), None)?;
        let keepalive = TcpKeepalive::new()
            .with_time(KEEPALIVE)
            .with_interval(KEEPALIVE);
        socket.set_tcp_keepalive(&keepalive.with_retries(3))?;
        // Routing may depend on the source.
        socket.bind(&SocketAddr::new(ours, 0).into())?;
        Self::connect(socket, peer)
    }

    fn connect(socket: Socket, peer: SocketAddr) -> io::Result<Self> {
        // The kernel has given us the port of a dead peer on this host, so we would connect to
        // ourselves.
        if socket.local_addr()?.as_socket() == Some(peer) {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self {
                socket,
                opened_at: Instant::now(),
            }),
        }
    }

    fn is_connected(&self) -> io::Result<bool> {
        if let Some(error) = self.socket.take_error()? {
            return Err(error);
        }
        // A peer that accepted the connection and then died has closed it in good order.
        match self.socket.peek(&mut [std::mem::MaybeUninit::uninit()]) {
            Ok(0) => Err(ErrorKind::ConnectionReset.into()),
            _ => Ok(self.socket.peer_addr().is_ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    fn poll_until(path: &Path, expected: Liveness) {
        let mut answers = (0..10_000).map(|_| {
            std::thread::sleep(Duration::from_millis(1));
            path.probe_host()
        });
        assert!(
            answers.any(|answer| answer == expected),
            "never {expected:?}"
        );
    }

    #[test]
    fn a_peer_whose_port_we_are_given_is_gone() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket
            .bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())
            .unwrap();
        let peer = socket.local_addr().unwrap().as_socket().unwrap();
        let error = KeepaliveProbe::connect(socket, peer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }

    #[test]
    fn a_listener_answers_until_it_is_gone_whether_or_not_it_accepts() {
        for accepts in [false, true] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let peer = listener.local_addr().unwrap();
            let path = Path {
                ours: peer.ip(),
                listener: peer,
                probe: Mutex::new(None),
            };
            poll_until(&path, Liveness::Answers);
            let accepted = accepts.then(|| listener.accept().unwrap());
            assert_eq!(path.probe_host(), Liveness::Answers);
            drop((listener, accepted));
            poll_until(&path, Liveness::Gone);
        }
    }
}
