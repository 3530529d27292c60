//! What becomes of operations while a path is dead, or their target is stopped (point 14).

use std::collections::HashMap;
use std::time::{Duration, Instant};

use multirail_core::sim::faults::Loss;

use super::Device;
use super::initiator::{State, Transmit};
use crate::cuts::{Fate, Way};
use crate::gpu;
use crate::hosts::{self, Host};
use crate::paths::Survey;
use crate::rules::Status;
use crate::wire::Header;

/// Nothing tells us that a control file has changed, or that a process has stopped.
const SURVEY_INTERVAL: Duration = Duration::from_millis(2);

impl Transmit {
    fn awaits_probe_reply(&self) -> bool {
        self.state == State::AwaitingReply && self.header.is_probe()
    }
}

impl Device {
    /// Comes between a packet's arrival or posting and its crossing, so that none which is posted
    /// after a control file has changed meets the old cuts.
    pub(crate) fn refresh_cuts(&mut self) {
        self.paths.refresh();
        self.settle_dead_nics();
    }

    pub(super) fn cross_cuts(&mut self, packet: &Header, way: Way) -> Option<Fate> {
        let fate = self.paths.cross(packet, way);
        self.settle_dead_nics();
        fate
    }

    fn settle_dead_nics(&self) {
        (self.paths.dead_nics()).for_each(|nic| gpu::memory().begin_settling(nic));
    }

    pub(super) fn lose_packet(&mut self, operation: u64, fate: Fate, now: Instant) {
        let state = match fate.is_silent {
            true => State::Hung(fate.loss),
            false => State::Unanswered(now + self.settings.silence),
        };
        self.set_state(operation, state);
    }

    /// Ends what awaits a reply from a process that has gone.
    pub(crate) fn lose_host(&mut self, host: Host, now: Instant) {
        let mut survey = Survey::new(self.settings);
        for header in self.headers(|it| it.state == State::AwaitingReply) {
            if header.to.host == host {
                self.answer_for_target(&header, Status::PeerGone, &mut survey, now);
            }
        }
    }

    /// Gives the answer that a process cannot, unless the path would not have carried it.
    fn answer_for_target(
        &mut self,
        header: &Header,
        status: Status,
        survey: &mut Survey,
        now: Instant,
    ) {
        if let Some(fate) = survey.fate(header) {
            return self.lose_packet(header.operation, fate, now);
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

    /// Returns when the next survey is due, if anything depends on one.
    pub(super) fn plan_survey(&mut self, now: Instant) -> Option<Instant> {
        let waits = |it: &Transmit| matches!(it.state, State::Hung(_)) || it.awaits_probe_reply();
        if self.next_survey.is_none()
            && (!self.stranded.is_empty()
                || self.transmits.values().any(waits)
                || gpu::memory().awaits_flush())
        {
            self.next_survey = Some(now + SURVEY_INTERVAL);
        }
        self.next_survey
    }

    pub(super) fn survey_if_due(&mut self, now: Instant) {
        if self.next_survey.take_if(|time| *time <= now).is_some() {
            self.refresh_cuts();
            self.wake_mended(now);
            self.answer_for_stopped(now);
        }
    }

    fn wake_mended(&mut self, now: Instant) {
        let mut survey = Survey::new(self.settings);
        for transmit in self.transmits.values_mut() {
            if let State::Hung(loss) = transmit.state
                && !survey.is_silent(&transmit.header)
            {
                // Only a packet that never arrived can be sent again without acting twice.
                transmit.state = match loss {
                    Loss::Requests => State::Ready(now),
                    Loss::Replies | Loss::Late => State::Unanswered(now),
                };
            }
        }
        let freed = (self.stranded).extract_if(.., |it| !survey.is_silent(&it.header));
        for request in freed.collect::<Vec<_>>() {
            self.delay_landing(request, now);
        }
    }

    /// A real NIC does not stop with its process. Only probes can be answered from here.
    fn answer_for_stopped(&mut self, now: Instant) {
        let (mut survey, mut stopped) = (Survey::new(self.settings), HashMap::new());
        for header in self.headers(Transmit::awaits_probe_reply) {
            let host = header.to.host;
            if *(stopped.entry(host)).or_insert_with(|| hosts::is_stopped(host)) {
                self.answer_for_target(&header, Status::Success, &mut survey, now);
            }
        }
    }
}
