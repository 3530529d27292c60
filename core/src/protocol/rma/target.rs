//! The end of a link that notes which numbers have arrived, and applies each notice once its set has.
//!
//! It has no owner. It opens when its agent is asked, and ends with that agent or with its initiator.

use alloc::vec::Vec;
use core::borrow::BorrowMut;
use core::mem;

use zerocopy::FromBytes;

use super::shared::{Cx, Shared};
use super::window::{WINDOW, first, rebased};
use crate::base::timeouts::LINK_KEEPALIVE;
use crate::base::{Error, MAX_NOTIFICATION_BYTES, Result, heap, rarely};
use crate::conn::Conn;
use crate::conn::fencing::ReceiverFences;
use crate::conn::role::{Context, Role};
use crate::mr::{Packet, contents};
use crate::platform::Platform;
use crate::stats::{StallReason, Wait, Work};
use crate::time::Instant;
use crate::wire::{self, Encoder, Fence, Message, Notice, PutImmediate, Settled, Window};

/// A link without credit acknowledges after this many notices.
const NOTICES_PER_WINDOW: u64 = WINDOW / 4;

/// A notice that cannot be applied yet.
struct Waiting<P: Platform> {
    number: u64,
    /// It is looked at again once this has arrived, or at each poll if it waits for nothing but us.
    awaited: Option<u64>,
    packet: Packet<P>,
}

enum Progress {
    Applied,
    Waits(Option<u64>),
}

pub(crate) struct Target<P: Platform> {
    /// Its agent's token.
    agent: u64,
    /// Whether its initiator has said that an earlier link's writes may yet land.
    needs_fence: bool,
    /// Whether it is counted among the engine's targets.
    is_open: bool,
    /// Whether the initiator has closed, and some of what it sent may still be unread.
    is_draining: bool,
    slot: Option<u16>,
    /// Every number before this one has arrived, or if it is a notice's, has been applied.
    base: u64,
    /// The same of those from `base` on.
    arrived: u128,
    /// The initiator's writes may be numbered below this.
    limit: u64,
    /// The initiator is sent the window when `base` reaches this.
    due_at: u64,
    /// When it last was, by the transport's clock.
    sent_at: Instant,
    /// By number.
    waiting: Vec<Waiting<P>>,
    fences: ReceiverFences,
    /// Of how many withdrawals the initiator has been told, and how many it has answered.
    told: u32,
    released: u32,
}

impl<P: Platform> Target<P> {
    pub(crate) fn new(agent: u64, needs_fence: bool) -> Self {
        Self {
            agent,
            needs_fence,
            is_open: false,
            is_draining: false,
            slot: None,
            base: 0,
            arrived: 0,
            limit: 0,
            due_at: 0,
            sent_at: Instant(0),
            waiting: Vec::new(),
            fences: ReceiverFences::default(),
            told: 0,
            released: 0,
        }
    }

    pub(crate) fn agent(&self) -> u64 {
        self.agent
    }

    /// Whether its initiator knows of a present RMA target, and has not closed in good order.
    fn may_be_written(&self, cx: &Cx<'_, P>) -> bool {
        self.fences.routed_at() >= Some(cx.shared.fenced_at) && cx.conn.remote_receives().is_none()
    }

    /// Whether its initiator may still reach a region of the engine's first so many `withdrawals`.
    pub(crate) fn is_exposed(&self, cx: &Cx<'_, P>, withdrawals: u32) -> bool {
        self.is_open && self.released < withdrawals && self.may_be_written(cx)
    }

    fn has_arrived(&self, number: u64) -> bool {
        let ahead = number.wrapping_sub(self.base);
        number < self.base || (ahead < WINDOW && self.arrived >> ahead & 1 == 1)
    }

    /// Notes the number that is so far `ahead` of `base`.
    #[inline(always)]
    fn note_one_arrived(&mut self, ahead: u64) {
        match ahead == 0 && self.arrived == 0 {
            true => self.base += 1,
            false => self.note_arrived(1 << ahead),
        }
    }

    /// Notes a set of numbers, from `base` on.
    #[inline(never)]
    fn note_arrived(&mut self, numbers: u128) {
        self.arrived |= numbers;
        let complete = self.arrived.trailing_ones().into();
        (self.base, self.arrived) = (self.base + complete, rebased(self.arrived, complete));
    }

    /// A write has landed. Returns `None` if that is a repeat, or of an earlier link.
    #[inline(always)]
    pub(crate) fn on_landed(
        &mut self,
        cx: &mut Cx<'_, P>,
        immediate: PutImmediate,
    ) -> Option<Result> {
        let number = immediate.number_from(self.base);
        (number < self.limit).then(|| {
            self.note_one_arrived(number - self.base);
            self.on_progress(cx)
        })
    }

