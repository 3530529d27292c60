"""What the tests share."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import unittest
from collections.abc import Iterator

import numpy as np

import multirail

PAGES, WORDS = 16, 1024

# It serves a region until its standard input closes.
_SERVER = """
    import multirail, sys
    agent = multirail.Agent("other")
    region = agent.register(bytearray(1 << 20), page_bytes=8192)
    print(agent.address.hex(), region.descriptor.hex(), flush=True)
    sys.stdin.read()
"""


def python(script: str, *arguments: str) -> list[str]:
    return [sys.executable, "-W", "error", "-c", textwrap.dedent(script), *arguments]


class Pair(unittest.IsolatedAsyncioTestCase):
    """Two agents, of which `ours` has full pages and `theirs` empty ones."""

    def setUp(self) -> None:
        self.ours, self.theirs = multirail.Agent("ours"), multirail.Agent("theirs")
        self.addCleanup(self.ours.close)
        self.addCleanup(self.theirs.close)
        self.source = np.arange(1, PAGES * WORDS + 1).reshape(PAGES, WORDS)
        self.cache = np.zeros_like(self.source)
        self.local, self.target = self.ours.register(self.source), self.theirs.register(self.cache)
        self.peer = self.ours.add_peer(self.theirs.address)
        self.remote = self.peer.region(self.target.descriptor)
        self.batch = multirail.Batch().pages(self.local, [0], self.remote, [1])

    async def asyncSetUp(self) -> None:
        asyncio.get_running_loop().slow_callback_duration = 60

    @contextlib.contextmanager
    def stopped_peer(self) -> Iterator[tuple[int, multirail.Peer, multirail.Batch]]:
        """A process that was connected to and then stopped, and a batch for it."""
        pipe = subprocess.PIPE
        with subprocess.Popen(python(_SERVER), stdin=pipe, stdout=pipe, text=True) as process:
            try:
                assert process.stdout
                address, descriptor = map(bytes.fromhex, process.stdout.readline().split())
                peer = self.ours.add_peer(address)
                batch = multirail.Batch().pages(self.local, [0], peer.region(descriptor), [0])
                peer.write(batch).wait()
                os.kill(process.pid, signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                yield process.pid, peer, batch
            finally:
                process.kill()
