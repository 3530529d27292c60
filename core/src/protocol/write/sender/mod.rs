//! RDMA's sender: starts each send, and sees it through.
//!
//! [`matching`] pairs sends with advertised buffers, [`bundle`] packs small ones into a message, and
//! [`recovery`] gets over a fence.

mod advert;
mod bundle;
mod history;
mod matching;
pub(super) mod one_sided;
mod recovery;
pub(super) mod request;
mod role;

use alloc::collections::VecDeque;

use arrayvec::ArrayVec;

use self::advert::Advertised;
use self::history::WriteHistory;
use self::one_sided::{OneSided, Operation};
use self::request::{SendRequest, Target};
use super::shared::{Cx, EAGER_WINDOW};
use crate::base::{Error, MAX_RECEIVES, MAX_SENDS, RailSet, RequestId, Result, heap, rarely};
use crate::freelist::Entry;
use crate::mr::{Packet, Slice};
use crate::msgbuff::{MsgBuff, Seq};
use crate::platform::Platform;
use crate::transport::{OpKind, StripeId};
use crate::wire::{BufferDesc, Eager, Location, RemoteBuffer, SlotId};

/// Eager messages let the receiver finish receives whose advertisements have not been read yet,
/// and so run that much further ahead.
const ADVERT_WINDOW: usize = (MAX_RECEIVES + EAGER_WINDOW).next_power_of_two();

/// A send, as its owner offers it.
pub(crate) struct NewSend<'a, P: Platform> {
    pub(crate) request: RequestId,
    pub(crate) data: Slice<'a, P>,
    pub(crate) tag: i32,
    /// Whether nothing has been tested since the last send was started.
    pub(crate) is_one_of_many: bool,
}

impl<P: Platform> NewSend<'_, P> {
    fn overflows(&self, desc: &BufferDesc) -> bool {
        self.data.len() > desc.capacity.get() as usize
    }
}

/// The rails on which stripes wait for a fence.
#[derive(Default)]
struct FencesNeeded {
    rails: RailSet,
    /// Those of them that the receiver has been asked for.
    requested: RailSet,
    /// Those of them where a write has failed, rather than been cancelled.
    failed: RailSet,
    /// Why the first of those did.
    cause: Option<Error>,
}

pub(crate) struct Sender<P: Platform> {
    /// Where advertisements meet sends, by the receive's number.
    adverts: MsgBuff<Advertised<P>, RequestId>,
    /// Every buffer of the receives before this one has met its send.
    matched: u64,
    /// Receive number `matched`, once its advertisement has come.
    current: Option<Advertised<P>>,
    /// Receives before this one have been recalled.
    recalled: u64,
    /// By request id.
    requests: [Option<Entry<SendRequest<P>, ()>>; MAX_SENDS],
    in_flight: usize,
    /// Requests with stripes that wait to be posted, oldest first.
    unposted: VecDeque<RequestId>,
    /// A bundle that has not been posted, and its newest send. Each send leads to the one before.
    bundle: Option<(Packet<P>, RequestId)>,
    /// How many more times a send will wait for its advertisement rather than go eagerly.
    eager_holdoff: u8,
    /// Eager sends that have not met their buffer, oldest first.
    unmatched: ArrayVec<RequestId, EAGER_WINDOW>,
    eager_sent: u64,
    /// Eager messages may be sent while their number is below this.
    credit: u64,
    /// The receiver's count of fences in its last `Routing`, and the highest in any of its messages.
    fences_routed: u32,
    fences_known: u32,
    fences_needed: FencesNeeded,
    /// The key with which the receiver signs its exports, once it has accepted.
    secret: Option<u64>,
    history: WriteHistory,
}

