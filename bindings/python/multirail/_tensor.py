"""Finds where a tensor's bytes are, without a copy."""

import ctypes
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import BadTensor


class Memory(NamedTuple):
    address: int
    shape: Sequence[int]
    item_bytes: int
    owner: object
    """What keeps the bytes allocated."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def locate(tensor: Any) -> Memory:
    """Asks by each protocol that `tensor` has, until one answers."""
    refusal = None
    for protocol in (_by_buffer, _by_dlpack, _by_cuda_array_interface):
        try:
            if memory := protocol(tensor):
                # A PyTorch tensor can be given another storage, which would free this one.
                storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else None
                return memory._replace(owner=(memory.owner, storage))
        except BadTensor:
            raise
        except (BufferError, RuntimeError, ValueError) as error:
            refusal = refusal or error
    if refusal:
        raise BadTensor(f"the tensor does not share its memory: {refusal}") from refusal
    raise TypeError(
        f"a {type(tensor).__name__} has none of the buffer protocol, DLPack and "
        "__cuda_array_interface__"
    )


def _check(shape: Sequence[int], strides: Sequence[int] | None, unit: int, frozen: bool) -> None:
    """`unit` is the size of an item, in the unit of `strides`."""
    if frozen:
        raise BadTensor("the tensor is read-only, and peers may write to any region")
    if 0 in shape:
        raise BadTensor("the tensor is empty")
    for size, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if size > 1 and stride != unit:
            raise BadTensor(
                "the tensor is not contiguous in C order: register the one that it is a view of"
            )
        unit *= size


def _by_buffer(tensor: Any) -> Memory | None:
    try:
        view = memoryview(tensor)
    except TypeError:
        return None
    shape = view.shape or ()
    _check(shape, view.strides, view.itemsize, view.readonly)
    # The names of fields stand between colons.
    if "O" in re.sub(":[^:]*:", "", view.format):
        raise BadTensor("the tensor holds Python objects")
    # While the view lives, a bytearray cannot be resized, nor an mmap closed.
    return Memory(ctypes.addressof(ctypes.c_char.from_buffer(view)), shape, view.itemsize, view)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


_FLAG_READ_ONLY = 1
_CPU_CUDA_AND_PINNED = (1, 2, 3)
# Setting types on the functions of `ctypes.pythonapi` would change them for other modules too.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _by_dlpack(tensor: Any) -> Memory | None:
    if not hasattr(tensor, "__dlpack__"):
        return None
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:
        capsule = tensor.__dlpack__()
    if _capsule_name(capsule) == b"dltensor":
        flags, it = 0, _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    else:
        pointer = _capsule_pointer(capsule, b"dltensor_versioned")
        managed = _DLManagedTensorVersioned.from_address(pointer)
        if managed.major != 1:
            raise BufferError(f"it gives version {managed.major} of DLPack, not 1")
        flags, it = managed.flags, managed.dl_tensor
    if it.device_type not in _CPU_CUDA_AND_PINNED:
        raise BadTensor(f"DLPack's device type {it.device_type} is neither the host nor a CUDA GPU")
    item_bytes, odd_bits = divmod(it.bits * it.lanes, 8)
    if odd_bits:
        raise BadTensor("the tensor's items are not whole bytes: register a view of it as bytes")
    shape, strides = it.shape[: it.ndim], it.strides[: it.ndim] if it.strides else None
    _check(shape, strides, 1, bool(flags & _FLAG_READ_ONLY))
    # A capsule that nobody has renamed calls the tensor's deleter when it is freed.
    return Memory(it.data + it.byte_offset, shape, item_bytes, (capsule, tensor))


def _by_cuda_array_interface(tensor: Any) -> Memory | None:
    interface = getattr(tensor, "__cuda_array_interface__", None)
    if interface is None:
        return None
    (address, is_read_only), shape = interface["data"], interface["shape"]
    item_bytes = int(interface["typestr"][2:].partition("[")[0])
    _check(shape, interface.get("strides"), item_bytes, is_read_only)
    return Memory(address, shape, item_bytes, tensor)
