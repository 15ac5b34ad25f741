"""From the exact results of a rule to the values that are stored."""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import DType, bfloat16, float16, float32
from oarlock._kernels import codecs
from oarlock._kernels.codecs import mix
from oarlock._kernels.passes.description import Values
from oarlock._runtime.compiler import scalar

Noise = np.uint32
#: Odd factors, by which each slot takes other bits of its element's noise.
_SPREADS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)


@scalar
def scrambled(bits: int | Noise) -> Noise:
    """Return 32 bits that look unrelated to those of any neighbouring number."""
    noise: Noise = mix(mix(np.uint32(bits), np.uint32(0x21F0AAAD)), np.uint32(0x735A2D97))
    return noise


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
    last, dtype = len(dtypes) - 1, dtypes[-1]
    narrow = dtype is not None and dtype.itemsize == 2
    stored = _stochastic_rounder(dtype, last) if narrow else _flusher(real_type)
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
    if param == float16:  # its range is stretched to about that of the state
        return real(2.0**111), real(65504 * 2.0**111)
    narrow = bfloat16 in (param, *(dtype for dtype in slots if dtype is not None))
    return real(1), real(255 * 2.0**120 if narrow else float(np.finfo(real_type).max))


@functools.cache
def refiner(dtype: DType, shared: bool) -> Callable[[float, float], float]:
    """Return ``refined(weight, master)``, the exact value that a 16-bit weight stands for."""
    nearest, spacing = codecs.NEAREST[dtype], np.float32(np.spacing(dtype.type(1)))

    @scalar
    def follow(weight: float, master: float) -> float:
        return master if nearest(master) == weight else weight  # someone has overwritten it

    @scalar
    def carry(weight: float, master: float) -> float:
        # Another optimizer moves the weight too. Each keeps what its own roundings left out.
        rounded = nearest(master)
        rest = master - rounded
        is_rest = (rounded == weight) | (abs(rest) <= spacing * abs(weight))
        return weight + rest if is_rest else weight

    return carry if shared else follow
