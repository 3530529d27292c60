//! Every fault at once, among several peers, by seed. `make soak` runs 100,000.
//!
//! The rules are checked as it goes. The network panics at the step at which a NIC touches a buffer
//! that was reported done, signalled or deregistered, reuses a token or overruns a queue. [`Traffic`] checks
//! every byte and size, and [`Exchange`] every signal. When the faults stop, every request must end, and nothing may leak.

use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use multirail_core::rail::Address;
use multirail_core::rdma::{ConnectOptions, Error, Options};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind, Outage};

use crate::exchange::Exchange;
use crate::rig::{Arena, Host, NOTICE, Rig};
use crate::simulation::{assert_nothing_leaks, for_each_seed};
use crate::traffic::{Shape, Traffic};

const HOSTS: usize = 3;
const STREAMS: usize = 3;
const FAULTS: usize = 12;

struct Stream {
    traffic: Traffic,
    hosts: [usize; 2],
}

/// Messages that have been sent, and where to.
type Sent = Arc<Mutex<Vec<(Address, Vec<u8>)>>>;

#[derive(Clone, Copy)]
struct Plan {
    conditions: Conditions,
    /// How many links carry one-sided transfers at any time.
    exchanges: usize,
    /// Spoils a copy of each notice, which is delivered too.
    forge: Option<fn(&mut [u8])>,
}

impl Plan {
    const ALL: Self = Self {
        conditions: Conditions::hostile(),
        exchanges: 2,
        forge: None,
    };
    const SENDS_ONLY: Self = Self {
        exchanges: 0,
        ..Self::ALL
    };
}

struct Mayhem {
    streams: Vec<Stream>,
    /// Each with its initiator's and its target's host.
    exchanges: Vec<(Exchange, [usize; 2])>,
    plan: Plan,
    hosts: Vec<Host>,
    /// Of the first two rails, which every host has, the one that is never cut.
    safe_rail: usize,
    dead: Option<usize>,
    sent: Sent,
    slow_rail: Arc<Mutex<Option<usize>>>,
    random: Rng,
    rig: Rig,
}

impl Mayhem {
    fn new(seed: u64, plan: Plan) -> Self {
        let (mut random, mut conditions) = (Rng::with_seed(seed), plan.conditions);
        conditions.offloaded = random.bool();
        conditions.write_segments = [4, 1, 2, 3][seed as usize % 4];
        // With so few immediates, some buffers are advertised without any.
        if random.u8(..4) == 0 {
            conditions.limits.immediates = 12;
        }
        let mut rig = Rig::new(seed, conditions);
        rig.steps_before_striding = 60;
        let hosts = [4, random.usize(2..=4), 4].map(|rails| {
            let mut options = Options::default();
            (options.stripe_bytes_min, options.cache_registrations) = (32 << 10, false);
            options.eager_bytes_max = [Some(8192), Some(100), None][random.usize(..3)];
            rig.host("peer", rails, options)
        });
        let (sent, slow_rail) = (Sent::default(), Arc::<Mutex<Option<usize>>>::default());
        let (log, slow) = (Arc::clone(&sent), Arc::clone(&slow_rail));
        rig.network.script(move |posting| {
            if posting.kind == Kind::Send && posting.len < 1000 {
                log.lock()
                    .unwrap()
                    .push((posting.to, posting.message.to_vec()));
            }
            match *slow.lock().unwrap() {
                Some(rail) if rail == posting.nic => Fate::Delay(Duration::from_micros(300)),
                _ => Fate::Deliver,
            }
        });
        Self {
            streams: Vec::new(),
            exchanges: Vec::new(),
            plan,
            hosts: hosts.into(),
            safe_rail: random.usize(..2),
            dead: None,
            sent,
            slow_rail,
            random,
            rig,
        }
    }

    fn live_host(&mut self) -> usize {
        let live: Vec<_> = (0..HOSTS).filter(|&host| Some(host) != self.dead).collect();
        live[self.random.usize(..live.len())]
    }

    fn connect(&mut self) -> Stream {
        let hosts = [self.live_host(), self.live_host()];
        let mut options = ConnectOptions::default();
        options.is_tentative = self.random.bool();
        let [from, to] = hosts.map(|host| &self.hosts[host].engine);
        let ends = self.rig.connect_with(from, to, options);
        let (window, bytes_max) = [(16, 500), (4, 10_000), (2, 70_000)][self.random.usize(..3)];
        let shape = Shape {
            receives: 40,
            window,
            bytes_max,
        };
        Stream {
            traffic: Traffic::new(&self.rig, ends, shape, self.random.u64(..)),
            hosts,
        }
    }

    fn link(&mut self) -> (Exchange, [usize; 2]) {
        let hosts = [self.live_host(), self.live_host()];
        let engines = hosts.map(|host| &self.hosts[host].engine);
        (
            Exchange::new(&self.rig, engines, self.random.u64(..)),
            hosts,
        )
    }

