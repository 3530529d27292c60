"""The program that runs each scenario, and what it needs beyond PyTorch."""

import ctypes
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
# The first release that looks for an RMA or GIN table that the plugin has.
ONE_SIDED_NCCL = 23003


@dataclass(frozen=True)
class Program:
    """It takes a scenario, a rank, the number of ranks and a scratch directory."""

    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)


class Unavailable(Exception):
    pass


def collectives() -> Program:
    return Program([sys.executable, str(HERE / "rank.py")])


@cache
def transfers(wheel: Path | None, folder: Path) -> Program:
    if not wheel:
        raise Unavailable("no --wheel was given")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return Program([sys.executable, str(HERE / "tensors.py")], {"PYTHONPATH": str(folder / "site")})


@cache
def one_sided(folder: Path) -> Program:
    """Builds it against the NCCL in NCCL_HOME, or else PyTorch's."""
    if not shutil.which("nvcc"):
        raise Unavailable("there is no nvcc")
    package = find_spec("nvidia.nccl") if find_spec("nvidia") else None
    homes = [os.environ.get("NCCL_HOME"), *((package and package.submodule_search_locations) or [])]
    if not (home := next(filter(None, homes), None)):
        raise Unavailable("NCCL_HOME is not set, and PyTorch has no package of NCCL")
    library, version = Path(home, "lib/libnccl.so.2").resolve(), ctypes.c_int()
    ctypes.CDLL(str(library)).ncclGetVersion(ctypes.byref(version))
    if version.value < ONE_SIDED_NCCL:
        raise Unavailable(f"{home} has NCCL {version.value}: set NCCL_HOME to 2.30.3 or later")
    program = str(folder / "one_sided")
    flags = ["-std=c++17", "-arch=native", "--expt-relaxed-constexpr", f"-I{home}/include"]
    source = str(HERE / "one_sided.cu")
    subprocess.run(["nvcc", *flags, "-Xlinker", str(library), "-o", program, source], check=True)
    # Loading a kernel on first use would wait for one that is waiting for the network.
    return Program([program], {"LD_PRELOAD": str(library), "CUDA_MODULE_LOADING": "EAGER"})
