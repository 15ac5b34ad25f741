"""Pinned host memory, and copies to and from a GPU that overlap with the host's own work."""

import ctypes
import itertools

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices


def pinned(size: int) -> Array:
    """Return zero bytes in host memory that a GPU can copy without the CPU's help."""
    if devices.simulated():
        return np.zeros(size, np.uint8)
    cuda = devices._cupy().cuda
    # CuPy's pool of pinned memory would round the size up to a power of two.
    block = np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0), np.uint8, size)
    block.fill(0)
    return block


class Mirror:
    """A block of host bytes and its copy on a GPU, which is refreshed with no allocation."""

    #: How many refreshes may be waiting in the stream before the host must wait too.
    DEPTH = 4

    def __init__(self, source: Array, place: str) -> None:
        self._source = source
        self._copy = devices.empty(source.size, source.dtype, place)
        if not devices.simulated():
            self._cuda = devices._cupy().cuda
            stages = pinned(self.DEPTH * source.size).reshape(self.DEPTH, -1)
            events = [self._cuda.Event(disable_timing=True) for _ in stages]
            self._turns = itertools.cycle(zip(stages, events, strict=True))

    def refreshed(self) -> Array:
        """Queue a copy of the bytes as they are now on the current stream, and return its array."""
        if devices.simulated():
            self._copy[:] = self._source
            return self._copy
        stage, copied = next(self._turns)
        if not copied.done:
            copied.synchronize()
        stage[:] = self._source
        stream = self._cuda.get_current_stream()
        devices.pointer(self._copy).copy_from_host_async(devices.address(stage), stage.size, stream)
        copied.record(stream)
        return self._copy


class Channel:
    """A stream of copies on the current device, which waits for no other stream."""

    def __init__(self) -> None:
        self._cuda = devices._cupy().cuda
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
