"""Times the same lists on efa-sim's rails, which in instant mode take the time but copy nothing.

`benches/plugin/src/pages.rs` does the same from Rust.
"""

import os
import time

from ends import Multirail
from pages import LISTED, OURS, THEIRS, source

import multirail

IN_FLIGHT, BATCH_BYTES, BATCHES = 4, 512 << 20, 40


def seconds_per_list(prefill: Multirail, decode: Multirail, lists: int) -> float:
    """Each list is made anew. One thread serves both ends."""
    start, started, notified = time.perf_counter(), 0, 0
    flying: list[multirail.Transfer] = []
    while notified < lists or flying:
        if started < lists and len(flying) < IN_FLIGHT:
            flying.append(prefill.start(OURS, THEIRS))
            started += 1
        if flying and flying[0].done():
            flying.pop(0).wait()
        notified += len(decode.agent.notifications())
    return (time.perf_counter() - start) / lists


def main() -> None:
    mbps = [int(it) for it in os.environ["EFA_SIM_MBPS"].split(",")]
    speeds = ", ".join(str(it // 1000) for it in mbps)
    print(f"\n| Page | Share of simulated rails of {speeds} Gb/s, from Python |")
    print("| --- | ---: |")
    for page_bytes in (16 << 10, 64 << 10):
        prefill, decode = (Multirail(name, source(page_bytes)) for name in ("prefill", "decode"))
        prefill.connect(decode.address())
        lists = BATCH_BYTES // (LISTED * page_bytes)
        seconds = min(seconds_per_list(prefill, decode, lists) for _ in range(BATCHES))
        share = LISTED * page_bytes * 8 / seconds / (sum(mbps) * 1e6)
        print(f"| {page_bytes >> 10} KiB | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
