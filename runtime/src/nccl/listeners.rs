//! NCCL's listeners. NCCL never closes one whose connection it aborted, so they end with their session.
//!
//! # Evidence
//!
//! A listener that has ended is refused: `a_listener_that_has_ended_with_its_thread_says_so`.

use std::ptr;
use std::sync::{Arc, Mutex};

use multirail_core::rdma::Handle;

use super::comm::Comm;
use super::failure::{Failure, Result};
use super::id_table::IdTable;
use super::session::Session;
use crate::lock::lock;
use crate::raw::Listener;

static LISTENERS: Mutex<IdTable<Arc<Entry>>> = Mutex::new(IdTable::listeners());

struct Entry {
    listener: Mutex<Listener>,
    /// Declared last, so that `listener` is dropped while the session's engines are still open.
    session: Arc<Session>,
}

/// Starts to listen on `device`. Returns the listener's id, and the handle for its peer.
pub fn listen(session: Arc<Session>, device: usize) -> Result<(usize, Handle)> {
    let listener = session.listen(device)?;
    let (handle, listener) = (listener.handle(), Mutex::new(listener));
    let id = lock(&LISTENERS).insert(Arc::new(Entry { listener, session }));
    Ok((id, handle))
}

/// The listener's next connection, if one is ready, with the session that is to own it.
pub fn accept(id: usize) -> Result<Option<(Comm, Arc<Session>)>> {
    let entry = lock(&LISTENERS).get(id)?.cloned().ok_or_else(|| {
        Failure::argument("the listener has been closed, or has ended with its context or thread")
    })?;
    let comm = entry.session.accept(&mut lock(&entry.listener))?;
    Ok(comm.map(|comm| (comm, Arc::clone(&entry.session))))
}

/// Closes the listener. It is no error if that has ended with its session, because NCCL's bootstrap
/// listens on a short-lived thread.
pub fn close_listener(id: usize) -> Result {
    let entry = lock(&LISTENERS).remove(id)?;
    drop(entry);
    Ok(())
}

pub(super) fn close_all_of(session: &Session) {
    let belongs = |_: &_, entry: &mut Arc<Entry>| ptr::eq(&*entry.session, session);
    let entries = Vec::from_iter(lock(&LISTENERS).live.extract_if(.., belongs));
    drop(entries);
}
