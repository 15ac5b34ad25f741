"""What one GPU thread does in a pass. It names nothing of CUDA, so the CPU can run it too.

Each block of threads takes one chunk of one task. A launch has a listing of its tasks: for each,
the number of the block after its last, and its distance in bytes from the `TaskList`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from oarlock._kernels.passes import access, combining, lanes, tiles
from oarlock._kernels.passes.description import (
    ELEMENT,
    Addresses,
    Constants,
    Map,
    Reduce,
    Values,
)
from oarlock._kernels.passes.lanes import VECTOR_BYTES
from oarlock._kernels.passes.tiles import task_at
from oarlock._kernels.search import count_up_to
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load

Item = TypeVar("Item")
Result = TypeVar("Result")
#: A chunk's start, the end of what goes in whole vectors, and its end.
Span = tuple[int, int, int]


class Geometry(NamedTuple):
    """The threads in a block and in a warp, and the elements in a chunk: all powers of two."""

    threads: int
    warp: int
    chunk: int


@scalar
def chunk_of(task_list: int, listing: int, count: int, block: int) -> tuple[int, int]:
    """Return the address of a block's task, and which of that task's chunks it has."""
    position = count_up_to(listing, count, 2, block)
    first_block = load(listing, 2 * position - 2, np.int64) if position else 0
    return task_list + load(listing, 2 * position + 1, np.int64), block - first_block


def alignment_test(streams: access.Streams) -> Callable[[Addresses], bool]:
    """Return a function that says whether some streams all start on a whole vector."""
    union = _union_of(tuple({each.position: None for each in streams if each.dtype is not None}))

    @scalar
    def is_aligned(where: Addresses) -> bool:
        return not union(where) & (VECTOR_BYTES - 1)

    return is_aligned


def _spanner(
    work: Map[Constants] | Reduce[Constants], streams: access.Streams, size: int
) -> Callable[[int, Addresses, int], Span]:
    """Return ``span_of(task, addresses, chunk)``."""
    lane_count, is_aligned = lanes.count_for(streams), alignment_test(streams)
    is_listed, is_broadcast, is_blocked = work.is_listed, work.is_broadcast, work.is_blocked

    @scalar
    def span_of(address: int, where: Addresses, chunk: int) -> Span:
        task = task_at(address, 0)
        start = chunk * size
        stop = min(start + size, task.length)
        if is_broadcast:
            return start, start, stop
        ragged = 0 if is_aligned(where) else 1
        if is_listed or (is_blocked and task.span < task.length):
            ragged |= task.slice_length & (lane_count - 1)
        return start, start if ragged else stop & -lane_count, stop

    return span_of


@functools.cache
def _union_of(positions: tuple[int, ...]) -> Callable[[Addresses], int]:
    """Return a function that gives the bits that any of some addresses has."""
    last = positions[-1]
    earlier = _union_of(positions[:-1]) if len(positions) > 1 else None

    @scalar
    def union(where: Addresses) -> int:
        if earlier is None:
            return where[last]
        return earlier(where) | where[last]

    return union


@functools.cache
def across(
    element: Callable[[Item, Constants, int], Result], count: int
) -> Callable[[tuple[Item, ...], Constants, int], tuple[Result, ...]]:
    """Return ``element`` for a tuple of neighbours, unrolled so that they stay in registers."""
    if count == 2:

        @scalar
        def pair(values: tuple[Item, ...], constants: Constants, at: int) -> tuple[Result, ...]:
            return element(values[0], constants, at), element(values[1], constants, at + 1)

        return pair
    half = count // 2
    each = across(element, half)

    @scalar
    def halves(values: tuple[Item, ...], constants: Constants, at: int) -> tuple[Result, ...]:
        return each(values[:half], constants, at) + each(values[half:], constants, at + half)

    return halves


def mapping(work: Map[Constants], geometry: Geometry) -> Callable[[int, int, int], None]:
    """Return ``run(task, chunk, thread)``, one thread's share of a chunk."""
    threads, streams = geometry.threads, work.reads + work.writes
    lane_count, in_vectors = lanes.count_for(streams), not work.is_broadcast
    read, write = access.reader(work.reads, work.real), access.writer(work.writes)
    read_lanes = lanes.reader(work.reads, work.real, lane_count)
    write_lanes = lanes.writer(work.writes, lane_count)
    addresses, constants_of, on_rejected = work.addresses, work.constants, work.on_rejected
    element, compute_lanes = work.element, across(work.element, lane_count)
    locate = tiles.locator_of(work)
    span_of = _spanner(work, streams, geometry.chunk)

    @scalar
    def singly(task: int, where: Addresses, constants: Constants, positions: range) -> None:
        for position in positions:
            at, _ = locate(task, position)
            rejected, values = element(read(where, at), constants, at[ELEMENT])
            write(where, at, values)
            if rejected:
                on_rejected(task)

    @scalar
    def run(task: int, chunk: int, thread: int) -> None:
        if task_at(task, 0).held:
            return
        where, constants = addresses(task), constants_of(task)
        start, middle, stop = span_of(task, where, chunk)
        if in_vectors:
            for position in range(start + thread * lane_count, middle, threads * lane_count):
                at, _ = locate(task, position)
                results = compute_lanes(read_lanes(where, at), constants, at[ELEMENT])
                any_rejected = False
                for rejected, _values in results:
                    any_rejected |= rejected
                if any_rejected:  # reading again saves the registers that would hold the old values
                    singly(task, where, constants, range(position, position + lane_count))
                else:
                    write_lanes(where, at, results)
        singly(task, where, constants, range(middle + thread, stop, threads))

    return run


def reducing(
    work: Reduce[Constants], geometry: Geometry
) -> Callable[[tuple[int, int, int]], tuple[Values, float]]:
    """Return ``run((task, chunk, thread))``, what `combining.finisher` gives for one's share."""
    threads, lane_count = geometry.threads, lanes.count_for(work.reads)
    read = access.reader(work.reads, work.real)
    read_lanes, in_vectors = lanes.reader(work.reads, work.real, lane_count), not work.is_broadcast
    addresses, constants_of = work.addresses, work.constants
    element, compute_lanes = work.element, across(work.element, lane_count)
    accumulate, no_totals = combining.totals_accumulator(work), combining.no_totals(work)
    locate = tiles.locator_of(work)
    span_of = _spanner(work, work.reads, geometry.chunk)

    @scalar
    def totals_of(share: tuple[int, int, int], shrink: float) -> Values:
        task, chunk, thread = share
        where, constants = addresses(task), constants_of(task)
        start, middle, stop = span_of(task, where, chunk)
        totals = no_totals
        if in_vectors:
            for position in range(start + thread * lane_count, middle, threads * lane_count):
                at, _ = locate(task, position)
                for values in compute_lanes(read_lanes(where, at), constants, at[ELEMENT]):
                    totals = accumulate(totals, values, shrink)
        for position in range(middle + thread, stop, threads):
            at, _ = locate(task, position)
            totals = accumulate(totals, element(read(where, at), constants, at[ELEMENT]), shrink)
        return totals

    return combining.finisher(work, totals_of)
