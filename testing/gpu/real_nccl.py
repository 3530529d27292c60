"""Runs real NCCL through the plugin, with several ranks on one GPU."""

import argparse
import importlib.util
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import programs
from job import SIMULATOR, Job

TCP = {"FI_PROVIDER": "tcp"}
# Without GPUDirect, NCCL stages data through the host.
SIMULATED = {"FI_PROVIDER": "efa", "EFA_SIM_GPU": "none"}
P5 = SIMULATED | {"MULTIRAIL_INTERFACES": "rdmap79s0,rdmap80s0,rdmap81s0,rdmap82s0"}
GPUDIRECT = P5 | {
    "EFA_SIM_GPU": "dmabuf",
    "EFA_SIM_REAL_GPU": "true",
    # The simulated NICs are on no PCI bus.
    "NCCL_NET_GDR_LEVEL": "SYS",
    "NCCL_NET_GDR_READ": "1",
    # Streams that share a connection would put the simulator's copies behind a waiting kernel.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}
NETWORKS = {
    "tcp, 1 rail": TCP,
    "tcp, 4 rails": TCP | {"OFI_NCCL_FORCE_NUM_RAILS": "4"},
    "tcp, SENDRECV": TCP | {"OFI_NCCL_PROTOCOL": "SENDRECV"},
    "simulated p5": P5,
    "simulated p5, LL": P5 | {"NCCL_PROTO": "LL"},
    "simulated p5, LL128": P5 | {"NCCL_PROTO": "LL128"},
    "simulated p5, efa fabric": P5 | {"EFA_SIM_FABRIC": "efa"},
    "simulated p4d": SIMULATED | {"EFA_SIM_PROFILE": "p4d"},
    "simulated GPUDirect": GPUDIRECT,
    "simulated GPUDirect, by address": GPUDIRECT | {"EFA_SIM_GPU": "peermem"},
}
DYING = GPUDIRECT | {"EFA_SIM_CUT": "1:200:replies:both,2:400:late:both:silent"}


def on(network: str, scenario: str, ranks: int = 2) -> Job:
    return Job(scenario, network, NETWORKS[network], ranks)


JOBS = [
    *(on(network, "collectives") for network in NETWORKS),
    on("tcp, 4 rails", "collectives", ranks=4),
    on("simulated p5", "collectives", ranks=4),
    on("tcp, 4 rails", "captured"),
    on("simulated p5", "dead_rails"),
    on("simulated p5, LL128", "dead_rails"),
    on("simulated p5, efa fabric", "dead_rails"),
    on("tcp, 4 rails", "abort"),
    on("tcp, SENDRECV", "abort"),
    on("simulated p5", "abort"),
    on("tcp, 4 rails", "dead_peer"),
    on("simulated p5", "dead_peer"),
    Job("tuned", "tcp, 1 rail", TCP | {"NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,TUNING"}),
    *(on("simulated GPUDirect", it) for it in ("captured", "dead_rails", "abort")),
    *(on("simulated GPUDirect", it, ranks=3) for it in ("puts", "gin")),
    *(Job(it, "simulated GPUDirect, dying rails", DYING) for it in ("puts", "gin")),
    *(on("simulated GPUDirect", it, ranks=1) for it in ("native", "expandable")),
    on("simulated GPUDirect, by address", "native", ranks=1),
]


def reason_to_skip() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return f"{sys.executable} has no PyTorch"
    import torch.distributed

    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return None


def program_for(scenario: str, wheel: Path | None, folder: Path) -> programs.Program:
    if scenario in ("puts", "gin"):
        return programs.one_sided(folder)
    if scenario in ("native", "expandable"):
        return programs.transfers(wheel, folder)
    return programs.collectives()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugin", type=Path, help=f"the plugin, with {SIMULATOR} beside it")
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have all of these")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs share the GPU")
    parser.add_argument("--wheel", type=Path, help="the Python package, to move tensors with")
    arguments = parser.parse_args()
    plugin = arguments.plugin.resolve()
    for library in (plugin, plugin.with_name(SIMULATOR)):
        if not library.is_file():
            parser.error(f"{library} does not exist")
    jobs = [job for job in JOBS if all(word in str(job) for word in arguments.words)]
    if not jobs:
        parser.error("no job has all of those words in its name")
    if arguments.at_once < 1:
        parser.error("--at-once must be 1 or more")
    if reason := reason_to_skip():
        print(f"SKIPPED the real-NCCL test: {reason}")
        return 0

    def passes(job: Job, program: programs.Program) -> bool:
        start = time.monotonic()
        failure = job.run(program, plugin)
        print(f"real NCCL, {job}, {time.monotonic() - start:.0f} s: {failure or 'ok'}", flush=True)
        return failure is None

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.at_once) as pool:
        runs = []
        for job in jobs:
            try:
                program = program_for(job.scenario, arguments.wheel, Path(folder))
            except programs.Unavailable as reason:
                print(f"SKIPPED {job}: {reason}")
            else:
                runs.append(pool.submit(passes, job, program))
        return 0 if all([run.result() for run in runs]) else 1


if __name__ == "__main__":
    sys.exit(main())
