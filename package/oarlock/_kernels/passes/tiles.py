"""From a position among a task's elements to its indices, and one thread's loop over a range.

A tile is a run of positions along which every index either stays or goes up by one.
"""

import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import BLOCK
from oarlock._kernels.passes import access, combining
from oarlock._kernels.passes.description import (
    COLUMN,
    ELEMENT,
    LISTED,
    MATRIX,
    PER_BLOCK,
    ROW,
    Addresses,
    Constants,
    Indices,
    Map,
    Reduce,
    Task,
    TaskList,
    Values,
)
from oarlock._runtime import memory, structs
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load

task_at: Callable[[int, int], Task] = memory.records(structs.dtype_of(Task))
task_list_at: Callable[[int, int], TaskList] = memory.records(structs.dtype_of(TaskList))


@scalar
def quotient(number: int, divisor: int) -> int:
    """Divide two numbers that are not negative, which is quicker than ``//``."""
    return np.int64(np.uint64(number) // np.uint64(divisor))  # type: ignore[return-value]


@scalar
def blocks_in(span: int) -> int:
    """Return how many blocks some elements fill."""
    return quotient(span + BLOCK - 1, BLOCK)


Locator = Callable[[int, int], tuple[Indices, int]]


@functools.cache
def locator(is_listed: bool, is_broadcast: bool, is_blocked: bool) -> Locator:
    """Return ``locate(task, position)``: the indices there, and where its tile ends."""

    @scalar
    def locate(address: int, position: int) -> tuple[Indices, int]:
        task = task_at(address, 0)
        index, end = position, task.length
        row = column = matrix = block = 0
        if is_listed:
            number = quotient(position, task.slice_length)
            index += (load(task.listed, number, np.int64) - number) * task.slice_length
            end = (number + 1) * task.slice_length
        if is_broadcast:
            row = quotient(index, task.width)
            matrix = quotient(row, task.height)
            along = index - row * task.width
            column = matrix * task.width + along
            end = min(end, position + task.width - along)
        if is_blocked:
            spans = quotient(index, task.span)
            within = index - spans * task.span
            block = spans * blocks_in(task.span) + quotient(within, BLOCK)
            end = min(end, position + min(BLOCK - (within & (BLOCK - 1)), task.span - within))
        return (index, position, row, column, matrix, block), end

    return locate


def locator_of(work: Map[Constants] | Reduce[Constants]) -> Locator:
    """Return the `locator` that finds the indices of a pass's streams."""
    return locator(work.is_listed, work.is_broadcast, work.is_blocked)


@scalar
def advanced(at: Indices, offset: int) -> Indices:
    """Return the indices of a later element of the same tile."""
    element, listed, column = at[ELEMENT] + offset, at[LISTED] + offset, at[COLUMN] + offset
    return element, listed, at[ROW], column, at[MATRIX], at[PER_BLOCK]


#: The addresses, the constants, the indices of a tile's first element, and its length.
Tile = tuple[Addresses, Constants, Indices, int]


def totaller(work: Reduce[Constants]) -> Callable[[Tile[Constants], float], Values]:
    """Return ``totals_of(tile, shrink)``, which accumulates the elements of a tile."""
    read, element = access.reader(work.reads, work.real), work.element
    accumulate, no_totals = combining.totals_accumulator(work), combining.no_totals(work)

    @scalar
    def totals_of(tile: Tile[Constants], shrink: float) -> Values:
        where, constants, origin, length = tile
        totals = no_totals
        for offset in range(length):
            at = advanced(origin, offset)
            totals = accumulate(totals, element(read(where, at), constants, at[ELEMENT]), shrink)
        return totals

    return totals_of
