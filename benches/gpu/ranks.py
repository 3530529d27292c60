"""Times collectives once, and prints their seconds as JSON: ranks.py LIBNCCL RANKS [PLUGIN].

Processes take turns on a GPU, for milliseconds each, which would hide the network. So the ranks are
threads, whose kernels run side by side. Each loads its own copy of NCCL, with its own NCCL_HOSTID,
and so takes the others for separate hosts.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from ctypes import c_size_t
from pathlib import Path

from libraries import INT32, SUM, Gpu, Nccl, UniqueId

# Bytes per rank, and how many operations are queued at once.
SIZES = {16: 100, 64 << 10: 100, 1 << 20: 40, 64 << 20: 2}
BATCHES = 5


class Rank:
    def __init__(self, gpu: Gpu, nccl: Nccl, number: int, count: int) -> None:
        self.gpu, self.nccl, self.number, self.count = gpu, nccl, number, count
        self.stream = gpu.stream()
        self.source, self.target = gpu.allocate(max(SIZES)), gpu.allocate(max(SIZES))
        # This copy reads the environment now. It forgets the plugin when it has no communicator.
        self.communicator = nccl.join(nccl.unique_id(), 0, 1)

    def all_reduce(self, size: int) -> None:
        buffers = self.source, self.target, c_size_t(size // 4)
        self.nccl.call("ncclAllReduce", *buffers, INT32, SUM, self.communicator, self.stream)

    def all_to_all(self, size: int) -> None:
        buffers = self.source, self.target, c_size_t(size // 4 // self.count)
        self.nccl.call("ncclAlltoAll", *buffers, INT32, self.communicator, self.stream)

    def run(self, unique_id: UniqueId, barrier: threading.Barrier) -> dict[str, dict[int, float]]:
        self.gpu.enter()
        self.communicator = self.nccl.join(unique_id, self.number, self.count)
        self.gpu.fill(self.source, max(SIZES), self.number + 1, self.stream)
        everyone = list(range(1, self.count + 1))
        return {
            name: {size: self.time(operation, size, parts, barrier) for size in SIZES}
            for name, operation, parts in [
                ("all-reduce", self.all_reduce, [sum(everyone)]),
                ("all-to-all", self.all_to_all, everyone),
            ]
        }

    def time(
        self,
        operation: Callable[[int], None],
        size: int,
        parts: list[int],
        barrier: threading.Barrier,
    ) -> float:
        """The result must be equal runs of the numbers in `parts`."""
        self.gpu.fill(self.target, size, 0, self.stream)
        seconds = []
        for _ in range(1 + BATCHES):
            barrier.wait()
            start = time.perf_counter()
            for _ in range(SIZES[size]):
                operation(size)
            self.gpu.call("cuStreamSynchronize", self.stream)
            seconds.append((time.perf_counter() - start) / SIZES[size])
        barrier.wait()
        runs = (array("i", [part]) * (size // 4 // len(parts)) for part in parts)
        if self.gpu.read(self.target, size).tobytes() != b"".join(map(array.tobytes, runs)):
            raise AssertionError(f"{operation.__name__} of {size} bytes gave a wrong result")
        # The first batch connects.
        return statistics.median(seconds[1:])


def main(libnccl: Path, count: int, plugin: Path | None) -> None:
    # Loading a kernel on first use would wait for another rank's, which is waiting for this one.
    os.environ |= {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    gpu = Gpu()
    ranks = []
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(count):
            os.environ["NCCL_HOSTID"] = f"multirail-bench-{number}"
            if plugin:
                copy = shutil.copy(plugin, Path(scratch, f"plugin-{number}.so"))
                os.environ["NCCL_NET_PLUGIN"] = str(copy)
            nccl = Nccl(shutil.copy(libnccl, Path(scratch, f"nccl-{number}.so")))
            ranks.append(Rank(gpu, nccl, number, count))
    unique_id, barrier = ranks[0].nccl.unique_id(), threading.Barrier(count)
    pool = ThreadPoolExecutor(count)
    runs = [pool.submit(rank.run, unique_id, barrier) for rank in ranks]
    # Leaves without clean-up, which would wait for the ranks that a failed one has left stuck.
    for run in as_completed(runs):
        if error := run.exception():
            traceback.print_exception(error)
            os._exit(1)
    print(json.dumps(runs[0].result()), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3:] else None)
