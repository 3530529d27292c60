//! What CUDA promises, and when a GPU sees a NIC's writes.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use multirail::gpu::GpuDirect;
use multirail_core::rdma::Counters as _;

use super::{NO_WRITES, not_testable};
use crate::qualify::channel::Request;
use crate::qualify::lab::{Lab, Round, Verdict};
use crate::qualify::memory::{Area, Stamp};
use crate::qualify::raw::{Card, Cuda, GpuBuffer, Location, Op, Port, Tally};

const TRIES_PER_ROUND: usize = 8;

/// Runs `experiment` on the GPU beside the NIC, if the plugin would use one.
fn with_gpu(
    lab: &mut Lab,
    experiment: impl FnOnce(&mut Lab, Cuda, GpuDirect) -> Result<Verdict>,
) -> Result<Verdict> {
    let Some(direct) = lab.host.device.gpu else {
        return not_testable("the NIC reaches no GPU");
    };
    experiment(lab, Cuda::open(lab.host.device.nearest_gpu)?, direct)
}

/// A pair of ports, of which ours has GPU memory.
struct GpuPair {
    port: Port,
    theirs: Card,
    buffer: GpuBuffer,
}

impl GpuPair {
    fn open(lab: &mut Lab, cuda: Cuda, direct: GpuDirect) -> Result<Self> {
        let ((mut port, theirs), buffer) = (lab.pair()?, cuda.buffer()?);
        port.add_gpu(buffer, direct)?;
        lab.peer.ask::<()>(&Request::Aim(port.card()?))?;
        port.aim_at_itself()?;
        Ok(Self {
            port,
            theirs,
            buffer,
        })
    }

    /// Has our NIC put a new stamp in GPU memory. One without RDMA write reads it, as it does a long message.
    /// Also returns whether the arrival was seen as it came.
    fn deliver(&mut self, lab: &mut Lab) -> Result<(Stamp, bool)> {
        lab.expect_peer(&mut self.port)?;
        let stamp = lab.stamp_peer(&[Area::Small])?;
        if !lab.host.facts.emulates_writes {
            let write = Op::WriteToGpu {
                has_immediate: true,
            };
            return Ok((stamp, lab.await_immediate(&mut self.port, write)?));
        }
        self.port.aim(&self.theirs)?;
        lab.by_us(&mut self.port, Op::ReadIntoGpu)?;
        self.port.aim_at_itself()?;
        Ok((stamp, true))
    }
}

pub(super) fn self_write(lab: &mut Lab) -> Result<Verdict> {
    if lab.host.facts.emulates_writes {
        return not_testable(NO_WRITES);
    }
    let mut port = Port::open(&lab.host.nic, lab.host.memory)?;
    let mut gpu = None;
    if let Some(direct) = lab.host.device.gpu {
        let buffer = Cuda::open(lab.host.device.nearest_gpu)?.buffer()?;
        port.add_gpu(buffer, direct)?;
        gpu = Some(buffer);
    }
    port.aim_at_itself()?;
    let race = match gpu {
        Some(_) => "the NIC wrote through itself to host and GPU memory",
        None => "the NIC wrote through itself to host memory",
    };
    lab.repeat(race, |lab| {
        let stamp = lab.stamp_ours(&[Area::Small]);
        port.post(Op::Write(Area::Small), 1)?;
        if gpu.is_some() {
            port.post(
                Op::WriteToGpu {
                    has_immediate: false,
                },
                1,
            )?;
        }
        let Tally { failed, error, .. } = lab.await_ours(&mut port)?;
        if failed > 0 {
            return Ok(Round::Broke(format!(
                "the NIC's write to itself failed: {error}"
            )));
        }
        let mut is_placed = lab.host.memory.target(Area::Small).is_all(stamp);
        if let Some(buffer) = gpu {
            lab.by_us(&mut port, Op::Flush)?;
            is_placed &= buffer.shows(stamp)?;
        }
        Ok(match is_placed {
            true => Round::Met,
            false => Round::Broke("the NIC's write to itself succeeded without its bytes".into()),
        })
    })
}

