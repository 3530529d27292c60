"""Runs real NCCL through the plugin, with several ranks on one GPU.

NCCL takes ranks with different NCCL_HOSTIDs for separate hosts. It then lets them share a GPU, and
sends all their traffic through the net plugin.
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

RANK_COUNTS = (2, 4)
RAIL_COUNTS = (1, 4)
TIMEOUT_SECONDS = 240
RANK_PROGRAM = Path(__file__).with_name("rank.py")


def reason_to_skip() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return f"{sys.executable} has no PyTorch"
    import torch.distributed

    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return "this PyTorch has no NCCL"
    return None


def environment(plugin: Path, rails: int, rank: int) -> dict[str, str]:
    return {
        "NCCL_DEBUG": "WARN",
        **os.environ,
        "NCCL_HOSTID": f"multirail-test-{rank}",
        "NCCL_NET_PLUGIN": str(plugin),
        # Makes it an error for NCCL to fall back on its own sockets.
        "NCCL_NET": "Libfabric",
        "NCCL_SOCKET_IFNAME": "lo",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "OFI_NCCL_FORCE_NUM_RAILS": str(rails),
    }


def first_failure(ranks: Sequence[subprocess.Popen[bytes]]) -> str | None:
    """Waits until all ranks succeed or one fails, which would leave the others waiting."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        for rank, status in enumerate(statuses):
            if status:
                return f"rank {rank} exited with status {status}"
        if None not in statuses:
            return None
        time.sleep(0.1)
    return f"not finished after {TIMEOUT_SECONDS} s"


def run_job(plugin: Path, rank_count: int, rails: int) -> str | None:
    """Returns what went wrong, if anything did."""
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as scratch:
        # After unloading a plugin, NCCL 2.28 and 2.29 look for it under the default name only.
        Path(scratch, "libnccl-net.so").symlink_to(plugin)
        search_path = os.pathsep.join(filter(None, [scratch, os.environ.get("LD_LIBRARY_PATH")]))
        try:
            for rank in range(rank_count):
                command = [sys.executable, str(RANK_PROGRAM), str(rank), str(rank_count), scratch]
                env = environment(plugin, rails, rank) | {"LD_LIBRARY_PATH": search_path}
                ranks.append(subprocess.Popen(command, env=env))
            return first_failure(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugin", type=Path, help="the path of libnccl_net_multirail.so")
    plugin = parser.parse_args().plugin.resolve()
    if not plugin.is_file():
        parser.error(f"{plugin} does not exist")
    if reason := reason_to_skip():
        print(f"SKIPPED the real-NCCL test: {reason}")
        return 0

    failures = []
    for rank_count, rails in itertools.product(RANK_COUNTS, RAIL_COUNTS):
        failure = run_job(plugin, rank_count, rails)
        print(f"real NCCL, ranks={rank_count} rails={rails}: {failure or 'ok'}", flush=True)
        failures.append(failure)
    return 1 if any(failures) else 0


if __name__ == "__main__":
    sys.exit(main())
