"""Runs real NCCL through the plugin, with several ranks on one GPU."""

import argparse
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from job import SIMULATOR, Job

TCP = {"FI_PROVIDER": "tcp"}
# The simulator cannot reach a real GPU's memory, so NCCL stages data through the host.
SIMULATED = {"FI_PROVIDER": "efa", "EFA_SIM_GPU": "none"}
P5 = SIMULATED | {"MULTIRAIL_INTERFACES": "rdmap79s0,rdmap80s0,rdmap81s0,rdmap82s0"}
NETWORKS = {
    "tcp, 1 rail": TCP,
    "tcp, 4 rails": TCP | {"OFI_NCCL_FORCE_NUM_RAILS": "4"},
    "tcp, SENDRECV": TCP | {"OFI_NCCL_PROTOCOL": "SENDRECV"},
    "simulated p5": P5,
    "simulated p5, LL": P5 | {"NCCL_PROTO": "LL"},
    "simulated p5, LL128": P5 | {"NCCL_PROTO": "LL128"},
    "simulated p5, efa fabric": P5 | {"EFA_SIM_FABRIC": "efa"},
    "simulated p4d": SIMULATED | {"EFA_SIM_PROFILE": "p4d"},
}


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugin", type=Path, help=f"the plugin, with {SIMULATOR} beside it")
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have all of these")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs share the GPU")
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

    def passes(job: Job) -> bool:
        failure = job.run(plugin)
        print(f"real NCCL, {job}: {failure or 'ok'}", flush=True)
        return failure is None

    with ThreadPoolExecutor(arguments.at_once) as pool:
        return 0 if all(list(pool.map(passes, jobs))) else 1


if __name__ == "__main__":
    sys.exit(main())
