"""Compiling a kernel for a GPU, and starting it.

Numba makes the machine code, which the disk cache keeps. CuPy loads and launches it, in a small
part of the time that Numba's own launcher takes. A warm process never imports Numba's CUDA target.
"""

import functools
import importlib.metadata
import sys
import warnings
from collections.abc import Callable

from oarlock._runtime import cache, devices
from oarlock._runtime.assumptions import require
from oarlock._runtime.fingerprint import fingerprint

Kernel = Callable[..., object]
#: A kernel with a parameter of this type is given `WORD_COUNT` integers for it, one after another.
Words = tuple[int, ...]
WORD_COUNT = 40
_NUMBA_TYPES = {int: "int64", float: "float64", Words: f"UniTuple(int64, {WORD_COUNT})"}


def compilable(function: Kernel) -> Kernel:
    """Return a kernel, having given its module the global ``cuda`` that its code refers to."""
    if function.__globals__["cuda"] is None:
        function.__globals__["cuda"] = devices.cuda()
    return function


def signature_of(function: Kernel) -> str:
    """Return the signature, for Numba, from the annotations of a kernel's arguments."""
    kinds = [kind for name, kind in function.__annotations__.items() if name != "return"]
    return f"void({', '.join(_NUMBA_TYPES[kind] for kind in kinds)})"


def _compiled(function: Kernel, device: int) -> bytes:
    """Return the name of a kernel's entry point, a zero byte, and its cubin."""
    cuda = devices.cuda()
    with cuda.gpus[device]:
        (kernel,) = cuda.jit(signature_of(function))(compilable(function)).overloads.values()
        holds = hasattr(kernel, "entry_name") and hasattr(kernel.library, "get_cubin")
        require(holds, "a kernel has an entry_name and a cubin", "numba_cuda")
        return b"%s\0%s" % (kernel.entry_name.encode(), bytes(kernel.library.get_cubin().code))


@functools.cache
def _loaded(function: Kernel, device: int) -> Callable[..., None]:
    """Return CuPy's function for a kernel on the current device, which is ``device``."""
    cuda = devices.cupy_module().cuda
    capability, driver = cuda.Device(device).compute_capability, cuda.runtime.driverGetVersion()
    target = capability, driver, importlib.metadata.version("numba-cuda")
    entry = cache.CacheEntry(fingerprint(function), target)
    payload = entry.read()
    if payload is None:
        payload = _compiled(function, device)
        entry.write(payload)
    name, _, cubin = payload.partition(b"\0")
    module = cuda.function.Module()
    module.load(cubin)
    loaded: Callable[..., None] = module.get_function(name.decode())
    return loaded


def prepare(function: Kernel) -> None:
    """Get a kernel ready on the current device, so that compiling cannot fail inside a step."""
    if not devices.simulated():
        _loaded(function, devices.cupy_module().cuda.runtime.getDevice())


def _simulate(
    function: Kernel, blocks: int, threads: tuple[int, ...], arguments: tuple[float, ...]
) -> None:
    kernel = devices.cuda().jit(compilable(function))
    # The simulator spins while its threads wait for the GIL, so let it go sooner.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        # Its threads compute with NumPy's scalars, which warn of an overflow where a GPU does not.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            kernel[blocks, threads](*arguments)
    finally:
        sys.setswitchinterval(interval)


def launch(
    function: Kernel, blocks: int, threads: tuple[int, ...], *arguments: int | float
) -> None:
    """Start a kernel on the current device and stream, without waiting for it.

    Each argument must have the type, int or float, that the kernel's annotation gives it.
    """
    if devices.simulated():
        _simulate(function, blocks, threads, arguments)
    else:
        _loaded(function, devices.cupy_module().cuda.runtime.getDevice())(
            (blocks,), threads, arguments
        )
