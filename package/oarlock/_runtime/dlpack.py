"""NumPy arrays over the host memory of DLPack tensors.

``np.from_dlpack`` refuses bfloat16, and before NumPy 2.2.5 makes every array read-only.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from oarlock._dtypes import Array, DType, bfloat16
from oarlock._runtime.assumptions import require

_VERSION = (1, 0)
_READ_ONLY = 1  # a flag of DLManagedTensorVersioned
#: By DLPack's type code and number of bits.
DTYPES: dict[tuple[int, int], DType] = {
    **{(0, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (4, 16): bfloat16,
    **{(5, bits): np.dtype(f"complex{bits}") for bits in (64, 128)},
    (6, 8): np.dtype(bool),
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer(Protocol):
    """A tensor that can be exported."""

    @property
    def __dlpack__(self) -> Callable[..., object]: ...


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule that has no version starts."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Owner:
    """The base of an array. It holds the capsule, which releases the memory when it is freed."""

    def __init__(self, capsule: object, interface: dict[str, object]) -> None:
        self._capsule = capsule
        self.__array_interface__ = interface


def _export(producer: Producer) -> tuple[object, _Tensor, bool]:
    """Return a capsule, the tensor within it, and whether that is read-only."""
    try:
        capsule = producer.__dlpack__(max_version=_VERSION)
    except TypeError:  # it is older than DLPack 1.0
        capsule = producer.__dlpack__()
    if _capsule_name(capsule) != b"dltensor_versioned":
        # Such a capsule cannot say that its memory may be written.
        return capsule, _Tensor.from_address(capsule_pointer(capsule, b"dltensor")), True
    managed = _Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
    library = type(producer).__module__.partition(".")[0]
    require(managed.major == _VERSION[0], "a tensor is exported as DLPack 1 on request", library)
    return capsule, managed.tensor, bool(managed.flags & _READ_ONLY)


@functools.cache
def _check_structs() -> None:
    """Read a known array, following no pointer until the plain fields have proved right."""
    probe = np.zeros((2, 6), np.int16)[:, ::2]
    _capsule, tensor, _ = _export(probe)
    found = tensor.data + tensor.byte_offset, tensor.rank, tensor.code, tensor.bits, tensor.lanes
    holds = found == (probe.ctypes.data, 2, 0, 16, 1)
    holds = holds and (tensor.shape[:2], tensor.strides[:2]) == ([2, 3], [6, 2])
    require(holds, "a DLPack capsule has the layout of dlpack.h", "NumPy")


def host_array(producer: Producer) -> Array:
    """Return an array that shares a host tensor's memory, and keeps it alive."""
    _check_structs()
    capsule, tensor, read_only = _export(producer)
    dtype = DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        name = getattr(producer, "dtype", f"DLPack type {tensor.code} with {tensor.bits} bits")
        raise TypeError(f"a tensor of {name} is not supported; cast it to float32 first")
    shape = tuple(tensor.shape[: tensor.rank])
    if 0 in shape:  # it may have no address
        return np.empty(shape, dtype)
    strides = None  # which means C order, to DLPack and to NumPy
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.rank])
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, read_only),
        "shape": shape,
        "strides": strides,
        "typestr": "=u2" if dtype == bfloat16 else dtype.str,
    }
    return np.asarray(_Owner(capsule, interface)).view(dtype)
