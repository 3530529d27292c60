//! The part of a log line that `multirail why` reads, with both its writer and its reader.
//!
//! ```text
//! [multirail peer-stall job=77 rank=3 ranks=16 host=north pid=4242 peer=south peer_rank=9 ...]
//! ```
//!
//! A tag is whole in itself, so a launcher's prefix does not matter. Its alphabet is small, so one that
//! was cut short, or that another rank's output has broken into, does not parse. Unknown keys are skipped.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::SystemTime;

use crate::identity::{Identity, Process, WORD_MAX, is_plain, word};

/// How every tag starts.
pub const OPENING: &str = "[multirail ";

/// No tag is longer.
pub const BYTES_MAX: usize = 1024;

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $name:literal,)*) => {
        /// What a tag tells of.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($(#[$doc])* $kind,)*
        }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$kind),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

kinds! {
    /// The process has started multirail.
    Started = "started",
    /// A look at its host has found it running.
    Running = "running",
    /// A look at its host has found it stopped or stuck.
    Stopped = "stopped",
    /// It waits for the peer's process or user.
    PeerStall = "peer-stall",
    /// It waits for the path to the peer, unless the peer is stopped.
    PathStall = "path-stall",
    /// It waits for its own NIC.
    NicStall = "nic-stall",
    /// It waits for its own user.
    UserStall = "user-stall",
    /// The stall with the same id is over.
    Resumed = "resumed",
    /// It has lost the peer, or never reached it.
    Lost = "lost",
    /// A rail does not reach the peer's host.
    RailDown = "rail-down",
    /// It does again.
    RailUp = "rail-up",
    /// Its own NIC is at fault.
    NicDown = "nic-down",
    /// A rail does not reach the peer's host, though its own NIC works.
    PeerNicDown = "peer-nic-down",
}

/// What one process said at one time. Fields that do not apply to the kind are empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tag {
    /// What it tells of.
    pub kind: Kind,
    /// Who said it.
    pub from: Identity,
    /// When, since 1970.
    pub time_ms: u64,
    /// Tells the stalls of one process apart.
    pub id: Option<String>,
    /// How long the stall had lasted.
    pub waited_ms: Option<u64>,
    /// The other end.
    pub peer: Option<Process>,
    /// The rail's index.
    pub rail: Option<usize>,
    /// That rail's NIC at the writer's end.
    pub nic: Option<String>,
}

impl Tag {
    /// Dated now.
    pub fn new(kind: Kind, from: Identity) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            kind,
            from,
            time_ms: time.as_millis() as u64,
            id: None,
            waited_ms: None,
            peer: None,
            rail: None,
            nic: None,
        }
    }

    /// Reads the tag with which `text` starts, and gives its length too.
    pub fn parse(text: &[u8]) -> Option<(Self, usize)> {
        let end = text.iter().take(BYTES_MAX).position(|&byte| byte == b']')?;
        let inside = str::from_utf8(&text[..end]).ok()?.strip_prefix(OPENING)?;
        let mut words = inside.split(' ');
        let name = words.next()?;
        let mut fields = BTreeMap::new();
        for pair in words {
            let (key, value) = pair.split_once('=')?;
            let is_word = |it: &str| it.len() <= WORD_MAX && it.chars().all(is_plain);
            if !is_word(key) || !is_word(value) || fields.insert(key, value).is_some() {
                return None;
            }
        }
        let text = |key: &str| fields.get(key).map(ToString::to_string);
        // The outer `None` is for a value that is no number.
        macro_rules! number {
            ($key:literal) => {
                fields.get($key).map(|it| it.parse()).transpose().ok()?
            };
        }
        let (peer_rank, peer_pid) = (number!("peer_rank"), number!("peer_pid"));
        let tag = Self {
            kind: *Kind::ALL.iter().find(|kind| kind.name() == name)?,
            from: Identity {
                process: Process {
                    rank: number!("rank"),
                    host: text("host")?,
                    pid: Some(number!("pid")?),
                },
                ranks: number!("ranks"),
                job: text("job"),
            },
            time_ms: number!("time_ms")?,
            id: text("id"),
            waited_ms: number!("waited_ms"),
            peer: text("peer").map(|host| Process {
                rank: peer_rank,
                host,
                pid: peer_pid,
            }),
            rail: number!("rail"),
            nic: text("nic"),
        };
        Some((tag, end + 1))
    }
}

impl Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn field(
            f: &mut fmt::Formatter<'_>,
            key: &str,
            value: Option<impl Display>,
        ) -> fmt::Result {
            value.map_or(Ok(()), |it| write!(f, " {key}={}", word(&it.to_string())))
        }
        write!(f, "{OPENING}{}", self.kind.name())?;
        field(f, "job", self.from.job.as_ref())?;
        field(f, "rank", self.from.process.rank)?;
        field(f, "ranks", self.from.ranks)?;
        field(f, "host", Some(&self.from.process.host))?;
        field(f, "pid", self.from.process.pid)?;
        if let Some(peer) = &self.peer {
            field(f, "peer", Some(&peer.host))?;
            field(f, "peer_rank", peer.rank)?;
            field(f, "peer_pid", peer.pid)?;
        }
        field(f, "rail", self.rail)?;
        field(f, "nic", self.nic.as_ref())?;
        field(f, "id", self.id.as_ref())?;
        field(f, "waited_ms", self.waited_ms)?;
        field(f, "time_ms", Some(self.time_ms))?;
        f.write_str("]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full(kind: Kind, name: &str) -> Tag {
        let process = |number| Process {
            rank: Some(number),
            host: name.into(),
            pid: Some(number - 1),
        };
        let from = Identity {
            process: process(u32::MAX),
            ranks: Some(u32::MAX - 2),
            job: Some(name.into()),
        };
        Tag {
            id: Some(name.into()),
            waited_ms: Some(u64::MAX),
            peer: Some(process(u32::MAX - 3)),
            rail: Some(3),
            nic: Some(name.into()),
            ..Tag::new(kind, from)
        }
    }

    #[test]
    fn each_kind_is_read_as_it_was_written_and_no_part_of_one_is() {
        for &kind in Kind::ALL {
            let tag = full(kind, &"n".repeat(WORD_MAX));
            let text = tag.to_string();
            assert_eq!(Tag::parse(text.as_bytes()), Some((tag, text.len())));
            for cut in 0..text.len() {
                for intruder in ["", "[rank3]: loss 0.5", " 7: north:1:2 [0] NCCL INFO"] {
                    let torn = format!("{}{intruder}", &text[..cut]);
                    assert_eq!(Tag::parse(torn.as_bytes()), None, "{torn}");
                }
            }
        }
    }

    #[test]
    fn a_name_cannot_end_a_tag_or_add_a_field() {
        let text = full(Kind::Lost, "a] rank=1\n\x1b").to_string();
        let (tag, _) = Tag::parse(text.as_bytes()).unwrap();
        assert_eq!(tag.from.process.host, "a__rank_1__");
    }
}
