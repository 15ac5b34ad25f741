"""A pass as a C function that runs it over one chunk of one task.

Its arguments are the task, the addresses of its first two arrays, the start and stop of the chunk,
and where to put partial results. A caller may thus stand a buffer in for a strided array.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._kernels.passes import access, combining, cpu_blocks, tiles
from oarlock._kernels.passes.combining import combined, finished, nothing
from oarlock._kernels.passes.description import (
    ELEMENT,
    Addresses,
    Constants,
    Each,
    Map,
    Pass,
    Reduce,
)
from oarlock._kernels.passes.tiles import advanced, quotient, task_at
from oarlock._runtime.compiler import Native, native, scalar
from oarlock._runtime.memory import load, prefetch, store

#: Elements in a chunk. Reductions are combined chunk by chunk, so no thread count changes them.
CHUNK = 16384
#: The neighbouring columns that one thread reduces together.
COLUMNS = 1024
# How far a pass over listed slices looks ahead, in slices, and how much of each it asks for.
_AHEAD, _AHEAD_ELEMENTS = 4, 128
_LINE = 64

Chunk = Callable[[int, int, int, int, int, int], None]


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
                for line in range(start & -_LINE, start + count * size, _LINE):
                    prefetch(line)

    return look_ahead


def _mapping(work: Map[Constants]) -> Chunk:
    read, write = access.reader(work.reads, work.real), access.writer(work.writes)
    addresses, constants_of = work.addresses, work.constants
    element, on_rejected = work.element, work.on_rejected
    locate, tiled = tiles.locator_of(work), work.is_tiled
    look_ahead = _prefetcher(work) if work.is_listed else None

    def map_chunk(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        if task_at(task, 0).held:
            return
        where, constants = (first, second) + addresses(task)[2:], constants_of(task)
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
        if any_rejected:
            on_rejected(task)

    return map_chunk


def _reducing(work: Reduce[Constants]) -> Chunk:
    addresses, constants_of, by, count = work.addresses, work.constants, work.by, work.count
    totals_of = combining.finisher(work, tiles.totaller(work))
    locate, tiled = tiles.locator_of(work), work.is_tiled

    def reduce_chunk(
        task: int, first: int, second: int, start: int, stop: int, partials: int
    ) -> None:
        where, constants = (first, second) + addresses(task)[2:], constants_of(task)
        for number in range(count):
            store(partials, number, nothing(by))
        while start < stop:
            origin, end = locate(task, start)
            end = min(end, stop) if tiled else stop
            totals, shrink = totals_of((where, constants, origin, end - start))
            for number in range(count):
                partial = finished(by, totals[number], shrink)
                store(partials, number, combined(by, load(partials, number, np.float64), partial))
            start = end

    return reduce_chunk


def _itemwise(work: Each) -> Chunk:
    body = work.body

    def run_items(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        if not task_at(task, 0).held:
            for item in range(start, stop):
                body(task, first, second, item)

    return run_items


@functools.cache
def kernel_of(work: Pass[Constants]) -> Native:
    """Compile a pass."""
    if isinstance(work, Each):
        return native(_itemwise(work))
    if isinstance(work, Reduce):
        return native(_reducing(work))
    return native(cpu_blocks.mapping(work) if work.writes_codes else _mapping(work))
