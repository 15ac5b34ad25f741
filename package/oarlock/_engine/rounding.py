"""From the exact results of a rule to the values that are stored."""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import LARGEST_CODED, DType, bfloat16, float16, float32, float64, int8
from oarlock._kernels import codecs, masters
from oarlock._kernels.codecs import linear, mix, scrambled
from oarlock._kernels.passes.description import Values
from oarlock._runtime.compiler import scalar

Noise = np.uint32
#: A key for the parameter and the step, and the index in the whole tensor of the first element. A
#: shard of whole rows thus gets the noise that those rows would get in the whole tensor.
Seeds = tuple[np.uint32, np.uint32]
#: Odd factors, by which each slot takes other bits of its element's noise.
_SPREADS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)
_round_to_bfloat16 = codecs.STOCHASTIC[bfloat16]


@scalar
def hashed_noise(seeds: Seeds, index: int) -> Noise:
    """Return an element's noise, which is unrelated to all the others'."""
    key, first = seeds
    return scrambled(index + np.int64(np.uint32(key + first)))


@scalar
def quick_noise(seeds: Seeds, index: int) -> Noise:
    """Return an element's noise in two operations. It is unrelated to any one other's."""
    key, first = seeds
    factor, offset = np.uint32(key | np.uint32(1)), scrambled(key)
    noise: Noise = linear(np.uint32(index + np.int64(first)), factor, offset)
    return noise


@scalar
def _to_encode(value: float, noise: Noise) -> float:
    # The pass rounds it again, with the rest of its block. That also flushes it.
    return _round_to_bfloat16(np.float32(value), noise)  # type: ignore[no-any-return]


@functools.cache
def _flusher(dtype: DType) -> Callable[[float, Noise], float]:
    real: Callable[[float], float] = dtype.type
    tiny = np.finfo(dtype).smallest_normal

    @scalar
    def flushed(value: float, noise: Noise) -> float:
        # A moment that decays to a subnormal would stay there and slow every later step.
        return real(0) if abs(value) < tiny else real(value)

    return flushed


@functools.cache
def _stochastic_rounder(dtype: DType, position: int) -> Callable[[float, Noise], float]:
    flushed = _flusher(float32)
    rounded: Callable[[float, Noise], float] = codecs.STOCHASTIC[dtype]
    turn, index = divmod(position, len(_SPREADS))
    spread = np.uint32(pow(_SPREADS[index], 2 * turn + 1, 2**32))

    @scalar
    def narrowed(value: float, noise: Noise) -> float:
        return rounded(flushed(value, noise), mix(noise, spread))

    return narrowed


@functools.cache
def slots_rounder(
    dtypes: tuple[DType | None, ...], finite: tuple[bool, ...], real_type: DType
) -> Callable[[Values, Noise], tuple[Values, float]]:
    """Return ``rounded(slots, noise)``: the values to store, and a size to test for overflow.

    The size sums the magnitudes of the slots that must stay ``finite``, since one test of a sum is
    much cheaper than one of each term.
    """
    real: Callable[[float], float] = real_type.type
    last = len(dtypes) - 1
    dtype = dtypes[-1]
    stored = _flusher(real_type)
    if dtype is not None and dtype.itemsize < 4:
        stored = _to_encode if dtype == int8 else _stochastic_rounder(dtype, last)
    counts = dtype is not None and finite[last]
    earlier = slots_rounder(dtypes[:last], finite[:last], real_type) if last else None
    nothing = real(-0.0)  # unlike 0.0, adding it is compiled away

    @scalar
    def rounded(slots: Values, noise: Noise) -> tuple[Values, float]:
        value = stored(slots[last], noise)
        size = abs(real(slots[last])) if counts else nothing
        if earlier is None:
            return (value,), size
        values, earlier_size = earlier(slots, noise)
        return values + (value,), earlier_size + size

    return rounded


def bounds(param: DType, slots: tuple[DType | None, ...], real_type: DType) -> tuple[float, float]:
    """Return a factor on a weight's magnitude, and the largest size that rounding leaves finite."""
    real: Callable[[float], float] = real_type.type
    stored = [dtype for dtype in slots if dtype is not None]
    if param == float16:  # its range is stretched to about that of the state
        return real(2.0**111), real(65504 * 2.0**111)
    if int8 in stored:
        return real(2.0**-896 if param == float64 else 1), real(LARGEST_CODED)
    narrow = bfloat16 in (param, *stored)
    return real(1), real(255 * 2.0**120 if narrow else float(np.finfo(real_type).max))


@functools.cache
def weight_rounder(param: DType, master: DType | None) -> Callable[[float, Noise], Values]:
    """Return ``rounded(exact, noise)``: the weight to store, and what goes beside it."""
    if master is not None:
        return masters.splitter(param, master)  # type: ignore[return-value]
    stochastic = codecs.STOCHASTIC.get(param)

    @scalar
    def alone(exact: float, noise: Noise) -> Values:
        return exact if stochastic is None else stochastic(exact, noise), exact

    return alone