    fn step_exchanges(&mut self) {
        let (dead, network) = (self.dead, &self.rig.network);
        self.exchanges.retain_mut(|(exchange, hosts)| match dead {
            Some(dead) if hosts[0] == dead => false,
            Some(dead) if hosts[1] == dead => {
                let error = exchange.step_initiator().err();
                let is_lost = |it| matches!(it, Error::Lost { .. } | Error::Unreachable { .. });
                assert!(error.is_none_or(is_lost), "{error:?}");
                error.is_none() && !exchange.has_all_results()
            }
            _ => {
                let before = network.blocking_calls();
                exchange.step().unwrap();
                assert_eq!(network.blocking_calls(), before, "a data call may block");
                true
            }
        });
        if let Some(forge) = self.plan.forge {
            for (to, mut message) in self.sent.lock().unwrap().drain(..) {
                if message[0] == NOTICE {
                    forge(&mut message);
                    network.inject(&to, &message);
                }
            }
        }
    }

    /// Steps every stream and exchange. Only those with a dead peer may fail, and they must say so.
    fn step(&mut self) {
        self.step_exchanges();
        let (dead, network) = (self.dead, &self.rig.network);
        self.streams.retain_mut(|Stream { traffic, hosts }| {
            let Some(dead) = dead.filter(|dead| hosts.contains(dead)) else {
                let before = network.blocking_calls();
                traffic.step().unwrap();
                assert_eq!(network.blocking_calls(), before, "a data call may block");
                return true;
            };
            let outcome = match *hosts {
                [from, _] if from != dead => traffic.step_sender(),
                [_, to] if to != dead => traffic.step_receiver(),
                _ => Ok(false),
            };
            outcome.unwrap_or_else(|error| {
                assert!(matches!(error, Error::Lost { .. }), "{error}");
                false
            })
        });
    }

    fn run_for_a_while(&mut self) {
        let stride = Duration::from_millis([0, 0, 1, 30][self.random.usize(..4)]);
        for _ in 0..self.random.usize(..40) {
            self.step();
            if stride.is_zero() {
                self.rig.step()
            } else {
                self.rig.stride(stride)
            }
        }
    }

    fn strike(&mut self) {
        let (one, other, rail) = (self.live_host(), self.live_host(), self.random.usize(..4));
        let nics = self.hosts[one]
            .nics
            .get(rail)
            .copied()
            .zip(self.hosts[other].nics.get(rail).copied());
        match (self.random.u8(..21), nics) {
            (0..9, Some((from, to))) if rail != self.safe_rail => {
                let outage = Outage {
                    loss: Loss::ALL[self.random.usize(..3)],
                    fails_after: [None, Some(0), Some(50), Some(700_000)][self.random.usize(..4)]
                        .map(Duration::from_micros),
                };
                self.rig.network.cut(from, to, outage);
                if self.random.bool() {
                    self.rig.network.cut(to, from, outage);
                }
            }
            (9..12, _) => self.mend(rail),
            (12, _) => *self.slow_rail.lock().unwrap() = self.random.bool().then_some(rail),
            (13..15, _) => self.replay(),
            (15 | 19, _) => self.abort_a_stream(),
            (20, _) => self.fail_every_rail_briefly(one, other),
            (16, _) if self.dead.is_none() => {
                let _paused = self.rig.pause(one);
                self.rig
                    .idle(Duration::from_millis(self.random.u64(..3000)));
            }
            (17, _) if self.dead.is_none() && self.random.u8(..3) == 0 => {
                self.kill_host(one);
            }
            (18, _) => self.fail_a_registration(one),
            _ => {}
        }
    }

    /// Kills a host. Its paths may be cut too, so that no peer is told that its endpoints closed.
    fn kill_host(&mut self, dead: usize) {
        let fails_after = [None, Some(Duration::from_secs(1))][self.random.usize(..2)];
        let (outage, with_links) = (
            Outage {
                loss: Loss::Requests,
                fails_after,
            },
            self.random.bool(),
        );
        for (rail, &nic) in self.hosts[dead].nics.iter().enumerate() {
            self.rig.network.kill(nic);
            for &other in self.hosts.iter().filter_map(|host| host.nics.get(rail)) {
                match with_links {
                    true => self.rig.network.cut(other, nic, outage),
                    false => self.rig.network.mend(other, nic),
                }
            }
        }
        // Until a peer has accepted, only the NIC's error tells its death from a pause.
        if self.rig.offloaded && with_links && fails_after.is_none() {
            self.exchanges
                .retain(|(it, hosts)| hosts[1] != dead || it.has_signalled());
        }
        self.rig.engines.borrow_mut().remove(dead);
        self.dead = Some(dead);
    }

