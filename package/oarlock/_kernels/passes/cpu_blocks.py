"""A map that writes 8-bit codes, over one chunk on the CPU.

The numbers of a block wait on the stack until all are known, and are then encoded together.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import BLOCK, float32
from oarlock._kernels.block_codes import NO_EXTREMES, encoded, extremes_of, joined, scale_for
from oarlock._kernels.passes import access, blocks, tiles
from oarlock._kernels.passes.blocks import Dither, dither_of, noise_at
from oarlock._kernels.passes.description import (
    ELEMENT,
    PER_BLOCK,
    Addresses,
    Constants,
    Map,
    Stream,
)
from oarlock._kernels.passes.tiles import advanced, task_at
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, stack, store

_BUFFER_BYTES = BLOCK * float32.itemsize


@scalar
def _scale_of(buffer: int, count: int) -> np.int32:
    extremes = NO_EXTREMES
    for offset in range(count):
        extremes = joined(extremes, extremes_of(load(buffer, offset, np.float32)))
    return scale_for(extremes)


@scalar
def _encode(
    buffer: int, count: int, scale: np.int32, dither: Dither, codes: int, first: int
) -> None:
    for offset in range(count):
        value, noise = load(buffer, offset, np.float32), noise_at(dither, first + offset)
        store(codes, first + offset, np.int8(encoded(value, scale, noise)))


@functools.cache
def _buffers(count: int) -> Callable[[int], Addresses]:
    """Return a function from the address of the first buffer to those of all."""
    others = _buffers(count - 1) if count > 1 else None

    @scalar
    def buffers(first: int) -> Addresses:
        if others is None:
            return (first,)
        return (first,) + others(first + _BUFFER_BYTES)

    return buffers


def _buffered(writes: tuple[Stream, ...], first: int) -> tuple[Stream, ...]:
    """Return streams in which those of codes are floats, at the positions from ``first`` on."""
    positions = iter(range(first, first + len(writes)))
    return tuple(
        stream if stream.scales is None else Stream(next(positions), float32) for stream in writes
    )


def mapping(work: Map[Constants]) -> Callable[[int, int, int, int, int, int], None]:
    """Return the function for a chunk, which must start and stop between blocks."""
    coded = [stream for stream in work.writes if stream.scales is not None]
    places = tuple((stream.position, stream.scales) for stream in coded)
    used = max(stream.position for stream in work.reads + work.writes) + 1
    read = access.reader(work.per_element, work.real)
    read_scales = access.reader(blocks.scales_of(work.reads), work.real)
    write = access.writer(_buffered(work.writes, used))
    addresses, constants_of, key_of = work.addresses, work.constants, work.key
    element, on_rejected = work.element, work.on_rejected
    locate, locate_block = tiles.locator_of(work), tiles.locator(work.is_listed, False, True)
    buffers_from, stack_bytes = _buffers(len(coded)), len(coded) * _BUFFER_BYTES
    is_broadcast = work.is_broadcast
    assert key_of is not None

    def map_chunk(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        if task_at(task, 0).held:
            return
        where, constants = (first, second) + addresses(task)[2:], constants_of(task)
        buffers, key = stack(stack_bytes), key_of(constants)
        any_rejected = False
        while start < stop:
            block, block_end = locate_block(task, start)
            count, scales = block_end - start, read_scales(where, block)
            targets = where[:used] + buffers_from(buffers - 4 * block[ELEMENT])
            while start < block_end:
                origin, end = locate(task, start) if is_broadcast else (block, block_end)
                for index in range(origin[ELEMENT], origin[ELEMENT] + end - start):
                    at = advanced(origin, index - origin[ELEMENT])
                    rejected, values = element(read(where, at) + scales, constants, index)
                    write(targets, at, values)
                    any_rejected |= rejected
                start = end
            buffer = buffers
            for codes_at, scales_at in places:
                scale, dither = _scale_of(buffer, count), dither_of(key, codes_at)
                store(where[scales_at], block[PER_BLOCK], scale)
                _encode(buffer, count, scale, dither, where[codes_at], block[ELEMENT])
                buffer += _BUFFER_BYTES
        if any_rejected:
            on_rejected(task)

    return map_chunk
