//! NCCL's listeners. It never closes those whose connection it aborted, so they end with their session.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use multirail::raw::{Listener, Receiver};

use crate::fault::{Cause, Result};
use crate::lock;
use crate::registry::{Kind, Registry};
use crate::session::Session;

static LISTENERS: Registry<Arc<Entry>> = Registry::new(Kind::Listener);

struct Entry {
    listener: Mutex<Listener>,
    /// After `listener`, which must be dropped while the session's engines are still open.
    session: Arc<Session>,
}

/// Keeps `listener`, and returns what NCCL will name it by.
pub(crate) fn insert(session: Arc<Session>, listener: Listener) -> *mut c_void {
    let listener = Mutex::new(listener);
    LISTENERS.insert(Arc::new(Entry { listener, session }))
}

/// The listener's next connection, if one is ready, with the listener's session.
pub(crate) fn accept(pointer: *mut c_void) -> Result<Option<(Receiver, Arc<Session>)>> {
    let (table, key) = LISTENERS.find(pointer)?;
    let entry = Arc::clone(table.live.get(&key).ok_or(Cause::ListenerClosed)?);
    drop(table);
    let mut listener = lock(&entry.listener);
    let receiver = listener.accept().map_err(|error| {
        entry.session.note_failed_connect();
        Cause::of_connection(error, listener.failed_peer())
    })?;
    Ok(receiver.map(|receiver| (receiver, Arc::clone(&entry.session))))
}

/// One that has ended with its session is no fault: NCCL's bootstrap listens on a brief thread.
pub(crate) fn close(pointer: *mut c_void) -> Result {
    // NCCL cleans up even what it failed to make.
    if !pointer.is_null() {
        let (mut table, key) = LISTENERS.find(pointer)?;
        let entry = table.live.remove(&key);
        drop(table);
        drop(entry);
    }
    Ok(())
}

pub(crate) fn close_all_of(session: &Session) {
    let is_its_own = |_: &_, entry: &mut Arc<Entry>| ptr::eq(&*entry.session, session);
    let entries = Vec::from_iter(LISTENERS.lock().live.extract_if(.., is_its_own));
    drop(entries);
}
