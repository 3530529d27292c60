//! The side channel between the two processes: a greeting, and then one JSON value per line.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::batch::{Batch, Mode};

const GREETING: &str = "multirail bench protocol ";
/// Raise this with any change to the messages, the batches or the pattern.
const PROTOCOL_VERSION: &str = "3";
const LINE_BYTES_MAX: usize = 16 << 10;
/// The longest reason for a failure. It fits a line even if JSON escapes every character.
const REASON_CHARS_MAX: usize = 2000;
/// How many messages are queued unread: more than a side sends without waiting for an answer.
const UNREAD_MAX: usize = 8;
const LINGER_TIME: Duration = Duration::from_secs(2);

/// One device's number, and the NIC of each of its rails.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DeviceRails {
    pub(super) number: usize,
    pub(super) nics: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Message {
    /// From the leader, first.
    Plan { buffer_bytes: usize, window: usize },
    /// From each side: the handle of its listener.
    Handle(Vec<u8>),
    /// From the leader.
    Run(Mode, Batch),
    /// From the follower: every byte of the batch was right.
    Checked,
    /// From the leader, after the last batch.
    WhichRailsAreDown,
    /// From the follower, in answer: what its plugin has said of each.
    RailsDown(Vec<String>),
    /// From the leader, instead of a plan.
    EachRail,
    /// From the follower, in answer.
    Rails(Vec<DeviceRails>),
    /// From the leader: the next connection is a run on this NIC of the follower's.
    RailBegins(String),
    /// From the leader and then the follower: that run is over, however it went.
    RailEnds,
    /// From the leader and then the follower, last.
    Goodbye,
    /// From either side, at any time.
    Failed(String),
}

impl Message {
    pub(super) fn out_of_turn(&self) -> anyhow::Error {
        anyhow!("the peer sent a message out of turn: {self:?}")
    }
}

#[derive(Debug)]
pub(super) struct Channel {
    writer: Arc<Writer>,
    inbox: mpsc::Receiver<Message>,
}

/// The means to give up on a [`Channel`] that another thread is using.
#[derive(Debug)]
pub(super) struct Abort {
    writer: Arc<Writer>,
    /// Disconnects when the thread that reads from the peer ends.
    reading: mpsc::Receiver<Infallible>,
}

#[derive(Debug)]
struct Writer(Mutex<Socket>);

impl Writer {
    fn send_line(&self, line: &str) -> Result<()> {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        socket
            .write_all(format!("{line}\n").as_bytes())
            .context("lost the peer")
    }

    fn send(&self, message: &Message) -> Result<()> {
        self.send_line(&serde_json::to_string(message)?)
    }
}

impl Abort {
    /// Sends the error to the peer, and waits briefly for it to close. Otherwise our exit would
    /// break its connections first, and it would report that as the cause.
    pub(super) fn send_error(self, error: &anyhow::Error) {
        let reason = format!("{error:#}")
            .chars()
            .take(REASON_CHARS_MAX)
            .collect();
        if self.writer.send(&Message::Failed(reason)).is_ok() {
            let _ = self.reading.recv_timeout(LINGER_TIME);
        }
    }
}

impl Channel {
    /// Greets the peer. A thread of its own reads the socket, so that `on_failure` hears of a peer
    /// that failed or left even while this side is busy in the plugin.
    pub(super) fn open(
        socket: Socket,
        timeout: Duration,
        on_failure: impl FnOnce(anyhow::Error) + Send + 'static,
    ) -> Result<(Self, Abort)> {
        socket.set_write_timeout(Some(timeout))?;
        let reader = BufReader::new(socket.try_clone()?);
        let writer = Arc::new(Writer(Mutex::new(socket)));
        writer.send_line(&format!("{GREETING}{PROTOCOL_VERSION}"))?;
        let (deliver, inbox) = mpsc::sync_channel(UNREAD_MAX);
        let (still_reading, reading) = mpsc::channel();
        thread::spawn(move || {
            // `deliver` is dropped after `on_failure` has run, so the cause is known before
            // `receive` fails.
            read_messages(reader, &deliver).unwrap_or_else(on_failure);
            drop(still_reading);
        });
        let abort = Abort {
            writer: Arc::clone(&writer),
            reading,
        };
        Ok((Self { writer, inbox }, abort))
    }

