//! Another agent, and the transfers with it.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use super::address::Address;
use super::batch::Batch;
use super::region::RemoteRegion;
use super::shared::Shared;
use crate::error::{Error, Side, TransferError};
use crate::lock::lock;
use crate::raw;
use crate::request::Request;

/// Another agent, made by [`Agent::add_peer`](super::Agent::add_peer). Clones are the same peer.
///
/// Its transfers carry on when a NIC dies. Once the peer itself is lost they all fail, with
/// [`Error::PeerLost`], and so does each later one until it is added again.
#[derive(Clone)]
pub struct Peer(Arc<Inner>);

struct Inner {
    link: Arc<raw::Link>,
    address: Address,
    settings: Mutex<Settings>,
    /// Declared after `link`, which must be dropped while the engine is open.
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Settings {
    timeout: Option<Duration>,
    /// Whether it has been replaced or removed.
    is_retired: bool,
}

impl Peer {
    pub(super) fn new(shared: &Arc<Shared>, address: Address) -> Result<Self, Error> {
        Ok(Self(Arc::new(Inner {
            link: Arc::new(shared.raw.link(&address.handle)?),
            address,
            settings: Mutex::default(),
            shared: Arc::clone(shared),
        })))
    }

    pub(super) fn address(&self) -> &Address {
        &self.0.address
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.link.check().is_err()
    }

    /// Cancels its transfers, and all later ones.
    pub(super) fn retire(&self) {
        lock(&self.0.settings).is_retired = true;
        self.cancel();
    }

    /// The name of its agent.
    pub fn name(&self) -> &str {
        &self.0.address.name
    }

    /// The region of this peer's that has `descriptor`.
    pub fn region(&self, descriptor: &[u8]) -> Result<RemoteRegion, Error> {
        let (raw, page_bytes) = self.0.address.read_descriptor(descriptor)?;
        Ok(RemoteRegion { raw, page_bytes })
    }

    /// Starts to copy the ranges of `batch` to the peer. Leave their bytes alone until it has ended.
    ///
    /// A notification or a signal comes once, after its own ranges are in place, and those of all earlier
    /// transfers with this peer that have not failed. Nothing else is in order.
    pub fn write(&self, batch: &Batch) -> Transfer {
        self.start(raw::Transfer::put(&batch.segments), batch)
    }

    /// Starts to copy them from the peer. Otherwise as [`write`](Self::write).
    pub fn read(&self, batch: &Batch) -> Transfer {
        self.start(raw::Transfer::get(&batch.segments), batch)
    }

    /// Sends a [notification](Batch::notify) alone.
    pub fn notify(&self, bytes: &[u8]) -> Result<Transfer, Error> {
        Ok(self.write(Batch::new().notify(bytes)?))
    }

    /// Sets the [timeout](Batch::timeout) of later transfers that have none of their own. At first there is
    /// none, so a peer that is paused is waited for.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        lock(&self.0.settings).timeout = timeout;
    }

    /// [Cancels](Transfer::cancel) all of its transfers that are under way.
    pub fn cancel(&self) {
        self.0.shared.cancel_all_on(&self.0.link);
    }

    fn start(&self, transfer: raw::Transfer<'_>, batch: &Batch) -> Transfer {
        let Inner { link, shared, .. } = &*self.0;
        let message =
            (batch.notification.as_ref()).map(|it| [&shared.address_bytes[..], it].concat());
        let transfer = batch.signal.map_or(transfer, |it| transfer.with_signal(it));
        let transfer = (message.as_ref()).map_or(transfer, |it| transfer.with_notification(it));
        // Held until the transfer has started, so that `retire` finds it.
        let settings = lock(&self.0.settings);
        let timeout = batch.timeout.or(settings.timeout);
        let transfer = match settings.is_retired {
            true => link.check().and(Err(TransferError::Cancelled)),
            false => Ok(transfer),
        };
        Transfer::new(Arc::new(Ticket {
            key: shared.start(link, transfer, timeout),
            peer_name: self.name().to_owned(),
            locals: batch.locals.clone(),
            shared: Arc::clone(shared),
        }))
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.name()).finish()
    }
}

struct Ticket {
    key: usize,
    peer_name: String,
    /// Its batch's.
    locals: Vec<Weak<()>>,
    shared: Arc<Shared>,
}

impl Ticket {
    /// How the transfer has ended, if it has. An error gains what the engine does not know.
    fn test(&self) -> Result<Option<()>, Error> {
        use TransferError::{Lost, PeerAborted, PeerClosed, Refused, RegionWithdrawn, Unreachable};
        self.shared.test(self.key).map_err(|error| match error {
            Error::Transfer(RegionWithdrawn) => {
                let is_ours = self.locals.iter().any(|it| it.strong_count() == 0);
                Error::Withdrawn(if is_ours { Side::Local } else { Side::Remote })
            }
            Error::Transfer(
                cause @ (Unreachable { .. } | Lost { .. } | Refused | PeerClosed | PeerAborted),
            ) => Error::PeerLost {
                name: self.peer_name.clone(),
                cause,
            },
            other => other,
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.abandon(self.key);
    }
}

/// A write or a read that has been started. [`test`](Self::test) it, [`wait`](Self::wait) for it, or `.await`
/// it on any executor.
///
/// Once it is done its ranges are in place, where a GPU sees them. However it ends, our pages are then ours
/// again. One that fails may have been done in part or in whole, but never notifies without all its data.
///
/// Clones are the same transfer, so one thread can cancel it while another waits. If it is dropped it goes on,
/// for as long as its agent is open.
#[must_use = "nothing else says when its pages may be used again"]
pub struct Transfer {
    request: Request<()>,
    ticket: Arc<Ticket>,
}

impl Transfer {
    fn new(ticket: Arc<Ticket>) -> Self {
        let own = Arc::clone(&ticket);
        let request = Request::new(&ticket.shared.lease, move || own.test());
        Self { request, ticket }
    }

    /// Makes progress, and returns whether it is done. It never waits for the peer, and may be asked again after the end.
    pub fn test(&self) -> Result<bool, Error> {
        Ok(self.ticket.test()?.is_some())
    }

    /// Blocks until it has ended.
    pub fn wait(self) -> Result<(), Error> {
        self.request.wait()
    }

    /// Blocks for at most `limit`, and returns whether it is done. It may be asked again after the end.
    pub fn wait_for(&self, limit: Duration) -> Result<bool, Error> {
        Ok(self.clone().request.wait_for(limit)?.is_some())
    }

    /// Has it end with [`TransferError::Cancelled`], unless it has ended. Its
    /// pages are in use until then, which is within half a second even if the peer hangs.
    ///
    /// With a peer that answers, no more of its data lands afterwards. At one that hangs, what had left may. A
    /// notification or a signal that has left may still come, but only with all its data.
    /// Other transfers carry on, except on rails that cannot fence: there a peer that hangs for 2 seconds closes
    /// the agent.
    pub fn cancel(&self) {
        self.ticket.shared.cancel(self.ticket.key);
    }
}

impl Clone for Transfer {
    fn clone(&self) -> Self {
        Self::new(Arc::clone(&self.ticket))
    }
}

impl Future for Transfer {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.request).poll(context)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