    fn fail_a_registration(&mut self, host: usize) {
        let engine = &self.hosts[host].engine;
        let (arena, before) = (Arena::new(engine, 100), self.rig.network.usage());
        self.rig
            .network
            .fail_after(Some(self.random.usize(..engine.rails())));
        assert!(arena.register(engine, 0..100).is_err());
        assert_eq!(self.rig.network.usage(), before);
        arena.register(engine, 0..100).unwrap();
    }

    fn mend(&self, rail: usize) {
        let live = || (0..HOSTS).filter(|&host| Some(host) != self.dead);
        let nics = || live().filter_map(|host| self.hosts[host].nics.get(rail).copied());
        nics().for_each(|from| nics().for_each(|to| self.rig.network.mend(from, to)));
    }

    /// Delivers old messages again, either whole or cut too short to parse.
    fn replay(&mut self) {
        let sent = self.sent.lock().unwrap();
        for _ in 0..sent.len().min(8) {
            let (to, message) = &sent[self.random.usize(..sent.len())];
            let len = if self.random.bool() {
                message.len()
            } else {
                self.random.usize(1..10)
            };
            self.rig.network.inject(to, &message[..len]);
        }
    }

    /// Makes every rail between two hosts fail, and mends the safe rail within the two seconds for
    /// which errors are tolerated.
    fn fail_every_rail_briefly(&mut self, one: usize, other: usize) {
        let rails = self.hosts[one].nics.len().min(self.hosts[other].nics.len());
        for rail in 0..rails {
            let outage = Outage {
                loss: Loss::ALL[self.random.usize(..3)],
                fails_after: Some(Duration::from_millis(self.random.u64(..30))),
            };
            self.rig
                .cut([&self.hosts[one], &self.hosts[other]], rail, outage);
        }
        for steps in [self.random.usize(..60), 30] {
            for _ in 0..steps {
                self.step();
                self.rig.stride(Duration::from_millis(25));
            }
            self.mend(self.safe_rail);
        }
    }

    /// Starts other traffic and aborts it, with its keys still valid so that only replacing an
    /// endpoint helps.
    fn abort_a_stream(&mut self) {
        let mut victim = self.connect().traffic;
        let ends = [
            (&victim.from, victim.sender.engine()),
            (&victim.into, victim.receiver.engine()),
        ];
        let keepers = ends.map(|(arena, engine)| {
            let len = arena.registration().memory().len;
            (
                arena.register(engine, 0..len).unwrap(),
                arena.address(0)..arena.address(len),
            )
        });
        for _ in 0..self.random.usize(..20) {
            victim.step().unwrap();
            self.rig.step();
        }
        let first = self.random.usize(..2);
        for end in [first, 1 - first] {
            [&mut victim.from, &mut victim.into][end].deregister();
            self.rig.network.unguard(keepers[end].1.clone());
            self.rig.network.guard(keepers[end].1.clone());
            self.run_for_a_while();
        }
        drop(keepers);
    }

    /// Ends some of the exchanges that are done, withdraws a region or cancels a transfer of some others, and starts new ones.
    fn renew_exchanges(&mut self) {
        for (mut exchange, hosts) in std::mem::take(&mut self.exchanges) {
            let is_prompt = self.random.bool();
            let wait = |action: &mut dyn FnMut()| match is_prompt {
                true => self.rig.with_upkeep(action),
                false => action(),
            };
            if exchange.is_done() && self.random.bool() {
                let mut exchange = Some(exchange);
                wait(&mut || exchange = None);
                continue;
            } else if self.random.u8(..6) == 0 {
                let end = self.random.usize(..2);
                wait(&mut || exchange.withdraw(end));
            }
            if self.random.u8(..3) == 0 {
                exchange.cancel(&mut self.random);
            }
            self.exchanges.push((exchange, hosts));
        }
        while self.exchanges.len() < self.plan.exchanges {
            let exchange = self.link();
            self.exchanges.push(exchange);
        }
    }

    fn play(&mut self) {
        for _ in 0..FAULTS {
            self.strike();
            self.streams
                .retain(|stream| !stream.traffic.is_done() || self.random.bool());
            while self.streams.len() < STREAMS {
                let stream = self.connect();
                self.streams.push(stream);
            }
            self.renew_exchanges();
            self.run_for_a_while();
        }
        // Rails may stay dead to the end, too.
        if self.random.bool() {
            (0..4).for_each(|rail| self.mend(rail));
        }
        self.finish();
        (0..4).for_each(|rail| self.mend(rail));
        self.rig.idle(Duration::from_millis(50));
        self.streams
            .iter()
            .for_each(|stream| stream.traffic.assert_untouched());
        self.end_a_job_on_a_dying_rail();
    }

