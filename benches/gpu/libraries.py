"""The few calls to CUDA's driver and to NCCL that the benchmark needs."""

import ctypes
from array import array
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

INT32 = 2
SUM = 0
NON_BLOCKING = 1


class Library:
    def __init__(self, path: Path | str) -> None:
        self.functions = ctypes.CDLL(str(path))

    def call(self, function: str, *arguments: Any) -> None:
        if status := self.functions[function](*arguments):
            raise RuntimeError(f"{function} failed with status {status}")


class Gpu(Library):
    def __init__(self) -> None:
        super().__init__("libcuda.so.1")
        self.context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.enter()

    def enter(self) -> None:
        self.call("cuCtxSetCurrent", self.context)

    def stream(self) -> c_void_p:
        stream = c_void_p()
        self.call("cuStreamCreate", byref(stream), NON_BLOCKING)
        return stream

    def allocate(self, size: int) -> c_uint64:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def fill(self, address: c_uint64, size: int, value: int, stream: c_void_p) -> None:
        self.call("cuMemsetD32Async", address, value, c_size_t(size // 4), stream)

    def read(self, address: c_uint64, size: int) -> "array[int]":
        numbers = array("i", bytes(size))
        self.call("cuMemcpyDtoH_v2", c_void_p(numbers.buffer_info()[0]), address, c_size_t(size))
        return numbers


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


class Nccl(Library):
    def unique_id(self) -> UniqueId:
        unique_id = UniqueId()
        self.call("ncclGetUniqueId", byref(unique_id))
        return unique_id

    def join(self, unique_id: UniqueId, rank: int, ranks: int) -> c_void_p:
        communicator = c_void_p()
        self.call("ncclCommInitRank", byref(communicator), c_int(ranks), unique_id, c_int(rank))
        return communicator
