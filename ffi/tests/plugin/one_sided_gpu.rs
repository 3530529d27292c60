//! One-sided operations on GPU memory, which the simulator hides from the GPU until it is flushed.

use multirail::Runtime;
use multirail::config::Config;
use multirail::raw::{Engine, Memory, MemoryKind, Registration};

use crate::buffers;
use crate::cuda::{Allocation, Gpu};
use crate::job::Job;
use crate::setup::Setup;
use crate::traffic::{MIB, assert_filled, fill, poll};

fn register(engine: &Engine, allocation: &Allocation) -> Registration {
    let memory = Memory::new(allocation.start(), MIB, MemoryKind::Cuda(0));
    // SAFETY: the caller keeps the allocation, and touches it only while nothing is in flight.
    unsafe { engine.register(memory) }.unwrap()
}

#[test]
fn the_gpu_sees_a_write_or_a_read_as_soon_as_it_is_done() {
    for setup in [Setup::P5, Setup::P5_EFA] {
        let job = Job::of(1).on(setup.with(buffers::Memory::GpuPointer));
        job.run(|_| {
            let [ours, theirs] = [(); 2].map(|()| Gpu::enter().allocate(MIB));
            let runtime = Runtime::new(Config::default()).unwrap();
            let contexts = [(); 2].map(|()| runtime.context());
            let [here, there] = contexts.each_ref().map(|it| it.engine(0).unwrap());
            let (local, shared) = (register(&here, &ours), register(&there, &theirs));
            let mut listener = there.listen().unwrap();
            let mut connecting = here.connect(&listener.handle()).unwrap();
            let mut receiver = poll(|| Ok(listener.accept().unwrap()))?;
            let mut sender = poll(|| Ok(connecting.poll().unwrap()))?;
            let exported = shared.slice(theirs.start(), MIB).unwrap();
            let remote = receiver.export(exported).unwrap();

            for (seed, len) in [1, 4096, MIB].into_iter().cycle().take(12).enumerate() {
                let is_read = seed % 2 == 0;
                let (from, into) = if is_read {
                    (&theirs, &ours)
                } else {
                    (&ours, &theirs)
                };
                let mut bytes = vec![0; len];
                fill(&mut bytes, seed);
                Gpu::enter().write(from.start(), &bytes);
                let slice = local.slice(ours.start(), len).unwrap();
                let request = poll(|| match is_read {
                    true => Ok(sender.read(slice, &remote, 0).unwrap()),
                    false => Ok(sender.write(slice, &remote, 0).unwrap()),
                })?;
                poll(|| Ok(sender.test(request).unwrap()))?;
                assert_filled(&Gpu::enter().read(into.start(), len), seed);
            }
            Ok(())
        });
    }
}
