//! Which session a call belongs to, and when a session ends.
//!
//! From ABI v11 a session is a context, which `finalize` ends. Before that it is a thread.
//!
//! NCCL 2.28.3 finalizes a communicator's context even while a child made with `splitShare` goes on
//! using it. So unless NCCL is known to be another release, a context lasts until its communicators
//! are closed, or until all contexts are finalized, since the child has one too.
//!
//! # Evidence
//!
//! A connection outlives `finalize` for as long as a child communicator may use it:
//! `connections_live_on_after_finalize_until_they_are_closed` and
//! `a_child_may_make_its_first_connection_after_finalize`.

use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, Mutex};

use super::failure::{Result, catch_panic};
use super::id_table::IdTable;
use super::plugin::Plugin;
use super::protocols::Protocols;
use super::session::Session;
use super::version::Version;
use super::{listeners, logging};
use crate::lock::lock;

static CONTEXTS: Mutex<IdTable<NcclContext>> = Mutex::new(IdTable::contexts());

struct NcclContext {
    session: Arc<Session>,
    nccl: Version,
    is_finalized: bool,
}

/// The session of a call that names `context`. Before ABI v11, calls name none.
pub fn session(context: Option<usize>) -> Result<Arc<Session>> {
    if let Some(id) = context
        && let Some(context) = lock(&CONTEXTS).get(id)?
    {
        return Ok(Arc::clone(&context.session));
    }
    // A child communicator may name its parent's context after that has ended. It gets this too.
    thread_session()
}

/// Starts the plugin if need be, makes a context, and returns its id.
pub fn init(nccl: Version) -> Result<usize> {
    let context = NcclContext {
        // NCCL reads the protocols' variables for each communicator, just after `init`.
        session: Session::new(Plugin::start(nccl)?, Protocols::from_env()),
        nccl,
        is_finalized: false,
    };
    Ok(lock(&CONTEXTS).insert(context))
}

/// Ends the context with `id`, as soon as no child communicator can be using it.
pub fn finalize(id: usize) -> Result {
    if let Some(context) = lock(&CONTEXTS).get(id)? {
        context.is_finalized = true;
    }
    end_unused();
    Ok(())
}

/// Drops the communicator with `key`. If it was its session's last, a finalized context can now end.
pub fn close_comm(session: Arc<Session>, key: usize) {
    drop(session.objects().remove(key));
    let was_last = !session.objects().has_comms();
    drop(session);
    if was_last {
        end_unused();
    }
}

/// Ends the finalized contexts that nothing can be using.
fn end_unused() {
    let mut contexts = lock(&CONTEXTS);
    // A forked child must leave its parent's contexts alone.
    let is_ours = |context: &NcclContext| !context.session.plugin().is_inherited();
    let may_have_child = (contexts.live.values())
        .any(|it| !it.is_finalized && it.nccl.may_finalize_early() && is_ours(it));
    let unused = Vec::from_iter(contexts.live.extract_if(.., |_, it| {
        it.is_finalized && is_ours(it) && !(may_have_child && it.session.is_in_use())
    }));
    drop(contexts);
    for (_, NcclContext { session, .. }) in unused {
        if !may_have_child {
            session.objects().drop_all();
        }
        end(session);
    }
}

/// Gives up `session`. It lives on for as long as any of its communicators is open.
fn end(session: Arc<Session>) {
    listeners::close_all_of(&session);
    session.drop_abandoned();
}

struct ThreadSession(Option<Arc<Session>>);

impl Drop for ThreadSession {
    fn drop(&mut self) {
        let Some(session) = self.0.take() else { return };
        // A forked child runs this destructor when it exits.
        if session.plugin().is_inherited() {
            return mem::forget(session);
        }
        let outcome = catch_panic(|| {
            end(session);
            Ok(())
        });
        if let Err(failure) = outcome {
            logging::report("closing a thread's endpoints", failure);
        }
    }
}

/// The calling thread's session. It ends once the thread has ended and its communicators are closed.
fn thread_session() -> Result<Arc<Session>> {
    thread_local!(static OWN: RefCell<ThreadSession> = const { RefCell::new(ThreadSession(None)) });
    let plugin = Plugin::current()?;
    // The variables may have changed since NCCL read them, so use what they were at `init`.
    let protocols = plugin.protocols;
    OWN.with_borrow_mut(|own| {
        let is_stale = |session: &Arc<Session>| !Arc::ptr_eq(session.plugin(), &plugin);
        if own.0.as_ref().is_some_and(is_stale) {
            *own = ThreadSession(None);
        }
        let session = own.0.get_or_insert_with(|| Session::new(plugin, protocols));
        Ok(Arc::clone(session))
    })
}
