//! RDMA's sender: starts each send, and sees it through.
//!
//! [`matching`] pairs sends with advertised buffers, [`ring`] holds the advertisements that are written, [`bundle`] packs small ones into a message, and
//! [`recovery`] gets over a fence.

mod advert;
mod bundle;
mod history;
mod matching;
mod recovery;
pub(super) mod request;
mod ring;
mod role;

use alloc::collections::VecDeque;

use arrayvec::ArrayVec;

use self::advert::{AdvertWindow, Advertised};
use self::history::WriteHistory;
use self::request::{SendRequest, Target};
use self::ring::Ring;
use super::shared::{Cx, EAGER_WINDOW};
use crate::base::{Error, MAX_SENDS, RequestId, Result, heap, rarely};
use crate::conn::fencing::SenderFences;
use crate::freelist::Entry;
use crate::mr::{Packet, Slice};
use crate::platform::Platform;
use crate::transport::{OpKind, StripeId};
use crate::wire::{BufferDesc, Eager, RemoteBuffer, SlotId};

/// A send, as its owner offers it.
pub(crate) struct NewSend<'a, P: Platform> {
    pub(crate) request: RequestId,
    pub(crate) data: Slice<'a, P>,
    pub(crate) tag: i32,
}

/// What has come of offering a send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Offer {
    Taken,
    /// It has left without its advertisement, and is not done until that has been read.
    TakenEagerly,
    /// It must be offered again later.
    Refused,
    /// It would go eagerly or be cut short, but an advertisement or a recall may be waiting to be polled.
    NeedsPoll,
}

impl Offer {
    pub(crate) fn of(is_taken: bool) -> Self {
        if is_taken { Self::Taken } else { Self::Refused }
    }
}

impl<P: Platform> NewSend<'_, P> {
    fn overflows(&self, desc: &BufferDesc) -> bool {
        self.data.len() > desc.capacity.get() as usize
    }
}

pub(crate) struct Sender<P: Platform> {
    adverts: AdvertWindow<P>,
    /// Every buffer of the receives before this one has met its send.
    matched: u64,
    /// Receive number `matched`, once its advertisement has come.
    current: Option<Advertised<P>>,
    ring: Ring,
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
    /// How many sends have left in messages that succeeded.
    sent_in_messages: u64,
    /// Eager messages may be sent while their number is below this.
    credit: u64,
    fences: SenderFences,
    /// The key with which the receiver signs its exports, once it has accepted.
    secret: Option<u64>,
    history: WriteHistory,
}

impl<P: Platform> Sender<P> {
    pub(crate) fn new() -> Result<Self> {
        let mut unposted = VecDeque::new();
        unposted.try_reserve(MAX_SENDS).map_err(heap::exhausted)?;
        Ok(Self {
            adverts: AdvertWindow::new()?,
            matched: 0,
            current: None,
            ring: Ring::new(),
            recalled: 0,
            requests: [const { None }; MAX_SENDS],
            in_flight: 0,
            unposted,
            bundle: None,
            eager_holdoff: 0,
            unmatched: ArrayVec::new(),
            eager_sent: 0,
            sent_in_messages: 0,
            credit: 0,
            fences: SenderFences::default(),
            secret: None,
            history: WriteHistory::default(),
        })
    }

    /// Starts `send` if it can. Once the caller `has_polled`, the answer is never [`Offer::NeedsPoll`].
    #[inline(never)]
    pub(crate) fn send(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
        has_polled: bool,
    ) -> Result<Offer> {
        self.read_ring(cx);
        if self.is_recalled() && !self.return_recalled(&mut cx.reborrow(), Some(send))? {
            return Ok(Offer::Refused);
        }
        let found = self
            .current
            .as_ref()
            .map(|it| it.find(send.tag, &self.ring));
        let Some(Some((buffer, desc))) = found else {
            return match send.data.host_bytes() {
                _ if cx.conn.is_remote_closed() => rarely(Err(Error::PeerClosed)),
                Some(payload) if found.is_none() => {
                    self.send_eagerly(&mut cx.reborrow(), send, payload, has_polled)
                }
                _ => Ok(Offer::Refused),
            };
        };
        if send.overflows(desc) && !has_polled {
            return rarely(Ok(Offer::NeedsPoll));
        }
        if send.data.len() < cx.shared.bundle_below
            && desc.in_host_memory != 0
            && let Some(bytes) = send.data.host_bytes()
        {
            let payload = &bytes[..bytes.len().min(desc.capacity.get() as usize)];
            return self
                .add_to_bundle(&mut cx.reborrow(), send, buffer, payload)
                .map(Offer::of);
        }
        if desc.stripes == 0 && desc.capacity != 0 {
            return rarely(Err(Error::Protocol(
                "it advertised a buffer that cannot be written",
            )));
        }
        let Some(mut request) = cx.shared.sends.take() else {
            return rarely(Ok(Offer::Refused));
        };
        let target = Target {
            receive: self.matched,
            buffer,
        };
        request.start_write(cx, send.data, target, desc);
        if desc.slot == SlotId::NONE.0 {
            rarely(&mut self.history).mark_unconfirmed(target);
        }
        self.launch(cx, send.request, request);
        self.use_buffer(cx, buffer);
        Ok(Offer::Taken)
    }

    #[inline(never)]
    fn send_eagerly(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
        payload: &[u8],
        has_polled: bool,
    ) -> Result<Offer> {
        let has_credit = self.eager_sent < self.credit && !self.unmatched.is_full();
        if payload.len() >= cx.transport.limits().eager_below || !has_credit {
            return Ok(Offer::Refused);
        } else if !has_polled && !self.ring.is_offered() {
            return Ok(Offer::NeedsPoll);
        } else if self.eager_holdoff > 0 {
            self.eager_holdoff -= 1;
            return rarely(Ok(Offer::Refused));
        }
        let Some(mut request) = cx.shared.sends.take() else {
            return rarely(Ok(Offer::Refused));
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
            return is_sent.map(Offer::of);
        }
        request.start_in_message(op.len, send.tag, None);
        self.keep(cx, send.request, request);
        self.eager_sent += 1;
        self.unmatched.push(send.request);
        Ok(Offer::TakenEagerly)
    }

    /// Whether this connection's receiver exported `remote`, just as it stands.
    pub(crate) fn was_exported(&self, remote: &RemoteBuffer) -> bool {
        self.secret.is_some_and(|it| remote.is_signed_with(it))
    }

    /// Posts a new request's stripes, or queues them. An error is left for the next try, as the owner
    /// must get a request for any stripe that is in flight.
    #[inline(always)]
    fn launch(&mut self, cx: &mut Cx<'_, P>, id: RequestId, request: Entry<SendRequest<P>, ()>) {
        // Behind an unposted request it waits its turn, so that the oldest is never starved.
        let may_post = self.unposted.is_empty() && self.fences.is_routed();
        let request = self.keep(cx, id, request);
        if !(may_post && matches!(request.post_new(cx, id), Ok(true))) {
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

    /// A stripe has succeeded.
    #[inline(always)]
    pub(crate) fn on_stripe_done(
        &mut self,
        cx: &mut Cx<'_, P>,
        StripeId { request: id, index }: StripeId,
    ) {
        if let Some(request) = &mut self.requests[id.index()] {
            request.on_stripe_done(cx, index);
            self.finish_if_done(cx, id);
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
