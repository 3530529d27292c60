"""Times the same lists on efa-sim's rails, which in instant mode take the time but copy nothing."""

import os
import time

from ends import Multirail
from pages import LISTED, OURS, THEIRS, source

import multirail

IN_FLIGHT, LISTS, RUNS = 4, 100, 15


def seconds_per_list(prefill: Multirail, decode: Multirail) -> float:
    """Each list is made anew. One thread serves both ends."""
    start, started, notified = time.perf_counter(), 0, 0
    flying: list[multirail.Transfer] = []
    while notified < LISTS:
        flying = [it for it in flying if not it.done()]
        if started < LISTS and len(flying) < IN_FLIGHT:
            flying.append(prefill.start(OURS, THEIRS))
            started += 1
        notified += len(decode.agent.notifications())
    return (time.perf_counter() - start) / LISTS


def main() -> None:
    rails, mbps = multirail.devices()[0].rails, int(os.environ["EFA_SIM_MBPS"])
    print(f"| Page | Share of {rails} simulated rails of {mbps // 1000} Gb/s, best of {RUNS} |")
    print("| --- | ---: |")
    for page_bytes in (16 << 10, 64 << 10):
        prefill, decode = (Multirail(name, source(page_bytes)) for name in ("prefill", "decode"))
        prefill.connect(decode.address())
        seconds = min(seconds_per_list(prefill, decode) for _ in range(RUNS))
        share = LISTED * page_bytes * 8 / seconds / (rails * mbps * 1e6)
        print(f"| {page_bytes >> 10} KiB | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