pub(super) fn buffer_ids(lab: &mut Lab) -> Result<Verdict> {
    with_gpu(lab, |lab, cuda, _| {
        let (reservation, mut ids) = (cuda.reserve()?, HashSet::new());
        lab.repeat(
            "a freed address came back, and a range was mapped anew",
            |_| {
                let ((first, first_id), (second, second_id)) =
                    (cuda.allocate_and_free()?, cuda.allocate_and_free()?);
                let all = [
                    first_id,
                    second_id,
                    reservation.map_and_unmap()?,
                    reservation.map_and_unmap()?,
                ];
                Ok(match all.into_iter().all(|id| ids.insert(id)) {
                    true => Round::met_if(first == second),
                    false => Round::Broke("CUDA gave a buffer id twice".into()),
                })
            },
        )
    })
}

/// A flush shows something only on a GPU that is seen to be stale without one.
fn flush(lab: &mut Lab, read: fn(&mut Lab, &mut Port) -> Result<()>) -> Result<Verdict> {
    with_gpu(lab, |lab, cuda, direct| {
        let mut pair = GpuPair::open(lab, cuda, direct)?;
        lab.repeat(
            "the GPU saw stale bytes when the read was left out",
            |lab| {
                let mut was_stale = false;
                for _ in 0..TRIES_PER_ROUND {
                    let (unflushed, _) = pair.deliver(lab)?;
                    was_stale |= !pair.buffer.shows(unflushed)?;
                    let (flushed, _) = pair.deliver(lab)?;
                    read(lab, &mut pair.port)?;
                    if !pair.buffer.shows(flushed)? {
                        return Ok(Round::Broke(
                            "the GPU saw stale bytes after the read had ended".into(),
                        ));
                    }
                }
                Ok(Round::met_if(was_stale))
            },
        )
    })
}

pub(super) fn flush_by_read(lab: &mut Lab) -> Result<Verdict> {
    flush(lab, |lab, port| lab.by_us(port, Op::Flush))
}

pub(super) fn flush_by_peer_read(lab: &mut Lab) -> Result<Verdict> {
    flush(lab, |lab, port| lab.by_peer(port, Op::Flush, 1))
}

/// The GPU itself waits for each signal, and then copies the data aside, as a kernel would read it.
pub(super) fn gdrcopy_order(lab: &mut Lab) -> Result<Verdict> {
    with_gpu(lab, |lab, cuda, direct| {
        if !cuda.orders_writes() {
            return not_testable("CUDA promises no such order on this GPU, so the plugin flushes");
        }
        let mut pair = GpuPair::open(lab, cuda, direct)?;
        let mut counters = match direct.counters(&pair.buffer.addresses()) {
            Ok(counters) => counters,
            Err(error) => return not_testable(&error.to_string()),
        };
        let (stream, mut signals) = (cuda.stream()?, 0);
        lab.repeat(
            "the GPU was waiting for a signal that was stored as its data came",
            |lab| {
                let mut is_met = false;
                for _ in 0..TRIES_PER_ROUND {
                    signals += 1;
                    pair.buffer.copy_aside_at(signals, stream)?;
                    let delivered = pair.deliver(lab);
                    // The signal goes even after a failure, or the GPU would wait for ever.
                    let is_added = counters.try_add(GpuBuffer::COUNTER_OFFSET as u64, 1)?;
                    ensure!(is_added, "the counter is locked");
                    let (stamp, is_prompt) = delivered?;
                    if !pair.buffer.copy_shows(stamp, stream)? {
                        return Ok(Round::Broke("the GPU saw a signal before its data".into()));
                    }
                    is_met |= is_prompt;
                }
                Ok(Round::met_if(is_met))
            },
        )
    })
}

pub(super) fn host_window(lab: &mut Lab) -> Result<Verdict> {
    with_gpu(lab, |_, cuda, _| {
        Ok(match cuda.reserve()?.is_open_to_cpu(Location::HostNuma) {
            Ok(true) => {
                Verdict::Held("the CPU stored to host memory that cuMemMap had mapped".into())
            }
            Ok(false) => Verdict::Broken(
                "the CPU may not store to host memory that cuMemMap has mapped".into(),
            ),
            Err(error) => Verdict::NotTestable(format!("CUDA maps no host memory here: {error}")),
        })
    })
}
