//! Which session a call belongs to, and when a session ends.
//!
//! From ABI v11 a session is a context, which `finalize` ends. Before that it is a thread.
//!
//! NCCL 2.28.3 finalizes a communicator's context even while a child made with `splitShare` goes on
//! using it. So unless NCCL is known to be another release, a context lasts until its communicators
//! are closed, or until all contexts are finalized, since the child has one too.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use crate::fault::{Result, guard};
use crate::nccl_version;
use crate::plugin::Plugin;
use crate::protocols::Protocols;
use crate::registry::{Kind, Registry};
use crate::session::Session;

const FINALIZING_EARLY: Range<c_int> = 22800..22807;

static CONTEXTS: Registry<Context> = Registry::new(Kind::Context);

struct Context {
    session: Arc<Session>,
    is_finalized: bool,
}

/// How a call names its session.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    /// Before ABI v11.
    Thread,
    Context(*mut c_void),
}

impl Caller {
    pub(crate) fn session(self) -> Result<Arc<Session>> {
        if let Self::Context(pointer) = self {
            let (table, key) = CONTEXTS.find(pointer)?;
            // If it has ended, this is a child that connects for the first time.
            if let Some(context) = table.live.get(&key) {
                return Ok(Arc::clone(&context.session));
            }
        }
        thread_session()
    }
}

/// Makes a context, and returns what NCCL will name it by.
pub(crate) fn insert(plugin: Arc<Plugin>) -> *mut c_void {
    CONTEXTS.insert(Context {
        // NCCL reads them for each communicator, just after this.
        session: Session::new(plugin, Protocols::from_env()),
        is_finalized: false,
    })
}

pub(crate) fn finalize(pointer: *mut c_void) -> Result {
    let (mut table, key) = CONTEXTS.find(pointer)?;
    if let Some(context) = table.live.get_mut(&key) {
        context.is_finalized = true;
    }
    drop(table);
    end_unused();
    Ok(())
}

/// Ends the finalized contexts that nothing can be using.
pub(crate) fn end_unused() {
    let may_be_early = nccl_version::loaded().is_none_or(|it| FINALIZING_EARLY.contains(&it));
    let mut table = CONTEXTS.lock();
    // A forked child must leave its parent's alone.
    let is_ours = |context: &Context| !context.session.plugin().is_inherited();
    let may_have_child = may_be_early
        && table
            .live
            .values()
            .any(|it| !it.is_finalized && is_ours(it));
    let unused = Vec::from_iter(table.live.extract_if(.., |_, it| {
        it.is_finalized && is_ours(it) && !(may_have_child && it.session.is_in_use())
    }));
    drop(table);
    for (_, Context { session, .. }) in unused {
        if !may_have_child {
            session.objects.release_all();
        }
        session.release_abandoned();
    }
}

struct ThreadSession(Option<Arc<Session>>);

impl Drop for ThreadSession {
    fn drop(&mut self) {
        let Some(session) = self.0.take() else { return };
        // A forked child runs this when it exits.
        if session.plugin().is_inherited() {
            return mem::forget(session);
        }
        _ = guard("closing a thread's endpoints", || {
            session.release_abandoned();
            drop(session);
            Ok(())
        });
    }
}

/// The calling thread's session. It ends when the thread has, and its communicators are closed.
fn thread_session() -> Result<Arc<Session>> {
    thread_local!(static OWN: RefCell<ThreadSession> = const { RefCell::new(ThreadSession(None)) });
    let plugin = Plugin::current()?;
    // The thread may first connect long after NCCL has read them.
    let protocols = plugin.protocols;
    OWN.with_borrow_mut(|own| {
        if own
            .0
            .as_ref()
            .is_some_and(|session| !Arc::ptr_eq(session.plugin(), &plugin))
        {
            *own = ThreadSession(None);
        }
        Ok(Arc::clone(
            own.0.get_or_insert_with(|| Session::new(plugin, protocols)),
        ))
    })
}
