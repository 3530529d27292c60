//! The transfer API on GPU memory, which the simulator hides from the GPU until it is flushed.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, process, thread};

use multirail::config::Config;
use multirail::transfer::{Agent, Batch, Peer, Region, RemoteRegion};
use multirail::{Error, Runtime};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::buffers::Memory;
use crate::cuda::{Allocation, Gpu, Segments};
use crate::job::{Job, Started, finish_all};
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::{await_stop, signal, stop_here};
use crate::traffic::{KIB, MIB, assert_filled, fill};

const P5: Setup = Setup::P5.with(Memory::GpuPointer);
const PAGE: usize = 16 * KIB;

fn agent(name: &str) -> Agent {
    let runtime = Runtime::new(Config::from_env().unwrap()).unwrap();
    runtime.agent(0, name).unwrap()
}

fn register(agent: &Agent, start: usize, len: usize) -> Result<Region, Error> {
    // SAFETY: each test frees its memory after the region, and reaches it only through the driver.
    unsafe { agent.register_raw(start, len, PAGE, ()) }
}

#[track_caller]
fn assert_says(outcome: Result<impl Debug, Error>, words: &str) {
    let text = outcome.unwrap_err().to_string();
    assert!(text.contains(words), "{text}");
}

/// A region of GPU memory.
struct Tensor {
    region: Region,
    start: usize,
}

impl Tensor {
    fn new(agent: &Agent, len: usize) -> Self {
        Self::within(agent, Gpu::enter().allocate(len), 0, len)
    }

    fn within(agent: &Agent, allocation: Allocation, offset: usize, len: usize) -> Self {
        let start = allocation.start() + offset;
        // SAFETY: the region owns the allocation.
        let region = unsafe { agent.register_raw(start, len, PAGE, allocation) }.unwrap();
        assert_eq!((region.gpu(), region.len()), (Some(0), len));
        Self { region, start }
    }

    fn fill(&self, seed: usize) {
        let mut bytes = vec![0; self.region.len()];
        fill(&mut bytes, seed);
        Gpu::enter().write(self.start, &bytes);
    }

    fn bytes(&self) -> Vec<u8> {
        Gpu::enter().read(self.start, self.region.len())
    }

    /// All of it, as pages that do not follow each other.
    fn batch(&self, remote: &RemoteRegion) -> Batch {
        let (mut batch, len) = (Batch::new(), self.region.len());
        for at in (0..len).step_by(PAGE).rev() {
            (batch.range(&self.region, at, remote, at, PAGE.min(len - at))).unwrap();
        }
        batch
    }
}

/// Writes `ours` to `theirs` with a notification, and with a signal, and then reads it.
fn exchange((here, ours): (&Agent, &Tensor), (there, theirs): (&Agent, &Tensor)) {
    let peer = here.add_peer(&there.address()).unwrap();
    let batch = ours.batch(&peer.region(&theirs.region.descriptor()).unwrap());

    ours.fill(1);
    let writing = peer.write(batch.clone().notify(b"").unwrap());
    there.notification().wait().unwrap();
    assert_filled(&theirs.bytes(), 1);
    writing.wait().unwrap();

    ours.fill(2);
    let counters = there.allocate(8, 8).unwrap();
    let counter = peer.region(&counters.descriptor()).unwrap();
    let writing = peer.write(batch.clone().signal(&counter, 0, 1).unwrap());
    counters.counter_reaches(0, 1).wait().unwrap();
    assert_filled(&theirs.bytes(), 2);
    writing.wait().unwrap();

    theirs.fill(3);
    peer.read(&batch).wait().unwrap();
    assert_filled(&ours.bytes(), 3);
}

/// Runs `scenario` with two agents, once for each way in which GPU memory registers.
fn each_way(setup: Setup, scenario: impl Fn(&Agent, &Agent)) -> [Started; 2] {
    ["dmabuf", "peermem"].map(|access| {
        let job = Job::of(1).on(setup).strict().set("EFA_SIM_GPU", access);
        job.start(|_| {
            scenario(&agent("here"), &agent("there"));
            Ok(())
        })
    })
}

