"""Times real NCCL's all-reduce and all-to-all on one GPU, over tcp on loopback.

It compares NCCL's own sockets with each plugin given, and prints a Markdown table.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

RANKS_PROGRAM = Path(__file__).with_name("ranks.py")
TIMEOUT_SECONDS = 120
LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OFI_NCCL_EXCLUDE_TCP_IF": "none",
}

Seconds = dict[str, dict[str, float]]


def pytorchs_nccl() -> Path | None:
    for package in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        try:
            return next(Path(f.locate()) for f in files(package) or [] if f.name == "libnccl.so.2")
        except PackageNotFoundError:
            continue
    return None


def named_plugin(argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{argument!r} is not NAME=PATH with the path of a file")
    return name, Path(path)


def measure(libnccl: Path, ranks: int, plugin: Path | None) -> Seconds:
    command = [sys.executable, RANKS_PROGRAM, libnccl, ranks, *filter(None, [plugin])]
    # Naming the network makes it an error for NCCL to fall back on another.
    network = {"NCCL_NET": "Libfabric" if plugin else "Socket", "NCCL_NET_PLUGIN": "none"}
    environment = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "/dev/stderr", **os.environ}
    environment |= LOOPBACK | network
    try:
        run = subprocess.run(
            list(map(str, command)), env=environment, timeout=TIMEOUT_SECONDS, capture_output=True
        )
        run.check_returncode()
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        sys.exit(f"{(error.stderr or b'').decode(errors='replace')}{error}")
    seconds: Seconds = json.loads(run.stdout.splitlines()[-1])
    return seconds


def cell(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"{median * 1e6:,.0f} µs ±{(max(seconds) - min(seconds)) / 2 / median:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plugins", nargs="+", type=named_plugin, metavar="NAME=PATH")
    parser.add_argument("--nccl", type=Path, default=pytorchs_nccl(), help="libnccl 2.28 or later")
    parser.add_argument("--ranks", type=int, choices=(2, 4), default=2)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.nccl and arguments.nccl.is_file()):
        parser.error("NCCL was not found: give the path of libnccl.so.2 with --nccl")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")

    networks: dict[str, Path | None] = {**dict(arguments.plugins), "NCCL's sockets": None}
    runs = [
        {name: measure(arguments.nccl, arguments.ranks, path) for name, path in networks.items()}
        for _ in range(arguments.runs)
    ]
    print(f"| {arguments.ranks} ranks | {' | '.join(networks)} |")
    print("| --- " * (1 + len(networks)) + "|")
    for operation, sizes in runs[0]["NCCL's sockets"].items():
        for size in sizes:
            cells = (cell([run[name][operation][size] for run in runs]) for name in networks)
            print(f"| {operation}, {int(size):,} B | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
