//! What becomes of operations while a path is dead, or their target is stopped (point 14).

use std::collections::HashMap;
use std::time::{Duration, Instant};

use multirail_core::sim::faults::Loss;

use super::Device;
use super::initiator::{State, Transmit};
use crate::cuts::{Direction, Outage};
use crate::gpu;
use crate::hosts::{self, Host};
use crate::paths::PathSnapshot;
use crate::rules::Status;
use crate::wire::Header;

/// How often to poll for a changed control file or a stopped process, since nothing signals either.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);

impl Transmit {
    fn awaits_probe_reply(&self) -> bool {
        self.state == State::AwaitingReply && self.header.is_probe()
    }
}

impl Device {
    /// Rereads the control files. It runs after a packet is posted or arrives and before the cuts
    /// are applied to it, so that a packet posted after a file has changed never sees the old cuts.
    pub(crate) fn refresh_cuts(&mut self) {
        self.paths.refresh();
        self.settle_dead_nics();
    }

    pub(super) fn cross_cuts(&mut self, packet: &Header, direction: Direction) -> Option<Outage> {
        let outage = self.paths.cross(packet, direction);
        self.settle_dead_nics();
        outage
    }

    fn settle_dead_nics(&self) {
        (self.paths.dead_nics()).for_each(|nic| gpu::memory().begin_settling(nic));
    }

    pub(super) fn lose_packet(&mut self, operation: u64, outage: Outage, now: Instant) {
        let state = match outage.is_silent {
            true => State::Hung(outage.loss),
            false => State::Unanswered(now + self.settings.silence),
        };
        self.set_state(operation, state);
    }

    /// Ends what awaits a reply from a process that has gone.
    pub(crate) fn lose_host(&mut self, host: Host, now: Instant) {
        let mut paths = PathSnapshot::new(self.settings);
        for header in self.headers(|it| it.state == State::AwaitingReply) {
            if header.to.host == host {
                self.answer_for_target(&header, Status::PeerGone, &mut paths, now);
            }
        }
    }

    /// Replies on behalf of a target that is stopped or gone, unless the path to it is cut.
    fn answer_for_target(
        &mut self,
        header: &Header,
        status: Status,
        paths: &mut PathSnapshot,
        now: Instant,
    ) {
        if let Some(outage) = paths.outage(header) {
            return self.lose_packet(header.operation, outage, now);
        }
        if status == Status::Success {
            self.note_answer(header);
        }
        self.finish(header.operation, status);
    }

    fn headers(&self, is_wanted: impl Fn(&Transmit) -> bool) -> Vec<Header> {
        let wanted = self.transmits.values().filter(|it| is_wanted(it));
        wanted.map(|it| it.header).collect()
    }

    /// Returns when the next recheck is due, if anything depends on one.
    pub(super) fn schedule_recheck(&mut self, now: Instant) -> Option<Instant> {
        let waits = |it: &Transmit| matches!(it.state, State::Hung(_)) || it.awaits_probe_reply();
        if self.next_recheck.is_none()
            && (!self.stalled_packets.is_empty()
                || self.transmits.values().any(waits)
                || gpu::memory().awaits_flush())
        {
            self.next_recheck = Some(now + RECHECK_INTERVAL);
        }
        self.next_recheck
    }

    pub(super) fn recheck_if_due(&mut self, now: Instant) {
        if self.next_recheck.take_if(|time| *time <= now).is_some() {
            self.refresh_cuts();
            self.wake_mended(now);
            self.answer_for_stopped(now);
        }
    }

    fn wake_mended(&mut self, now: Instant) {
        let mut paths = PathSnapshot::new(self.settings);
        for transmit in self.transmits.values_mut() {
            if let State::Hung(loss) = transmit.state
                && !paths.is_silent(&transmit.header)
            {
                // Only a packet that never arrived can be sent again without acting twice.
                transmit.state = match loss {
                    Loss::Requests => State::Ready(now),
                    Loss::Replies | Loss::Late => State::Unanswered(now),
                };
            }
        }
        let freed = (self.stalled_packets).extract_if(.., |it| !paths.is_silent(&it.header));
        for request in freed.collect::<Vec<_>>() {
            self.delay_landing(request, now);
        }
    }

    /// A real NIC does not stop with its process. Only probes can be answered from here.
    fn answer_for_stopped(&mut self, now: Instant) {
        let (mut paths, mut stopped) = (PathSnapshot::new(self.settings), HashMap::new());
        for header in self.headers(Transmit::awaits_probe_reply) {
            let host = header.to.host;
            if *(stopped.entry(host)).or_insert_with(|| hosts::is_stopped(host)) {
                self.answer_for_target(&header, Status::Success, &mut paths, now);
            }
        }
    }
}
