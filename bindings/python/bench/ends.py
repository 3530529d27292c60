"""One end of a transfer in each library, as its own examples use it. All are held to tcp."""

import importlib
import os
import time
from typing import Any, Protocol


class End(Protocol):
    def __init__(self, name: str, pages: Any) -> None:
        """Registers `pages`, a NumPy array with a row for each."""

    def address(self) -> Any:
        """What the other end passes to `connect`."""

    def connect(self, address: Any) -> None: ...

    def write(self, ours: Any, theirs: Any) -> None:
        """Writes the pages with these indices, with a notification, and waits for the end."""

    def receive(self) -> int:
        """Waits for notifications, and says how many came."""


class Multirail:
    def __init__(self, name: str, pages: Any) -> None:
        self.module = importlib.import_module("multirail")
        self.agent = self.module.Agent(name)
        self.region = self.agent.register(pages)

    def address(self) -> Any:
        return self.agent.address, self.region.descriptor

    def connect(self, address: Any) -> None:
        self.peer = self.agent.add_peer(address[0])
        self.remote = self.peer.region(address[1])

    def start(self, ours: Any, theirs: Any) -> Any:
        batch = self.module.Batch().pages(self.region, ours, self.remote, theirs)
        return self.peer.write(batch, notify=b"done")

    def write(self, ours: Any, theirs: Any) -> None:
        self.start(ours, theirs).wait()

    def receive(self) -> int:
        self.agent.notification().wait()
        return 1


class Mooncake:
    def __init__(self, name: str, pages: Any) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_LOG_LEVEL="ERROR")
        self.module = importlib.import_module("mooncake.engine")
        self.engine, self.name = self.module.TransferEngine(), name
        self.base, self.page_bytes = pages.ctypes.data, pages[0].nbytes
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.check(self.engine.register_memory(self.base, pages.nbytes))

    def check(self, code: int) -> None:
        if code:
            raise RuntimeError(f"Mooncake gave {code}")

    def address(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def connect(self, address: Any) -> None:
        self.peer, self.remote = address

    def write(self, ours: Any, theirs: Any) -> None:
        code = self.engine.batch_transfer_sync(
            self.peer,
            (self.base + ours * self.page_bytes).tolist(),
            (self.remote + theirs * self.page_bytes).tolist(),
            [self.page_bytes] * len(ours),
            self.module.TransferOpcode.Write,
            self.module.TransferNotify(self.name, "done"),
        )
        self.check(code)

    def receive(self) -> int:
        # Its own threads receive, and spinning here would take a core from them.
        while not (notifications := self.engine.get_notifies()):
            time.sleep(50e-6)
        return len(notifications)


class Nixl:
    def __init__(self, name: str, pages: Any) -> None:
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        self.agent = importlib.import_module("nixl_cu12").nixl_agent(name)
        self.agent.register_memory([(pages.ctypes.data, pages.nbytes, 0, "")], "DRAM")
        self.pages = [(page.ctypes.data, page.nbytes, 0) for page in pages]

    def address(self) -> Any:
        return self.agent.get_agent_metadata(), self.pages

    def connect(self, address: Any) -> None:
        peer = self.agent.add_remote_agent(address[0])
        self.local = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", self.pages, "DRAM")
        self.remote = self.agent.prep_xfer_dlist(peer, address[1], "DRAM")

    def write(self, ours: Any, theirs: Any) -> None:
        ours, theirs = ours.astype("int32"), theirs.astype("int32")
        handle = self.agent.make_prepped_xfer(
            "WRITE", self.local, ours, self.remote, theirs, b"done"
        )
        state = self.agent.transfer(handle)
        while state == "PROC":
            os.sched_yield()
            state = self.agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL gave {state}")
        handle.release()

    def receive(self) -> int:
        while not (notifications := self.agent.get_new_notifs()):
            os.sched_yield()
        return sum(map(len, notifications.values()))


LIBRARIES: dict[str, type[End]] = {"multirail": Multirail, "mooncake": Mooncake, "nixl": Nixl}
