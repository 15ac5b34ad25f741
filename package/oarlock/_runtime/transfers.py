"""Pinned host memory, and copies to and from a GPU that overlap with the host's own work."""

import ctypes

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices


def pinned(size: int) -> Array:
    """Return zero bytes in host memory that a GPU can copy without the CPU's help."""
    if devices.simulated():
        return np.zeros(size, np.uint8)
    cuda = devices.cupy_module().cuda
    # CuPy's pool of pinned memory would round the size up to a power of two.
    block = np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)
    block.fill(0)
    return block


class Channel:
    """A stream of copies on the current device, which waits for no other stream."""

    def __init__(self) -> None:
        self._cuda = devices.cupy_module().cuda
        self._stream = self._cuda.Stream(non_blocking=True)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy between two addresses."""
        runtime = self._cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def wait(self) -> None:
        """Return once all queued copies are done."""
        self._stream.synchronize()


class SimulatedChannel(Channel):
    """It copies as late as it may, so that a missing `wait` gives a wrong answer."""

    def __init__(self) -> None:
        self._queued: list[tuple[int, int, int]] = []

    def copy(self, target: int, source: int, size: int) -> None:
        self._queued.append((target, source, size))

    def wait(self) -> None:
        queued, self._queued = self._queued, []
        for target, source, size in queued:
            ctypes.memmove(target, source, size)


def channel() -> Channel:
    """Return a new channel."""
    return SimulatedChannel() if devices.simulated() else Channel()
