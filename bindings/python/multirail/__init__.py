"""Moves pages of tensors between hosts, such as a KV cache from prefill to decode, over every NIC.

An `Agent` registers tensors as `Region`s, and adds each `Peer` by its address. A `Batch` lists
pages at both ends, and one `Transfer` writes or reads them all.
"""

try:
    from ._native import RemoteRegion
except ImportError as error:
    if "libfabric" not in str(error) and "libhwloc" not in str(error):
        raise
    raise ImportError(
        f"multirail needs libfabric 1.22 or later and hwloc 2: {error}\n"
        "  libfabric  On EC2, run AWS's EFA installer. Elsewhere install the distribution's\n"
        "             package (libfabric1 or libfabric), or name a folder in LD_LIBRARY_PATH.\n"
        "  hwloc      sudo apt-get install libhwloc15, or sudo dnf install hwloc-libs"
    ) from None

from ._agent import Agent, Batch, Device, Notification, Peer, Region, device_near, devices
from ._errors import (
    BadAddress,
    BadArgument,
    BadDescriptor,
    BadTensor,
    Cancelled,
    Closed,
    DeviceError,
    Error,
    OutOfBounds,
    PeerLost,
    RegionWithdrawn,
    RegistrationFailed,
    TimedOut,
)
from ._requests import Request, Transfer

__all__ = [
    "Agent",
    "BadAddress",
    "BadArgument",
    "BadDescriptor",
    "BadTensor",
    "Batch",
    "Cancelled",
    "Closed",
    "Device",
    "DeviceError",
    "Error",
    "Notification",
    "OutOfBounds",
    "Peer",
    "PeerLost",
    "Region",
    "RegionWithdrawn",
    "RegistrationFailed",
    "RemoteRegion",
    "Request",
    "TimedOut",
    "Transfer",
    "device_near",
    "devices",
]
