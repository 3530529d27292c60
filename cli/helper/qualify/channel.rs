//! The side channel: a greeting each way, and then requests and their replies, as a line of JSON each.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use multirail_cli::terminal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::memory::{Area, Stamp};
use super::raw::{Card, Op};

/// Raise the number with any change to the requests or their replies.
const GREETING: &str = "multirail qualify protocol 1";
const LINE_BYTES_MAX: u64 = 64 << 10;

/// What the leader asks of the follower.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Facts,
    Counters,
    /// Replaces the follower's port by one that is aimed at this card. The reply is its own card.
    Open(Card),
    Aim(Card),
    /// Fills that area of the source.
    Fill(Area, Stamp),
    /// Asks how many words in that area of the target have the stamp.
    Count(Area, Stamp),
    Post(Op, u8),
    Tally,
    /// Has the follower write from a queue pair that the leader has never heard of.
    ReplaceInitiator,
    Close,
    Goodbye,
}

pub(super) struct Channel {
    socket: BufReader<TcpStream>,
    timeout: Duration,
    /// Requests whose replies are unread.
    unanswered: usize,
    /// Why the peer was given up. A later line could be taken for another request's reply.
    lost: Option<String>,
}

impl Channel {
    /// Waits for a leader. Others who connect, such as a test of the firewall, are turned away.
    pub(super) fn accept(address: &str, timeout: Duration) -> Result<Self> {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        terminal::note(format_args!("listening on {}", listener.local_addr()?));
        loop {
            let (socket, peer) = listener.accept()?;
            match Self::open(socket, timeout) {
                Ok(channel) => {
                    terminal::note(format_args!("running with {peer}"));
                    return Ok(channel);
                }
                Err(error) => terminal::note(format_args!("turned away {peer}: {error:#}")),
            }
        }
    }

    pub(super) fn open(socket: TcpStream, timeout: Duration) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let mut channel = Self {
            socket: BufReader::new(socket),
            timeout,
            unanswered: 0,
            lost: None,
        };
        channel.send(&GREETING)?;
        let is_alike = channel.read_line()? == serde_json::to_vec(GREETING)?;
        ensure!(
            is_alike,
            "the peer is not multirail qualify, or is of another release"
        );
        Ok(channel)
    }

    /// A second handle on the socket, for another thread to send with.
    pub(super) fn sender(&self) -> Result<TcpStream> {
        Ok(self.socket.get_ref().try_clone()?)
    }

    /// Sends `request` without waiting, so that the leader is already watching when it is carried out.
    pub(super) fn tell(&mut self, request: &Request) -> Result<()> {
        self.unanswered += 1;
        self.send(request)
    }

    /// Sends `request`, and returns its reply, or the error of any request since the last `ask`.
    pub(super) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.tell(request)?;
        let mut outcome = Ok(serde_json::Value::Null);
        while self.unanswered > 0 {
            let reply: Result<_, String> = self.receive()?;
            self.unanswered -= 1;
            outcome = outcome.and(reply);
        }
        let reply = outcome.map_err(|reason| anyhow!("the peer failed: {reason}"))?;
        serde_json::from_value(reply).context("the peer sent a garbled reply")
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        if let Some(reason) = &self.lost {
            bail!("{reason}");
        }
        let parse = |line: Vec<u8>| {
            serde_json::from_slice(&line).context("the peer sent a garbled message")
        };
        let message = self.read_line().and_then(parse);
        message.inspect_err(|error| self.lost = Some(format!("{error:#}")))
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        send(self.socket.get_ref(), message)
    }

    fn read_line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        match (&mut self.socket)
            .take(LINE_BYTES_MAX)
            .read_until(b'\n', &mut line)
        {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("lost the peer: it was silent for {:?}", self.timeout)
            }
            read => read.context("lost the peer")?,
        };
        ensure!(
            line.len() < LINE_BYTES_MAX as usize,
            "the peer's message is too long"
        );
        ensure!(
            line.pop() == Some(b'\n'),
            "lost the peer: it closed the connection"
        );
        Ok(line)
    }
}

pub(super) fn send(mut socket: &TcpStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    socket.write_all(line.as_bytes()).context("lost the peer")
}
