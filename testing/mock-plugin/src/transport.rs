//! Messages over a Unix socket, each behind its length.
//!
//! A request moves only while it is tested, which suffices for callers that test in order.

use std::io::{self, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{process, thread};

use crate::{Fault, WARNING};

const HEADER_BYTES: usize = size_of::<usize>();

/// Names a listener on this host.
pub(crate) type Address = (u32, u64);

fn socket_address((process, number): Address) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("multirail-mock-{process}-{number}"))
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) struct Listener {
    socket: UnixListener,
    fault: Fault,
}

impl Listener {
    pub(crate) fn bind(fault: Fault) -> io::Result<(Self, Address)> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let address = (process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let socket = UnixListener::bind_addr(&socket_address(address)?)?;
        socket.set_nonblocking(true)?;
        Ok((Self { socket, fault }, address))
    }

    pub(crate) fn accept(&self) -> io::Result<Option<Comm>> {
        let accepted = unless_blocked(self.socket.accept())?;
        accepted
            .map(|(socket, _)| Comm::new(socket, self.fault))
            .transpose()
    }
}

pub(crate) struct Comm {
    socket: UnixStream,
    fault: Fault,
    messages_with_bytes: usize,
    previous: Vec<u8>,
}

/// What a finished receive writes and reports.
pub(crate) struct Delivery {
    pub(crate) bytes: Vec<u8>,
    pub(crate) size: usize,
}

/// A message as it goes on the socket.
pub(crate) fn frame(message: &[u8]) -> Vec<u8> {
    [&message.len().to_ne_bytes(), message].concat()
}

impl Comm {
    pub(crate) fn connect(address: Address) -> io::Result<Self> {
        Self::new(
            UnixStream::connect_addr(&socket_address(address)?)?,
            Fault::None,
        )
    }

    fn new(socket: UnixStream, fault: Fault) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            fault,
            messages_with_bytes: 0,
            previous: Vec::new(),
        })
    }

    /// Writes more of a frame, and tells whether that was all.
    pub(crate) fn send(&mut self, unsent: &mut Vec<u8>) -> io::Result<bool> {
        let sent = unless_blocked(self.socket.write(unsent))?.unwrap_or(0);
        unsent.drain(..sent);
        Ok(unsent.is_empty())
    }

    /// Reads more of a frame, and delivers at most `room` bytes of it once it is whole.
    pub(crate) fn receive(
        &mut self,
        frame: &mut Vec<u8>,
        room: usize,
    ) -> io::Result<Option<Delivery>> {
        loop {
            let size = frame
                .first_chunk()
                .map_or(0, |&header| usize::from_ne_bytes(header));
            let missing = HEADER_BYTES + size - frame.len();
            if missing == 0 {
                return self.deliver(frame[HEADER_BYTES..][..size.min(room)].to_vec());
            }
            match unless_blocked((&self.socket).take(missing as u64).read_to_end(frame))? {
                None => return Ok(None),
                Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Some(_) => {}
            }
        }
    }

    fn deliver(&mut self, mut bytes: Vec<u8>) -> io::Result<Option<Delivery>> {
        let mut size = bytes.len();
        if size > 0 && self.messages_with_bytes == 2 {
            match self.fault {
                Fault::None => {}
                Fault::Corrupt => bytes[size - 1] ^= 1,
                Fault::Stale => bytes.clone_from(&self.previous),
                Fault::Overrun => bytes.push(0),
                Fault::Miscount => size -= 1,
                Fault::Stall => return Ok(None),
                Fault::Block => loop {
                    thread::park();
                },
                Fault::Fail => return Err(io::Error::other(WARNING)),
                Fault::Die => process::exit(42),
            }
        }
        if !bytes.is_empty() {
            self.messages_with_bytes += 1;
            self.previous.clone_from(&bytes);
        }
        Ok(Some(Delivery { bytes, size }))
    }
}
