"""What one GPU thread does in a map that writes 8-bit codes. Each warp takes a block at a time."""

# ruff: noqa: RUF005 (Numba joins tuples with +, and cannot unpack them into a new one)

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import BLOCK
from oarlock._kernels.block_codes import (
    NO_EXTREMES,
    Dither,
    Extremes,
    encoded,
    extremes_of,
    joined,
    noise_at,
    scale_for,
)
from oarlock._kernels.codecs import bits_of
from oarlock._kernels.passes import access, blocks, cuda_threads, lanes, tiles
from oarlock._kernels.passes.blocks import block_at, block_start, dither_of
from oarlock._kernels.passes.cuda_threads import Geometry
from oarlock._kernels.passes.description import (
    ELEMENT,
    Addresses,
    Constants,
    Map,
    Stream,
    Values,
)
from oarlock._kernels.passes.tiles import task_at
from oarlock._runtime.compiler import scalar

#: What a map's element returns.
Result = tuple[bool, Values]
#: The new scale and the dither of each stream of codes.
Encodings = tuple[tuple[np.int32, ...], tuple[Dither, ...]]


@scalar
def _half(value: float) -> np.int16:
    return np.int16(bits_of(value) >> np.uint32(16))


class _Coders(NamedTuple):
    """Functions on tuples that have an item for each stream of codes."""

    #: (extremes, values) -> the extremes with those values included
    include: Callable[[tuple[Extremes, ...], Values], tuple[Extremes, ...]]
    #: (this thread's extremes, key) -> the encodings of the whole warp
    choose: Callable[[tuple[Extremes, ...], np.uint32], Encodings]
    #: (result, encodings, index) -> the result with codes in place of numbers
    encode: Callable[[Result, Encodings, int], Result]


@functools.cache
def _coders(writes: tuple[Stream, ...], across_warp: Callable[[Extremes], Extremes]) -> _Coders:
    positions = blocks.coded_among(writes)
    at, last = positions[-1], len(positions) - 1
    after, stream = at + 1, writes[at].position
    include_earlier, choose_earlier, encode_earlier = (
        _coders(writes[:at], across_warp) if last else (None, None, None)
    )

    @scalar
    def include(extremes: tuple[Extremes, ...], values: Values) -> tuple[Extremes, ...]:
        own = joined(extremes[last], extremes_of(_half(values[at])))
        if include_earlier is None:
            return (own,)
        return include_earlier(extremes, values) + (own,)

    @scalar
    def choose(extremes: tuple[Extremes, ...], key: np.uint32) -> Encodings:
        scale, dither = scale_for(across_warp(extremes[last])), dither_of(key, stream)
        if choose_earlier is None:
            return (scale,), (dither,)
        scales, dithers = choose_earlier(extremes, key)
        return scales + (scale,), dithers + (dither,)

    @scalar
    def encode(result: Result, encodings: Encodings, index: int) -> Result:
        (rejected, values), (scales, dithers) = result, encodings
        code = encoded(_half(values[at]), scales[last], noise_at(dithers[last], index))
        coded = rejected, values[:at] + (code,) + values[after:]
        if encode_earlier is None:
            return coded  # type: ignore[return-value]
        return encode_earlier(coded, encodings, index)  # type: ignore[arg-type]

    return _Coders(include, choose, encode)


def mapping(
    work: Map[Constants], geometry: Geometry, across_warp: Callable[[Extremes], Extremes]
) -> Callable[[int, int, int], None]:
    """Return ``run(task, chunk, thread)``, for the blocks that end in a chunk."""
    work = blocks.decoding(work)
    size, warp, warps = geometry.chunk, geometry.warp, geometry.threads // geometry.warp
    lane_count, in_vectors = BLOCK // warp, not work.is_broadcast
    reads, scale_streams = work.per_element, blocks.scales_of(work.writes)
    read, write = access.reader(reads, work.real), access.writer(work.writes)
    read_scales = access.reader(blocks.scales_of(reads), work.real)
    write_scales = access.writer(scale_streams)
    read_lanes = lanes.reader(work.reads, work.real, lane_count)
    write_lanes = lanes.writer(work.writes, lane_count)
    addresses, constants_of, key_of = work.addresses, work.constants, work.key
    element, on_rejected, locate = work.element, work.on_rejected, tiles.locator_of(work)
    include, choose, encode = _coders(work.writes, across_warp)
    compute_lanes = cuda_threads.across(element, lane_count)
    encode_lanes = cuda_threads.across(encode, lane_count)
    is_aligned = cuda_threads.alignment_test(reads + work.writes)
    no_extremes = (NO_EXTREMES,) * len(scale_streams)
    assert key_of is not None

    @scalar
    def in_registers(
        task: int, where: Addresses, constants: Constants, position: int
    ) -> tuple[np.int32, ...]:
        at, _ = locate(task, position)
        results = compute_lanes(read_lanes(where, at), constants, at[ELEMENT])
        extremes, any_rejected = no_extremes, False
        for rejected, values in results:
            extremes = include(extremes, values)
            any_rejected |= rejected
        encodings = choose(extremes, key_of(constants))
        write_lanes(where, at, encode_lanes(results, encodings, at[ELEMENT]))
        if any_rejected:
            on_rejected(task)
        return encodings[0]

    @scalar
    def twice(
        task: int, where: Addresses, constants: Constants, start: int, positions: range
    ) -> tuple[np.int32, ...]:
        """Compute each element once for the scales, and again to store it."""
        old_scales, extremes = read_scales(where, locate(task, start)[0]), no_extremes
        for position in positions:
            at, _ = locate(task, position)
            _, values = element(read(where, at) + old_scales, constants, at[ELEMENT])
            extremes = include(extremes, values)
        encodings = choose(extremes, key_of(constants))
        for position in positions:
            at, _ = locate(task, position)
            result = element(read(where, at) + old_scales, constants, at[ELEMENT])
            rejected, codes = encode(result, encodings, at[ELEMENT])
            write(where, at, codes)
            if rejected:
                on_rejected(task)
        return encodings[0]

    @scalar
    def run(address: int, chunk: int, thread: int) -> None:
        task = task_at(address, 0)
        if task.held:
            return
        where, constants, lane = addresses(address), constants_of(address), thread & (warp - 1)
        end = (chunk + 1) * size
        end_block = block_at(task, min(end, task.length))
        for number in range(block_at(task, chunk * size) + thread // warp, end_block, warps):
            start, stop = block_start(task, number), block_start(task, number + 1)
            origin, _ = locate(address, start)
            is_whole = stop - start == BLOCK and not (start | origin[ELEMENT]) & 15
            if in_vectors and is_whole and is_aligned(where):
                scales = in_registers(address, where, constants, start + lane * lane_count)
            else:
                scales = twice(address, where, constants, start, range(start + lane, stop, warp))
            if lane == 0:  # every thread of the warp has read the old ones by now
                write_scales(where, origin, scales)  # type: ignore[arg-type]

    return run
