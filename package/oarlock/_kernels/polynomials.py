"""`maths` for kernels, with no call and no branch that would keep a loop from vectorising.

Each function is within two units in the last place. Its argument is reduced to a short interval,
on which a Taylor series is summed.
"""

import functools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from oarlock._kernels import maths
from oarlock._kernels.maths import ONE, TWO, ZERO, Real
from oarlock._runtime.compiler import implements, primitive, scalar

_HALF = np.float32(0.5)
#: Every float32 from here on is a whole number.
_ALL_WHOLE = np.float32(2**23)
# The first part has few bits, so that its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058276787854e-4
#: Below this, the series of tanh is more accurate than its formula in exp.
_TANH_SERIES_END = 0.625


class _Format(NamedTuple):
    """A float type, and how many terms of each series it needs."""

    real: Callable[[Any], Any]
    integer: Callable[[Any], Any]
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    tanh_terms: int
    sine_terms: int


_FORMATS = {
    types.float32: _Format(np.float32, np.int32, 23, 127, 8, 4, 9, 6),
    types.float64: _Format(np.float64, np.int64, 52, 1023, 14, 10, 20, 11),
}


@primitive(lambda x: x.view(f"i{x.itemsize}"))
def bits_of(typing: Any, x: Any) -> Any:
    """Return the bits of a float, as a signed integer of its width."""
    kind = types.Integer.from_bitwidth(x.bitwidth)
    return kind(x), lambda c, builder, s, args: builder.bitcast(args[0], ir.IntType(x.bitwidth))


@primitive(lambda bits: bits.view(f"f{bits.itemsize}"))
def float_of(typing: Any, bits: Any) -> Any:
    """Undo `bits_of`."""
    kind = types.float32 if bits.bitwidth == 32 else types.float64
    return kind(bits), lambda c, builder, s, args: builder.bitcast(args[0], c.get_value_type(kind))


