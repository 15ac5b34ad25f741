"""A pass as a C function that runs it over one chunk of one task.

Its arguments are the task, the addresses of its first two arrays, the start and stop of the chunk,
and where to put partial results. A caller may thus stand a buffer in for a strided array.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._kernels.passes import combining, cpu_blocks, cpu_ranges, tiles
from oarlock._kernels.passes.combining import combined, finished, nothing
from oarlock._kernels.passes.description import (
    Constants,
    Each,
    Map,
    Pass,
    Reduce,
    Rows,
    Team,
)
from oarlock._kernels.passes.tiles import task_at
from oarlock._runtime.compiler import Native, native, scalar
from oarlock._runtime.memory import load, store

#: Elements in a chunk. Reductions are combined chunk by chunk, so no thread count changes them.
CHUNK = 16384
#: Below this many elements, waking a thread costs more than it saves.
PARALLEL = 4 * CHUNK
#: The neighbouring columns that one thread reduces together.
COLUMNS = 1024

Chunk = Callable[[int, int, int, int, int, int], None]


ALONE: Team = 0, 1, 0


@scalar
def alone(team: Team, by: int, partial: float) -> float:
    """Return the result of a team of one thread."""
    return partial


def _mapping(work: Map[Constants]) -> Chunk:
    addresses, constants_of, on_rejected = work.addresses, work.constants, work.on_rejected
    map_range = cpu_ranges.mapper(work)

    def map_chunk(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        if task_at(task, 0).held:
            return
        where = (first, second) + addresses(task)[2:]
        if map_range(task, where, constants_of(task), start, stop):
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


def _by_rows(work: Rows) -> Chunk:
    body = work.body_for(alone)

    def run_rows(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        for row in range(start, stop):
            body(task, row, ALONE)

    return run_rows


@functools.cache
def kernel_of(work: Pass[Constants]) -> Native:
    """Compile a pass."""
    if isinstance(work, Rows):
        return native(_by_rows(work))
    if isinstance(work, Each):
        return native(_itemwise(work))
    if isinstance(work, Reduce):
        return native(_reducing(work))
    return native(cpu_blocks.mapping(work) if work.writes_codes else _mapping(work))