    /// Takes the notice out of `packet` if it must wait.
    #[inline(never)]
    pub(crate) fn on_notice(
        &mut self,
        cx: &mut Cx<'_, P>,
        packet: &mut Option<Packet<P>>,
    ) -> Result {
        let message = contents::<P>(packet.as_ref().expect("it has just come"));
        let (notice, bytes) = wire::notice_parts(message);
        let (number, base) = (notice.number.get(), notice.base.get());
        if !self.is_open || base > self.base || number.wrapping_sub(base) >= WINDOW {
            return rarely(Err(Error::Protocol(
                "it numbered a signal outside its window",
            )));
        } else if bytes.len() > MAX_NOTIFICATION_BYTES {
            return rarely(Err(Error::Protocol("its notification is too long")));
        }
        let Err(position) = self.waiting.binary_search_by_key(&number, |it| it.number) else {
            return rarely(Ok(()));
        };
        let Progress::Waits(awaited) = self.try_apply(cx, notice, bytes)? else {
            return self.on_progress(cx);
        };
        cx.shared.has_early_notice = true;
        self.waiting.try_reserve(1).map_err(heap::exhausted)?;
        let packet = packet.take().expect("it has just come");
        let waiting = Waiting {
            number,
            awaited,
            packet,
        };
        self.waiting.insert(position, waiting);
        Ok(())
    }

    /// A notice counts as applied if it is a repeat, or its transfer has been given up.
    #[inline(always)]
    fn try_apply(&mut self, cx: &mut Cx<'_, P>, notice: &Notice, bytes: &[u8]) -> Result<Progress> {
        let number = notice.number.get();
        if self.has_arrived(number) {
            return rarely(Ok(Progress::Applied));
        }
        let ahead = number - self.base;
        let after = rebased(notice.after.get(), self.base - notice.base.get());
        let missing = after & first(ahead) & !self.arrived;
        if missing != 0 {
            return Ok(Progress::Waits(Some(
                self.base + u64::from(missing.ilog2()),
            )));
        }
        let (shared, notifies) = (&mut *cx.shared, notice.has_notification != 0);
        if (notifies
            && !shared
                .inboxes
                .reserve(self.agent, bytes.len(), self.is_draining))
            || (notice.has_signal != 0 && !shared.regions.add(&notice.counter)?)
        {
            cx.mark_pending();
            return rarely(Ok(Progress::Waits(None)));
        }
        if notifies {
            // A link's private data is its agent's name.
            (shared.inboxes).push(self.agent, cx.conn.remote_private_data() as u32, bytes);
        }
        cx.transport.stats().counts().signals += 1;
        self.note_one_arrived(ahead);
        Ok(Progress::Applied)
    }

    /// Applies the notices that no longer wait, and sends the window if that is due.
    #[inline(always)]
    fn on_progress(&mut self, cx: &mut Cx<'_, P>) -> Result {
        if !self.waiting.is_empty() {
            self.apply_waiting(&mut cx.reborrow())?;
        }
        if cx.conn.is_remote_closed()
            || (self.base >= self.due_at && !self.send_window(&mut cx.reborrow())?)
        {
            cx.mark_pending();
        }
        Ok(())
    }

    /// A notice waits only for lower numbers, so one pass is enough.
    #[inline(never)]
    fn apply_waiting(&mut self, cx: &mut Cx<'_, P>) -> Result {
        let (mut waiting, mut outcome) = (mem::take(&mut self.waiting), Ok(()));
        let mut position = 0;
        while let Some(it) = waiting.get_mut(position) {
            if it.awaited.is_none_or(|number| self.has_arrived(number)) {
                let (notice, bytes) = wire::notice_parts(contents::<P>(&it.packet));
                match self.try_apply(cx, notice, bytes) {
                    Ok(Progress::Applied) => {
                        cx.transport.recycle(waiting.remove(position).packet);
                        continue;
                    }
                    Ok(Progress::Waits(awaited)) => it.awaited = awaited,
                    Err(error) => {
                        outcome = Err(error);
                        break;
                    }
                }
            }
            position += 1;
        }
        self.waiting = waiting;
        outcome
    }

    fn on_settled(&mut self, cx: &mut Cx<'_, P>, settled: &Settled) -> Result {
        let distance = self.base.checked_sub(settled.base.get());
        let distance = distance.ok_or(Error::Protocol("it settled writes outside its window"))?;
        self.note_arrived(rebased(settled.numbers.get(), distance));
        self.on_progress(cx)
    }

    fn window(&self) -> Window {
        Window {
            base: self.base.into(),
            arrived: self.arrived.into(),
            limit: self.limit.into(),
            slot: self.slot.unwrap_or(0).into(),
        }
    }

    /// Renews the credit, and returns at which base that is next due.
    fn renew(&mut self, cx: &mut Cx<'_, P>) -> u64 {
        let (immediates, unused) = (
            &mut cx.shared.immediates,
            self.limit.saturating_sub(self.base),
        );
        let credit = self.slot.map_or(0, |slot| immediates.renew(slot, unused));
        self.limit = self.base + credit;
        match credit {
            0 => self.base + NOTICES_PER_WINDOW,
            _ => self.base + credit.div_ceil(2),
        }
    }

