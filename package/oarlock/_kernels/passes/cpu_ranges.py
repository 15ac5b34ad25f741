"""The CPU's innermost loop: a map over a range of positions."""

from collections.abc import Callable

import numpy as np

from oarlock._kernels.passes import access, tiles
from oarlock._kernels.passes.description import ELEMENT, Addresses, Constants, Map
from oarlock._kernels.passes.tiles import advanced, quotient, task_at
from oarlock._runtime.compiler import scalar
from oarlock._runtime.devices import CACHE_LINE
from oarlock._runtime.memory import load, prefetch

# How far a pass over listed slices looks ahead, in slices, and how much of each it asks for.
_AHEAD, _AHEAD_ELEMENTS = 4, 128


def _prefetcher(work: Map[Constants]) -> Callable[[int, Addresses, int], None] | None:
    """Return a function that asks for a coming slice, since the processor cannot guess it."""
    scattered = tuple(
        (stream.position, stream.dtype.itemsize)
        for stream in work.reads
        if stream.dtype is not None and stream.indexing == ELEMENT
    )

    if not scattered:
        return None

    @scalar
    def look_ahead(address: int, where: Addresses, position: int) -> None:
        task = task_at(address, 0)
        number = quotient(position, task.slice_length) + _AHEAD
        if number * task.slice_length < task.length:
            first = load(task.listed, number, np.int64) * task.slice_length
            count = min(task.slice_length, _AHEAD_ELEMENTS)
            for stream, size in scattered:
                start = where[stream] + first * size
                for line in range(start & -CACHE_LINE, start + count * size, CACHE_LINE):
                    prefetch(line)

    return look_ahead


def mapper(work: Map[Constants]) -> Callable[[int, Addresses, Constants, int, int], bool]:
    """Return ``map_range(task, addresses, constants, start, stop)``: whether any is rejected."""
    read, write = access.reader(work.reads, work.real), access.writer(work.writes)
    element, locate, tiled = work.element, tiles.locator_of(work), work.is_tiled
    look_ahead = _prefetcher(work) if work.is_listed else None

    @scalar
    def map_range(task: int, where: Addresses, constants: Constants, start: int, stop: int) -> bool:
        any_rejected = False
        while start < stop:
            origin, end = locate(task, start)
            end = min(end, stop) if tiled else stop
            if look_ahead is not None:
                look_ahead(task, where, start)
            # Counting by the index itself lets LLVM keep it in 32 bits where noise needs no more.
            for index in range(origin[ELEMENT], origin[ELEMENT] + end - start):
                at = advanced(origin, index - origin[ELEMENT])
                rejected, values = element(read(where, at), constants, index)
                write(where, at, values)
                any_rejected |= rejected
            start = end
        return any_rejected

    return map_range
