//! What members say to each other once admitted: each message is a length and then JSON.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::args::TIME_MAX;
use super::inventory::Inventory;
use crate::bench::Rates;

const MESSAGE_BYTES_MAX: usize = 256 << 10;
/// A member that is well speaks this many times in a timeout.
const HEARTBEATS_PER_TIMEOUT: u32 = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// From a member, first. `port` is where it follows runs.
    Hello {
        rank: usize,
        name: String,
        port: u16,
    },
    /// From the coordinator, in answer.
    Refused(String),
    /// From a member, second.
    Inventory(Inventory),
    /// From the coordinator: where rank 1 is, in case that has to take over.
    Standby(Place),
    /// From the coordinator: runs to lead, side by side.
    Measure(Workload, Vec<Order>),
    /// From a member, in answer.
    Measured(Vec<Result<Rates, String>>),
    /// From the coordinator, last.
    Verdict { ok: bool },
    /// From either, at any time.
    Heartbeat,
    /// From a leader to its follower, before the connection becomes their run's side channel.
    Follow { nic: usize, workload: Workload },
}

/// A host's address. `None` is the coordinator's host, which each member knows by an address of its
/// own.
pub(super) type Place = Option<IpAddr>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Workload {
    pub(super) size: usize,
    pub(super) time: Duration,
}

impl Workload {
    /// The longest that a run may take, with time to start and to fail.
    pub(super) fn time_max(self, timeout: Duration) -> Duration {
        2 * self.time.min(TIME_MAX) + 3 * timeout
    }
}

/// One run. The NICs are indexes into each host's [`Inventory::nics`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) nic: usize,
    pub(super) peer: Place,
    pub(super) peer_port: u16,
    pub(super) peer_nic: usize,
}

pub(super) fn write(mut stream: impl Write, message: &Message) -> Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len())?.to_le_bytes();
    stream
        .write_all(&[&length[..], &json].concat())
        .map_err(describe)
}

/// The next message that is not a heartbeat. An error is a clause about the other host.
pub(super) fn read(mut stream: impl Read) -> Result<Message> {
    loop {
        let mut length = [0; _];
        stream.read_exact(&mut length).map_err(describe)?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(
            length <= MESSAGE_BYTES_MAX,
            "it sent a message of {length} bytes"
        );
        let mut json = vec![0; length];
        stream.read_exact(&mut json).map_err(describe)?;
        match serde_json::from_slice(&json) {
            Ok(Message::Heartbeat) => {}
            Ok(message) => return Ok(message),
            Err(_) => bail!("it sent a garbled message, as another release of multirail might"),
        }
    }
}

fn describe(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("it hangs, or its network is down"),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            anyhow!("its process ended")
        }
        _ => error.into(),
    }
}

/// The connection between a member and the coordinator. A thread sends its heartbeats.
#[derive(Debug)]
pub(super) struct Connection {
    stream: TcpStream,
    writing: Mutex<()>,
}

impl Connection {
    pub(super) fn new(stream: TcpStream, timeout: Duration) -> Result<Arc<Self>> {
        let writing = Mutex::new(());
        let connection = Arc::new(Self { stream, writing });
        let weak = Arc::downgrade(&connection);
        let beat = move || {
            while weak
                .upgrade()
                .is_some_and(|it| it.send(&Message::Heartbeat).is_ok())
            {
                thread::sleep(timeout / HEARTBEATS_PER_TIMEOUT);
            }
        };
        thread::Builder::new()
            .spawn(beat)
            .context("cannot start a thread")?;
        Ok(connection)
    }

    pub(super) fn send(&self, message: &Message) -> Result<()> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        write(&self.stream, message)
    }

    pub(super) fn receive(&self) -> Result<Message> {
        read(&self.stream)
    }

    pub(super) fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bad_message_has_its_own_error() {
        for (bytes, expected) in [
            (&b"\x05\0\0\0{"[..], "its process ended"),
            (b"\xff\xff\xff\xff", "it sent a message of 4294967295 bytes"),
            (b"\x04\0\0\0\"Hi\"", "it sent a garbled message"),
        ] {
            assert!(read(bytes).unwrap_err().to_string().starts_with(expected));
        }
    }
}
