"""The pass that softmax and cross-entropy share: each row's largest score and sum of powers.

A power is the exponential of a score less the largest in its row.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import DType
from oarlock._kernels import maths
from oarlock._kernels.maths import ONE, Real
from oarlock._kernels.operations.calls import Call, call_at
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.access import add
from oarlock._kernels.passes.description import MAX, SUM, Across, RowBody, Rows, Team
from oarlock._kernels.polynomials import bits_of, float_of
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, stack, store

#: So many powers are summed in their own type, which fills vectors that float64 would halve.
_RUN = 512
#: A row of up to `_SHORT` scores fills no vectors. The CPU lays them across a `_BAND` of rows.
_SHORT, _BAND = 32, 64

#: (call, row, team, the largest score, what normalises the row). The last is 1 over the sum of the
#: powers for an operation that takes those, and else the logarithm of that sum.
Finish = Callable[[int, int, Team, Real, Real], None]


@scalar
def _always(address: int, row: int) -> bool:
    return True


class Scoring(NamedTuple):
    """An operation on rows of float32 or float64 scores, which are its call's first array."""

    finish_for: Callable[[DType, Across], Finish]
    #: Whether it finds the powers in the call's second array.
    takes_powers: bool
    exp: Callable[[Real], Real] = maths.decay
    #: Given the call and a row: whether finishing it needs its scores.
    needs_scores: Callable[[int, int], bool] = _always


def _row_by_row(scoring: Scoring, dtype: DType, across: Across) -> RowBody:
    finish_for, takes_powers, exp, needs_scores = scoring
    finish, real, size = finish_for(dtype, across), dtype.type, dtype.itemsize
    integer = np.dtype(f"i{size}").type
    sign, magnitude = 8 * size - 1, np.iinfo(integer).max

    @scalar
    def in_order(bits: int) -> int:
        """Turn the bits of floats into integers that are in the same order, or back."""
        flipped: int = integer(bits ^ integer(integer(bits >> sign) & magnitude))
        return flipped

    @scalar
    def score_row(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        scores, powers = call.address0 + start, call.address1 + start
        top, total = real(0), 1.0
        if needs_scores(address, row):
            # LLVM will not vectorise a maximum of floats. A NaN spoils the sum anyway.
            bits = in_order(bits_of(real(-np.inf)))
            for column in range(thread, width, threads):
                bits = max(bits, in_order(load(scores, column, integer)))
            top = real(across(team, MAX, float_of(in_order(bits))))
            total = 0.0
            for first in range(thread, width, _RUN * threads):
                some = real(0)
                for column in range(first, min(first + _RUN * threads, width), threads):
                    power = exp(load(scores, column, real) - top)
                    some = add(some, power)
                    if takes_powers:
                        store(powers, column, power)
                total += np.float64(some)
            total = across(team, SUM, total)
        finish(address, row, team, top, 1 / total if takes_powers else math.log(total))

    return score_row


def _band_by_band(scoring: Scoring, dtype: DType, across: Across) -> RowBody:
    finish_for, takes_powers, exp, _ = scoring
    finish, real, size = finish_for(dtype, across), dtype.type, dtype.itemsize
    line_bytes, band_bytes = _BAND * size, _SHORT * _BAND * size

    @scalar
    def score_band(address: int, band: int, team: Team) -> None:
        call = call_at(address, 0)
        width, first = call.width, band * _BAND
        rows = min(_BAND, call.length // width - first)
        scores, powers = call.address0 + first * width * size, call.address1 + first * width * size
        columns, tops, totals = stack(band_bytes), stack(line_bytes), stack(line_bytes)
        for row in range(rows):
            store(tops, row, real(-np.inf))
            store(totals, row, real(0))
        for column in range(width):
            line = columns + column * line_bytes
            for row in range(rows):
                store(line, row, load(scores, row * width + column, real))
        for column in range(width):
            line = columns + column * line_bytes
            for row in range(rows):
                score, top = load(line, row, real), load(tops, row, real)
                store(tops, row, score if score > top else top)
        for column in range(width):
            line = columns + column * line_bytes
            for row in range(rows):
                power = exp(load(line, row, real) - load(tops, row, real))
                store(line, row, power)
                store(totals, row, load(totals, row, real) + power)
            if takes_powers:
                for row in range(rows):
                    store(powers, row * width + column, load(line, row, real))
        for row in range(rows):
            total = load(totals, row, real)
            store(totals, row, ONE / total if takes_powers else maths.log(total))
        for row in range(rows):
            finish(address, first + row, team, load(tops, row, real), load(totals, row, real))

    return score_band


@functools.cache
def _pass_of(scoring: Scoring, dtype: DType, by_bands: bool) -> Rows:
    return Rows(functools.partial(_band_by_band if by_bands else _row_by_row, scoring, dtype))


def score(scoring: Scoring, call: Call, arrays: list[View | None]) -> None:
    """Record an operation on contiguous arrays, given a call with the scores' height and width.

    The call becomes the step's, and its height may then count bands.
    """
    scores = arrays[0]
    assert scores is not None
    by_bands = 0 < call.width <= _SHORT and not scores.recorder.on_gpu
    if by_bands:
        call.height = -(-call.height // _BAND)
    scores.recorder.add(Step(_pass_of(scoring, scores.dtype, by_bands), call, arrays))
