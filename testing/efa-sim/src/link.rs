//! A Unix socket that carries packets and never blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use crate::wire::Packet;

#[derive(Debug)]
pub(crate) struct Link {
    socket: UnixStream,
    unsent: Vec<u8>,
    undecoded: Vec<u8>,
    is_open: bool,
}

impl Link {
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            unsent: Vec::new(),
            undecoded: Vec::new(),
            is_open: true,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(crate) fn queue(&mut self, packet: &Packet) {
        packet.encode(&mut self.unsent);
    }

    /// Sends what the socket takes. If the peer has gone, the next `receive` finds out.
    pub(crate) fn flush(&mut self) {
        if !self.unsent.is_empty()
            && let Ok(sent) = self.socket.write(&self.unsent)
        {
            self.unsent.drain(..sent);
        }
    }

    pub(crate) fn receive(&mut self) -> Vec<Packet> {
        let outcome = self.socket.read_to_end(&mut self.undecoded);
        self.is_open = outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let mut rest = &self.undecoded[..];
        let packets = std::iter::from_fn(|| Packet::decode(&mut rest)).collect();
        self.undecoded.drain(..self.undecoded.len() - rest.len());
        packets
    }

    /// What to wait for.
    pub(crate) fn interest(&self) -> libc::pollfd {
        let mut interest = readable(&self.socket);
        if !self.unsent.is_empty() {
            interest.events |= libc::POLLOUT;
        }
        interest
    }
}

pub(crate) fn readable(socket: &impl AsRawFd) -> libc::pollfd {
    libc::pollfd {
        fd: socket.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    }
}
