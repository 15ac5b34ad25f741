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
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from oarlock._dtypes import DType, bfloat16

_INSTALL = "install Oarlock with its cuda extra: pip install '.[cuda]' in a checkout"
_CACHE_LINE = 64
_DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_known_places = {"cpu"}


class SimulatedArray(np.ndarray[Any, Any]):
    """Host memory that stands for the memory of ``gpu:0`` on the simulator."""

    @property
    def data(self) -> Any:
        """Where it lies, as a CuPy array says so."""
        return SimpleNamespace(ptr=address(self), device_id=0)


@functools.cache
def simulated() -> bool:
    """Say whether GPU kernels run on Numba's simulator."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def _shared(memory: Any, shape: Any, dtype: Any) -> Any:
    """Replace the simulator's shared array, whose racing threads may each get their own."""
    caller = sys._getframe(1)
    fresh = np.empty(shape, str(dtype) if hasattr(dtype, "bitwidth") else dtype)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), fresh)


@functools.cache
def cuda() -> Any:
    """Return ``numba.cuda``, ready to compile; this needs no driver."""
    if simulated():
        module = importlib.import_module("numba.cuda")
        importlib.import_module("numba.cuda.simulator.kernelapi").FakeCUDAShared.array = _shared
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
def _cupy() -> Any:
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


def resolve(place: Any) -> str:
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
        current, count = _cupy().cuda.runtime.getDevice(), _cupy().cuda.runtime.getDeviceCount()
    index = int(match[1] or current)
    if index >= count:
        raise ValueError(f"place {place!r} does not exist; the last GPU here is gpu:{count - 1}")
    _known_places.add(f"gpu:{index}")
    return f"gpu:{index}"


def _is_cupy(array: Any) -> bool:
    return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)


def is_array(obj: Any) -> bool:
    """Say whether :func:`adopt` can take ``obj``."""
    return isinstance(obj, np.ndarray) or hasattr(obj, "__dlpack__")


def place_of(array: Any) -> str:
    """Return the place of a NumPy or CuPy array."""
    if isinstance(array, np.ndarray | np.generic):
        return "gpu:0" if isinstance(array, SimulatedArray) else "cpu"
    return f"gpu:{array.device.id}"


def namespace(array: Any) -> Any:
    """Return the module, NumPy or CuPy, whose functions take ``array``."""
    return np if isinstance(array, np.ndarray | np.generic) else _cupy()


def using(place: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which new CuPy arrays and launches go to ``place``."""
    if place == "cpu" or simulated():
        return contextlib.nullcontext()
    device: contextlib.AbstractContextManager[Any] = _cupy().cuda.Device(int(place[4:]))
    return device


def mark(array: Any, place: str) -> Any:
    """Return a result computed on ``place`` as an array of that place, with no copy."""
    if place == "cpu":
        return np.asarray(array)
    return np.asarray(array).view(SimulatedArray) if simulated() else array


def move(array: Any, place: str) -> Any:
    """Return ``array`` if it is on ``place``, else a copy there."""
    place = resolve(place)
    if place_of(array) == place:
        return array
    if simulated():
        return mark(np.array(array), place)
    if place == "cpu":
        return array.get()
    with using(place):
        # CuPy stages other host memory, but reads pinned memory later, when it may have changed.
        return _cupy().array(array, blocking=_is_pinned(array))


def _is_pinned(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or not array.size:
        return False
    runtime = _cupy().cuda.runtime
    return bool(runtime.pointerGetAttributes(address(array)).type == runtime.memoryTypeHost)


def copy(array: Any, order: str = "C") -> Any:
    """Return a copy in the same place. CuPy's own goes to the current device."""
    if type(array) is np.ndarray:
        return array.copy(order)  # type: ignore[arg-type]
    with using(place_of(array)):
        return array.copy(order)


def empty(shape: Any, dtype: DType, place: str) -> Any:
    """Return an uninitialised C-ordered array on ``place``."""
    place = resolve(place)
    if place == "cpu" or simulated():
        return mark(np.empty(shape, dtype), place)
    with using(place):
        return _cupy().empty(shape, dtype)


def zeros(shape: Any, dtype: DType, place: str) -> Any:
    """Return a C-ordered array of zeros on ``place``."""
    array = empty(shape, dtype, place)
    with using(place):
        array.fill(0)
    return array


def aligned(shape: Any, dtype: DType, make: Callable[[int], Any]) -> Any:
    """Return a host array that starts on a cache line, within the bytes that ``make`` gives."""
    size = math.prod(shape) * dtype.itemsize
    block = make(size + _CACHE_LINE)
    start = -address(block) % _CACHE_LINE
    return block[start : start + size].view(dtype).reshape(shape)


def address(array: Any) -> int:
    """Return the address of the first element."""
    if isinstance(array, np.ndarray):  # the first field of its C struct: `ctypes.data` is slow
        return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
    return int(array.data.ptr)


class _HostExport:
    """A DLPack producer whose bfloat16, which NumPy refuses, is passed on as uint16."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.relabelled = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
        tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        # The type code is 20 bytes into a DLTensor, which a versioned header puts off by 32.
        code = ctypes.c_uint8.from_address(tensor + (52 if name == b"dltensor_versioned" else 20))
        if code.value == _DLPACK_BFLOAT:
            code.value, self.relabelled = _DLPACK_UINT, True
        return capsule


def adopt(obj: Any) -> Any:
    """Return a NumPy or CuPy array that shares the memory of an array or a DLPack tensor."""
    if isinstance(obj, np.ndarray):
        if isinstance(obj, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; pass array.filled(value)")
        return obj if isinstance(obj, SimulatedArray) else np.asarray(obj)
    if _is_cupy(obj):
        return obj
    if not hasattr(obj, "__dlpack__"):
        raise TypeError(f"expected an array or a DLPack tensor, not {type(obj).__name__}")
    if hasattr(obj, "detach"):  # frameworks refuse to export a tensor that takes gradients
        obj = obj.detach()
    if hasattr(obj, "data_ptr") and not obj.data_ptr() and 0 not in obj.shape:
        raise ValueError("a tensor has no memory of its own: it is lazy, sharded or released")
    if obj.__dlpack_device__()[0] not in _DLPACK_HOST:
        return _cupy().from_dlpack(obj)
    export: Any = _HostExport(obj)
    array = np.from_dlpack(export)
    return array.view(bfloat16) if export.relabelled else array


def fence() -> Callable[[], object]:
    """Return a function that waits for all that is now queued on the current stream."""
    return (lambda: None) if simulated() else _cupy().cuda.get_current_stream().record().synchronize


def refuse_capture(stream: int | None = None) -> None:
    """Raise if a stream, by default the current one, is recording a CUDA graph."""
    if simulated():
        return
    cuda = _cupy().cuda
    stream = cuda.get_current_stream().ptr if stream is None else stream
    if stream and cuda.runtime.streamIsCapturing(stream):  # the default stream never is
        raise RuntimeError(
            "a step cannot be captured in a CUDA graph, whose replays would all use this step's "
            "count and rate; capture the forward and backward passes, and step after each replay"
        )
