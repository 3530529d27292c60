//! Which rank of which job this process is, for its own reports and its peers'.

use std::sync::RwLock;
use std::time::Duration;

use multirail_core::rdma::{HostName, ProcessName};
use multirail_telemetry::tag::{Kind, Tag};
use multirail_telemetry::{Identity, Process};

use crate::system;

/// As last read. It is never waited for, since a forked child may find it locked.
static KNOWN: RwLock<Option<Identity>> = RwLock::new(None);

fn known() -> Option<Identity> {
    KNOWN.try_read().ok()?.clone()
}

/// Reads it from the environment, since a program may set `RANK` or fork between two communicators.
pub(crate) fn read() -> Identity {
    let own = Identity::of_this_process(system::host_name().to_string());
    if known().as_ref() != Some(&own)
        && let Ok(mut known) = KNOWN.try_write()
    {
        *known = Some(own.clone());
    }
    own
}

/// As last read, or without its rank and job while those are changing. It never reads the environment, as
/// a `getenv` on the upkeep thread would race with the program's `setenv`.
pub(crate) fn own() -> Identity {
    known().unwrap_or_else(|| Identity {
        process: Process {
            rank: None,
            host: system::host_name().to_string(),
            pid: Some(std::process::id()),
        },
        ..Identity::default()
    })
}

/// What peers are to call this process.
pub(crate) fn process_name() -> ProcessName {
    ProcessName::new(std::process::id(), read().process.rank)
}

/// The tag of a line that concerns `process` on `host`.
pub(crate) fn tag_about(kind: Kind, host: HostName, process: ProcessName) -> Tag {
    let mut tag = Tag::new(kind, own());
    tag.peer = Some(Process {
        rank: process.rank(),
        host: host.to_string(),
        pid: process.id(),
    });
    tag
}

/// Makes `tag` that of the stall called `id`.
pub(crate) fn of_stall(mut tag: Tag, id: impl ToString, waited: Duration) -> Tag {
    (tag.id, tag.waited_ms) = (Some(id.to_string()), Some(waited.as_millis() as u64));
    tag
}

/// The tag that ends the stall called `id`.
pub(crate) fn resumed(id: impl ToString) -> Tag {
    let mut tag = Tag::new(Kind::Resumed, own());
    tag.id = Some(id.to_string());
    tag
}
