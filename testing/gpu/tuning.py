"""The scenario in which NCCL loads the plugin's tuner, on a network that lacks LL's order."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

# By itself NCCL would run each of these sizes, in bytes, with LL.
TREE, RING, FORBIDDEN, UNLISTED = 64, 128, 256, 512
TABLE = f"""\
allreduce,{TREE},{TREE},tree,simple,-1,-1,-1
allreduce,{RING},{RING},ring,simple,-1,-1,-1
allreduce,{FORBIDDEN},{FORBIDDEN},ring,ll,-1,-1,-1
"""


def check_tuning(
    number: int, scratch: Path, join: Callable[[str], None], log: Callable[[], str]
) -> None:
    table = scratch / f"table-{number}.csv"
    table.write_text(TABLE)
    os.environ["MULTIRAIL_TUNING"] = str(table)
    # Ending the first communicator makes NCCL close the tuner, which the second must find again.
    for communicator in ["first", "second"]:
        earlier = len(log()) if communicator == "second" else 0
        join(communicator)
        # The first collective is NCCL's own choice, whatever the table says.
        for size in (UNLISTED, TREE, RING, FORBIDDEN):
            data = torch.ones(size // 4, dtype=torch.int32).cuda()
            dist.all_reduce(data)
            if data.tolist() != [dist.get_world_size()] * len(data):
                raise AssertionError(f"an all_reduce of {size} bytes gave {data}")
        dist.destroy_process_group()
        # Only rank 0 logs its choices.
        if number == 0:
            check_log(log()[earlier:])


def check_log(log: str) -> None:
    if not re.search(r"TUNER/Plugin: Using (tuner plugin )?multirail", log):
        raise AssertionError("NCCL did not load the tuner")
    if found := re.findall(r"NCCL_PROTO set by environment.*|WARN NET/OFI.*", log):
        raise AssertionError(f"NCCL logged {found}")
    lines = re.findall(r"AllReduce: (\d+) Bytes -> Algo (\w+) proto (\w+)", log)
    choices = {int(size): f"{algorithm}/{protocol}".lower() for size, algorithm, protocol in lines}
    print(choices)
    expected = {TREE: "tree/simple", RING: "ring/simple", FORBIDDEN: "/simple", UNLISTED: "/simple"}
    if not all(choices.get(size, "").endswith(choice) for size, choice in expected.items()):
        raise AssertionError(f"NCCL chose {choices}, and not {expected}")
