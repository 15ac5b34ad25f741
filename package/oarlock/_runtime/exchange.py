"""Arrays over other frameworks' tensors, kept up to date through DLPack's C exchange table.

Exporting a tensor in Python takes longer than updating a small one. So each position keeps its
array, and native code compares the tensor that is there now with the last one.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types

from oarlock._dtypes import COMPUTE, Array, DType
from oarlock._runtime import devices, dlpack
from oarlock._runtime.assumptions import require
from oarlock._runtime.compiler import kernel, scalar
from oarlock._runtime.memory import call, load, stack, store
from oarlock._runtime.objects import index_at, item, point, type_of

Sizes = tuple[int, ...]
_MAX_RANK = 8
#: The first three words are those of a DLTensor.
_RECORD = np.dtype(
    [
        ("data", np.int64),
        ("device", np.int32, 2),
        ("rank", np.int32),
        ("type", np.uint8, 4),
        ("shape", np.int64, _MAX_RANK),
        ("strides", np.int64, _MAX_RANK),
        ("state", np.int64),
    ]
)
_RECORD_BYTES = _RECORD.itemsize
_DATA, _DEVICE, _KIND, _SHAPE, _STRIDES, _OFFSET = range(6)  # words of a DLTensor
_STATE = _SHAPE + 2 * _MAX_RANK
# When its tensor moves, a fresh array is made anew, a movable one is pointed there, and a
# following one needs nothing.
_STALE, _UNREADABLE, _FRESH, _MOVABLE, _FOLLOWING = range(5)
_DESCRIBE = 5  # a word of DLPackExchangeAPI
_CUDA = 2

#: The functions from `_describer` that have been found to work as assumed.
_checked: set[int] = set()

_int = types.int64
_set_item = types.ExternalFunction("PyList_SetItem", types.int32(_int, _int, _int))
_add_reference = types.ExternalFunction("Py_IncRef", types.void(_int))
_error_occurred = types.ExternalFunction("PyErr_Occurred", _int())
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())


def _describer(kind: type) -> int:
    """Return the C function that fills a DLTensor from a tensor, or 0 if its type offers none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return 0
    table = dlpack.capsule_pointer(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(table).value != 1:
        return 0
    return ctypes.c_int64.from_address(table + 8 * _DESCRIBE).value


@scalar
def _copy_words(source: int, target: int, count: int) -> bool:
    """Copy words, and say whether any changed."""
    differences = 0
    for index in range(count):
        word = load(source, index, np.int64)
        differences |= word ^ load(target, index, np.int64)
        store(target, index, word)
    return differences != 0


@scalar
def _update_record(described: int, record: int, array: int) -> int:
    """Bring a record up to date, and return what state its array is in."""
    rank, strides = load(described, 2 * _KIND, np.int32), load(described, _STRIDES, np.int64)
    data = load(described, _DATA, np.int64)
    if not data or rank > _MAX_RANK or (rank and not strides):
        return _UNREADABLE
    data += load(described, _OFFSET, np.int64)
    state: int = load(record, _STATE, np.int64)
    changed = _copy_words(described + 8 * _DEVICE, record + 8 * _DEVICE, 2)
    changed |= _copy_words(load(described, _SHAPE, np.int64), record + 8 * _SHAPE, rank)
    changed |= _copy_words(strides, record + 8 * (_SHAPE + _MAX_RANK), rank)
    moved = data != load(record, _DATA, np.int64)
    store(record, _DATA, data)
    if changed or state < _FRESH or (moved and state == _FRESH):
        return _STALE
    if moved and state == _MOVABLE:
        point(array, data)
    return state


@kernel(nogil=False, _nrt=False)
def _swap(
    describe: int, kind: int, records: int, chosen: int, count: int, items: int, arrays: int
) -> int:
    """Replace each tensor in a list by its array, and count those that have no fresh one."""
    described, left = stack(64), 0
    for position in range(count):
        index = index_at(chosen, position)
        tensor, array, state = item(items, position), item(arrays, index), _UNREADABLE
        record = records + index * _RECORD_BYTES
        if describe and (not kind or type_of(tensor) == kind):
            call(describe, (tensor, described))
            if _error_occurred():
                _clear_error()
            else:
                state = _update_record(described, record, array)
        store(record, _STATE, np.int64(state))
        if state < _FRESH:
            left += 1
        else:
            _add_reference(array)
            _set_item(items, position, array)
    return left


class _Pointer(ctypes.Structure):
    """The start of a record, under the names that CuPy's pointers have."""

    _fields_ = (("ptr", ctypes.c_int64), ("kind", ctypes.c_int32), ("device_id", ctypes.c_int32))


class DeviceWindow:
    """What a step reads of a GPU array, with a record's latest address.

    It spares making a CuPy array, which takes 12 us, each time that a gradient moves.
    """

    __slots__ = ("addresses", "data", "dtype", "shape", "strides")

    def __init__(
        self, records: Array, index: int, dtype: DType, shape: Sizes, strides: Sizes
    ) -> None:
        self.data = _Pointer.from_buffer(records[index : index + 1].view(np.uint8).data)
        #: The latest address at every position of the list, for reading them all at once.
        self.addresses = records["data"]
        self.dtype = dtype
        self.shape = shape
        self.strides = strides

    def array(self) -> Array:
        """Return a CuPy array that does not own the memory."""
        cupy, axes = devices.cupy_module(), zip(self.shape, self.strides, strict=True)
        size = self.dtype.itemsize + sum((length - 1) * stride for length, stride in axes)
        memory = cupy.cuda.UnownedMemory(self.data.ptr, size, None, self.data.device_id)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        array: Array = cupy.ndarray(self.shape, self.dtype, pointer, self.strides)
        return array


def _window(records: Array, index: int) -> Array | DeviceWindow | None:
    """Return an array that does not own the memory that a record describes, if there can be one."""
    record = records[index]
    dtype = dlpack.DTYPES.get(tuple(record["type"][:2].tolist()))
    rank = record["rank"]
    data = int(record["data"])
    shape = tuple(record["shape"][:rank].tolist())
    device = record["device"][0]
    if dtype is None or dtype not in COMPUTE or not all(shape):
        return None
    strides = tuple((record["strides"][:rank] * dtype.itemsize).tolist())
    if device in devices.DLPACK_HOST:
        interface = {"data": (data, True), "shape": shape, "strides": strides, "version": 3}
        interface["typestr"] = f"=u{dtype.itemsize}"
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
    if device != _CUDA:
        return None
    return DeviceWindow(records, index, dtype, shape, strides)


class _Positions:
    """Methods take the sorted indices of some positions, or None for all, and an item for each."""

    def __init__(self, kind: type) -> None:
        self._describe = _describer(kind)
        self._library = kind.__module__.partition(".")[0]
        self._records: Array = np.zeros(0, _RECORD)
        self._address = 0
        self._arrays: list[Any] = []

    def reserve(self, count: int) -> None:
        """Have this many positions. When the records must grow, all the arrays are made anew."""
        if count > len(self._records):
            self._records = np.zeros(2 * count, _RECORD)
            self._address = devices.address(self._records)
        self._arrays += [None] * (count - len(self._arrays))

    def _swap(self, chosen: list[int] | None, items: list[Any], kind: int) -> list[tuple[int, int]]:
        """Put the fresh arrays into a list. Return the position and index of each other item."""
        listed, count = 0 if chosen is None else id(chosen), len(items)
        assert count == len(self._arrays if chosen is None else chosen)
        left = _swap(
            self._describe, kind, self._address, listed, count, id(items), id(self._arrays)
        )
        if not left:
            return []
        indices = np.arange(count) if chosen is None else np.array(chosen)
        positions = np.flatnonzero(self._records["state"][indices] < _FRESH)
        return list(zip(positions.tolist(), indices[positions].tolist(), strict=True))


class Views(_Positions):
    """Arrays that keep the memory of their tensors alive."""

    def _check_layout(self, index: int, exported: Array) -> None:
        """Compare, once for each framework, what its table describes with what it exports."""
        if self._describe not in _checked and exported.size:
            record = self._records[index]
            shape = tuple(record["shape"][: record["rank"]].tolist())
            holds = (record["data"], shape) == (devices.address(exported), exported.shape)
            require(holds, "DLPack's exchange table has the layout of dlpack.h", self._library)
            _checked.add(self._describe)

    def of(self, chosen: list[int] | None, tensors: list[Any]) -> list[Array]:
        """Return the array of each tensor, which must be of the framework's type."""
        items = tensors.copy()
        for position, index in self._swap(chosen, items, 0):
            new, old = devices.adopt(items[position]), self._arrays[index]
            if (
                not new.size
                and old is not None
                and (old.shape, old.dtype) == (new.shape, new.dtype)
            ):
                new = old  # an empty tensor gets another address at each export
            items[position] = self._arrays[index] = new
            if self._records["state"][index] == _STALE:
                self._check_layout(index, new)
                self._records["state"][index] = _FRESH
        return items


class BorrowedViews(_Positions):
    """Arrays that own nothing, so that a tensor is freed as soon as its framework lets go."""

    def __init__(self, kind: type) -> None:
        super().__init__(kind)
        self._kind = kind

    def of(self, chosen: list[int] | None, objects: list[object]) -> list[object]:
        """Return the list with an array for each plain dense float tensor.

        The arrays last until the next call, and only while the caller holds the tensors.
        """
        items = objects.copy()
        for position, index in self._swap(chosen, items, id(self._kind)):
            states = self._records["state"]
            window = _window(self._records, index) if states[index] == _STALE else None
            if window is not None:
                items[position] = self._arrays[index] = window
                states[index] = _MOVABLE if isinstance(window, np.ndarray) else _FOLLOWING
        return items


@contextlib.contextmanager
def in_order(stream: int, place: str) -> Iterator[None]:
    """Put the GPU work of a block after all that is on a stream, and before all that follows."""
    cuda = devices.cupy_module().cuda
    with devices.using(place):
        devices.refuse_capture(stream)
        ours = cuda.get_current_stream()
        if ours.ptr == stream:
            yield
            return
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, stream)
        ours.wait_event(event)
        try:
            yield
        finally:
            ours.record(event)
            cuda.runtime.streamWaitEvent(stream, event.ptr)


def allocating(allocate: Callable[[int], Any]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which GPU memory comes from a function that makes a tensor of bytes."""
    cuda = devices.cupy_module().cuda

    def allocator(size: int) -> object:
        tensor = allocate(size)
        memory = cuda.UnownedMemory(tensor.data_ptr(), size, tensor, cuda.runtime.getDevice())
        return cuda.MemoryPointer(memory, 0)

    context: contextlib.AbstractContextManager[object] = cuda.using_allocator(allocator)
    return context