impl<P: Platform> Sender<P> {
    pub(crate) fn new() -> Result<Self> {
        let mut unposted = VecDeque::new();
        unposted.try_reserve(MAX_SENDS).map_err(heap::exhausted)?;
        Ok(Self {
            adverts: MsgBuff::try_new(ADVERT_WINDOW, Seq(0)).map_err(heap::exhausted)?,
            matched: 0,
            current: None,
            recalled: 0,
            requests: [const { None }; MAX_SENDS],
            in_flight: 0,
            unposted,
            bundle: None,
            eager_holdoff: 0,
            unmatched: ArrayVec::new(),
            eager_sent: 0,
            credit: 0,
            fences_routed: 0,
            fences_known: 0,
            fences_needed: FencesNeeded::default(),
            secret: None,
            history: WriteHistory::default(),
        })
    }

    /// Starts `send`, or returns false if it must be offered again later.
    ///
    /// Until the caller `has_polled`, it neither goes eagerly nor is cut short: an advertisement or a
    /// recall may be waiting to be read.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
        has_polled: bool,
    ) -> Result<bool> {
        if self.is_recalled() && !self.return_recalled(cx, Some(send))? {
            return Ok(false);
        }
        if self.current.is_none() {
            return Ok(has_polled && self.send_eagerly(cx, send)?);
        }
        if self.prefers_bundle(cx, send) && self.add_to_bundle(cx, send, has_polled)? {
            return Ok(true);
        }
        self.send_to_buffer(cx, send, has_polled)
    }

    #[inline(never)]
    fn send_to_buffer(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
        has_polled: bool,
    ) -> Result<bool> {
        let Some((buffer, desc)) = self.current.as_ref().and_then(|it| it.find(send.tag)) else {
            return match rarely(cx.conn.is_remote_closed()) {
                true => Err(Error::PeerClosed),
                false => Ok(false),
            };
        };
        if send.overflows(desc) && !has_polled {
            return rarely(Ok(false));
        }
        if desc.stripes == 0 && desc.capacity != 0 {
            return rarely(Err(Error::Protocol(
                "it advertised a buffer that cannot be written",
            )));
        }
        let Some(mut request) = cx.shared.sends.take() else {
            return rarely(Ok(false));
        };
        let target = Target {
            receive: self.matched,
            buffer,
        };
        request.start_write(&mut cx.scheduler(), send.data, target, desc);
        if desc.slot == SlotId::NO_INDEX {
            rarely(&mut self.history).mark_unconfirmed(target);
        }
        self.launch(cx, send.request, request);
        self.use_buffer(cx, buffer);
        Ok(true)
    }

    #[inline(never)]
    fn send_eagerly(&mut self, cx: &mut Cx<'_, P>, send: &NewSend<'_, P>) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            return rarely(Err(Error::PeerClosed));
        }
        if self.eager_holdoff > 0 {
            self.eager_holdoff -= 1;
            return rarely(Ok(false));
        }
        let is_small = send.data.len() < cx.transport.limits().eager_below;
        let has_credit = self.eager_sent < self.credit && !self.unmatched.is_full();
        let Some(payload) = send.data.host_bytes().filter(|_| is_small && has_credit) else {
            return rarely(Ok(false));
        };
        let Some(mut request) = cx.shared.sends.take() else {
            return rarely(Ok(false));
        };
        let eager = Eager {
            number: self.eager_sent.into(),
            first_receive: self.matched.into(),
            tag: send.tag.into(),
            reserved: [0; 3],
        };
        let op = cx.op(OpKind::Data(send.request), payload.len() as u32);
        let is_sent = cx.send(op, &eager, |it| {
            it.extend(payload.len()).copy_from_slice(payload)
        });
        if !matches!(is_sent, Ok(true)) {
            cx.shared.sends.put(rarely(request));
            return is_sent;
        }
        request.start_in_message(op.len, send.tag, None);
        self.keep(cx, send.request, request);
        self.eager_sent += 1;
        self.await_advert(send.request);
        Ok(true)
    }

    /// Checks that this connection's receiver exported `remote`, just as it stands.
    pub(crate) fn admit(&mut self, remote: &RemoteBuffer) -> Result {
        if !self.secret.is_some_and(|it| remote.is_signed_with(it)) {
            return Err(Error::ForeignRemoteBuffer);
        }
        self.fences_known = self.fences_known.max(remote.fences());
        Ok(())
    }

    /// Starts what `operation` makes as request `id`, or returns false if it must be offered again.
    pub(crate) fn start_one_sided(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        remote: Location,
        is_remote_host: bool,
        operation: Operation<'_, P>,
    ) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            return Err(Error::PeerClosed);
        }
        let Some(mut request) = cx.shared.sends.take() else {
            return Ok(false);
        };
        let Some(operation) = OneSided::new(operation, cx.transport) else {
            cx.shared.sends.put(request);
            return Ok(false);
        };
        request.start_one_sided(&mut cx.scheduler(), operation, remote, is_remote_host);
        self.launch(cx, id, request);
        Ok(true)
    }

    /// Posts a new request's stripes, or queues them. An error is left for the next try, as the owner
    /// must get a request for any stripe that is in flight.
    #[inline(always)]
    fn launch(&mut self, cx: &mut Cx<'_, P>, id: RequestId, request: Entry<SendRequest<P>, ()>) {
        // Behind an unposted request it waits its turn, so that the oldest is never starved.
        let may_post = self.unposted.is_empty() && self.is_routed();
        let request = self.keep(cx, id, request);
        if !(may_post && matches!(request.post_new(&mut cx.scheduler(), id), Ok(true))) {
            self.queue_unposted(cx, id);
        }
    }

    #[inline(always)]
    fn keep(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        mut request: Entry<SendRequest<P>, ()>,
    ) -> &mut SendRequest<P> {
        debug_assert!(self.requests[id.index()].is_none(), "the id is in use");
        request.started = cx.start_send(request.size());
        self.in_flight += 1;
        self.requests[id.index()].insert(request)
    }

    #[cold]
    fn queue_unposted(&mut self, cx: &mut Cx<'_, P>, id: RequestId) {
        if !self.unposted.contains(&id) {
            self.unposted.push_back(id);
        }
        cx.mark_pending();
    }

    /// An advertisement can overtake the `Routing` of a fence, whose old RMA targets are closed.
    fn is_routed(&self) -> bool {
        self.fences_known <= self.fences_routed
    }

    /// A stripe has succeeded.
    #[inline(always)]
    pub(crate) fn on_stripe_done(
        &mut self,
        cx: &mut Cx<'_, P>,
        StripeId { request: id, index }: StripeId,
    ) {
        let request = self.requests[id.index()].as_mut();
        match request.map(|it| it.on_stripe_done(cx, index)) {
            Some(true) => self.finish_if_done(cx, id),
            Some(false) => self.queue_unposted(cx, id),
            None => {}
        }
    }

    #[inline(always)]
    fn finish_if_done(&mut self, cx: &mut Cx<'_, P>, id: RequestId) {
        let Some(mut request) = self.requests[id.index()].take_if(|it| it.is_finished()) else {
            return;
        };
        let size = request.size();
        if let Some(target) = request.release(cx.transport)
            && self.history.record(target, size)
        {
            self.confirm_writes_now(cx);
        }
        cx.end_send(id, request.started, size);
        cx.shared.sends.put(request);
        self.in_flight -= 1;
    }

    /// This cannot wait, as the owner may make no more calls. A refusal or an error is tried again.
    #[cold]
    fn confirm_writes_now(&mut self, cx: &mut Cx<'_, P>) {
        if self.history.confirm(|filled| cx.notify(filled)) != Ok(true) {
            cx.mark_pending();
        }
    }

    fn requests(&self) -> impl Iterator<Item = &Entry<SendRequest<P>, ()>> {
        self.requests.iter().flatten().take(self.in_flight)
    }
}
