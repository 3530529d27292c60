"""Starts the ranks of one job on one GPU, and waits for them.

NCCL takes ranks with different NCCL_HOSTIDs for separate hosts. It then lets them share a GPU, and
sends all their traffic through the net plugin.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from programs import Program

TIMEOUT_SECONDS = 240
SIMULATOR = "libefa_sim.so"
LOG_LINES_SHOWN = 30


@dataclass(frozen=True)
class Job:
    """A scenario, on the network that the variables choose."""

    scenario: str
    network: str
    variables: Mapping[str, str] = field(repr=False)
    ranks: int = 2

    def __str__(self) -> str:
        return f"{self.scenario}, {self.ranks} ranks, {self.network}"

    def is_simulated(self) -> bool:
        return self.variables["FI_PROVIDER"] == "efa"

    def run(self, program: Program, plugin: Path) -> str | None:
        """Returns what went wrong, if anything did."""
        ranks: list[subprocess.Popen[bytes]] = []
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            # After unloading a plugin, NCCL 2.28 and 2.29 look for it under the default name only.
            (scratch / "libnccl-net.so").symlink_to(plugin)
            if self.is_simulated():
                for name in ("libefa-fi.so", "libgdrapi.so.2"):
                    (scratch / name).symlink_to(plugin.with_name(SIMULATOR))
            try:
                for rank in range(self.ranks):
                    ranks.append(self.start(program, rank, plugin, scratch))
                failure = first_failure(ranks)
            finally:
                for process in ranks:
                    process.kill()
                    process.wait()
            return failure and "\n".join([failure, *ends_of_logs(scratch)])

    def start(
        self, program: Program, rank: int, plugin: Path, scratch: Path
    ) -> subprocess.Popen[bytes]:
        search_path = filter(None, [str(scratch), os.environ.get("LD_LIBRARY_PATH")])
        environment = {
            **os.environ,
            "LD_LIBRARY_PATH": os.pathsep.join(search_path),
            "NCCL_DEBUG": "INFO",
            # Unlike its standard output, NCCL flushes this at each line.
            "NCCL_DEBUG_FILE": str(scratch / f"rank-{rank}-nccl.log"),
            "NCCL_DEBUG_SUBSYS": "INIT,NET",
            "NCCL_HOSTID": f"multirail-test-{rank}",
            "NCCL_NET_PLUGIN": str(plugin),
            "NCCL_NET_PLUGIN_REF_COUNT": "1",
            # Makes it an error for NCCL to fall back on its own sockets.
            "NCCL_NET": "Libfabric",
            "NCCL_SOCKET_IFNAME": "lo",
            "FI_TCP_IFACE": "lo",
            **program.variables,
            **self.variables,
        }
        if self.is_simulated():
            environment |= {"FI_PROVIDER_PATH": f"@{scratch}", "EFA_SIM_DIR": str(scratch)}
        arguments = [self.scenario, rank, self.ranks, scratch]
        with (scratch / f"rank-{rank}.log").open("wb") as log:
            command = [*program.command, *map(str, arguments)]
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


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


def ends_of_logs(scratch: Path) -> list[str]:
    return [
        f"  {log.stem}: {line}"
        for log in sorted(scratch.glob("rank-*.log"))
        for line in log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
    ]
