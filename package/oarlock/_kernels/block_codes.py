"""bfloat16 numbers stored as 8-bit codes, with one 32-bit scale for each block of them.

A code's *level* numbers a bfloat16 among some that are evenly spaced in their bits, and so evenly
within each power of two. Level 0 stands for zero. The scale holds the bits that level 0 would
have, the logarithm of the spacing, and whether the block has a negative number. If it has, a
code's top bit is its sign.

The levels are as close together as the block's range allows, and never fewer than four to a power
of two. That covers magnitudes from the largest down to 2**-31 of it with signs, or 2**-63 without.
A smaller one becomes zero with signs, as a momentum safely can, and the least level without, as a
divisor safely can.

A *half* is the bits of a bfloat16. Numba widens every integer operation to 64 bits; narrowing each
result lets LLVM undo that, and so fit twice as many halves as floats in a vector.
"""

import numpy as np
from numpy import int16, int32, uint16

from oarlock._dtypes import BLOCK
from oarlock._kernels.codecs import bits_of
from oarlock._runtime.compiler import kernel, scalar
from oarlock._runtime.memory import load, store

#: Of some halves: the least magnitude but zero less one, the largest, and the union of their bits.
Extremes = tuple[uint16, uint16, uint16]
#: The factor and the offset that give each element's noise from its index.
Dither = tuple[uint16, uint16]

NO_EXTREMES: Extremes = uint16(0xFFFF), uint16(0), uint16(0)
_TO_NEAREST: Dither = uint16(0), uint16(0x8000)

_SIGN, _MAGNITUDE = int16(-0x8000), int16(0x7FFF)
#: The widest spacing is two to this power.
_COARSEST = 5
#: Smaller numbers become zero: a moment that decayed to a subnormal would slow every later step.
_SMALLEST_NORMAL = 0x80


@scalar
def extremes_of(half: int16) -> Extremes:
    """Return the extremes of one number."""
    magnitude = int16(half & _MAGNITUDE)
    return uint16(int16(magnitude - int16(1))), uint16(magnitude), uint16(half)


@scalar
def joined(first: Extremes, second: Extremes) -> Extremes:
    """Return the extremes of two sets of numbers together."""
    return min(first[0], second[0]), max(first[1], second[1]), uint16(first[2] | second[2])


@scalar
def _steps_between(low: int, high: int, shift: int) -> int:
    return ((high + (1 << shift) - 1) >> shift) - (low >> shift)


@scalar
def scale_for(extremes: Extremes) -> int32:
    """Return the scale with the closest levels that enclose some numbers."""
    least, largest, union = extremes
    sign = int(np.int64(union)) & 0x8000
    steps = 126 if sign else 254
    high = max(int(np.int64(largest)), _SMALLEST_NORMAL)
    low = min(max(int(np.int64(least)) + 1, _SMALLEST_NORMAL), high)
    # The spacing is the power of two just above this, or twice that if both ends round outward.
    ideal = np.float32(high - low) * (np.float32(0.99 / 126) if sign else np.float32(0.99 / 254))
    shift = max((int(np.int64(bits_of(ideal))) >> 23) - 126, 0)
    shift = min(shift + (_steps_between(low, high, shift) > steps), _COARSEST)
    first = (low >> shift) + max(_steps_between(low, high, shift) - steps, 0)
    return int32(shift << 16 | sign | (first - 1) << shift)


@scalar
def _fields(scale: int32) -> tuple[int16, int16, int16]:
    """Return a scale's sign bit, the bits of its level 0, and the logarithm of its spacing."""
    half = int16(scale)
    return int16(half & _SIGN), int16(half & _MAGNITUDE), int16((scale >> 16) & 7)


@scalar
def decoded(code: int16, scale: int32) -> int16:
    """Return the half that a code stands for, given with its sign extended."""
    sign, base, shift = _fields(scale)
    level = int16(code & int16(127 if sign else 255))
    magnitude = int16(base + int16(level << shift))
    return int16((magnitude if level else int16(0)) | int16(code & sign))


@scalar
def noise_at(dither: Dither, index: int) -> uint16:
    """Return an element's noise, which is independent of any one other's."""
    factor, offset = dither
    return uint16(np.uint64(uint16(index)) * np.uint64(factor) + np.uint64(offset))


@scalar
def encoded(half: int16, scale: int32, noise: uint16) -> np.int8:
    """Return the code of one of a number's two neighbours, so that it is right on average."""
    sign, base, shift = _fields(scale)
    magnitude, least = int16(half & _MAGNITUDE), int16(base + int16(1 << shift))
    carry = int16(uint16(uint16(noise >> uint16(9)) >> uint16(int16(7) - shift)))
    above = uint16(int16(int16(max(magnitude, least) - base) + carry))
    level = int16(uint16(above >> uint16(shift)))
    is_kept = magnitude >= (least if sign else int16(_SMALLEST_NORMAL))
    return np.int8(int16((level if is_kept else int16(0)) | int16(int16(half >> 8) & int16(-128))))


# The functions on one block take the addresses of its halves and codes.


@scalar
def decode_block(halves: int, codes: int, count: int, scale: int32) -> None:
    """Write the halves of a block."""
    for offset in range(count):
        store(halves, offset, decoded(int16(load(codes, offset, np.int8)), scale))


@scalar
def scale_of_block(halves: int, count: int) -> int32:
    """Return the scale for a block."""
    extremes = NO_EXTREMES
    for offset in range(count):
        extremes = joined(extremes, extremes_of(load(halves, offset, int16)))
    return scale_for(extremes)


@scalar
def encode_block(
    halves: int, codes: int, count: int, scale: int32, dither: Dither, first: int
) -> None:
    """Write the codes of a block, whose first element has the index ``first``."""
    noise, factor = noise_at(dither, first), dither[0]
    for offset in range(count):
        store(codes, offset, encoded(load(halves, offset, int16), scale, noise))
        noise = uint16(noise + factor)


@kernel(_nrt=False)
def encode_all(halves: int, codes: int, scales: int, size: int, span: int) -> None:
    """Round to the nearest levels. A new block starts after every ``span`` elements."""
    block = 0
    for first in range(0, size, span):
        for start in range(first, first + span, BLOCK):
            count = min(BLOCK, first + span - start)
            scale = scale_of_block(halves + 2 * start, count)
            store(scales, block, scale)
            encode_block(halves + 2 * start, codes + start, count, scale, _TO_NEAREST, 0)
            block += 1


@kernel(_nrt=False)
def decode_all(halves: int, codes: int, scales: int, size: int, span: int) -> None:
    """Undo `encode_all`."""
    block = 0
    for first in range(0, size, span):
        for start in range(first, first + span, BLOCK):
            count = min(BLOCK, first + span - start)
            decode_block(halves + 2 * start, codes + start, count, load(scales, block, int32))
            block += 1
