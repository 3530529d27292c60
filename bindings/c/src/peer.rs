//! Peers, their regions, and the transfers with them.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use multirail::transfer::{self, Batch, RemoteRegion};

use crate::agent::Agent;
use crate::pointers::{Bytes, Out, cleared, required, text};
use crate::status::{Failure, Result, Status, free, guard};
use crate::wakeup::{Wakeup, duration, lock};

struct Peer {
    inner: transfer::Peer,
    wakeup: Arc<Wakeup>,
}

struct Transfer {
    /// Its clones are waited for and polled, so that any thread can cancel it meanwhile.
    inner: Mutex<transfer::Transfer>,
    polled: Mutex<Option<transfer::Transfer>>,
    wakeup: Arc<Wakeup>,
}

impl Transfer {
    fn share(&self) -> transfer::Transfer {
        lock(&self.inner).clone()
    }
}

/// The body of a function that starts a transfer.
fn start(
    peer: Option<&Peer>,
    transfer: Out<'_, Option<Box<Transfer>>>,
    begin: impl FnOnce(&transfer::Peer) -> Result<transfer::Transfer>,
) -> Status {
    guard(|| {
        let (transfer, peer) = (cleared(transfer, "transfer")?, required(peer, "peer")?);
        *transfer = Some(Box::new(Transfer {
            inner: Mutex::new(begin(&peer.inner)?),
            polled: Mutex::default(),
            wakeup: Arc::clone(&peer.wakeup),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_peer_add(
    agent: Option<&Agent>,
    address: Bytes,
    peer: Out<'_, Option<Box<Peer>>>,
) -> Status {
    guard(|| {
        let (peer, agent) = (cleared(peer, "peer")?, required(agent, "agent")?);
        // SAFETY: rule 2.
        let inner = agent.inner.add_peer(unsafe { address.get("address") }?)?;
        let wakeup = Arc::clone(&agent.wakeup);
        *peer = Some(Box::new(Peer { inner, wakeup }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_peer_remove(agent: Option<&Agent>, name: *const c_char) -> Status {
    guard(|| {
        // SAFETY: rule 2.
        let name = unsafe { text(name, "name") }?;
        match required(agent, "agent")?.inner.remove_peer(name) {
            true => Ok(()),
            false => Err(Failure::argument(format!("no peer is called {name:?}"))),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_peer_region(
    peer: Option<&Peer>,
    descriptor: Bytes,
    remote: Out<'_, Option<Box<RemoteRegion>>>,
) -> Status {
    guard(|| {
        let (remote, peer) = (cleared(remote, "remote")?, required(peer, "peer")?);
        // SAFETY: rule 2.
        let descriptor = unsafe { descriptor.get("descriptor") }?;
        *remote = Some(Box::new(peer.inner.region(descriptor)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_remote_region_free(remote: Option<Box<RemoteRegion>>) {
    free(remote);
}

#[unsafe(no_mangle)]
extern "C" fn multirail_peer_write(
    peer: Option<&Peer>,
    batch: Option<&Batch>,
    transfer: Out<'_, Option<Box<Transfer>>>,
) -> Status {
    start(peer, transfer, |it| Ok(it.write(required(batch, "batch")?)))
}

#[unsafe(no_mangle)]
extern "C" fn multirail_peer_read(
    peer: Option<&Peer>,
    batch: Option<&Batch>,
    transfer: Out<'_, Option<Box<Transfer>>>,
) -> Status {
    start(peer, transfer, |it| Ok(it.read(required(batch, "batch")?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_peer_notify(
    peer: Option<&Peer>,
    bytes: Bytes,
    transfer: Out<'_, Option<Box<Transfer>>>,
) -> Status {
    start(peer, transfer, |it| {
        // SAFETY: rule 2.
        Ok(it.notify(unsafe { bytes.get("bytes") }?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_peer_timeout(peer: Option<&Peer>, timeout_ms: u32) -> Status {
    guard(|| {
        let peer = &required(peer, "peer")?.inner;
        peer.set_timeout(Some(duration(timeout_ms)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_peer_cancel(peer: Option<&Peer>) -> Status {
    guard(|| {
        required(peer, "peer")?.inner.cancel();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_peer_free(peer: Option<Box<Peer>>) {
    free(peer);
}

#[unsafe(no_mangle)]
extern "C" fn multirail_transfer_test(transfer: Option<&Transfer>) -> Status {
    guard(|| {
        let it = required(transfer, "transfer")?;
        it.wakeup.test(&mut lock(&it.polled), || it.share())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_transfer_wait(transfer: Option<&Transfer>, limit_ms: u32) -> Status {
    guard(|| {
        let transfer = required(transfer, "transfer")?.share();
        let is_done = transfer.wait_for(duration(limit_ms))?;
        is_done.then_some(()).ok_or(Failure::Pending)
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_transfer_cancel(transfer: Option<&Transfer>) -> Status {
    guard(|| {
        lock(&required(transfer, "transfer")?.inner).cancel();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_transfer_free(transfer: Option<Box<Transfer>>) {
    free(transfer);
}
