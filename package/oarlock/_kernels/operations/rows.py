"""What softmax and cross-entropy find out about a row of scores, with a team of threads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import DType
from oarlock._kernels import maths
from oarlock._kernels.maths import Real
from oarlock._kernels.passes.access import add
from oarlock._kernels.passes.description import MAX, SUM, Across, Team
from oarlock._kernels.polynomials import bits_of, float_of
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store

#: So many exponentials are summed in their own type, which fills vectors that float64 would halve.
_RUN = 512


class Scores(NamedTuple):
    """Each function takes the address of a row, its width and the team, and then its own."""

    largest: Callable[[int, int, Team], Real]
    #: Given the largest: the sum of the exponentials of the scores less that. Given an address
    #: and not None, it writes them there too.
    sum_of_powers: Callable[[int, int, Team, Real, int | None], float]


@functools.cache
def scores_of(dtype: DType, across: Across, exp: Callable[[Real], Real] = maths.decay) -> Scores:
    """Return the functions for float32 or float64 on one device."""
    real, integer = dtype.type, np.dtype(f"i{dtype.itemsize}").type
    sign, magnitude = 8 * dtype.itemsize - 1, np.iinfo(integer).max

    @scalar
    def in_order(bits: int) -> int:
        """Turn the bits of floats into integers that are in the same order, or back."""
        flipped: int = integer(bits ^ integer(integer(bits >> sign) & magnitude))
        return flipped

    @scalar
    def largest(row: int, width: int, team: Team) -> Real:
        # LLVM will not vectorise a maximum of floats. A NaN spoils the sum that follows anyway.
        thread, threads, _ = team
        top = in_order(bits_of(real(-np.inf)))
        for column in range(thread, width, threads):
            top = max(top, in_order(load(row, column, integer)))
        return real(across(team, MAX, float_of(in_order(top))))

    @scalar
    def sum_of_powers(row: int, width: int, team: Team, top: Real, target: int | None) -> float:
        thread, threads, _ = team
        total = 0.0
        for first in range(thread, width, _RUN * threads):
            some = real(0)
            for column in range(first, min(first + _RUN * threads, width), threads):
                power = exp(load(row, column, real) - top)
                some = add(some, power)
                if target is not None:
                    store(target, column, power)
            total += np.float64(some)
        return across(team, SUM, total)

    return Scores(largest, sum_of_powers)