@primitive()
def _horner(typing: Any, x: Any, coefficients: Any) -> Any:
    """Sum a power series from its constant term up, with fused multiply-adds if there are any."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = builder.extract_value(args[1], len(coefficients) - 1)
        for position in reversed(range(len(coefficients) - 1)):
            product = builder.fmul(total, args[0], flags=("contract",))
            total = builder.fadd(
                product, builder.extract_value(args[1], position), flags=("contract",)
            )
        return total

    return x(x, coefficients), emit


def _rounded(form: _Format, numbers: Iterable[float | Fraction]) -> tuple[Real, ...]:
    return tuple(form.real(float(number)) for number in numbers)


def _exponential(form: _Format) -> Callable[[Real], tuple[Real, Real]]:
    """Return a function that splits e ** x into a number near 1 and a power of two.

    The power's exponent is in the low bits of an integer.
    """
    series = _rounded(form, (1 / math.factorial(power) for power in range(form.exp_terms)))
    ln2_high, ln2_low, log2_e = _rounded(form, (_LN2_HIGH, _LN2_LOW, 1 / math.log(2)))
    rounder = form.real(1.5 * 2.0**form.fraction_bits)  # adding it rounds to a whole number

    @scalar
    def split(x: Real) -> tuple[Real, Real]:
        marked = _horner(x, (rounder, log2_e))
        whole = rounder - marked
        rest = _horner(whole, (_horner(whole, (x, ln2_high)), ln2_low))
        return _horner(rest, series), bits_of(marked)

    return split


_SPLITS = {kind: _exponential(form) for kind, form in _FORMATS.items()}


@implements(maths.exp)
def _exp(x: Any) -> Callable[[Real], Real]:
    form, split = _FORMATS[x], _SPLITS[x]
    integer, shift, bias = form.integer, form.fraction_bits, form.bias
    least, most = _rounded(form, (-(bias + shift) * math.log(2), (bias + 2) * math.log(2)))

    def exp(x: Real) -> Real:
        vanishes = x < least
        near_one, exponent = split(ZERO if vanishes else (most if x > most else x))
        # The power of two is in two halves, since it may itself be too large or subnormal.
        both = integer(exponent + 2 * bias)
        half = integer(both >> 1)
        first, second = integer(half << shift), integer(integer(both - half) << shift)
        return ZERO if vanishes else near_one * float_of(first) * float_of(second)

    return exp


@implements(maths.decay)
def _decay(x: Any) -> Callable[[Real], Real]:
    form, split = _FORMATS[x], _SPLITS[x]
    integer, shift, bias = form.integer, form.fraction_bits, form.bias
    least = form.real((1 - bias) * math.log(2))

    def decay(x: Real) -> Real:
        near_one, exponent = split(x)
        power = integer(integer(exponent + bias) << shift)
        return ZERO if x < least else near_one * float_of(power)

    return decay


@implements(maths.log)
def _log(x: Any) -> Callable[[Real], Real]:
    form = _FORMATS[x]
    real, integer, shift = form.real, form.integer, form.fraction_bits
    series = _rounded(form, (2 / (2 * power + 3) for power in range(form.log_terms)))
    ln2_high, ln2_low, infinity = _rounded(form, (_LN2_HIGH, _LN2_LOW, math.inf))
    least_normal, lift, nan = _rounded(form, (2.0 ** (1 - form.bias), 2.0**shift, math.nan))
    start = bits_of(real(math.sqrt(0.5)))

    def log(x: Real) -> Real:
        is_subnormal = x < least_normal
        bits = bits_of(x * lift if is_subnormal else x)
        exponent = integer(integer(bits - start) >> shift)
        rest = float_of(integer(bits - integer(exponent << shift))) - ONE
        whole = real(np.int32(exponent)) - (real(shift) if is_subnormal else ZERO)
        # log(1 + rest) is 2 atanh(ratio). Its large terms are taken from rest, which is exact.
        ratio, half_square = rest / (TWO + rest), _HALF * rest * rest
        square = ratio * ratio
        small = ratio * (half_square + square * _horner(square, series)) + whole * ln2_low
        result = whole * ln2_high + (rest - (half_square - small))
        special = -infinity if x == ZERO else (nan if x < ZERO else x)
        return result if (x > ZERO) & (x < infinity) else special

    return log


@functools.cache
def _tanh_coefficient(index: int) -> Fraction:
    """Return that of the power ``2 * index + 1``, from the slope of tanh being 1 - tanh ** 2."""
    pairs = (_tanh_coefficient(at) * _tanh_coefficient(index - 1 - at) for at in range(index))
    return -sum(pairs, Fraction(0)) / (2 * index + 1) if index else Fraction(1)


@implements(maths.tanh)
def _tanh(x: Any) -> Callable[[Real], Real]:
    form = _FORMATS[x]
    series = _rounded(form, map(_tanh_coefficient, range(1, 1 + form.tanh_terms)))
    series_end = form.real(_TANH_SERIES_END)

    def tanh(x: Real) -> Real:
        size, square = abs(x), x * x
        near = _horner(square * _horner(square, series), (size, size))
        small = maths.decay(-TWO * size)
        far = ONE - (small + small) / (ONE + small)
        return math.copysign(near if size < series_end else far, x)

    return tanh


def sine(x: Real) -> Real:
    """Return the sine of an angle of at most a quarter turn either way."""
    return np.sin(x)


@implements(sine)
def _sine(x: Any) -> Callable[[Real], Real]:
    form = _FORMATS[x]
    terms = ((-1) ** index / math.factorial(2 * index + 1) for index in range(form.sine_terms))
    series = _rounded(form, terms)
    return lambda x: x * _horner(x * x, series)


@implements(maths.sqrt)
def _sqrt(x: Any) -> Callable[[Real], Real]:
    return lambda x: math.sqrt(x)


@implements(maths.absolute)
def _absolute(x: Any) -> Callable[[Real], Real]:
    return lambda x: abs(x)


@implements(maths.power)
def _power(x: Any, y: Any) -> Callable[[Real, Real], Real]:
    def power(x: Real, y: Real) -> Real:
        size = abs(x)
        result: Real = np.float32(maths.exp(np.float64(y) * maths.log(np.float64(size))))
        result = ONE if (y == ZERO) | (size == ONE) else result
        is_whole, is_even = _is_whole(y), _is_whole(y * _HALF)
        result = math.copysign(result, x) if is_whole & (not is_even) else result
        return np.float32(math.nan) if (x < ZERO) & (size < math.inf) & (not is_whole) else result

    # A float64 power would need still wider arithmetic, so it is left to the C library.
    return power if x == y == types.float32 else lambda x, y: x**y


@scalar
def _is_whole(x: Real) -> Real:
    """Say whether a float32 is a whole number or infinite."""
    size = abs(x)
    return (size >= _ALL_WHOLE) | (size + _ALL_WHOLE - _ALL_WHOLE == size)
