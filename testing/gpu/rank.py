"""One rank of a job: rank.py SCENARIO RANK RANK_COUNT SCRATCH_DIRECTORY."""

import itertools
import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from operations import check_operations, contribution, expect
from tuning import check_tuning

# From one eager message to many striped ones, with lengths that no stripe size divides.
ELEMENT_COUNTS = (1, 257, 40_001, 1_000_003)


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    scratch: Path

    def join(self, communicator: str) -> None:
        store = (self.scratch / f"store-{communicator}").as_uri()
        dist.init_process_group("nccl", init_method=store, rank=self.number, world_size=self.count)

    def check_all_sizes(self, seed: int) -> None:
        for columns in ELEMENT_COUNTS:
            check_operations(self.number, self.count, columns, seed + columns)

    def log(self) -> str:
        return (self.scratch / f"rank-{self.number}-nccl.log").read_text(errors="replace")

    def rails_down(self) -> set[int]:
        latest = dict(re.findall(r"rail (\d) to .* is (down|back in use)", self.log()))
        return {int(rail) for rail, state in latest.items() if state == "down"}

    def cut(self, cuts: list[str]) -> None:
        draft = self.scratch / "draft"
        draft.write_text(",".join(cuts))
        draft.rename(self.scratch / f"cuts-{os.getpid()}")


def collectives(rank: Rank) -> None:
    # Ending the last communicator makes NCCL unload the plugin, so the second one loads it again.
    for seed, communicator in enumerate(["first", "second"]):
        rank.join(communicator)
        rank.check_all_sizes(seed)
        dist.destroy_process_group()
    if warnings := re.findall(r".*WARN NET/OFI.*", rank.log()):
        raise AssertionError(f"the plugin warned: {warnings}")
    if ("/GDRDMA" in rank.log()) != ("EFA_SIM_REAL_GPU" in os.environ):
        raise AssertionError("NCCL must use GPUDirect exactly where the NICs reach the GPU")


def captured(rank: Rank) -> None:
    """NCCL connects on first use, which here is during a stream's capture."""
    rank.join("only")
    dist.all_reduce(torch.zeros(1).cuda())
    columns = ELEMENT_COUNTS[-1]
    source = contribution(rank.number, rank.count, columns, seed=0)
    target = torch.empty_like(source)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_to_all_single(target, source)
    for seed in range(3):
        inputs = [contribution(peer, rank.count, columns, seed) for peer in range(rank.count)]
        source.copy_(inputs[rank.number])
        graph.replay()
        expect("a replayed all_to_all", target, torch.stack(inputs)[:, rank.number])
    del graph
    dist.destroy_process_group()


def dead_rails(rank: Rank) -> None:
    """Rank 0's NICs die down to the last, come back, and then carry everything."""
    rank.join("only")
    rank.check_all_sizes(seed=0)
    seeds = itertools.count(1)
    errors, silence, late = "0:20:requests:both", "1:20:replies:both:silent", "2:20:late:both"
    for cuts in ([errors], [errors, silence], [errors, silence, late], [], ["3:20:requests:both"]):
        if rank.number == 0:
            rank.cut(cuts)
        dead = [int(cut[0]) for cut in cuts]
        while True:
            rank.check_all_sizes(next(seeds))
            # A rail may look healthy from one end, so it counts as down if either end says so.
            down = torch.tensor([rail in rank.rails_down() for rail in range(4)]).int().cuda()
            dist.all_reduce(down)
            if down.nonzero().flatten().tolist() == dead:
                break
    rank.check_all_sizes(next(seeds))
    dist.destroy_process_group()


def abort(rank: Rank) -> None:
    """Each rank aborts with a transfer that the other never joins, and then starts again."""
    for communicator, stuck in [("receives", dist.irecv), ("sends", dist.isend)]:
        rank.join(communicator)
        rank.check_all_sizes(seed=0)
        # More than NCCL's buffers hold, so that the send waits too.
        data = torch.zeros(1 << 24).cuda()
        dist.batch_isend_irecv([dist.P2POp(stuck, data, 1 - rank.number)])
        time.sleep(1)
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
    rank.join("afterwards")
    rank.check_all_sizes(seed=1)
    dist.destroy_process_group()


def dead_peer(rank: Rank) -> None:
    # Otherwise PyTorch's watchdog ends the process on an error.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    rank.join("only")
    rank.check_all_sizes(seed=0)
    dist.barrier()
    if rank.number == 1:
        time.sleep(1)
        os._exit(0)
    try:
        rank.check_all_sizes(seed=1)
    except dist.DistBackendError as error:
        if not re.search(r"the peer on \S+ was lost", str(error)):
            raise
        dist.distributed_c10d._abort_process_group()
    else:
        raise AssertionError("operations succeeded without the peer")


def tuned(rank: Rank) -> None:
    check_tuning(rank.number, rank.scratch, rank.join, rank.log)


SCENARIOS = {
    run.__name__: run for run in (collectives, captured, dead_rails, abort, dead_peer, tuned)
}

if __name__ == "__main__":
    torch.cuda.set_device(0)
    SCENARIOS[sys.argv[1]](Rank(int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])))
