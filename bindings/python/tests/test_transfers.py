"""Waiting, cancelling, errors, and how a process ends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from support import Pair, python

import multirail


class Transfers(Pair):
    async def test_a_notification_and_a_signal_follow_their_pages(self) -> None:
        counters = self.theirs.register(np.zeros(2, np.uint64))
        add = (self.peer.region(counters.descriptor), 8, 5)
        writing = self.peer.write(self.batch, notify=b"done", signal=add)
        self.assertEqual(await counters.counter_reaches(5, offset=8), 5)
        self.assertEqual(self.cache[1].tolist(), self.source[0].tolist())
        note = await self.theirs.notification()
        self.assertEqual((note.sender, note.data, counters.counter()), ("ours", b"done", 0))
        await asyncio.gather(writing, asyncio.ensure_future(writing))
        await self.theirs.add_peer(note.address).notify(b"thanks")
        self.assertEqual((await self.ours.notification()).data, b"thanks")

    async def test_waits_that_are_given_up_lose_no_notification(self) -> None:
        with self.assertRaises(asyncio.TimeoutError):
            await asyncio.wait_for(self.theirs.notification(), 0.01)
        self.assertRaises(multirail.TimedOut, self.theirs.notification().wait, 0.01)
        self.assertEqual(self.theirs.notifications(), [])
        sent = [bytes([it]) for it in range(100)]
        waits = asyncio.gather(*(self.theirs.notification() for _ in sent))
        await asyncio.gather(*map(self.peer.notify, sent))
        self.assertEqual(sorted(it.data for it in await waits), sent)

    def test_notifications_are_taken_in_order(self) -> None:
        sent, taken = [b"a", b"b", b"c"], list[bytes]()
        for data in sent:
            self.peer.notify(data)
        while len(taken) < len(sent):
            taken += [it.data for it in self.theirs.notifications()]
        self.assertEqual(taken, sent)

    async def test_cancelling_a_task_ends_its_transfer_first(self) -> None:
        with self.stopped_peer() as (_, peer, batch):
            reading = peer.read(batch)
            task = asyncio.ensure_future(reading)
            await asyncio.sleep(0)
            while task.cancel():
                await asyncio.sleep(0.01)
            self.assertTrue(task.cancelled() and reading.done())
            self.assertRaises(multirail.Cancelled, reading.wait)
            if sys.version_info >= (3, 11):
                reading = peer.read(batch)
                with self.assertRaises(TimeoutError):
                    async with asyncio.timeout(0.01):
                        await reading
                self.assertTrue(reading.done())
            await self.peer.write(self.batch)

    def test_ctrl_c_ends_a_wait_and_its_transfer(self) -> None:
        with self.stopped_peer() as (_, peer, batch):
            reading = peer.read(batch)
            for wait in (self.ours.notification().wait, reading.wait):
                previous = signal.signal(signal.SIGINT, signal.default_int_handler)
                self.addCleanup(signal.signal, signal.SIGINT, previous)
                with self.assertRaises(KeyboardInterrupt):
                    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                    wait()
            self.assertTrue(reading.done())

    def test_ctrl_c_as_a_notification_comes_does_not_lose_it(self) -> None:
        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt_and_notify() -> None:
            os.kill(os.getpid(), signal.SIGINT)
            for data in (b"first", b"second"):
                self.peer.notify(data)

        # The handler runs only once the slice has ended, which is when it takes a notification.
        with mock.patch("multirail._requests._SLICE_SECONDS", 30):
            request = self.theirs.notification()
            with self.assertRaises(KeyboardInterrupt):
                threading.Timer(0.2, interrupt_and_notify).start()
                request.wait()
        self.assertEqual(self.theirs.notification().wait(30).data, b"first")
        self.assertEqual(request.wait(30).data, b"second")

    async def test_any_exception_in_an_await_ends_the_transfer(self) -> None:
        with self.stopped_peer() as (_, peer, batch):
            reading = peer.read(batch)
            awaiting = reading.__await__()
            next(awaiting)
            self.assertRaises(KeyboardInterrupt, awaiting.throw, KeyboardInterrupt())
            self.assertTrue(reading.done())
            self.assertRaises(multirail.Cancelled, reading.wait)

    def test_a_close_that_was_interrupted_can_be_repeated(self) -> None:
        with mock.patch.object(multirail.Region, "withdraw", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, self.ours.close)
        self.ours.close()
        self.assertRaises(multirail.RegionWithdrawn, self.local.counter)

    async def test_one_thread_cancels_what_another_and_a_task_wait_for(self) -> None:
        with self.stopped_peer() as (_, peer, batch):
            reading = peer.read(batch)
            waits = asyncio.gather(reading, asyncio.to_thread(reading.wait), return_exceptions=True)
            await asyncio.sleep(0.02)
            reading.cancel()
            self.assertEqual([type(it) for it in await waits], [multirail.Cancelled] * 2)

    def test_a_wait_releases_the_gil(self) -> None:
        # With so long an interval, the GIL changes hands only where its holder lets go.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(self.theirs.notification().wait, 20)
            self.peer.notify(b"from the main thread")
            self.assertEqual(waiting.result().data, b"from the main thread")

    def test_a_timeout_a_cancel_and_a_death_are_told_apart(self) -> None:
        with self.stopped_peer() as (pid, peer, batch):
            self.assertRaises(multirail.TimedOut, peer.read(batch, timeout=0.01).wait)
            reading = peer.read(batch)
            self.assertFalse(reading.done())
            peer.cancel()
            self.assertRaises(multirail.Cancelled, reading.wait)
            os.kill(pid, signal.SIGKILL)
            self.assertRaisesRegex(multirail.PeerLost, '"other"', peer.read(batch).wait)
            self.assertIs(self.ours.peer("other"), peer)
            self.assertEqual([self.ours.remove_peer("other") for _ in "12"], [True, False])

    def test_errors_name_their_cause(self) -> None:
        self.assertRaises(multirail.BadAddress, self.ours.add_peer, self.theirs.address[:-1])
        self.assertRaises(multirail.BadDescriptor, self.peer.region, self.local.descriptor)
        self.assertRaises(multirail.BadArgument, multirail.Agent, "")
        self.assertRaises(multirail.BadArgument, self.peer.notify, bytes(1 << 20))
        self.assertRaises(multirail.BadArgument, self.peer.notify, b"", timeout=-1)
        self.assertRaises(multirail.DeviceError, multirail.Agent, "x", len(multirail.devices()))
        self.peer.write(self.batch).wait()
        self.target.withdraw()
        self.assertRaises(multirail.RegionWithdrawn, self.peer.write(self.batch).wait)
        self.assertRaises(multirail.RegionWithdrawn, self.target.counter)

    def test_closing_ends_the_waits_of_other_threads_and_tells_peers(self) -> None:
        self.peer.write(self.batch).wait()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(self.theirs.notification().wait)
            self.theirs.close()
            self.assertRaises(multirail.Closed, waiting.result)
        self.assertRaises(multirail.Closed, self.theirs.register, bytearray(1))
        self.assertRaises(multirail.PeerLost, self.peer.notify(b"").wait)

    def test_a_process_forks_and_exits_cleanly_with_transfers_in_flight(self) -> None:
        script = """
            import multirail, os, sys, threading, warnings
            ours, theirs = multirail.Agent("ours"), multirail.Agent("theirs")
            peer, size = ours.add_peer(theirs.address), 8 << 20
            remote = peer.region(theirs.register(bytearray(size)).descriptor)
            local = ours.register(bytearray(size))
            batch = multirail.Batch().ranges(local, [0], remote, [0], [size])
            peer.write(batch).wait()
            warnings.simplefilter("ignore", DeprecationWarning)
            if os.fork() == 0:
                try:
                    peer.write(batch)
                except multirail.Closed as error:
                    sys.exit(print(error))
            assert os.wait()[1] == 0
            peer.write(batch).wait()

            def forever(call):
                try:
                    while True:
                        call().wait()
                except multirail.Error:
                    pass

            for call in (ours.notification, lambda: peer.read(batch)):
                threading.Thread(target=forever, args=(call,), daemon=True).start()
            in_flight = [peer.write(batch) for _ in range(50)]
        """
        ended = subprocess.run(python(script), capture_output=True, text=True, timeout=60)
        self.assertEqual((ended.returncode, ended.stderr), (0, ""))
        self.assertIn("the parent process's", ended.stdout)
