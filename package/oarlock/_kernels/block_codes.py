"""Floats stored as 8-bit codes, with one 32-bit scale for each block of them.

A code's *level* numbers a float among some that are evenly spaced in their bits, and so evenly
within each power of two. The scale holds the bits that level 0 would have, the logarithm of the
spacing, and whether the block has a negative number. If it has, a code's top bit is its sign.
Level 0 stands for zero.

The levels are as close together as the block's range allows, and never fewer than four to a power
of two. That covers magnitudes from the largest down to 2**-31 of it with signs, or 2**-63 without.
A smaller one becomes zero with signs, as a momentum safely can, and the least level without, as a
divisor safely can.

Numba widens every integer operation to 64 bits. Narrowing each result lets LLVM undo that.
"""

import numpy as np
from numpy import int32, uint32

from oarlock._dtypes import BLOCK, Array
from oarlock._kernels.codecs import bits_of, float_of
from oarlock._runtime.compiler import kernel, scalar

#: Of some floats: the least magnitude but zero less one, the largest, and the union of their bits.
Extremes = tuple[uint32, uint32, uint32]

NO_EXTREMES: Extremes = uint32(2**32 - 1), uint32(0), uint32(0)
#: The noise that rounds to the nearest level.
HALF = uint32(2**31)

_FINEST, _COARSEST = 8, 21
_SIGN, _MAGNITUDE = int32(-(2**31)), int32(2**31 - 1)
_SHIFT, _BASE = int32(31), int32(2**31 - 2**_FINEST)
#: Smaller numbers become zero: a moment that decayed to a subnormal would slow every later step.
_SMALLEST_NORMAL = int32(2**23)


@scalar
def extremes_of(value: float) -> Extremes:
    """Return the extremes of one number."""
    bits = bits_of(np.float32(value))
    magnitude = uint32(bits & uint32(_MAGNITUDE))
    return uint32(np.int64(magnitude) - 1), magnitude, bits


@scalar
def joined(first: Extremes, second: Extremes) -> Extremes:
    """Return the extremes of two sets of numbers together."""
    return min(first[0], second[0]), max(first[1], second[1]), uint32(first[2] | second[2])


@scalar
def _steps_between(low: int, high: int, shift: int) -> int:
    return ((high + (1 << shift) - 1) >> shift) - (low >> shift)


@scalar
def scale_for(extremes: Extremes) -> int32:
    """Return the scale with the closest levels that enclose some numbers."""
    least, largest, union = extremes
    sign = np.int64(union) & (1 << 31)
    steps = 126 if sign else 254
    high = max(np.int64(largest), np.int64(_SMALLEST_NORMAL))
    low = min(max(np.int64(least) + 1, np.int64(_SMALLEST_NORMAL)), high)
    # The spacing is the power of two just above this, or twice that if both ends round outward.
    ideal = np.float32(high - low) * (np.float32(0.99 / 126) if sign else np.float32(0.99 / 254))
    shift = max((np.int64(bits_of(ideal)) >> 23) - 126, _FINEST)
    shift = min(shift + (_steps_between(low, high, shift) > steps), _COARSEST)
    first = (low >> shift) + max(_steps_between(low, high, shift) - steps, 0)
    return int32(np.int64(sign | (first - 1) << shift | shift))


@scalar
def decoded(code: int32, scale: int32) -> float:
    """Return the number that a code stands for, given with its sign extended."""
    level = int32(code & int32(127 if scale < 0 else 255))
    magnitude = int32(int32(scale & _BASE) + int32(level << int32(scale & _SHIFT)))
    sign = int32(code & int32(scale & _SIGN))
    value: float = float_of(uint32(int32((magnitude if level else int32(0)) | sign)))
    return value


@scalar
def encoded(value: float, scale: int32, noise: uint32) -> int32:
    """Return the code of one of a number's two neighbours, so that it is right on average."""
    bits = int32(bits_of(np.float32(value)))
    magnitude, shift, base = int32(bits & _MAGNITUDE), int32(scale & _SHIFT), int32(scale & _BASE)
    least = int32(base + int32(1 << shift))
    carry = int32(uint32(noise >> uint32(int32(32 - shift) & _SHIFT)))
    above = uint32(int32(int32(max(magnitude, least) - base) + carry))
    level = int32(uint32(above >> uint32(shift)))
    is_kept = magnitude >= (least if scale < 0 else _SMALLEST_NORMAL)
    return int32((level if is_kept else int32(0)) | int32(int32(bits >> 24) & -128))


@kernel
def encode_all(values: Array, span: int, codes: Array, scales: Array) -> None:
    """Round a vector to the nearest levels. A new block starts after every ``span`` elements."""
    block = 0
    for first in range(0, len(values), span):
        for start in range(first, first + span, BLOCK):
            stop = min(start + BLOCK, first + span)
            extremes = NO_EXTREMES
            for index in range(start, stop):
                extremes = joined(extremes, extremes_of(values[index]))
            scale = scales[block] = scale_for(extremes)
            for index in range(start, stop):
                codes[index] = encoded(values[index], scale, HALF)
            block += 1


@kernel
def decode_all(values: Array, span: int, codes: Array, scales: Array) -> None:
    """Undo `encode_all`."""
    block = 0
    for first in range(0, len(values), span):
        for start in range(first, first + span, BLOCK):
            for index in range(start, min(start + BLOCK, first + span)):
                values[index] = decoded(int32(codes[index]), scales[block])
            block += 1
