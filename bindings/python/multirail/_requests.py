"""Waiting, in a thread or under asyncio."""

import asyncio
import itertools
import math
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from . import _native
from ._errors import BadArgument, TimedOut

T = TypeVar("T")

# Signal handlers run between waits of this length.
_SLICE_SECONDS = 0.05


class _Sleepers:
    """The tasks of one event loop that wait for requests."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _native.Wakeups()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.wakeups.take():
            future = self.futures.get(key)
            if future and not future.done():
                future.set_result(None)


_sleepers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers]()
_keys = itertools.count()


async def _ended(request: _native.Request) -> None:
    loop, key = asyncio.get_running_loop(), next(_keys)
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    try:
        while not request.poll(sleepers.wakeups, key):
            sleepers.futures[key] = future = loop.create_future()
            await future
    finally:
        sleepers.futures.pop(key, None)


def _block(request: _native.Request, timeout: float | None = None) -> None:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not request.wait(min(_SLICE_SECONDS, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            raise TimedOut(f"nothing came within {timeout} seconds")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise BadArgument(f"a timeout is None or 0 seconds or more, not {timeout}")


class Request(Generic[T]):
    """A wait for a notification or a counter. Block on it with `wait`, or await it.

    A wait that times out, is interrupted or is cancelled takes nothing, and may be repeated.
    """

    def __init__(
        self, agent: _native.Agent, native: _native.Request, convert: Callable[[Any], T]
    ) -> None:
        self._agent, self._native, self._convert = agent, native, convert
        self._is_delivered = False

    def wait(self, timeout: float | None = None) -> T:
        """Blocks until there is a result, or raises `TimedOut` after `timeout` seconds."""
        check_timeout(timeout)
        try:
            _block(self._native, timeout)
            return self._deliver()
        except BaseException:
            self._put_back()
            raise

    def __await__(self) -> Generator[Any, None, T]:
        try:
            yield from _ended(self._native).__await__()
            return self._deliver()
        except BaseException:
            self._put_back()
            raise

    def _deliver(self) -> T:
        result = self._convert(self._native.result())
        # Signal handlers run at calls and in loops, so none comes between here and the caller.
        self._is_delivered = True
        return result

    def _put_back(self) -> None:
        if not self._is_delivered:
            self._agent.put_back(self._native)


class Transfer:
    """A write or a read that has started. Ask `done`, block on it with `wait`, or await it.

    However a wait ends, the local pages are then the caller's again: Ctrl-C, or cancelling the task
    that awaits it, cancels the transfer and waits for its end. If it is dropped, it goes on.
    """

    def __init__(self, native: _native.Request) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether it has ended, well or not. `wait` then tells which, at once."""
        return self._native.wait(0)

    def cancel(self) -> None:
        """Has it end with `Cancelled`, within half a second, unless it has ended."""
        self._native.cancel()

    def wait(self) -> None:
        """Blocks until it has ended, and raises what failed it."""
        try:
            _block(self._native)
        except BaseException:
            self._native.cancel_and_wait()
            raise
        self._native.result()

    def __await__(self) -> Generator[Any, None, None]:
        cancellation = None
        while True:
            try:
                yield from _ended(self._native).__await__()
                break
            except asyncio.CancelledError as error:
                cancellation = error
                self.cancel()
            except BaseException:
                self._native.cancel_and_wait()
                raise
        if cancellation:
            raise cancellation
        self._native.result()
