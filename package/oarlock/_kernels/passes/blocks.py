"""What passes do with streams of 8-bit codes, on any device.

To a pass's element, such a stream holds bfloat16. No code can be written until all the numbers of
its block are known, so a map that writes them goes block by block.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from oarlock._dtypes import BLOCK, int32
from oarlock._kernels.block_codes import Dither, decoded
from oarlock._kernels.codecs import from_bfloat16, scrambled
from oarlock._kernels.passes.description import (
    PER_BLOCK,
    Constants,
    Map,
    Reduce,
    Stream,
    Task,
    Values,
)
from oarlock._kernels.passes.tiles import blocks_in, quotient
from oarlock._runtime.compiler import scalar

Work = TypeVar("Work", Map[Constants], Reduce[Constants])  # type: ignore[valid-type]


def coded_among(streams: tuple[Stream, ...]) -> tuple[int, ...]:
    """Return the positions, in a tuple of streams, of those that hold codes."""
    return tuple(at for at, stream in enumerate(streams) if stream.scales is not None)


def scales_of(streams: tuple[Stream, ...]) -> tuple[Stream, ...]:
    """Return the stream of scales for each that holds codes."""
    positions = (stream.scales for stream in streams)
    return tuple(Stream(at, int32, PER_BLOCK) for at in positions if at is not None)


@functools.cache
def _decoder(positions: tuple[int, ...], count: int) -> Callable[[Values], Values]:
    """Return a function that decodes some of ``count`` values, which their scales follow."""
    at, scale_at = positions[-1], count + len(positions) - 1
    earlier = _decoder(positions[:-1], count) if len(positions) > 1 else None
    after = at + 1

    @scalar
    def decode(stored: Values) -> Values:
        half = decoded(np.int16(stored[at]), np.int32(stored[scale_at]))
        values = stored[:at] + (from_bfloat16(np.uint16(half)),) + stored[after:]
        if earlier is None:
            return values
        return earlier(values)

    return decode


def decoding(work: Work) -> Work:
    """Return a pass that reads the scales too, given one whose element takes decoded numbers."""
    positions, count = coded_among(work.reads), len(work.reads)
    if not positions:
        return work
    decode, inner = _decoder(positions, count), work.element

    @scalar
    def element(stored: Values, constants: Constants, index: int) -> object:
        return inner(decode(stored)[:count], constants, index)

    return dataclasses.replace(work, reads=work.reads + scales_of(work.reads), element=element)  # type: ignore[arg-type]


@scalar
def block_at(task: Task, position: int) -> int:
    """Return the number of the block that holds a position, or of all the blocks at the end."""
    spans = quotient(position, task.span)
    return spans * blocks_in(task.span) + quotient(position - spans * task.span, BLOCK)


@scalar
def block_start(task: Task, number: int) -> int:
    """Return the first position of a block."""
    spans = quotient(number, blocks_in(task.span))
    return spans * task.span + (number - spans * blocks_in(task.span)) * BLOCK


@scalar
def between_blocks(task: Task, position: int) -> int:
    """Return the last position, up to this one, at which a map may be cut in two."""
    if not task.span or position == task.length:
        return position
    return block_start(task, block_at(task, position))


@scalar
def dither_of(key: np.uint32, stream: int) -> Dither:
    """Return what gives a stream's noise in one step."""
    bits = scrambled(np.int64(key) + stream * 0x3C6EF372)
    return np.uint16(bits >> np.uint32(16) | np.uint32(1)), np.uint16(scrambled(bits) >> 16)