#[test]
fn the_gpu_sees_pages_at_their_notification_their_signal_and_the_end_of_their_read() {
    let jobs = [Setup::P5, Setup::P5_EFA, Setup::P4D].map(|setup| {
        each_way(setup.with(Memory::GpuPointer), |here, there| {
            let [ours, theirs] = [here, there].map(|it| Tensor::new(it, MIB));
            exchange((here, &ours), (there, &theirs));
        })
    });
    finish_all(jobs.into_iter().flatten());
}

#[test]
fn it_sees_them_too_where_nccl_would_flush_through_cuda() {
    let job = Job::of(1).on(P5).set("OFI_NCCL_CUDA_FLUSH_ENABLE", 1);
    job.run(|_| {
        let (here, there) = (agent("here"), agent("there"));
        let [ours, theirs] = [&here, &there].map(|it| Tensor::new(it, MIB));
        exchange((&here, &ours), (&there, &theirs));
        Ok(())
    });
}

/// Shows that the tests above would notice a missing flush.
#[test]
fn without_a_flush_the_gpu_does_not_see_them() {
    let job = Job::of(1).on(P5).set("OFI_NCCL_GDR_FLUSH_DISABLE", 1);
    job.run(|_| {
        let (here, there) = (agent("here"), agent("there"));
        let [ours, theirs] = [&here, &there].map(|it| Tensor::new(it, MIB));
        let peer = here.add_peer(&there.address()).unwrap();
        let mut batch = ours.batch(&peer.region(&theirs.region.descriptor()).unwrap());
        ours.fill(1);
        peer.write(batch.notify(b"").unwrap()).wait().unwrap();
        there.notification().wait().unwrap();
        assert!(theirs.bytes() != ours.bytes());
        Ok(())
    });
}

#[test]
fn a_tensor_may_start_and_end_anywhere_and_its_neighbours_are_left_alone() {
    finish_all(each_way(P5, |here, there| {
        for (offset, len, after) in [(0, 1, 0), (3, 100, 9), (4099, 70_001, 0), (1, MIB, 5000)] {
            let [ours, theirs] = [(here, offset / 2), (there, offset)].map(|(agent, offset)| {
                let allocation = Gpu::enter().allocate(offset + len + after);
                Tensor::within(agent, allocation, offset, len)
            });
            exchange((here, &ours), (there, &theirs));
            let all = Gpu::enter().read(theirs.start - offset, offset + len + after);
            let mut neighbours = all[..offset].iter().chain(&all[offset + len..]);
            assert!(neighbours.all(|&it| it == 0));
        }
    }));
}

#[test]
fn a_tensor_may_span_mappings() {
    finish_all(each_way(P5, |here, there| {
        let segments = Segments::new(Gpu::enter(), 2);
        let start = segments.addresses().start + Segments::EACH_BYTES - 1000;
        let region = register(there, start, PAGE).unwrap();
        let (ours, theirs) = (Tensor::new(here, PAGE), Tensor { region, start });
        exchange((here, &ours), (there, &theirs));
    }));
}

#[test]
fn memory_at_the_address_of_a_freed_tensor_is_registered_anew() {
    finish_all(each_way(P5, |here, there| {
        let ours = Tensor::new(here, MIB);
        let [first, second] = [(); 2].map(|()| {
            let theirs = Tensor::new(there, MIB);
            exchange((here, &ours), (there, &theirs));
            theirs.start
        });
        assert_eq!(first, second);
    }));
}

#[test]
fn a_thread_with_no_cuda_context_registers_and_no_dmabuf_stays_open() {
    finish_all(each_way(P5, |here, there| {
        let (ours, allocation) = (Tensor::new(here, MIB), Gpu::enter().allocate(MIB));
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let registering = || Tensor::within(there, allocation, 0, MIB);
        let theirs = thread::scope(|it| it.spawn(registering).join().unwrap());
        assert_eq!(descriptors(), before);
        exchange((here, &ours), (there, &theirs));
    }));
}

