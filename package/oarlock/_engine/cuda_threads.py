"""What one GPU thread does in a pass. It names nothing of CUDA, so the CPU can run it too.

A step's job is one block of memory: a word that says whether the step is skipped, the table, and
a listing of (end chunk, row) in the order of the chunks. Each block of threads takes one chunk.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from typing import Any, NamedTuple

import numpy as np

from oarlock._engine import element, streams
from oarlock._engine.element import Pass, Scalar, addresses, row_at
from oarlock._engine.streams import VECTOR_BYTES
from oarlock._engine.table import ROW_BYTES
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store

#: Where the table starts in a job.
TABLE = 16


class Geometry(NamedTuple):
    """The threads in a block, a power of two, and the elements in a chunk, a multiple of 8."""

    threads: int
    chunk: int


@scalar
def row_of(job: int, count: int, chunk: int) -> int:
    """Return the address of the row that a chunk belongs to."""
    listing = job + TABLE + count * ROW_BYTES
    first, last = 0, count
    while first < last:
        middle = (first + last) >> 1
        if load(listing, 2 * middle, np.int64) <= chunk:
            first = middle + 1
        else:
            last = middle
    return job + TABLE + load(listing, 2 * first + 1, np.int64) * ROW_BYTES  # type: ignore[no-any-return]


@scalar
def _span(address: int, chunk: int, size: int, lanes: int) -> Any:
    """Return a chunk's source, its start, the end of what goes in whole vectors, and its end."""
    row = row_at(address, 0)
    where = addresses(address, row.param, row.grad)
    start = (chunk - row.first_chunk) * size
    stop = min(start + size, row.work)
    bits = where[0] | where[1] | where[2] | where[3] | where[4] | where[5] | where[6] | where[7]
    ragged = (bits & (VECTOR_BYTES - 1)) | (row.width & (lanes - 1))
    middle = start if ragged else stop & -lanes
    return (where, row.rows, row.width, row.grad_bytes), start, middle, stop


@scalar
def _placed(source: Any, position: int) -> Any:
    """Return the streams and index of an element. A lazy row numbers only its listed ones."""
    where, rows, width, grad_bytes = source
    index = position
    if rows:
        listed = np.int64(np.uint64(position) // np.uint64(width))
        index += (load(rows, listed, np.int64) - listed) * width
    return (where[0] + (position - index) * grad_bytes,) + where[1:], index


@functools.cache
def _across(apply: Scalar, lanes: int) -> Scalar:
    """Return ``apply`` for a tuple of neighbours, unrolled so that they stay in registers."""
    if lanes == 2:

        @scalar
        def pair(values: Any, constants: Any, index: int) -> Any:
            return apply(values[0], constants, index), apply(values[1], constants, index + 1)

        return pair
    half = lanes // 2
    each = _across(apply, half)

    @scalar
    def halves(values: Any, constants: Any, index: int) -> Any:
        return each(values[:half], constants, index) + each(values[half:], constants, index + half)

    return halves


@functools.cache
def writing(work: Pass, geometry: Geometry) -> Scalar:
    """Return ``run(row, chunk, thread)``, one thread's share of a pass that writes."""
    assert work.writes is not None
    (threads, size), lanes = geometry, streams.lanes_of(work.reads, work.writes)
    read, write = streams.reader(work.reads, work.real), streams.writer(work.writes)
    read_lanes = streams.lanes_reader(work.reads, work.real, lanes)
    write_lanes = streams.lanes_writer(work.writes, lanes)
    constants_of, apply, across = work.constants, work.element, _across(work.element, lanes)
    on_spoiled = work.on_spoiled

    @scalar
    def singly(address: int, source: Any, constants: Any, positions: Any) -> None:
        for position in positions:
            where, index = _placed(source, position)
            results = apply(read(where, index), constants, index)
            write(where, index, results)
            if results[0]:
                on_spoiled(row_at(address, 0))

    @scalar
    def run(address: int, chunk: int, thread: int) -> None:
        row = row_at(address, 0)
        if row.held:
            store(row.counter, 0, np.int64(row.step - 1))  # this step does not count
            return
        source, start, middle, stop = _span(address, chunk, size, lanes)
        constants = constants_of(address)
        for position in range(start + thread * lanes, middle, threads * lanes):
            where, index = _placed(source, position)
            neighbours, spoiled = across(read_lanes(where, index), constants, index), False
            for results in neighbours:
                spoiled |= results[0]
            if spoiled:  # reading them again saves the registers that would hold the old values
                singly(address, source, constants, range(position, position + lanes))
            else:
                write_lanes(where, index, neighbours)
        singly(address, source, constants, range(middle + thread, stop, threads))

    return run


@functools.cache
def measuring(work: Pass, geometry: Geometry) -> Scalar:
    """Return ``run(row, chunk, thread)``, the two norms of one thread's share of a pass."""
    (threads, size), lanes = geometry, streams.lanes_of(work.reads)
    read = streams.reader(work.reads, work.real)
    read_lanes = streams.lanes_reader(work.reads, work.real, lanes)
    constants_of, apply, across = work.constants, work.element, _across(work.element, lanes)
    add = element.squares_adder(work.real)

    @scalar
    def squares(span: Any, constants: Any, thread: int, step: int, shrink: float) -> Any:
        source, start, middle, stop = span
        totals = (0.0, 0.0)
        for position in range(start + thread * lanes, middle, step * lanes):
            where, index = _placed(source, position)
            for pair in across(read_lanes(where, index), constants, index):
                totals = add(totals, pair, shrink)
        for position in range(middle + thread, stop, step):
            where, index = _placed(source, position)
            totals = add(totals, apply(read(where, index), constants, index), shrink)
        return totals

    measure = element.rooted(squares, work.real)

    @scalar
    def run(address: int, chunk: int, thread: int) -> Any:
        return measure(_span(address, chunk, size, lanes), constants_of(address), thread, threads)

    return run
