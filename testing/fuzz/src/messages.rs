//! Wire messages.

use std::collections::BTreeSet;
use std::ops::Range;

use arbitrary::Arbitrary;
use multirail_core::rail::Address;

use crate::flow::Flow;
use crate::forgery::{Forgery, until_empty};
use crate::world::{Engine, ID, Message, World, tentative};
use crate::{Outcome, decode};

/// How many connections in each direction get forgeries. Many forgeries fail theirs, so one is too
/// few.
const VICTIMS: usize = 3;

#[derive(Arbitrary, Debug)]
struct Input {
    seed: u8,
    tagged: bool,
    rails: [u8; 2],
    /// Opening engines costs as much as a hundred forgeries, so every byte goes to making more.
    #[arbitrary(with = until_empty)]
    forgeries: Vec<Forgery>,
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap())
}

/// The connection ids and buffer addresses that the faulty peer was never told. The protocol trusts
/// whoever knows one, so forgeries that hold one are dropped: a fuzzer would learn them by tracing
/// comparisons.
struct Secrets {
    ids: BTreeSet<u64>,
    memory: Vec<Range<u64>>,
}

impl Secrets {
    fn are_in(&self, message: &[u8]) -> bool {
        message.windows(ID.len()).map(word).any(|word| {
            self.ids.contains(&word) || self.memory.iter().any(|range| range.contains(&word))
        })
    }
}

/// Connections take turns at which rail carries their messages.
fn endpoints_of(world: &World, engine: &Engine) -> Vec<Address> {
    for _ in 0..engine.rails() {
        Flow::new(world, engine, engine).assert_works(world);
    }
    let mut endpoints = Vec::from_iter(world.take_sent().iter().map(|message| message.to));
    endpoints.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
    endpoints.dedup();
    endpoints
}

/// One engine gets forged messages about its connections with a faulty peer: open, half made and
/// closed. Its connections with an honest peer must go on, and no byte may land outside a buffer.
pub fn messages(input: &[u8]) -> Outcome {
    let input: Input = decode(input);
    World::run(input.seed, input.tagged, |world| {
        inject_forgeries(world, &input)
    })
}

fn inject_forgeries(world: &World, input: &Input) -> Outcome {
    let [target, faulty] = input
        .rails
        .map(|rails| world.engine(usize::from(rails % 4) + 1));
    let (endpoints, honest) = (endpoints_of(world, &target), world.engine(2));
    let both_ways = |peer| [(&target, peer), (peer, &target)].map(|(a, b)| Flow::new(world, a, b));

    let mut bystanders = both_ways(&honest);
    bystanders
        .iter_mut()
        .for_each(|flow| flow.assert_works(world));
    let ids = world.take_sent().into_iter().map(|it| word(&it.bytes[ID]));
    let ids = ids.filter(|&id| id != 0).collect();

    let mut victims = Vec::from_iter((0..VICTIMS).flat_map(|_| both_ways(&faulty)));
    Flow::new(world, &faulty, &target).assert_works(world);
    let (mut listener, faulty_listener) = (target.listen().unwrap(), faulty.listen().unwrap());
    let _unaccepted = faulty
        .connect_with(&listener.handle(), tentative())
        .unwrap();
    let mut connecting = target
        .connect_with(&faulty_listener.handle(), tentative())
        .ok();
    victims.iter_mut().for_each(|flow| flow.assert_works(world));

    for outgoing in victims.iter_mut().step_by(2) {
        outgoing.into.checks_margins = false;
    }
    world.slow_messages_down();

    // Of an outgoing flow the target holds the source, and of an incoming one the destination.
    let own = (victims.iter().enumerate()).map(|(index, flow)| flow.addresses()[index % 2].clone());
    let memory = bystanders
        .iter()
        .flat_map(Flow::addresses)
        .chain(own)
        .collect();
    let secrets = Secrets { ids, memory };

    let (mut genuine, mut made) = (Vec::new(), (Vec::new(), None));
    let (mut injected, mut has_failed, dropped_before) = (0, false, target.dropped());
    for forgery in &input.forgeries {
        let is_material =
            |it: &Message| endpoints.contains(&it.to) && !secrets.are_in(&it.bytes[ID]);
        genuine.extend(world.take_sent().into_iter().filter(is_material));
        let forged = forgery.forge(&genuine);
        if !secrets.are_in(&forged) {
            let to = &endpoints[usize::from(forgery.endpoint) % endpoints.len()];
            world.network.inject(to, &forged);
            injected += 1;
        }
        for _ in 0..forgery.steps_after % 4 {
            world.step();
            for flow in &mut bystanders {
                flow.step().expect("a bystander failed");
            }
            victims
                .iter_mut()
                .for_each(|flow| has_failed |= flow.step().is_err());
            made.0.extend(listener.accept().ok().flatten());
            if let Some(ended) = connecting.as_mut().and_then(|it| it.poll().transpose()) {
                (connecting, made.1) = (None, ended.ok());
            }
        }
    }

    bystanders
        .iter_mut()
        .for_each(|flow| flow.assert_works(world));
    victims
        .iter_mut()
        .for_each(|flow| has_failed |= flow.step().is_err());
    Flow::new(world, &honest, &target).assert_works(world);
    match has_failed {
        true => Outcome::Failed,
        false if target.dropped() - dropped_before >= injected => Outcome::Unread,
        false => Outcome::Worked,
    }
}