#[test]
fn wrong_uses_of_gpu_memory_are_named() {
    finish_all(each_way(P5, |here, there| {
        // Allocations of whole pages lie side by side.
        for len in [512, MIB] {
            let [first, _next] = [(); 2].map(|()| Gpu::enter().allocate(len));
            for (offset, len) in [(0, len + 1), (len - 1, 2), (0, 1 << 40)] {
                let outcome = register(here, first.start() + offset, len);
                assert_says(outcome, "past the end of their GPU allocation");
            }
        }
        let freed = Gpu::enter().allocate(MIB).start();
        assert_says(register(here, freed, MIB), "neither writable host memory");

        let tensor = Tensor::new(there, MIB);
        assert_says(tensor.region.load(0, &mut [0]), "in GPU memory");
        assert_says(tensor.region.counter(0), "in GPU memory");
        let peer = here.add_peer(&there.address()).unwrap();
        let remote = peer.region(&tensor.region.descriptor()).unwrap();
        assert_says(Batch::new().signal(&remote, 0, 1), "no counter there");
    }));
}

#[test]
fn the_device_near_a_gpu_is_found_by_its_ordinal_or_its_memory() {
    let job = Job::of(1).on(P5);
    job.run(|_| {
        let runtime = Runtime::new(Config::from_env().unwrap()).unwrap();
        let (device, tensor) = (
            runtime.device_near_gpu(0).unwrap(),
            Gpu::enter().allocate(MIB),
        );
        let beside = runtime.device(device).unwrap().nearest_gpu.unwrap();
        assert_eq!(beside.to_string(), "0000:53:00.0");
        assert_eq!(runtime.device_near_memory(tensor.start()).unwrap(), device);
        assert_says(runtime.device_near_gpu(8), "no GPU 8");
        Ok(())
    });
}

#[test]
fn without_gpudirect_gpu_memory_is_refused_and_host_memory_works() {
    let cases = [
        ("none", "no GPUDirect RDMA"),
        ("copies", "no GPUDirect RDMA"),
        ("dmabuf", "OFI_NCCL_DISABLE_DMABUF"),
    ];
    finish_all(cases.map(|(access, words)| {
        let job = Job::of(1).on(P5).set("OFI_NCCL_DISABLE_DMABUF", 1);
        job.set("EFA_SIM_GPU", access).start(|_| {
            let (agent, allocation) = (agent("here"), Gpu::enter().allocate(MIB));
            assert_says(register(&agent, allocation.start(), MIB), words);
            assert_eq!(agent.allocate(MIB, PAGE).unwrap().gpu(), None);
            Ok(())
        })
    }));
}

#[test]
fn a_dmabuf_that_cannot_be_made_gives_cudas_error() {
    let job = Job::of(1).on(P5).set("EFA_SIM_GPU", "dmabuf");
    job.run(|_| {
        let (agent, allocation) = (agent("here"), Gpu::enter().allocate(MIB));
        let limit = getrlimit(Resource::Nofile);
        let current = Some(0);
        setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
        let outcome = register(&agent, allocation.start(), MIB);
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_says(outcome, "CUDA_ERROR_OPERATING_SYSTEM");
        Ok(())
    });
}

/// One rank's agent and its tensor, which it has offered to the others.
fn join(rank: &Rank) -> (Agent, Tensor) {
    let agent = agent(&format!("rank-{}", rank.number));
    let tensor = Tensor::new(&agent, MIB);
    rank.tell(&format!("address-{}", rank.number), &agent.address());
    let descriptor = tensor.region.descriptor();
    rank.tell(&format!("descriptor-{}", rank.number), &descriptor);
    (agent, tensor)
}

/// Another rank, and a batch that pairs its tensor with `ours`.
fn meet(rank: &Rank, other: usize, agent: &Agent, ours: &Tensor) -> (Peer, Batch) {
    let peer = agent.add_peer(&rank.hear(&format!("address-{other}")));
    let peer = peer.unwrap();
    let remote = peer.region(&rank.hear(&format!("descriptor-{other}")));
    let batch = ours.batch(&remote.unwrap());
    (peer, batch)
}