    pub(super) fn send(&self, message: &Message) -> Result<()> {
        self.writer.send(message)
    }

    /// Waits for a message with no timeout, since the watchdog has one.
    pub(super) fn receive(&self) -> Result<Message> {
        self.inbox.recv().context("lost the peer")
    }

    /// As [`Self::expect`], without waiting.
    pub(super) fn has_come(&self, expected: &Message) -> Result<bool> {
        match self.inbox.try_recv() {
            Ok(message) if message == *expected => Ok(true),
            Ok(message) => Err(message.out_of_turn()),
            Err(mpsc::TryRecvError::Empty) => Ok(false),
            Err(mpsc::TryRecvError::Disconnected) => bail!("lost the peer"),
        }
    }

    pub(super) fn expect(&self, expected: &Message) -> Result<()> {
        let message = self.receive()?;
        ensure!(message == *expected, message.out_of_turn());
        Ok(())
    }
}

fn read_messages(mut reader: impl BufRead, deliver: &mpsc::SyncSender<Message>) -> Result<()> {
    let greeting = read_line(&mut reader)?;
    let version = greeting
        .strip_prefix(GREETING)
        .context("the peer is not multirail bench")?;
    ensure!(
        version == PROTOCOL_VERSION,
        "the peer speaks protocol {version:.20}, not {PROTOCOL_VERSION}: use the same release on both hosts"
    );
    loop {
        let line = read_line(&mut reader)?;
        let message = serde_json::from_str(&line).context("the peer sent a garbled message")?;
        if let Message::Failed(reason) = message {
            bail!("the peer failed: {reason}");
        }
        let last = message == Message::Goodbye;
        if deliver.send(message).is_err() || last {
            return Ok(());
        }
    }
}

fn read_line(reader: &mut impl BufRead) -> Result<String> {
    let mut line = Vec::new();
    reader
        .take(LINE_BYTES_MAX as u64)
        .read_until(b'\n', &mut line)
        .context("lost the peer")?;
    match line.strip_suffix(b"\n") {
        Some(line) => Ok(String::from_utf8_lossy(line).into_owned()),
        None if line.len() == LINE_BYTES_MAX => {
            bail!("the peer sent a message of over {LINE_BYTES_MAX} bytes")
        }
        None => bail!("lost the peer: it closed the connection"),
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn read(input: impl Read) -> Result<Vec<Message>> {
        let (deliver, inbox) = mpsc::sync_channel(UNREAD_MAX);
        read_messages(BufReader::new(input), &deliver)?;
        Ok(inbox.try_iter().collect())
    }

    #[test]
    fn reading_ends_at_goodbye() {
        let input = "multirail bench protocol 3\n\"Checked\"\n\"Goodbye\"\nignored";
        assert_eq!(
            read(input.as_bytes()).unwrap(),
            [Message::Checked, Message::Goodbye]
        );
    }

    #[test]
    fn each_bad_input_has_its_own_error() {
        for (input, expected) in [
            ("", "closed the connection"),
            ("GET / HTTP/1.1\r\n", "not multirail bench"),
            ("multirail bench protocol 1\n", "protocol 1, not 3"),
            (
                "multirail bench protocol 3\n\"Check",
                "closed the connection",
            ),
            ("multirail bench protocol 3\n{]\n", "garbled"),
            (
                "multirail bench protocol 3\n{\"Failed\":\"why\"}\n",
                "the peer failed: why",
            ),
        ] {
            let error = read(input.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{input:?} gave {error:?}");
        }
    }

    #[test]
    fn an_endless_line_is_cut_off() {
        assert!(
            read(io::repeat(b'x'))
                .unwrap_err()
                .to_string()
                .contains("over 16384 bytes")
        );
    }
}
