//! Models of a queue's calls racing upkeep, other queues and the withdrawal of a region.
#![cfg(loom)]

use multirail_core::rdma::{
    Agent, Engine, Error, ExportOptions, Link, Queue, Region, Segment, Transfer, TransferId,
};
use multirail_loom_tests::{Bound, Buffer, Model, Outcomes, Rig, explore_engine, spawn};

/// An agent that is linked to itself, with the rig's buffers as regions.
struct Linked {
    queue: Queue<Model>,
    source: Option<Region<Model>>,
    target: Region<Model>,
    link: Link<Model>,
    agent: Agent<Model>,
    engine: Engine<Model>,
}

impl Linked {
    fn new(rig: Rig) -> Self {
        let Rig {
            engine,
            source,
            target,
            ..
        } = rig;
        let [source, target] =
            [source, target].map(|it| it.export(ExportOptions::default()).unwrap());
        let agent = engine.open_agent(0).unwrap();
        let mut linked = Self {
            queue: engine.open_queue().unwrap(),
            link: agent.link(&agent.handle()).unwrap(),
            source: Some(source),
            target,
            agent,
            engine,
        };
        let hello = Transfer::put(&[]).with_notification(b"");
        let id = linked.queue.submit(&linked.link, 0, hello).unwrap();
        linked.finish(id).unwrap();
        assert_eq!(linked.notifications(), 1);
        linked
    }

    fn segment(&self) -> [Segment; 1] {
        let (source, target) = (self.source.as_ref().unwrap(), self.target.descriptor());
        [Segment::new(source, 0, &target, 0, Buffer::LEN as u32).unwrap()]
    }

    fn finish(&mut self, id: TransferId) -> Result<(), Error> {
        Rig::soon(|| {
            Model::upkeep(&self.engine);
            self.queue
                .test(id)
                .map(|is_done| is_done.then_some(()))
                .transpose()
        })
    }

    fn notifications(&self) -> usize {
        let mut count = 0;
        self.agent.take_notifications(|_, _| count += 1);
        count
    }
}

#[test]
fn a_put_that_finds_the_lock_taken_is_done_once_and_its_notification_vouches_for_it() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(3), |rig, [_, target]| {
        let mut linked = Linked::new(rig);
        let mut other = linked.engine.open_queue().unwrap();
        let poller = spawn(move || {
            (0..6).for_each(|_| other.progress());
            other
        });
        let segments = linked.segment();
        let put = Transfer::put(&segments).with_notification(b"");
        let id = linked.queue.submit(&linked.link, 0, put).unwrap();
        let early = linked.notifications();
        if early > 0 {
            assert_eq!(target.read(), Rig::MESSAGE);
            target.free();
        }
        OUTCOMES.note(["later", "applied by the other thread"][early]);
        drop(poller.join());

        assert_eq!(linked.finish(id), Ok(()));
        assert_eq!(early + linked.notifications(), 1);
    });
    OUTCOMES.assert_were(["later", "applied by the other thread"]);
}

#[test]
fn withdrawing_a_source_races_the_submission_of_its_put() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore_engine(Bound::Preemptions(2), |rig, [source, _]| {
        let mut linked = Linked::new(rig);
        let (segments, region) = (linked.segment(), linked.source.take());
        let submitter = spawn(move || {
            let id = linked
                .queue
                .submit(&linked.link, 0, Transfer::put(&segments));
            (linked, id.unwrap())
        });
        drop(region);
        source.free();

        let (mut linked, id) = submitter.join();
        OUTCOMES.note(match linked.finish(id) {
            Ok(()) => "done",
            Err(Error::RegionWithdrawn) => "withdrawn",
            Err(error) => panic!("it failed otherwise: {error}"),
        });
        assert!(!linked.engine.is_closed());
    });
    OUTCOMES.assert_were(["done", "withdrawn"]);
}
