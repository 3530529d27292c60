"""Agents, their regions and their peers."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from . import _native
from ._errors import BadArgument
from ._native import RemoteRegion
from ._requests import Request, Transfer, check_timeout
from ._tensor import locate


class _Array(Protocol):
    def tolist(self) -> Any: ...


Indices = Sequence[int] | _Array
Signal = tuple[RemoteRegion, int, int]
_Handle = TypeVar("_Handle", _native.Peer, _native.Request)


class Device(NamedTuple):
    """The NICs that serve one GPU."""

    name: str
    rails: int
    speed_mbps: int
    nearest_gpu: str | None
    """That GPU's PCI address."""


class Notification(NamedTuple):
    """What a peer has said with a transfer, whose pages are in place."""

    sender: str
    data: bytes
    address: bytes
    """The sender's, for `Agent.add_peer`."""


class _Process:
    """What this process has open. A forked child starts with nothing."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._close)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._runtime: _native.Runtime | None = None
        self.agents: set[Agent] = set()

    def runtime(self) -> _native.Runtime:
        with self._lock:
            if not self._runtime:
                # On an old kernel or rdma-core, EFA would abort a process that forks.
                os.environ.setdefault("FI_EFA_FORK_SAFE", "1")
                self._runtime = _native.Runtime()
            return self._runtime

    def _close(self) -> None:
        # NICs must have let go of each tensor before the interpreter frees it.
        for agent in list(self.agents):
            agent.close()
        if self._runtime:
            self._runtime.close()


_process = _Process()


def devices() -> list[Device]:
    """This host's devices, by number. The environment is read when they are first needed."""
    return [Device(*it) for it in _process.runtime().devices()]


def device_near(gpu: object) -> int:
    """The number of the device nearest to a GPU, given its CUDA ordinal or a tensor on it.

    For a tensor on the host it is device 0.
    """
    if isinstance(gpu, int):
        return _process.runtime().device_near_gpu(gpu)
    return _process.runtime().device_near_memory(locate(gpu).address)


class Agent:
    """A named party to transfers, on every rail of one device.

    Whoever has its `address` can notify it, and with a descriptor can write and read that region.
    Any thread may use it. It stays open until `close`, or until the interpreter exits.
    """

    def __init__(self, name: str, device: int = 0) -> None:
        self._native = _process.runtime().agent(device, name)
        self.name = name
        self.address: bytes = self._native.address
        self._regions: set[Region] = set()
        self._peers: dict[str, Peer] = {}
        # Each of these would keep the engine open. A callback removes one that has been freed.
        self._handles: set[weakref.ref[_native.Peer | _native.Request]] = set()
        self._is_closing = False
        _process.agents.add(self)

    def _is_open(self) -> bool:
        return self in _process.agents and not self._is_closing

    def _track(self, handle: _Handle) -> _Handle:
        self._handles.add(weakref.ref(handle, self._handles.discard))
        if not self._is_open():
            # A transfer may be shown as ended only once its regions have been withdrawn.
            self.close()
            handle.close()
        return handle

    def register(self, tensor: object, page_bytes: int | None = None) -> Region:
        """Makes a region of a contiguous, writable tensor on the host or a GPU, without a copy.

        The tensor is kept alive until the region is withdrawn. Unless `page_bytes` is given, a
        tensor of several axes has a page for each index of the first.
        """
        memory = locate(tensor)
        if page_bytes is None and len(memory.shape) > 1:
            page_bytes = memory.nbytes // memory.shape[0]
        return self.register_address(memory.address, memory.nbytes, memory.owner, page_bytes)

    def register_address(
        self, address: int, nbytes: int, owner: object, page_bytes: int | None = None
    ) -> Region:
        """The same for memory known by its address, which must live as long as `owner` does."""
        if page_bytes is not None and page_bytes < 1:
            raise BadArgument(f"a page has at least one byte, not {page_bytes}")
        native = self._native.register(address, nbytes, page_bytes or nbytes, owner)
        region = Region(self, native, nbytes, page_bytes)
        self._regions.add(region)
        if not self._is_open():
            region.withdraw()
        return region

    def add_peer(self, address: bytes) -> Peer:
        """The peer with `address`, which is connected at its first transfer.

        Adding one again keeps its connection, or makes a new one if that has failed. Another agent
        of the same name, such as a restarted one, replaces it and cancels its transfers.
        """
        peer = Peer(self, self._track(self._native.add_peer(address)))
        self._peers[peer.name] = peer
        return peer

    def peer(self, name: str) -> Peer | None:
        """The peer that was last added under `name`."""
        return self._peers.get(name)

    def remove_peer(self, name: str) -> bool:
        """Forgets the peer called `name` and cancels its transfers. Says if there was one."""
        self._peers.pop(name, None)
        return self._native.remove_peer(name)

    def notification(self) -> Request[Notification]:
        """The next notification, from any peer. Those of one peer come in order."""
        return Request(self._native, self._track(self._native.notification()), Notification._make)

    def notifications(self) -> list[Notification]:
        """Takes all the notifications that have come, without waiting."""
        return [Notification(*it) for it in self._native.notifications()]

    def close(self) -> None:
        """Withdraws its regions, ends its requests and closes its connections."""
        if self not in _process.agents:
            return
        # Each step can be repeated and waits for another thread's, so every caller does them all.
        self._is_closing = True
        self._native.close()
        for region in self._regions.copy():
            region.withdraw()
        for reference in self._handles.copy():
            if handle := reference():
                handle.close()
        _process.agents.discard(self)

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


