//! NVTX ranges, for Nsight Systems: one domain, with a category for each connection.
//!
//! # Evidence
//!
//! A forked child never takes the tracer's locks: the plugin's test
//! `a_forked_child_of_a_traced_process_runs_untraced`.

use std::collections::HashMap;
use std::ffi::CString;
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use multirail_core::rdma::{ConnectionName, HostName, Record, Step, Tracer};
use multirail_telemetry::spans::{Edge, Span, label};
use nvtx::domain::{Category, Domain, EventAttributes, Range};

use crate::lock::lock;

static DOMAIN: LazyLock<Domain> = LazyLock::new(|| Domain::new(c"multirail"));

static TRACKS: LazyLock<Mutex<HashMap<ConnectionName, Track>>> = LazyLock::new(Mutex::default);

/// One connection's ranges. Each ends as it is dropped.
struct Track {
    category: Category<'static>,
    open: HashMap<Span, Range<'static>>,
}

impl Track {
    fn new(connection: ConnectionName, peer: HostName) -> Self {
        let name = text(format!("connection {connection} with {peer}"));
        Self {
            category: DOMAIN.register_category(name),
            open: HashMap::new(),
        }
    }

    fn attributes(&self, record: &Record) -> EventAttributes<'static> {
        let attributes = DOMAIN.event_attributes_builder().category(self.category);
        attributes
            .message(text(label(record)))
            .payload(record.bytes)
            .build()
    }
}

/// The tracer, or `None` in a fork of the process that first asked. There our locks, or the
/// profiler's, may be held for ever by a thread that the child does not have.
pub(crate) fn tracer() -> Option<Tracer> {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    match OWNER.compare_exchange(0, process::id(), Ordering::Relaxed, Ordering::Relaxed) {
        Err(owner) if owner != process::id() => {
            log::info!("MULTIRAIL_NVTX has no effect in a fork of the traced process {owner}");
            None
        }
        _ => Some(trace),
    }
}

/// This locks and allocates inside data calls, which otherwise never do.
fn trace(record: &Record, peer: HostName) {
    let (mut tracks, connection) = (lock(&TRACKS), record.connection);
    let track = (tracks.entry(connection)).or_insert_with(|| Track::new(connection, peer));
    match Edge::of(record) {
        Edge::Start(span) => {
            _ = track
                .open
                .insert(span, DOMAIN.range(track.attributes(record)))
        }
        Edge::End(span) => {
            if track.open.remove(&span).is_none() || record.step == Step::PieceFailed {
                DOMAIN.mark(track.attributes(record));
            }
        }
        edge => {
            DOMAIN.mark(track.attributes(record));
            if edge == Edge::EndOfAll {
                tracks.remove(&connection);
            }
        }
    }
}

fn text(text: String) -> CString {
    CString::new(text).expect("labels are ours, and hosts' names are escaped")
}
