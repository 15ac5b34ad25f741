"""Reductions that give a result for each row, column or matrix, as passes over items.

The first pass leaves a total for each part of each result's elements, and the second adds up the
parts. Neither depends on how the items are shared out.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
import math
from collections.abc import Callable

import numpy as np

from oarlock._kernels.passes import access, combining, tiles
from oarlock._kernels.passes.combining import combined, finished, nothing
from oarlock._kernels.passes.description import (
    COLUMN,
    ELEMENT,
    MAX,
    MEAN,
    ROW,
    SUM,
    Constants,
    Each,
    Indices,
    Reduce,
    Stream,
    Task,
)
from oarlock._kernels.passes.tiles import advanced, quotient, task_at
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store

#: The elements in a part.
PART = 256


@scalar
def _elements_each(task: Task, indexing: int) -> int:
    """Return how many elements go into one result."""
    if indexing == ROW:
        return task.width
    return task.height if indexing == COLUMN else task.height * task.width


@scalar
def _parts_each(task: Task, indexing: int) -> int:
    return quotient(_elements_each(task, indexing) + PART - 1, PART)


@scalar
def _result_count(task: Task, indexing: int) -> int:
    return quotient(task.length, _elements_each(task, indexing)) if task.length else 0


@scalar
def part_count(task: Task, indexing: int) -> int:
    """Return how many float64 totals the first pass leaves."""
    return _result_count(task, indexing) * _parts_each(task, indexing)


@functools.cache
def _counter(count: Callable[[Task, int], int], indexing: int) -> Callable[[Task], int]:
    @scalar
    def items(task: Task) -> int:
        return count(task, indexing)

    return items


def _along_rows(work: Reduce[Constants], indexing: int, scratch: int) -> Each:
    """An item is a part. The parts of a result are adjacent."""
    addresses, constants_of, totals_of = work.addresses, work.constants, tiles.totaller(work)
    locate = tiles.locator_of(work)
    by = MAX if work.by == MAX else SUM

    @scalar
    def total_part(address: int, first: int, second: int, item: int) -> None:
        task = task_at(address, 0)
        where, constants = (first, second) + addresses(address)[2:], constants_of(address)
        elements, parts = _elements_each(task, indexing), _parts_each(task, indexing)
        result = quotient(item, parts)
        position = result * elements + (item - result * parts) * PART
        stop = min(position + PART, (result + 1) * elements)
        total = nothing(by)
        while position < stop:
            origin, end = locate(address, position)
            tile = where, constants, origin, min(end, stop) - position
            total = combined(by, total, totals_of(tile, 1.0)[0])
            position = end
        store(where[scratch], item, np.float64(total))

    return Each(total_part, addresses, _counter(part_count, indexing))


def _down_columns(work: Reduce[Constants], scratch: int, together: int) -> Each:
    """An item is one part of several neighbouring columns, whose totals are adjacent."""
    addresses, constants_of, element = work.addresses, work.constants, work.element
    read, accumulate = access.reader(work.reads, work.real), combining.accumulator(work.by)
    locate, empty = tiles.locator_of(work), nothing(work.by)

    @scalar
    def total_columns(address: int, first: int, second: int, item: int) -> None:
        task = task_at(address, 0)
        where, constants = (first, second) + addresses(address)[2:], constants_of(address)
        width, parts = task.width, _parts_each(task, COLUMN)
        groups = quotient(width + together - 1, together)
        band = quotient(item, groups)
        column = (item - band * groups) * together
        count = min(together, width - column)
        matrix = quotient(band, parts)
        top = (band - matrix * parts) * PART
        totals, target = where[scratch], band * width + column
        for offset in range(count):
            store(totals, target + offset, np.float64(empty))
        for row in range(top, min(top + PART, task.height)):
            start, done = (matrix * task.height + row) * width + column, 0
            while done < count:
                origin, end = locate(address, start + done)
                for offset in range(done, min(end - start, count)):
                    at = advanced(origin, offset - done)
                    value = element(read(where, at), constants, at[ELEMENT])[0]
                    total = accumulate(load(totals, target + offset, np.float64), value)
                    store(totals, target + offset, np.float64(total))
                done = end - start

    @scalar
    def items(task: Task) -> int:
        bands = quotient(part_count(task, COLUMN), task.width) if task.length else 0
        return bands * quotient(task.width + together - 1, together)

    return Each(total_columns, addresses, items)


def totals_pass(work: Reduce[Constants], indexing: int, scratch: int, together: int) -> Each:
    """Return the first pass, which writes to the array at position ``scratch``.

    A thread takes ``together`` columns at a time: many on a CPU, and one on a GPU.
    """
    if indexing == COLUMN:
        return _down_columns(work, scratch, together)
    return _along_rows(work, indexing, scratch)


@functools.cache
def _result_locator(is_listed: bool, indexing: int) -> Callable[[int, int], Indices]:
    """Return ``indices_of(task, result)``, those of the first element that goes into it."""
    locate = tiles.locator(is_listed, True, False)

    @scalar
    def indices_of(address: int, result: int) -> Indices:
        task = task_at(address, 0)
        position = result * _elements_each(task, indexing)
        if indexing == COLUMN:
            matrix = quotient(result, task.width)
            position = result + matrix * (task.height - 1) * task.width
        return locate(address, position)[0]

    return indices_of


def results_pass(
    work: Reduce[Constants], scratch: int, results: Stream, on_rejected: Callable[[int], None]
) -> Each:
    """Return the second pass. It calls ``on_rejected`` if a result is not finite."""
    addresses, write, real = work.addresses, access.writer((results,)), work.real.type
    indexing, by = results.indexing, work.by
    indices_of = _result_locator(work.is_listed, indexing)

    @scalar
    def add_parts(address: int, first: int, second: int, item: int) -> None:
        task, where = task_at(address, 0), addresses(address)
        parts = _parts_each(task, indexing)
        stride = task.width if indexing == COLUMN else 1
        start = item + quotient(item, stride) * (parts - 1) * stride
        total = nothing(by)
        for part in range(parts):
            value = load(where[scratch], start + part * stride, np.float64)
            total = combined(MAX if by == MAX else SUM, total, value)
        if by == MEAN:
            total /= _elements_each(task, indexing)
        result = real(finished(by, total, 1.0))
        if not abs(result) < math.inf:
            on_rejected(address)
        write(where, indices_of(address, item), (result,))

    return Each(add_parts, addresses, _counter(_result_count, indexing))


def copy_pass(work: Reduce[Constants], results: Stream, target: Stream) -> Each:
    """Return a pass that copies the results of a reduction to an array of the same shape."""
    addresses, indices_of = work.addresses, _result_locator(work.is_listed, results.indexing)
    read, write = access.reader((results,), work.real), access.writer((target,))

    @scalar
    def copy_result(address: int, first: int, second: int, item: int) -> None:
        where, at = addresses(address), indices_of(address, item)
        write(where, at, read(where, at))

    return Each(copy_result, addresses, _counter(_result_count, results.indexing))
