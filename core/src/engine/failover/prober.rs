//! Runs the rounds of probes from which a peer's [`Health`] reaches its verdict.

use alloc::vec::Vec;

use crate::base::timeouts::{CONGESTED_FOR, TICKS_OVERDUE};
use crate::base::{ConnectionId, MAX_CONNECTIONS, RailSet};
use crate::path::{Health, ProbeReason, Route, SharedRoute, Verdict};
use crate::platform::Platform;
use crate::rail::{Liveness, MAX_RAILS, RailError, Token};
use crate::time::Instant;
use crate::transport::{OpQueue, Transport};

pub(crate) struct Prober<P: Platform> {
    /// For each round under way, the route that it probes and that route's connection. It has capacity
    /// for all from the start.
    rounds: Vec<(SharedRoute<P>, ConnectionId)>,
    congested_until: [Instant; MAX_RAILS],
    /// The rails with a probe to themselves in flight.
    loopback_silent: RailSet,
    /// The rails whose last probe to themselves failed.
    loopback_failing: RailSet,
}

impl<P: Platform> Prober<P> {
    pub(super) fn new() -> Self {
        Self {
            rounds: Vec::with_capacity(MAX_CONNECTIONS as usize + 1),
            congested_until: Default::default(),
            loopback_silent: RailSet::NONE,
            loopback_failing: RailSet::NONE,
        }
    }

    pub(super) fn rounds(&self) -> usize {
        self.rounds.len()
    }

    pub(super) fn round(&self, position: usize) -> Option<(SharedRoute<P>, ConnectionId)> {
        self.rounds.get(position).cloned()
    }

    /// How many rounds may be under way before those that are not urgent wait.
    pub(super) fn rounds_max(&self, transport: &Transport<P>) -> usize {
        let spare = transport.queues().iter().map(OpQueue::spare_probes);
        // At least one more, as a rail may have a single probe token.
        self.rounds() + spare.fold(1, usize::max)
    }

    /// Begins a round for the peer of connection `id`, if its health wants one for `reason`.
    pub(super) fn consider(
        &mut self,
        transport: &mut Transport<P>,
        route: &SharedRoute<P>,
        id: ConnectionId,
        reason: ProbeReason,
    ) {
        // A round that began during the handshake has no probe target, without which it cannot tell
        // a dead peer from a paused one.
        if route.probe_target(0).is_some()
            && route.health(Health::offer_probe_target)
            && let Some(round) = self.rounds.iter_mut().find(|it| it.0.has_same_peer(route))
        {
            *round = (route.clone(), id);
        }
        if route.health(|it| it.wants_round(reason, transport.clock())) {
            self.begin_round(transport, route, id);
        }
    }

    /// As [`consider`](Self::consider), for our own NICs.
    pub(super) fn consider_loopback(
        &mut self,
        transport: &mut Transport<P>,
        id: ConnectionId,
        reason: ProbeReason,
    ) {
        self.consider(transport, &transport.loopback().clone(), id, reason);
    }

    pub(super) fn begin_round(
        &mut self,
        transport: &mut Transport<P>,
        route: &SharedRoute<P>,
        id: ConnectionId,
    ) {
        let has_target = route.probe_target(0).is_some();
        if self.rounds.len() < self.rounds.capacity()
            && route.health(|it| it.begin_round(transport.clock(), has_target))
        {
            self.rounds.push((route.clone(), id));
        }
        post_probes(transport, route);
    }

    /// The probe that had `token` has got through.
    #[cold]
    pub(crate) fn on_answered(&mut self, transport: &Transport<P>, rail: usize, token: Token) {
        if let Some(route) = transport.queues()[rail].route_of(token) {
            if transport.is_loopback(route) {
                self.loopback_failing.remove(rail);
            }
            route.health(|it| it.on_probe_answered(rail, transport.clock()));
        }
    }

    pub(super) fn on_failed(
        &mut self,
        transport: &Transport<P>,
        rail: usize,
        route: &Route<P>,
        was_write: bool,
        cause: RailError,
    ) {
        if transport.is_loopback(route) {
            self.loopback_failing.insert(rail);
        }
        route.health(|it| it.on_probe_failed(rail, was_write, cause));
    }

    /// Ages the probes in flight, and notes which rails are congested.
    pub(super) fn tick(&mut self, transport: &mut Transport<P>) {
        for rail in transport.rails().iter() {
            transport.queue(rail).age_probes();
            if transport.queue(rail).take_longest_wait() >= TICKS_OVERDUE {
                self.congested_until[rail] = transport.clock().plus(CONGESTED_FOR);
            }
        }
        let is_probing_itself =
            |rail: usize| transport.queues()[rail].is_probing(transport.loopback());
        self.loopback_silent = transport.rails().filter(is_probing_itself);
    }

    /// Moves the round at `position` on. A round that reaches a verdict is removed, as by `swap_remove`.
    pub(super) fn review(
        &mut self,
        transport: &mut Transport<P>,
        position: usize,
        was_reached: bool,
    ) -> Verdict {
        let ((route, id), now) = (self.rounds[position].clone(), transport.clock());
        let is_congested = |rail| now < self.congested_until[rail];
        let congested = transport.rails().filter(is_congested);
        let (broken, mut is_in_doubt) = (self.loopback_silent | self.loopback_failing, false);
        let probe_host = |rail, was_probed| {
            let liveness = transport.queue(rail).probe_host(&route, was_probed);
            is_in_doubt |= liveness == Liveness::Unknown;
            match liveness {
                // If our NIC does not even answer itself, the peer's silence is no pause.
                Liveness::Unknown if broken.contains(rail) => Liveness::Silent,
                _ => liveness,
            }
        };
        let verdict = route.health(|it| it.review(now, was_reached, congested, probe_host));
        if verdict == Verdict::Pending {
            if is_in_doubt {
                self.consider_loopback(transport, id, ProbeReason::Overdue);
            }
            post_probes(transport, &route);
        } else {
            (0..route.rails()).for_each(|rail| transport.queue(rail).stop_host_probe(&route));
            self.rounds.swap_remove(position);
        }
        verdict
    }
}

fn post_probes<P: Platform>(transport: &mut Transport<P>, route: &SharedRoute<P>) {
    let probe = |rail, may_write| transport.probe(rail, route, may_write);
    route.health(|health| health.post_probes(probe));
}