    /// Returns whether the rail took it.
    #[cold]
    fn send_window(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let due_at = self.renew(cx);
        let is_sent = cx.notify(&self.window())?;
        if is_sent {
            (self.due_at, self.sent_at) = (due_at, cx.transport.clock());
        }
        Ok(is_sent)
    }

    /// Returns false while it must wait for a fence, so that no earlier link's write lands after its signals.
    fn open(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if !cx.shared.inboxes.is_open(self.agent) {
            return Err(Error::Aborted);
        }
        cx.shared.has_stray_writes |= mem::take(&mut self.needs_fence);
        if cx.shared.wants_fence() && cx.transport.limits().can_fence {
            return Ok(false);
        }
        let (slot, base) = cx.shared.immediates.open(cx.conn.id().index()).unzip();
        (self.is_open, self.slot, self.base) = (true, slot, base.unwrap_or(0));
        (self.due_at, self.sent_at) = (self.renew(cx), cx.transport.clock());
        cx.shared.targets += 1;
        Ok(true)
    }

    /// Tells the initiator of fences and withdrawals, and returns whether nothing is left.
    fn send_routing(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let withdrawals = cx.shared.regions.withdrawals();
        if self.fences.is_routed(cx) && self.told == withdrawals {
            return Ok(true);
        }
        if self.fences.routed_at().is_none() {
            self.released = withdrawals;
        }
        let mut routing = cx.routing();
        (routing.window, routing.regions) = (self.window(), cx.shared.regions.describe());
        let (serials, nothing) = (cx.shared.regions.serials(), &mut ());
        let cx = &mut Context::new(cx.conn, cx.transport, nothing);
        let is_sent = self.fences.send_routing(cx, &routing, serials)?;
        if is_sent {
            self.told = withdrawals;
        }
        Ok(is_sent)
    }
}

impl<P: Platform, S: BorrowMut<Shared<P>>> Role<P, S> for Target<P> {
    /// A notice that waits only for this engine's user has no deadline, and needs no probe.
    fn is_idle(&self) -> bool {
        (self.waiting.first()).map_or(!self.is_draining, |it| it.awaited.is_none())
    }

    fn receives_done(&self, _: &Conn<P>) -> u64 {
        self.base
    }

    fn oldest_wait(&self, _: &Context<'_, P, S>) -> Option<Wait> {
        let oldest = self.waiting.first()?;
        let reason = match oldest.awaited {
            Some(_) => StallReason::WriteMissing,
            None => StallReason::NotTakenHere,
        };
        Some(Work::Signal.waits(oldest.number, 0, reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        if !self.is_open && !self.open(&mut cx.part())? {
            return Ok(false);
        }
        self.apply_waiting(&mut cx.part())?;
        if cx.conn.is_remote_closed() {
            let end = cx.conn.remote_receives();
            if end.map_or(self.waiting.is_empty(), |end| self.base >= end) {
                cx.close(self, false);
            }
            return Ok(true);
        }
        let cx = &mut cx.part();
        Ok(self.send_routing(cx)? && (self.base < self.due_at || self.send_window(cx)?))
    }

    fn discard(&mut self, cx: &mut Context<'_, P, S>) {
        let cx: &mut Cx<'_, P> = &mut cx.part();
        for waiting in self.waiting.drain(..) {
            cx.transport.recycle(waiting.packet);
        }
        if mem::take(&mut self.is_open) {
            let may_write = self.may_be_written(cx);
            cx.shared.targets -= 1;
            cx.shared.has_stray_writes |= may_write;
            if let Some(slot) = self.slot {
                (cx.shared.immediates).close(slot, self.base + WINDOW, may_write);
            }
        }
    }

    /// Nothing else would end a link whose initiator has died.
    fn on_scan(&mut self, cx: &mut Context<'_, P, S>) {
        let is_quiet = cx.transport.clock().since(self.sent_at) >= LINK_KEEPALIVE;
        if is_quiet && self.is_open && !cx.conn.is_remote_closed() {
            _ = self.send_window(&mut cx.part());
        }
    }

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        match message {
            Message::Settled(settled) if self.is_open => {
                self.on_settled(&mut cx.part(), settled)?
            }
            Message::Released(it) => {
                self.released = self.released.max(it.withdrawals.get().min(self.told));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Notices that were delivered before the `Close` may still be unread.
    fn on_remote_closed(&mut self, cx: &mut Context<'_, P, S>, trailer: &[u8]) -> Result {
        let settled = Settled::ref_from_bytes(trailer);
        self.is_draining = true;
        if !self.is_open {
            return Ok(());
        }
        self.on_settled(
            &mut cx.part(),
            settled.map_err(|_| Error::Protocol("its Close is cut short"))?,
        )
    }

    fn write_close_trailer(&self, encoder: &mut Encoder<'_>) {
        *encoder.push() = self.window();
    }

    fn on_fence_request(
        &mut self,
        cx: &mut Context<'_, P, S>,
        fence: Fence,
    ) -> Result<Option<bool>> {
        self.fences.on_request(cx, fence, self.base).map(Some)
    }

    fn follows_fences(&self) -> bool {
        true
    }
}
