//! Reaching the other process: a child on this host, or one on another over TCP.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::Socket;

use crate::plugin::PluginArgs;
use crate::{child, helper, terminal};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A command that starts this program as a child, to do `task` as one side of a run.
pub(super) fn side(task: &str, plugin: &PluginArgs, timeout: Duration) -> Result<Command> {
    let mut command = child::task(&helper::this_program()?, task);
    command.arg(format!("--timeout={}", humantime::format_duration(timeout)));
    command.args(plugin.to_flags()?);
    Ok(command)
}

/// A command that starts a follower on `socket`, with `label` before each line of its log.
pub(super) fn follower(
    plugin: &PluginArgs,
    timeout: Duration,
    socket: Socket,
    label: &str,
) -> Result<Command> {
    let mut command = side("follow", plugin, timeout)?;
    command.arg(format!("--label={label}"));
    command.stdin(OwnedFd::from(socket)).stdout(io::stderr());
    Ok(command)
}

/// The side channel, as a [`follower`] finds it.
pub(super) fn inherit() -> Result<Socket> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Waits for one connection, for as long as it takes someone to start the other side.
pub(crate) fn accept(address: &str) -> Result<(Socket, RailListener)> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    terminal::note(format_args!("listening on {}", listener.local_addr()?));
    let (stream, peer) = listener.accept()?;
    terminal::note(format_args!("running with {peer}"));
    listener.set_nonblocking(true)?;
    Ok((with_nodelay(stream)?, RailListener(listener)))
}

/// The listener, kept open because under `--each-rail` the peer connects again for each rail.
#[derive(Debug)]
pub(crate) struct RailListener(TcpListener);

impl RailListener {
    pub(super) fn try_accept(&self) -> Result<Option<Socket>> {
        match self.0.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => with_nodelay(accepted?.0).map(Some),
        }
    }
}

/// Connects, and retries while refused, since a launcher may start both sides at once.
pub(crate) fn connect(address: &str, timeout: Duration) -> Result<Socket> {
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
            stream => return with_nodelay(stream.with_context(failure)?),
        }
    }
}

/// If all fail, `ConnectionRefused` is the error kept: that address will work once the listener is
/// up.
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

fn with_nodelay(stream: TcpStream) -> Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(stream.into())
}