class Region:
    """Registered memory. Any number of peers reach it by its `descriptor`.

    Its agent keeps it until `withdraw`, since a peer may be using it.
    """

    def __init__(
        self, agent: Agent, native: _native.Region, nbytes: int, page_bytes: int | None
    ) -> None:
        self._agent, self._native = agent, native
        self.nbytes, self.page_bytes = nbytes, page_bytes
        self.descriptor: bytes = native.descriptor
        self.gpu: int | None = native.gpu

    def counter(self, offset: int = 0) -> int:
        """The 64-bit counter at that byte of host memory, to which peers' signals add."""
        return self._native.counter(offset)

    def counter_reaches(self, at_least: int, offset: int = 0) -> Request[int]:
        """Gives that counter's value once it is `at_least` so much."""
        request = self._agent._track(self._native.counter_reaches(offset, at_least))
        return Request(self._agent._native, request, int)

    def withdraw(self) -> None:
        """Fails the transfers that name it, here and at peers, and lets go of the tensor."""
        self._native.close()
        self._agent._regions.discard(self)

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()


def _check_regions(local: object, remote: object) -> None:
    if not (isinstance(local, Region) and isinstance(remote, RemoteRegion)):
        raise TypeError(
            "expected our Region first and then the peer's RemoteRegion, from Peer.region, "
            f"but got {type(local).__name__} and {type(remote).__name__}"
        )


class Batch:
    """What one transfer moves, in any number of regions. It may be used again."""

    def __init__(self) -> None:
        self._native = _native.Batch()

    def pages(
        self, local: Region, local_pages: Indices, remote: RemoteRegion, remote_pages: Indices
    ) -> Batch:
        """Adds pages by their indices at each end. The lists pair up, and the page sizes match."""
        _check_regions(local, remote)
        if local.page_bytes is None:
            raise BadArgument("the local region has no pages: register it with page_bytes")
        self._native.pages(local._native, local_pages, remote, remote_pages)
        return self

    def ranges(
        self,
        local: Region,
        local_offsets: Indices,
        remote: RemoteRegion,
        remote_offsets: Indices,
        lengths: Indices,
    ) -> Batch:
        """Adds ranges of bytes. The three lists pair up."""
        _check_regions(local, remote)
        self._native.ranges(local._native, local_offsets, remote, remote_offsets, lengths)
        return self


class Peer:
    """Another agent. Its transfers carry on when a NIC dies, and fail once it is lost itself."""

    def __init__(self, agent: Agent, native: _native.Peer) -> None:
        self._agent, self._native = agent, native
        self.name: str = native.name

    def region(self, descriptor: bytes) -> RemoteRegion:
        """The region of this peer's that has `descriptor`."""
        return self._native.region(descriptor)

    def write(
        self,
        batch: Batch,
        *,
        notify: bytes | None = None,
        signal: Signal | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to copy `batch` to the peer. GPU work on its pages must have ended.

        Once all is in place the peer gets the notification `notify`, and `signal`, which is
        `(region, offset, add)`, adds to its counter. After `timeout` seconds it is cancelled.
        """
        return self._start(batch, False, notify, signal, timeout)

    def read(
        self,
        batch: Batch,
        *,
        notify: bytes | None = None,
        signal: Signal | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to copy `batch` from the peer. Otherwise as `write`."""
        return self._start(batch, True, notify, signal, timeout)

    def notify(self, data: bytes, *, timeout: float | None = None) -> Transfer:
        """Sends a notification alone. It comes after the pages of all earlier transfers."""
        return self.write(Batch(), notify=data, timeout=timeout)

    def cancel(self) -> None:
        """Cancels all of its transfers that are under way."""
        self._native.cancel()

    def _start(
        self,
        batch: Batch,
        is_read: bool,
        notify: bytes | None,
        signal: Signal | None,
        timeout: float | None,
    ) -> Transfer:
        check_timeout(timeout)
        request = self._native.start(batch._native, is_read, notify, signal, timeout)
        return Transfer(self._agent._track(request))

    def __repr__(self) -> str:
        return f"Peer({self.name!r})"
