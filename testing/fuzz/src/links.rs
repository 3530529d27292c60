//! The messages of one-sided links.

use arbitrary::Arbitrary;
use multirail_core::rdma::{self, Error, Segment, Signal, Transfer, TransferId};
use multirail_core::sim::Network;

use crate::forgery::{Forgery, until_empty};
use crate::world::{Engine, GuardedBuffer, World};
use crate::{Outcome, decode};

const DATA_BYTES: u32 = 40_000;

#[derive(Arbitrary, Debug)]
struct Input {
    seed: u8,
    rails: [u8; 2],
    #[arbitrary(with = until_empty)]
    forgeries: Vec<Forgery>,
}

/// Declared in the order in which they are dropped.
struct Party {
    queue: rdma::Queue<Network>,
    in_flight: Vec<TransferId>,
    /// A counter, and then data.
    region: rdma::Region<Network>,
    buffer: GuardedBuffer,
    agent: rdma::Agent<Network>,
}

impl Party {
    fn new(engine: &Engine) -> Self {
        let buffer = GuardedBuffer::new(engine, 8 + DATA_BYTES as usize);
        Self {
            queue: engine.open_queue().unwrap(),
            in_flight: Vec::new(),
            region: buffer.export(),
            buffer,
            agent: engine.open_agent(0).unwrap(),
        }
    }

    /// Keeps a put and a get in flight.
    fn step(&mut self, link: &rdma::Link<Network>, to: &rdma::RemoteRegion) -> Result<(), Error> {
        self.agent.take_notifications(|_, _| {});
        if self.in_flight.is_empty() {
            let segments = [Segment::new(&self.region, 8, to, 8, DATA_BYTES)?];
            let put = Transfer::put(&segments).with_signal(Signal::new(to, 0, 1)?);
            let get = Transfer::get(&segments).with_notification(b"got");
            self.in_flight = vec![
                self.queue.submit(link, 0, put)?,
                self.queue.submit(link, 1, get)?,
            ];
        }
        for id in std::mem::take(&mut self.in_flight) {
            if !self.queue.test(id)? {
                self.in_flight.push(id);
            }
        }
        Ok(())
    }
}

/// Two engines get forged messages about the links between them. No byte may land outside a region, and
/// new links must work.
pub fn links(input: &[u8]) -> Outcome {
    let input: Input = decode(input);
    World::run(input.seed, false, |world| inject_forgeries(world, &input))
}

fn inject_forgeries(world: &World, input: &Input) -> Outcome {
    let engines = (input.rails).map(|rails| world.engine(usize::from(rails % 4) + 1));
    let mut parties = engines.each_ref().map(Party::new);
    let remotes = [1, 0].map(|other| parties[other].region.descriptor());
    let links = [0, 1].map(|own| {
        parties[own]
            .agent
            .link(&parties[1 - own].agent.handle())
            .unwrap()
    });
    let mut step = || {
        world.step();
        let mut ends = parties.iter_mut().zip(&links).zip(&remotes);
        ends.any(|((party, link), to)| party.step(link, to).is_err())
    };
    assert!(!(0..40).any(|_| step()));
    world.slow_messages_down();

    let dropped = || engines.iter().map(Engine::dropped).sum::<usize>();
    let (mut genuine, mut has_failed, dropped_before) = (Vec::new(), false, dropped());
    for forgery in &input.forgeries {
        genuine.extend(world.take_sent());
        // Mostly to where the latest messages went.
        let back = usize::from(forgery.endpoint >> (forgery.endpoint % 8)) % genuine.len();
        let to = genuine[genuine.len() - 1 - back].to;
        world.network.inject(&to, &forgery.forge(&genuine));
        (0..forgery.steps_after % 4).for_each(|_| has_failed |= step());
    }
    (0..20).for_each(|_| has_failed |= step());
    let is_unread = dropped() - dropped_before >= input.forgeries.len();
    drop(links);
    parties.iter_mut().for_each(|it| _ = it.buffer.bytes());

    let [mut from, mut to] = [&world.engine(2), &engines[0]].map(Party::new);
    let link = from.agent.link(&to.agent.handle()).unwrap();
    world.until(|| {
        from.step(&link, &to.region.descriptor()).unwrap();
        (to.buffer.bytes()[0] > 0).then_some(())
    });
    match has_failed {
        true => Outcome::Failed,
        false if is_unread => Outcome::Unread,
        false => Outcome::Worked,
    }
}
