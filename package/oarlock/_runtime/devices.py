"""Where an array lives, how to move it, and the one lazy import of CUDA.

A place is ``"cpu"`` or ``"gpu:N"``. A GPU array is a CuPy array or, on Numba's CUDA simulator,
a NumPy array of a marked class.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, Protocol, cast

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._runtime import dlpack
from oarlock._runtime.assumptions import require

_INSTALL = "install Oarlock with its cuda extra: pip install '.[cuda]' in a checkout"
CACHE_LINE = 64
DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost
_DATA_OFFSET = object.__basicsize__  # in NumPy's PyArrayObject
_known_places = {"cpu"}


class DevicePointer(Protocol):
    """CuPy's pointer into the memory of a GPU."""

    ptr: int
    device_id: int

    def copy_from_host_async(self, source: int, size: int, stream: object) -> None: ...


class _Addressed(Protocol):
    @property
    def ptr(self) -> int: ...


class DeviceMemory(Protocol):
    """Anything that says where it lies as a CuPy array does."""

    @property
    def data(self) -> _Addressed: ...


class SimulatedArray(np.ndarray[Any, Any]):
    """Host memory that stands for the memory of ``gpu:0`` on the simulator."""

    @property
    def data(self) -> SimpleNamespace:  # type: ignore[override]
        """Where it lies, as a CuPy array says so."""
        return SimpleNamespace(ptr=address(self), device_id=0)


@functools.cache
def simulated() -> bool:
    """Say whether GPU kernels run on Numba's simulator."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def _shared(memory: object, shape: int | Sequence[int], dtype: DType) -> Array:
    """Replace the simulator's shared array, whose racing threads may each get their own."""
    caller = sys._getframe(1)
    fresh = np.empty(shape, str(dtype) if hasattr(dtype, "bitwidth") else dtype)
    allocations: dict[object, Array] = vars(memory)["_allocations"]
    return allocations.setdefault((caller.f_code, caller.f_lineno), fresh)


@functools.cache
def cuda() -> ModuleType:
    """Return ``numba.cuda``, ready to compile; this needs no driver."""
    if simulated():
        module = importlib.import_module("numba.cuda")
        shared = importlib.import_module("numba.cuda.simulator.kernelapi").FakeCUDAShared
        holds = isinstance(getattr(shared(0), "_allocations", None), dict)
        require(holds, "the simulator keeps shared arrays in _allocations", "Numba")
        shared.array = _shared
        return module
    if importlib.util.find_spec("_numba_cuda_redirector") is None:
        raise RuntimeError(f"the GPU needs numba-cuda; {_INSTALL}")
    # numba-cuda uses what NumPy 2.5 deprecates, and registers np.row_stack, which it removed.
    removed = "row_stack" not in vars(np)
    vars(np).setdefault("row_stack", np.vstack)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # Its .pth hook does not run from PYTHONPATH, which would leave Numba's own target.
            importlib.import_module("_numba_cuda_redirector")
            module = importlib.import_module("numba.cuda")
            importlib.import_module("numba.cuda.descriptor").cuda_target.target_context.refresh()
    finally:
        if removed:
            del vars(np)["row_stack"]
    return module


@functools.cache
def cupy_module() -> ModuleType:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(f"the GPU needs CuPy and numba-cuda; {_INSTALL}") from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"no usable GPU was found ({error}); install an NVIDIA driver, use place='cpu', "
            "or set NUMBA_ENABLE_CUDASIM=1 to run on the simulator"
        ) from error
    return cupy


def resolve(place: object) -> str:
    """Return ``place`` as ``"cpu"`` or ``"gpu:N"``, having checked that it exists."""
    if not isinstance(place, str):
        raise TypeError(f"place must be 'cpu', 'gpu' or 'gpu:N', not {place!r}")
    if place in _known_places:
        return place
    match = re.fullmatch(r"gpu(?::(\d+))?", place)
    if match is None:
        raise ValueError(f"place must be 'cpu', 'gpu' or 'gpu:N', not {place!r}")
    if simulated():
        current, count = 0, 1
    else:
        current, count = (
            cupy_module().cuda.runtime.getDevice(),
            cupy_module().cuda.runtime.getDeviceCount(),
        )
    index = int(match[1] or current)
    if index >= count:
        raise ValueError(f"place {place!r} does not exist; the last GPU here is gpu:{count - 1}")
    _known_places.add(f"gpu:{index}")
    return f"gpu:{index}"


def _is_cupy(array: object) -> bool:
    return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)


def is_array(obj: object) -> bool:
    """Say whether :func:`adopt` can take ``obj``."""
    return isinstance(obj, np.ndarray) or hasattr(obj, "__dlpack__")


def place_of(array: Array | np.generic) -> str:
    """Return the place of a NumPy or CuPy array."""
    if isinstance(array, np.ndarray | np.generic):
        return "gpu:0" if isinstance(array, SimulatedArray) else "cpu"
    return f"gpu:{array.device.id}"


def index_of(place: str) -> int:
    """Return the number of the GPU at a resolved place."""
    return int(place.removeprefix("gpu:"))


def namespace(array: Array | np.generic) -> ModuleType:
    """Return the module, NumPy or CuPy, whose functions take ``array``."""
    return np if isinstance(array, np.ndarray | np.generic) else cupy_module()


