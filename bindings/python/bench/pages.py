"""Times lists of 512 scattered pages from one process to another, one list at a time."""

import argparse
import multiprocessing
import statistics
import time
from typing import Any

import numpy as np
from ends import LIBRARIES

POOL, LISTED, WARM_UP, LISTS = 1024, 512, 5, 40
OURS, THEIRS = (np.random.default_rng(seed).permutation(POOL)[:LISTED] for seed in (1, 2))


def source(page_bytes: int) -> Any:
    return np.arange(POOL * page_bytes // 8).reshape(POOL, -1)


def receiver(library: str, page_bytes: int, to_sender: Any, results: Any) -> None:
    pages = np.full((POOL, page_bytes // 8), -1)
    end, times = LIBRARIES[library]("decode", pages), list[float]()
    to_sender.put(end.address())
    while len(times) < WARM_UP + LISTS:
        count = end.receive()
        times += [time.monotonic()] * count
    assert (pages[THEIRS] == source(page_bytes)[OURS]).all(), f"{library} lost pages"
    results.put(("notified", times[WARM_UP:]))
    time.sleep(60)


def sender(library: str, page_bytes: int, from_receiver: Any, results: Any) -> None:
    pages = source(page_bytes)
    end, times = LIBRARIES[library]("prefill", pages), []
    end.connect(from_receiver.get())
    for _ in range(WARM_UP + LISTS):
        times.append(time.monotonic())
        end.write(OURS, THEIRS)
    results.put(("started", times[WARM_UP:]))
    time.sleep(60)


def run(library: str, page_bytes: int) -> tuple[float, float]:
    """Pages a second, and the median of the seconds from a call to its notification."""
    spawn = multiprocessing.get_context("spawn")
    arguments = (library, page_bytes, spawn.Queue(), results := spawn.Queue())
    ends = [spawn.Process(target=it, args=arguments, daemon=True) for it in (receiver, sender)]
    for end in ends:
        end.start()
    times = dict(results.get(timeout=120) for _ in ends)
    for end in ends:
        end.kill()
        end.join()
    started, notified = times["started"], times["notified"]
    delays = [last - first for first, last in zip(started, notified, strict=True)]
    return LISTS * LISTED / (notified[-1] - started[0]), statistics.median(delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print("| Page | Library | Pages a second (least to most) | Time to the notification |")
    print("| --- | --- | ---: | ---: |")
    for page_bytes in (16 << 10, 64 << 10):
        # The libraries take turns, so that other load on the host falls on all alike.
        rounds = [[run(it, page_bytes) for it in options.libraries] for _ in range(options.runs)]
        for library, runs in zip(options.libraries, zip(*rounds, strict=True), strict=True):
            rates, delays = zip(*runs, strict=True)
            rate = f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
            delay = f"{statistics.median(delays) * 1e3:.1f} ms"
            print(f"| {page_bytes >> 10} KiB | {library} | {rate} | {delay} |", flush=True)


if __name__ == "__main__":
    main()
