"""A map that writes 8-bit codes, over one chunk on the CPU.

A few blocks at a time are decoded to bfloat16 on the stack, mapped there, and encoded again.
"""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import BLOCK, bfloat16
from oarlock._kernels.block_codes import decode_block, encode_block, scale_of_block
from oarlock._kernels.passes import cpu_ranges, tiles
from oarlock._kernels.passes.blocks import dither_of
from oarlock._kernels.passes.description import (
    ELEMENT,
    PER_BLOCK,
    Addresses,
    Constants,
    Map,
    Stream,
)
from oarlock._kernels.passes.tiles import task_at
from oarlock._runtime.compiler import scalar
from oarlock._runtime.devices import CACHE_LINE
from oarlock._runtime.memory import load, prefetch, stack, store

#: The elements that are decoded together. With several blocks, the wait for a scale is hidden.
_RUN = 4 * BLOCK
_HALF = bfloat16.itemsize
_BUFFER_BYTES = _RUN * _HALF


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


@functools.cache
def _fetcher(streams: tuple[tuple[int, int], ...], count: int) -> Callable[[Addresses, int], None]:
    """Return a function that asks for some elements of streams, given positions and item sizes."""
    position, size = streams[-1]
    earlier = _fetcher(streams[:-1], count) if len(streams) > 1 else None

    @scalar
    def fetch(where: Addresses, index: int) -> None:
        if earlier is not None:
            earlier(where, index)
        for offset in range(0, count * size, CACHE_LINE):
            prefetch(where[position] + index * size + offset)

    return fetch


def _on_buffers(work: Map[Constants], first: int) -> Map[Constants]:
    """Return a map whose codes are bfloat16 instead, at the positions from ``first`` on."""
    coded = [stream for stream in work.writes if stream.scales is not None]
    buffers = {stream: Stream(at, bfloat16) for at, stream in enumerate(coded, first)}
    reads = tuple(buffers.get(stream, stream) for stream in work.reads)
    writes = tuple(buffers.get(stream, stream) for stream in work.writes)
    return dataclasses.replace(work, reads=reads, writes=writes)


def mapping(work: Map[Constants]) -> Callable[[int, int, int, int, int, int], None]:
    """Return the function for a chunk, which must start and stop between blocks."""
    places = tuple((each.position, each.scales) for each in work.writes if each.scales is not None)
    used = max(stream.position for stream in work.reads) + 1
    map_range = cpu_ranges.mapper(_on_buffers(work, used))
    addresses, constants_of, key_of = work.addresses, work.constants, work.key
    on_rejected, locate = work.on_rejected, tiles.locator(work.is_listed, False, True)
    buffers_from, stack_bytes = _buffers(len(places)), len(places) * _BUFFER_BYTES
    in_order = [each for each in work.reads if each.indexing == ELEMENT and each.dtype is not None]
    # Each block that is decoded or encoded asks for an equal share of the next run. Asked for all
    # at once, the memory would stall the core, and then rest while it computes.
    share = -(-BLOCK // (2 * len(places)))
    fetch = _fetcher(tuple((each.position, each.dtype.itemsize) for each in in_order), share)  # type: ignore[union-attr]
    assert key_of is not None

    @scalar
    def decode(where: Addresses, buffer: int, first: int, block: int, count: int) -> None:
        ahead = first + _RUN
        for codes, scales in places:
            for offset in range(0, count, BLOCK):
                fetch(where, ahead)
                ahead += share
                scale = load(where[scales], block + offset // BLOCK, np.int32)
                size = min(BLOCK, count - offset)
                decode_block(buffer + _HALF * offset, where[codes] + first + offset, size, scale)
            buffer += _BUFFER_BYTES

    @scalar
    def rescale(where: Addresses, buffers: int, first: int, block: int, count: int) -> None:
        for offset in range(0, count, BLOCK):
            buffer = buffers + _HALF * offset
            for _, scales in places:
                scale = scale_of_block(buffer, min(BLOCK, count - offset))
                store(where[scales], block + offset // BLOCK, scale)
                buffer += _BUFFER_BYTES

    @scalar
    def encode(
        where: Addresses, buffer: int, first: int, block: int, count: int, key: np.uint32
    ) -> None:
        ahead = first + _RUN + _RUN // 2
        for codes, scales in places:
            dither = dither_of(key, codes)
            for offset in range(0, count, BLOCK):
                fetch(where, ahead)
                ahead += share
                scale = load(where[scales], block + offset // BLOCK, np.int32)
                size, index = min(BLOCK, count - offset), first + offset
                halves = buffer + _HALF * offset
                encode_block(halves, where[codes] + index, size, scale, dither, index)
            buffer += _BUFFER_BYTES

    def map_chunk(task: int, first: int, second: int, start: int, stop: int, partials: int) -> None:
        span = task_at(task, 0).span
        if task_at(task, 0).held:
            return
        where, constants = (first, second) + addresses(task)[2:], constants_of(task)
        buffers, key = stack(stack_bytes), key_of(constants)
        any_rejected = False
        while start < stop:
            origin, _ = locate(task, start)
            index, block = origin[ELEMENT], origin[PER_BLOCK]
            count = min(_RUN, stop - start, (tiles.quotient(index, span) + 1) * span - index)
            decode(where, buffers, index, block, count)
            buffered = where[:used] + buffers_from(buffers - _HALF * index)
            any_rejected |= map_range(task, buffered, constants, start, start + count)
            rescale(where, buffers, index, block, count)
            encode(where, buffers, index, block, count, key)
            start += count
        if any_rejected:
            on_rejected(task)

    return map_chunk
