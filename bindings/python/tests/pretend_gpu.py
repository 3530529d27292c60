"""Arrays on efa-sim's pretend GPU, with as much of CuPy's interface as the example uses."""

import ctypes
from typing import Any

import numpy as np

_cuda = ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if error := getattr(_cuda, name)(*arguments):
        raise RuntimeError(f"{name} gave {error}")


_context = ctypes.c_void_p()
_call("cuInit", 0)
_call("cuDevicePrimaryCtxRetain", ctypes.byref(_context), 0)
_call("cuCtxSetCurrent", _context)


class asarray:
    def __init__(self, values: object) -> None:
        self._host, self._address = np.array(values), ctypes.c_void_p()
        self._size = ctypes.c_size_t(self._host.nbytes)
        _call("cuMemAlloc_v2", ctypes.byref(self._address), self._size)
        _call("cuMemcpyHtoD_v2", self._address, self._host.ctypes, self._size)
        self.__cuda_array_interface__ = {
            **self._host.__array_interface__,
            "data": (self._address.value, False),
        }

    def tolist(self) -> Any:
        _call("cuMemcpyDtoH_v2", self._host.ctypes, self._address, self._size)
        return self._host.tolist()
