//! Probes a peer on all rails at once, and acts on what its [`Health`] makes of that.

use super::failure::failure_on;
use super::repairs::Repair;
use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::{Liveness, MAX_RAILS, RailError, Token};
use crate::rdma::connection::Role;
use crate::rdma::health::{Health, Need, Verdict};
use crate::rdma::lane::Kind;
use crate::rdma::route::Route;
use crate::rdma::wire::{ConnectionId, Probe};
use crate::rdma::{Event, bits};
use crate::sync::FallibleArc;

impl<P: Platform> Driver<P> {
    pub(super) fn consider(&mut self, route: &FallibleArc<Route<P>>, id: ConnectionId, need: Need) {
        // A round that began before the handshake ended could never tell death from a pause.
        if route.beacon(0).is_some() && route.neighbour.with(Health::offer_beacon) {
            let mut patients = self.watch.patients.iter_mut();
            if let Some(patient) = patients.find(|(own, _)| own.leads_to(&route.neighbour)) {
                *patient = (route.clone(), id);
            }
        }
        if route
            .neighbour
            .with(|health| health.wants_round(need, self.io.clock))
        {
            self.begin_round(route, id);
        }
    }

    /// Probes the peer of connection `id`, by `route`.
    pub(super) fn begin_round(&mut self, route: &FallibleArc<Route<P>>, id: ConnectionId) {
        let patients = &mut self.watch.patients;
        if patients.len() < patients.capacity()
            && route
                .neighbour
                .with(|health| health.begin_round(self.io.clock, route.beacon(0).is_some()))
        {
            patients.push((route.clone(), id));
        }
        self.post_probes(route);
    }

    fn post_probes(&mut self, route: &FallibleArc<Route<P>>) {
        let io = &mut self.io;
        let is_own = io.is_loopback(route);
        route.neighbour.with(|health| {
            health.post_probes(|rail, may_write| {
                let mut packet = io.encode(0, &Probe { reserved: 0 }, |_| {});
                let post = io.lanes[rail].probe((route, is_own), &mut packet, may_write);
                io.recycle(packet);
                post
            });
        });
    }

    /// The probe that had `token` has got through.
    #[cold]
    pub(super) fn on_answer(&mut self, rail: usize, token: Token) {
        if let Some(route) = self.io.lanes[rail].route_of(token) {
            let is_own = self.io.is_loopback(route);
            self.watch.self_failing &= !(u8::from(is_own) << rail);
            route
                .neighbour
                .with(|health| health.on_answer(rail, self.io.clock));
        }
    }

    pub(super) fn on_probe_failed(
        &mut self,
        rail: usize,
        route: &Route<P>,
        was_write: bool,
        cause: RailError,
    ) {
        let is_own = self.io.is_loopback(route);
        self.watch.self_failing |= u8::from(is_own) << rail;
        (route.neighbour).with(|health| health.on_probe_failed(rail, was_write, cause));
    }

    /// Moves every round on. One that lasts may sound or sever, which can make system calls, so
    /// unless this `may_block` it is left to a caller that may.
    pub(super) fn examine_patients(&mut self, may_block: bool) {
        let mut next = 0;
        while let Some((route, id)) = self.watch.patients.get(next).cloned() {
            let now = self.io.clock;
            let is_put_off = !may_block && route.neighbour.with(|it| it.has_long_round(now));
            if is_put_off {
                self.want_review();
            }
            if self.closed_by.is_some() {
                return;
            }
            if is_put_off || self.examine(&route, id) {
                next += 1;
            } else {
                self.watch.patients.swap_remove(next);
            }
        }
    }