    /// Cuts one rail from a new receiver to its sender. The receiver gets every message, and exits.
    fn end_a_job_on_a_dying_rail(&mut self) {
        let (one, rail) = (self.live_host(), self.random.usize(..2));
        let (rig, from) = (&self.rig, &self.hosts[one]);
        let to = rig.host("last", 4, Options::default());
        let (mut sender, mut receiver) = rig.connect(&from.engine, &to.engine);
        let len = [100, 9000, 70_000][self.random.usize(..3)];
        let (source, into) = (
            Arena::patterned(&from.engine, len),
            Arena::new(&to.engine, len),
        );
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.settle();
        let fails_after = self.random.bool().then_some(Duration::from_millis(100));
        let (ours, theirs) = (from.nics[rail], to.nics[rail]);
        for (from, to, loss) in [
            (ours, theirs, Loss::Replies),
            (theirs, ours, Loss::Requests),
        ] {
            rig.network.cut(from, to, Outage { loss, fails_after });
        }
        let send = rig.send(&mut sender, source.all(), 0);
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![len as u32]));
        assert!(into.read(0..len) == source.read(0..len));
        drop(receiver);
        to.engine.close();
        assert_eq!(rig.sent(&mut sender, send), Ok(len));
    }

    fn finish(&mut self) {
        let mark = |it: &Self| {
            let streams = it.streams.iter().map(|stream| stream.traffic.progress());
            let exchanges = it.exchanges.iter().map(|it| it.0.progress());
            (
                it.streams.len() + it.exchanges.len(),
                streams.chain(exchanges).sum::<usize>(),
            )
        };
        let mut idle_steps = 0;
        while !(self.streams.iter().all(|stream| stream.traffic.is_done())
            && self.exchanges.iter().all(|it| it.0.is_done()))
        {
            let before = mark(self);
            self.step();
            idle_steps = if mark(self) == before {
                idle_steps + 1
            } else {
                0
            };
            match idle_steps {
                ..60 => self.rig.step(),
                60..100 => self.rig.stride(Duration::from_millis(1)),
                100..1300 => self.rig.stride(Duration::from_millis(25)),
                _ => panic!("stalled for 30 seconds"),
            }
        }
    }
}

fn play(seed: u64, plan: Plan) {
    // After a panic, dropping it would run a network that has lost an event, and panic again.
    let mut mayhem = ManuallyDrop::new(Mayhem::new(seed, plan));
    mayhem.play();
    let Mayhem {
        streams,
        exchanges,
        hosts,
        rig,
        ..
    } = ManuallyDrop::into_inner(mayhem);
    drop((streams, exchanges, hosts));
    assert_nothing_leaks(rig);
}

#[test]
fn every_message_arrives_once_and_intact_through_any_mix_of_faults() {
    for_each_seed(0..200, |seed| play(seed, Plan::ALL));
}

/// In this seed a probe's write fails, and the probes that follow hang at a dead peer.
#[test]
fn a_death_is_noticed_after_a_probe_has_failed() {
    play(3509, Plan::SENDS_ONLY);
}

/// In this seed the two rails of a connection fail at its receiver's own NICs, and two others work.
#[test]
fn a_copy_does_not_use_up_its_tries_on_a_rail_that_is_out() {
    play(1189, Plan::SENDS_ONLY);
}

/// In this seed every rail to a paused peer reports errors for over a second.
#[test]
fn a_pause_does_not_count_towards_the_time_that_errors_may_last() {
    play(21851, Plan::SENDS_ONLY);
}

/// In this seed the one rail that reaches the peer does not reach its own NIC, where gets are read back.
#[test]
fn a_get_ends_on_a_nic_that_cannot_read_it_back() {
    play(1101, Plan::ALL);
}

/// Whether some seed panics with `message`.
fn finds(plan: Plan, message: &str) -> bool {
    let play = |seed| panic::catch_unwind(AssertUnwindSafe(|| play(seed, plan))).err();
    let mut panics = (0..200).filter_map(play);
    panics.any(|panic| panic.downcast_ref() == Some(&message))
}

#[test]
fn without_the_fence_it_finds_a_late_write() {
    let mut plan = Plan::SENDS_ONLY;
    plan.conditions.fences_work = false;
    assert!(finds(plan, "a NIC touched a guarded buffer"));
}

// After its header a notice has its number, a base, and the set of numbers that it must follow.

#[test]
fn it_finds_a_signal_that_is_early() {
    let forge: Option<fn(&mut [u8])> = Some(|notice| notice[25..41].fill(0));
    assert!(finds(Plan { forge, ..Plan::ALL }, "a signal is early"));
}

#[test]
fn it_finds_a_signal_that_is_applied_twice() {
    let forge: Option<fn(&mut [u8])> = Some(|notice| notice[9] = notice[9].wrapping_add(1));
    assert!(finds(
        Plan { forge, ..Plan::ALL },
        "a signal is applied twice"
    ));
}