def using(place: str) -> contextlib.AbstractContextManager[object]:
    """Return a context in which new CuPy arrays and launches go to ``place``."""
    if place == "cpu" or simulated():
        return contextlib.nullcontext()
    device: contextlib.AbstractContextManager[object] = cupy_module().cuda.Device(index_of(place))
    return device


def mark(array: Array | np.generic, place: str) -> Array:
    """Return a result computed on ``place`` as an array of that place, with no copy."""
    if place == "cpu":
        return np.asarray(array)
    return np.asarray(array).view(SimulatedArray) if simulated() else cast(Array, array)


def move(array: Array, place: str) -> Array:
    """Return ``array`` if it is on ``place``, else a copy there."""
    if place == "cpu" and type(array) is np.ndarray:
        return array
    place = resolve(place)
    if place_of(array) == place:
        return array
    if simulated():
        return mark(np.array(array), place)
    if place == "cpu":
        return cast(Array, array.get())  # type: ignore[attr-defined]  # CuPy's method
    with using(place):
        # CuPy stages other host memory, but reads pinned memory later, when it may have changed.
        return cast(Array, cupy_module().array(array, blocking=_is_pinned(array)))


def _is_pinned(array: Array) -> bool:
    if not isinstance(array, np.ndarray) or not array.size:
        return False
    runtime = cupy_module().cuda.runtime
    return bool(runtime.pointerGetAttributes(address(array)).type == runtime.memoryTypeHost)


def copy(array: Array, order: Literal["C", "F", "A", "K"] = "C") -> Array:
    """Return a copy in the same place. CuPy's own goes to the current device."""
    if type(array) is np.ndarray:
        return array.copy(order)
    with using(place_of(array)):
        return array.copy(order)


def empty(shape: int | Sequence[int], dtype: DType, place: str) -> Array:
    """Return an uninitialised C-ordered array on ``place``."""
    place = resolve(place)
    if place == "cpu" or simulated():
        return mark(np.empty(shape, dtype), place)
    with using(place):
        return cast(Array, cupy_module().empty(shape, dtype))


def zeros(shape: int | Sequence[int], dtype: DType, place: str) -> Array:
    """Return a C-ordered array of zeros on ``place``."""
    array = empty(shape, dtype, place)
    with using(place):
        array.fill(0)
    return array


def aligned(shape: Sequence[int], dtype: DType, make: Callable[[int], Array]) -> Array:
    """Return a host array that starts on a cache line, within the bytes that ``make`` gives."""
    size = math.prod(shape) * dtype.itemsize
    block = make(size + CACHE_LINE)
    start = -address(block) % CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


def pointer(array: Array) -> DevicePointer:
    """Return the pointer to a GPU array's first element."""
    return cast(DevicePointer, array.data)


def address(array: Array | DeviceMemory) -> int:
    """Return the address of the first element."""
    if isinstance(array, np.ndarray):  # `ctypes.data` is slow
        return ctypes.c_size_t.from_address(id(array) + _DATA_OFFSET).value
    return int(array.data.ptr)


def _check_array_struct() -> None:
    probe = np.zeros(2)[1:]
    holds = address(probe) == probe.ctypes.data
    require(holds, "an array's C struct starts with its data pointer", "NumPy")


_check_array_struct()


def adopt(obj: Any) -> Array:
    """Return a NumPy or CuPy array that shares the memory of an array or a DLPack tensor."""
    if isinstance(obj, np.ndarray):
        if isinstance(obj, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; pass array.filled(value)")
        return obj if isinstance(obj, SimulatedArray) else np.asarray(obj)
    if _is_cupy(obj):
        return cast(Array, obj)
    if not hasattr(obj, "__dlpack__"):
        raise TypeError(f"expected an array or a DLPack tensor, not {type(obj).__name__}")
    if hasattr(obj, "detach"):  # frameworks refuse to export a tensor that takes gradients
        obj = obj.detach()
    if hasattr(obj, "data_ptr") and not obj.data_ptr() and 0 not in obj.shape:
        raise ValueError("a tensor has no memory of its own: it is lazy, sharded or released")
    if hasattr(obj, "is_neg") and obj.is_neg():  # DLPack would drop the sign
        raise ValueError("a negated view cannot share its memory; pass tensor.resolve_neg()")
    if obj.__dlpack_device__()[0] not in DLPACK_HOST:
        return cast(Array, cupy_module().from_dlpack(obj))
    return dlpack.host_array(obj)


def read(obj: Any) -> Array:
    """Return the values of an array or a DLPack tensor, in its own memory where they lie there."""
    return adopt(obj.resolve_conj().resolve_neg() if hasattr(obj, "resolve_neg") else obj)


def fence() -> Callable[[], object]:
    """Return a function that waits for all that is now queued on the current stream."""
    return (
        (lambda: None)
        if simulated()
        else cupy_module().cuda.get_current_stream().record().synchronize
    )


def refuse_capture(stream: int | None = None) -> None:
    """Raise if a stream, by default the current one, is recording a CUDA graph."""
    if simulated():
        return
    cuda = cupy_module().cuda
    stream = cuda.get_current_stream().ptr if stream is None else stream
    if stream and cuda.runtime.streamIsCapturing(stream):  # the default stream never is
        raise RuntimeError(
            "a step cannot be captured in a CUDA graph, whose replays would all use this step's "
            "count and rate; capture the forward and backward passes, and step after each replay"
        )
