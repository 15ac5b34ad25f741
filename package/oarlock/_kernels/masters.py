"""Master weights, held as a 16-bit weight and the 16 or 8 *low* bits that it lacks.

A master's *word* is the weight's bits with 16 more of fraction; for bfloat16 it is a float32. The
weight is the word rounded to the nearest, and the low bits are the signed rest. Whatever the low
bits are, the two round back to the weight, so they do no harm if someone else writes to it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import float32, int32, uint32

from oarlock._dtypes import Array, DType, bfloat16, float16, int16
from oarlock._kernels.codecs import NEAREST, bits_of, float_of, from_float16, to_float16
from oarlock._runtime.compiler import kernel, scalar

_HIGH, _SIGN, _MAGNITUDE = uint32(0xFFFF0000), uint32(0x80000000), uint32(0x7FFFFFFF)
_TIE, _BELOW_TIE = int32(0x8000), int32(0x7FFF)
#: The difference between the exponents of float32 and float16, in the bits of the first.
_REBIAS = uint32(112 << 23)
_LEAST_NORMAL_FLOAT16 = float32(2.0**-14)


class _Format(NamedTuple):
    """How one 16-bit type goes to words and back."""

    word_of_weight: Callable[[float], uint32]
    weight_of_word: Callable[[uint32], float]
    word_of_master: Callable[[float], uint32]
    #: (weight, signed rest)
    master_of: Callable[[float, int32], float]


@scalar
def _bfloat16_master(weight: float, rest: int32) -> float:
    # A weight that has been set to zero would become a subnormal, or wrap around.
    master: float = float_of(uint32(int32(bits_of(weight)) + (rest if weight else int32(0))))
    return master


@scalar
def _word_of_float16(weight: float) -> uint32:
    return uint32(uint32(to_float16(weight)) << uint32(16))


@scalar
def _float16_of_word(word: uint32) -> float:
    weight: float = from_float16(np.uint16(word >> uint32(16)))
    return weight


@scalar
def _word_of_float16_master(master: float) -> uint32:
    bits = bits_of(master)
    normal = uint32(uint32(uint32(bits & _MAGNITUDE) - _REBIAS) << uint32(3))
    is_small = abs(master) < _LEAST_NORMAL_FLOAT16
    subnormal = uint32(int32((abs(master) if is_small else float32(0)) * float32(2.0**40)))
    return uint32((subnormal if is_small else normal) | uint32(bits & _SIGN))


@scalar
def _float16_master(weight: float, rest: int32) -> float:
    word = _word_of_float16(weight)
    magnitude = max(int32(int32(word & _MAGNITUDE) + rest), int32(0))
    normal = uint32(uint32(uint32(magnitude) >> uint32(3)) + _REBIAS)
    subnormal = bits_of(float32(magnitude) * float32(2.0**-40))
    bits = subnormal if magnitude < int32(2**26) else normal
    master: float = float_of(uint32(bits | uint32(word & _SIGN)))
    # The rest of another weight may have more bits than a float32 holds here, and so make a tie.
    rounds_back = from_float16(to_float16(master)) == weight
    return master if rounds_back & (abs(weight) < float32(np.inf)) else weight


_FORMATS = {
    bfloat16: _Format(bits_of, float_of, bits_of, _bfloat16_master),
    float16: _Format(_word_of_float16, _float16_of_word, _word_of_float16_master, _float16_master),
}


@functools.cache
def joiner(weight_type: DType, stored: DType) -> Callable[[float, int32], float]:
    """Return ``master_of(weight, stored)``. What is stored is low bits, or a whole float32."""
    word_of_weight, _, _, master_of = _FORMATS[weight_type]
    nearest = NEAREST[weight_type]

    @scalar
    def from_float32(weight: float, master: float) -> float:
        return master if nearest(master) == weight else weight  # someone has overwritten it

    @scalar
    def from_16_bits(weight: float, low: int32) -> float:
        # Ties go to even weights, which thus have one rest more than 16 bits hold. Round numbers
        # often tie, so it is the rest just below a tie that gives up its place.
        is_odd = uint32(word_of_weight(weight) & uint32(0x10000))
        limit = _BELOW_TIE if is_odd else _TIE
        rest = _TIE if low == _BELOW_TIE else low
        return master_of(weight, max(min(rest, limit), int32(-limit)))

    @scalar
    def from_8_bits(weight: float, low: int32) -> float:
        return master_of(weight, int32(low << 8))

    return from_float32 if stored.kind == "f" else from_16_bits if stored == int16 else from_8_bits  # type: ignore[return-value]


@functools.cache
def splitter(weight_type: DType, stored: DType) -> Callable[[float, uint32], tuple[float, int32]]:
    """Return ``split(master, noise)``, which gives the weight and what to store beside it."""
    _, weight_of_word, word_of_master, _ = _FORMATS[weight_type]
    nearest = NEAREST[weight_type]

    @scalar
    def into_float32(master: float, noise: uint32) -> tuple[float, float]:
        return nearest(master), master

    @scalar
    def into_16_bits(master: float, noise: uint32) -> tuple[float, int32]:
        word = word_of_master(master)
        is_odd = uint32(uint32(word >> uint32(16)) & uint32(1))
        high = uint32(uint32(uint32(word + uint32(_BELOW_TIE)) + is_odd) & _HIGH)
        return weight_of_word(high), min(int32(np.int64(word) - np.int64(high)), _BELOW_TIE)

    @scalar
    def into_8_bits(master: float, noise: uint32) -> tuple[float, int32]:
        word = uint32(word_of_master(master) + uint32(noise >> uint32(24)))
        high = uint32(uint32(word + uint32(_TIE)) & _HIGH)
        return weight_of_word(high), int32(np.int8(word >> uint32(8)))

    return into_float32 if stored.kind == "f" else into_16_bits if stored == int16 else into_8_bits  # type: ignore[return-value]


@functools.cache
def array_joiner(weight_type: DType) -> Callable[[Array, Array], None]:
    """Return a function that turns a float32 vector of weights into masters, given 16 low bits."""
    master_of = joiner(weight_type, int16)

    def join_all(weights: Array, low: Array) -> None:
        for index in range(len(weights)):
            weights[index] = master_of(weights[index], int32(low[index]))

    return kernel(join_all)


@functools.cache
def array_splitter(weight_type: DType) -> Callable[[Array, Array], None]:
    """Return a function that writes the 16 low bits of each of a float32 vector of masters."""
    split = splitter(weight_type, int16)

    def split_all(masters: Array, low: Array) -> None:
        for index in range(len(masters)):
            _, low[index] = split(masters[index], uint32(0))

    return kernel(split_all)
