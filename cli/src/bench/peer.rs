//! Reaching the other process: a child on this host, or one on another over TCP.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use socket2::Socket;

use crate::plugin::PluginArgs;
use crate::terminal;

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// This program again, as the follower. It is killed and reaped when dropped, and if this process
/// dies first, it sees its side channel close and leaves.
#[derive(Debug)]
pub(super) struct LocalPeer(Child);

impl LocalPeer {
    pub(super) fn spawn(plugin: &PluginArgs, timeout: Duration) -> Result<(Self, Socket)> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new(env::current_exe()?)
            .args(["bench", "--local-peer"])
            .arg(format!("--timeout={}", humantime::format_duration(timeout)))
            .args(plugin.to_flags()?)
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()
            .context("cannot start the peer")?;
        Ok((Self(child), OwnedFd::from(ours).into()))
    }

    /// How the peer ended, if it does so within `patience`.
    pub(super) fn wait(mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.0.try_wait() {
                Ok(None) if start.elapsed() < patience => thread::sleep(RETRY_INTERVAL),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for LocalPeer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The side channel, as a [`LocalPeer`] finds it.
pub(super) fn inherit() -> Result<Socket> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Waits for one connection, for as long as it takes someone to start the other side.
pub(super) fn accept(address: &str) -> Result<Socket> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    terminal::note(format_args!("listening on {}", listener.local_addr()?));
    let (stream, peer) = listener.accept()?;
    terminal::note(format_args!("running with {peer}"));
    undelayed(stream)
}

/// Connects, and retries while refused, since a launcher may start both sides at once.
pub(super) fn connect(address: &str, timeout: Duration) -> Result<Socket> {
    let failure = || format!("cannot connect to {address}");
    let candidates: Vec<_> = address.to_socket_addrs().with_context(failure)?.collect();
    let start = Instant::now();
    loop {
        match connect_to_any(&candidates, timeout) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && start.elapsed() < timeout =>
            {
                thread::sleep(RETRY_INTERVAL)
            }
            stream => return undelayed(stream.with_context(failure)?),
        }
    }
}

/// A refusal outranks other errors: it shows an address that works once the listener is up.
fn connect_to_any(candidates: &[SocketAddr], timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
    for candidate in candidates {
        match TcpStream::connect_timeout(candidate, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) if failure.kind() != ErrorKind::ConnectionRefused => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

fn undelayed(stream: TcpStream) -> Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(stream.into())
}
