"""Combining many numbers into one, in float64.

Elements are accumulated into a total, which for a norm is a sum of squares. A total is finished
into a partial result, and partial results are combined.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
import math
from collections.abc import Callable
from typing import TypeVar

from oarlock._dtypes import float64
from oarlock._kernels.passes.access import add, add_square
from oarlock._kernels.passes.description import MAX, NORM, Constants, Reduce, Values
from oarlock._runtime.compiler import scalar

Source = TypeVar("Source")
#: What values are multiplied by when their squares have overflowed float64.
_SHRINK = 2.0**-600


@scalar
def _larger(first: float, second: float) -> float:
    return second if second > first or second != second else first  # NaN wins


@scalar
def nothing(by: int) -> float:
    """Return the total, or the partial result, of no numbers."""
    return -math.inf if by == MAX else 0.0


@scalar
def combined(by: int, first: float, second: float) -> float:
    """Combine two partial results. Those of a mean are sums."""
    if by == NORM:
        return math.hypot(first, second)
    return _larger(first, second) if by == MAX else first + second


def accumulator(by: int) -> Callable[[float, float], float]:
    """Return the function that adds an element's number to a total."""
    if by == MAX:
        return _larger
    return add_square if by == NORM else add


def _may_overflow(work: Reduce[Constants]) -> bool:
    return work.by == NORM and work.real == float64


@functools.cache
def _accumulate_first(count: int, by: int, shrinks: bool) -> Callable[..., Values]:
    accumulate, last = accumulator(by), count - 1
    earlier = _accumulate_first(last, by, shrinks) if last else None

    @scalar
    def accumulate_all(totals: Values, values: Values, shrink: float) -> Values:
        total = accumulate(totals[last], values[last] * shrink if shrinks else values[last])
        if earlier is None:
            return (total,)
        return earlier(totals, values, shrink) + (total,)

    return accumulate_all


def totals_accumulator(work: Reduce[Constants]) -> Callable[[Values, Values, float], Values]:
    """Return ``accumulate(totals, values, shrink)``, for all the numbers of a pass at once."""
    return _accumulate_first(work.count, work.by, _may_overflow(work))


def no_totals(work: Reduce[Constants]) -> Values:
    """Return the totals of a pass before any element."""
    return (nothing(work.by),) * work.count


def finisher(
    work: Reduce[Constants], totals_of: Callable[[Source, float], Values]
) -> Callable[[Source], tuple[Values, float]]:
    """Return a function that calls ``totals_of(source, shrink)``, again if squares overflow.

    It returns the totals and the ``shrink`` that gave them, for `finished`.
    """
    may_overflow = _may_overflow(work)

    @scalar
    def finite_totals(source: Source) -> tuple[Values, float]:
        shrink = 1.0
        while True:
            totals = totals_of(source, shrink)
            if not may_overflow or shrink < 1.0:
                return totals, shrink
            size = 0.0
            for total in totals:
                size += total
            if size < math.inf:
                return totals, shrink
            shrink = _SHRINK

    return finite_totals


@scalar
def finished(by: int, total: float, shrink: float) -> float:
    """Return the partial result that a total stands for."""
    return math.sqrt(total) / shrink if by == NORM else total
