"""Random numbers that each depend on a key and their index alone, so that threads can share them.

The bits are SplitMix64's (Steele, Lea and Flood, 2014): a counter, and a function that mixes it.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy import uint64

from oarlock._dtypes import COMPUTE, Array, DType, float32, float64, int64
from oarlock._kernels import maths
from oarlock._kernels.maths import TWO, Real
from oarlock._kernels.operations import calls, maps, routines
from oarlock._kernels.operations.calls import Call
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.description import Map, Stream, Values
from oarlock._kernels.polynomials import sine
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load
from oarlock.ir import Dims

#: The key, and the three numbers that say what to draw.
Constants = tuple[int, Real, Real, Real]
Draw = Callable[[Constants, int], Real]

_STRIDE = uint64(0x9E3779B97F4A7C15)
_LOW_HALF, _HALF_BITS = uint64(2**32 - 1), uint64(32)


@scalar
def _bits(key: int | uint64, counter: int) -> uint64:
    bits = uint64(key) + uint64(counter) * _STRIDE
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


def _uniform(dtype: DType) -> Draw:
    """Its numbers are the least value, the width of the interval and the largest value."""
    real, digits = COMPUTE[dtype].type, np.finfo(COMPUTE[dtype]).nmant + 1
    integer = np.int64 if dtype == float64 else np.int32
    unused, unit, rounded = uint64(64 - digits), real(2.0**-digits), maps.rounder(dtype)

    @scalar
    def uniform(constants: Constants, index: int) -> Real:
        key, low, width, top = constants
        value = low + real(integer(_bits(key, index) >> unused)) * unit * width
        return rounded(top if value > top else value)

    return uniform


def _normal(dtype: DType) -> Draw:
    """Box and Muller's method. A float32 takes both of its uniform numbers from one word."""
    real, rounded, is_wide = COMPUTE[dtype].type, maps.rounder(dtype), dtype == float64
    unit = real(2.0**-63 if is_wide else 2.0**-31)
    quarter_turn, half = real(math.pi / 2), real(0.5)

    @scalar
    def normal(constants: Constants, index: int) -> Real:
        if is_wide:
            size = real(np.int64(_bits(constants[0], 2 * index) >> uint64(1)))
            angle = real(np.int64(_bits(constants[0], 2 * index + 1)))
        else:
            bits = _bits(constants[0], index)
            size, angle = real(np.int32(bits >> uint64(33))), real(np.int32(bits))
        radius = maths.sqrt(-TWO * maths.log((size + half) * unit))
        return rounded(radius * sine(angle * unit * quarter_turn))

    return normal


def _few_integers(dtype: DType) -> Draw:
    """Its numbers are the least value and how many there are, which is at most 2 ** 32."""

    @scalar
    def few_integers(constants: Constants, index: int) -> Real:
        key, low, count, _ = constants
        bits = _bits(key, index)
        carry = ((bits & _LOW_HALF) * uint64(count)) >> _HALF_BITS
        return low + np.int64(((bits >> _HALF_BITS) * uint64(count) + carry) >> _HALF_BITS)

    return few_integers


def _many_integers(dtype: DType) -> Draw:
    """Its numbers are the least value, the largest offset from that, and a mask that covers it."""

    @scalar
    def many_integers(constants: Constants, index: int) -> Real:
        key, low, most, mask = constants
        bits = _bits(key, index)
        while bits & uint64(mask) > uint64(most):  # scaling would favour some values
            bits = _bits(bits, index)
        return np.int64(uint64(low) + (bits & uint64(mask)))

    return many_integers


@functools.cache
def _pass_of(draw_for: Callable[[DType], Draw], dtype: DType) -> Map[Constants]:
    draw, kind = draw_for(dtype), COMPUTE.get(dtype, int64).type

    @scalar
    def constants_of(address: int) -> Constants:
        call = calls.call_at(address, 0)
        key, numbers = load(call.address0, 0, np.int64), call.address1
        return key, load(numbers, 0, kind), load(numbers, 1, kind), load(numbers, 2, kind)

    @scalar
    def element(values: Values, constants: Constants, index: int) -> tuple[bool, Values]:
        return False, (draw(constants, index),)

    writes = (Stream(2, dtype),)
    return Map((), float32, calls.addresses, constants_of, writes, element, calls.never_rejected)


@functools.lru_cache(256)
def _drawer(
    draw_for: Callable[[DType], Draw], shape: Dims, dtype: DType, *given: float
) -> Callable[[int], Array]:
    """Return a function from a key to a new host array."""
    numbers = np.array(given, COMPUTE.get(dtype, int64))

    def operation(key: View, numbers: View) -> list[View]:
        result = key.recorder.empty(shape, dtype)
        call = Call(length=result.size)
        key.recorder.add(Step(_pass_of(draw_for, dtype), call, [key, numbers, result]))
        return [result]

    routine = routines.record(operation, [np.array(0, int64), numbers], on_gpu=False)

    def draw(key: int) -> Array:
        results = routine((np.array(key, int64), numbers))
        assert results is not None
        return results[0]

    return draw


def uniform(key: int, shape: Dims, dtype: DType, low: float, high: float, top: float) -> Array:
    """Return floats from ``low`` to ``high``. None is above ``top``, a number of the type."""
    return _drawer(_uniform, shape, dtype, low, high - low, top)(key)


def normal(key: int, shape: Dims, dtype: DType) -> Array:
    """Return floats from the standard normal distribution."""
    return _drawer(_normal, shape, dtype, 0, 0, 0)(key)


def integers(key: int, shape: Dims, low: int, high: int) -> Array:
    """Return int64 values from ``range(low, high)``."""
    if high - low <= 2**32:
        return _drawer(_few_integers, shape, int64, low, high - low, 0)(key)
    most = high - low - 1
    signed = np.array([most, 2 ** most.bit_length() - 1], uint64).view(int64).tolist()
    return _drawer(_many_integers, shape, int64, low, *signed)(key)