#[test]
fn a_cancel_and_a_timeout_end_transfers_with_a_stopped_peer_while_another_carries_on() {
    const STOPPED: usize = 1;
    const HEALTHY: usize = 2;
    // A peer is connected at its first transfer, which may come before it stops or after.
    finish_all([true, false].map(|is_connected| {
        let job = Job::of(3).on(P5).victim(STOPPED).case(is_connected);
        job.start(|rank| {
            let (agent, tensor) = join(rank);
            tensor.fill(rank.number);
            rank.barrier("filled");
            if rank.number == STOPPED {
                rank.hear("stop");
                stop_here(rank);
            }
            if rank.number != 0 {
                rank.hear("checked");
                return Ok(());
            }
            let other = Tensor::new(&agent, MIB);
            let (stopped, mut batch) = meet(rank, STOPPED, &agent, &tensor);
            let (healthy, healthy_batch) = meet(rank, HEALTHY, &agent, &other);
            if is_connected {
                stopped.notify(b"").unwrap().wait().unwrap();
            }
            rank.tell("stop", &[]);
            let victim = await_stop(rank);

            // Both ends have the same bytes, so it does no harm if what had left lands late.
            tensor.fill(STOPPED);
            let cancelled = [stopped.read(&batch), stopped.write(&batch)];
            let kept = stopped.notify(b"").unwrap();
            batch.timeout(Duration::from_millis(50));
            let timed = [stopped.read(&batch), stopped.write(&batch)];
            let bystander = healthy.read(&healthy_batch);
            for (cancelled, timed) in cancelled.into_iter().zip(timed) {
                cancelled.cancel();
                assert_says(cancelled.wait(), "cancelled");
                assert_says(timed.wait(), "timeout of 50ms");
            }
            bystander.wait().unwrap();
            assert_filled(&other.bytes(), HEALTHY);
            assert!(!kept.test().unwrap());

            // The pages are ours again, so nothing may read or write them when the peer wakes. The last
            // read flushes whatever has landed.
            tensor.fill(7);
            signal(victim, libc::SIGCONT);
            kept.wait().unwrap();
            let (_, batch) = meet(rank, STOPPED, &agent, &other);
            stopped.read(&batch).wait().unwrap();
            assert_filled(&other.bytes(), STOPPED);
            assert_filled(&tensor.bytes(), 7);
            rank.tell("checked", &[]);
            Ok(())
        })
    }));
}

/// Notes the warning that rail 1 is down.
struct RailWatch(AtomicBool);

impl log::Log for RailWatch {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = record.args().to_string();
        eprintln!("{line}");
        if line.contains("rail 1 to ") && line.contains(" is down") {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    fn flush(&self) {}
}

#[test]
fn pages_arrive_and_are_notified_once_though_a_rail_is_cut_under_them() {
    static WATCH: RailWatch = RailWatch(AtomicBool::new(false));
    let cases = [
        ("1:9:requests:both:self", false),
        ("1:9:late:both", false),
        ("1:9:replies:both", true),
    ];
    finish_all(cases.map(|case @ (cut, is_read)| {
        Job::of(2).on(P5).case(case).start(|rank| {
            log::set_logger(&WATCH).unwrap();
            log::set_max_level(log::LevelFilter::Warn);
            let (agent, tensor) = join(rank);
            let (peer, batch) = meet(rank, 1 - rank.number, &agent, &tensor);
            let (is_initiator, is_source) = (rank.number == 0, (rank.number == 0) != is_read);
            for round in 0_usize.. {
                if is_source {
                    tensor.fill(round);
                }
                if (round, rank.number) == (1, 0) {
                    rank.tell(&format!("cuts-{}", process::id()), cut.as_bytes());
                }
                rank.barrier(&format!("round-{round}"));
                let mut note = [round as u8, WATCH.0.load(Ordering::Relaxed).into()];
                if is_initiator {
                    let start = if is_read { Peer::read } else { Peer::write };
                    start(&peer, batch.clone().notify(&note).unwrap())
                        .wait()
                        .unwrap();
                } else {
                    let notification = agent.notification().wait().unwrap();
                    note = notification.bytes().try_into().unwrap();
                    assert_eq!(note[0], round as u8);
                }
                assert_filled(&tensor.bytes(), round);
                rank.barrier(&format!("checked-{round}"));
                if note[1] == 1 {
                    break;
                }
            }
            assert_eq!(agent.try_notification().unwrap(), None);
            Ok(())
        })
    }));
}