    /// Moves a round on, and returns whether it goes on.
    fn examine(&mut self, route: &FallibleArc<Route<P>>, id: ConnectionId) -> bool {
        let reached = self.with(id, |connection, _| Ok(connection.link.reached)) == Some(true);
        let (lanes, now) = (&mut self.io.lanes, self.io.clock);
        let busy = (0..MAX_RAILS).fold(0, |set, rail| {
            set | u8::from(now < self.watch.busy_until[rail]) << rail
        });
        // A NIC that does not even answer itself needs no telling from a pause.
        let deaf = self.watch.self_silent | self.watch.self_failing;
        let mut is_in_doubt = false;
        let sound = |rail: usize, was_probed| {
            let sounding = lanes[rail].probe_host(route, was_probed);
            is_in_doubt |= sounding == Liveness::Unknown;
            match sounding {
                Liveness::Unknown if deaf >> rail & 1 == 1 => Liveness::Silent,
                _ => sounding,
            }
        };
        match (route.neighbour).with(|health| health.review(now, (reached, busy), sound)) {
            Verdict::Pending => {
                if is_in_doubt {
                    self.consider(&self.io.loopback.clone(), id, Need::Overdue);
                }
                self.post_probes(route);
                return true;
            }
            Verdict::Dead(rails) => self.condemn(route, id, rails),
            Verdict::Lost(rail, cause) => self.lose(route, rail, cause),
        }
        (0..route.rails()).for_each(|rail| self.io.lanes[rail].stop_host_probe(route));
        false
    }

    fn condemn(&mut self, route: &FallibleArc<Route<P>>, id: ConnectionId, rails: u8) {
        for rail in bits(rails) {
            if route
                .neighbour
                .with(|health| health.blame(rail, self.io.clock))
            {
                self.count_failover(id, rail);
                self.tell_peer_to_shun(route, id, rail);
            }
            self.rescue_all(rail);
        }
        // A peer that is closing loses its rails one by one. Then that is nobody's business.
        if self.with(id, |connection, _| Ok(connection.has_ended())) != Some(false)
            || self.io.is_loopback(route)
        {
            return;
        }
        while let Some((rail, news)) = route.neighbour.with(|health| health.next_news()) {
            let host = route.host;
            let event = news.map_or_else(
                |cause| Event::RailDown { rail, host, cause },
                |()| Event::RailUp { rail, host },
            );
            drop(self.mailbox.jobs.push(Job::Report(event)));
        }
    }

    /// Fails all that depends on the peer that `route` leads to.
    fn lose(
        &mut self,
        route: &FallibleArc<Route<P>>,
        blamed: Option<usize>,
        cause: Option<RailError>,
    ) {
        let lost = &route.neighbour;
        let is_own = self.io.is_loopback(route);
        for index in self.indices() {
            self.at(index, |connection, io| {
                // What a peer sent before it finished is still good.
                if connection.link.route.leads_to(lost) && connection.link.peer_finished.is_none() {
                    connection.lose(io, blamed, cause);
                } else if let (true, Role::Receiver(incoming)) = (is_own, &connection.role)
                    && let Some(rail) = incoming.rail_of_refused_copy(&connection.link, io)
                {
                    connection.fail(io, failure_on(rail, cause));
                }
            });
        }
        for rail in 0..self.io.lanes.len() {
            for token in self.io.lanes[rail].transmit_tokens() {
                let Some((purpose, _)) = self.io.lanes[rail]
                    .awaited(token)
                    .filter(|(_, route)| route.leads_to(lost))
                else {
                    continue;
                };
                if purpose.kind == Kind::Copy && !self.io.bounds.can_fence {
                    return self.close_rails(failure_on(rail, cause));
                } else if purpose.kind == Kind::Copy {
                    self.want(Repair::Cancel, rail);
                    self.io.lanes[rail].make_last_try(token);
                } else {
                    self.abandon(rail, token, cause);
                }
            }
            self.io.lanes[rail].sever_from(lost);
        }
        for _ in 0..self.outbox.len() {
            match self.outbox.pop_front() {
                Some(parcel) if parcel.route.leads_to(lost) => {
                    self.io.recycle(parcel.packet);
                    self.give_up(route.home(), parcel.purpose, cause);
                }
                parcel => self.outbox.extend(parcel),
            }
        }
    }
}
