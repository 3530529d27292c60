"""Moves a paged KV cache from two prefill processes to a decode one. Takes numpy, torch or cupy."""

import asyncio
import importlib
import multiprocessing
import os
import signal
import sys
from typing import Any

import multirail

xp = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "numpy")
PAGES, WORDS, ours, theirs = 64, 2048, range(0, 64, 2), range(63, 31, -1)


def prefill(name: str, seed: int, mailbox: Any) -> None:
    cache = xp.asarray([[seed + page] * WORDS for page in range(PAGES)])
    agent = multirail.Agent(name, multirail.device_near(cache))
    kv = agent.register(cache)
    mailbox.put((os.getpid(), agent.address, kv.descriptor))
    while True:  # Being read takes no call.
        print(name, "may reuse the pages of", agent.notification().wait().data.decode(), flush=True)


async def decode() -> None:
    cache = xp.asarray([[0] * WORDS] * PAGES)
    agent = multirail.Agent("decode", multirail.device_near(cache))
    kv, spawn = agent.register(cache), multiprocessing.get_context("spawn")

    async def pull(name: str, seed: int, first: int) -> tuple[int, multirail.Peer, multirail.Batch]:
        mailbox, pages = spawn.SimpleQueue(), [first + page for page in ours]
        spawn.Process(target=prefill, args=(name, seed, mailbox), daemon=True).start()
        pid, address, descriptor = mailbox.get()
        peer = agent.add_peer(address)  # It replaces any peer of the same name.
        batch = multirail.Batch().pages(kv, pages, peer.region(descriptor), theirs)
        await peer.read(batch, notify=b"request %d" % seed, timeout=30)
        landed = cache.tolist()
        assert [landed[page] for page in pages] == [[seed + page] * WORDS for page in theirs]
        return pid, peer, batch

    _, (pid, peer, batch) = await asyncio.gather(pull("p0", 100, 0), pull("p1", 200, 1))
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    stuck = peer.read(batch)
    stuck.cancel()
    print("The peer hangs:", repr(*await asyncio.gather(stuck, return_exceptions=True)))
    os.kill(pid, signal.SIGKILL)
    print("The peer dies:", repr(*await asyncio.gather(peer.read(batch), return_exceptions=True)))
    await pull("p1", 300, 1)
    assert cache.tolist()[::2] == [[100 + page] * WORDS for page in theirs]
    print("Every page arrived intact.")


if __name__ == "__main__":
    asyncio.run(decode())
