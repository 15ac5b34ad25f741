"""Giving each buffer its place: a slot among a run's arrays, and an offset there.

The slots hold the operands, the constants, the results and last the *arena*, which has all other
buffers. Those of about one size whose lives do not overlap share its memory.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._kernels.operations import copies, folding
from oarlock._kernels.operations.calls import ABSENT, ADDRESSES, MOST_ARRAYS, SLOTS, words_of
from oarlock._kernels.operations.recorder import Recorder, Step
from oarlock._kernels.operations.views import Buffer, View
from oarlock._runtime import recycling
from oarlock._runtime.devices import CACHE_LINE
from oarlock._runtime.layout import inverse
from oarlock.ir import Dims

#: Sizes from here on are rounded to whole cache lines. Even an empty buffer needs an address.
_LEAST_BYTES = 8 * CACHE_LINE


class Result(NamedTuple):
    """The shape of an array in memory, its type, and how to transpose it, if at all."""

    shape: Dims
    dtype: DType
    order: Dims | None


class Place(NamedTuple):
    slot: int
    offset: int


def _own_buffers(results: Sequence[View]) -> list[View]:
    """Return the results, each as the whole of a buffer that no other has."""
    owned: dict[Buffer, View] = {}
    for view in results:
        is_whole = view.buffer.size == view.size * view.itemsize
        if view.buffer in owned or not (
            is_whole and view.transpose(view.memory_order).is_contiguous
        ):
            view = copies.copy(view)
        owned[view.buffer] = view
    return list(owned.values())


def _result_of(view: View) -> Result:
    order = view.memory_order
    is_plain = order == tuple(range(view.ndim))
    return Result(
        view.transpose(order).shape, view.dtype, None if is_plain else tuple(inverse(order))
    )


def _arena(steps: Sequence[Step], placed: dict[Buffer, Place]) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer that has no place yet, and the bytes that they need."""
    used = [[view.buffer for view in step.arrays if view is not None] for step in steps]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    sizes: dict[Buffer, int] = {}
    free: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by size
    end = 0
    for number, buffers in enumerate(used):
        own = [buffer for buffer in dict.fromkeys(buffers) if buffer not in placed]
        for buffer in own:
            if buffer not in offsets:
                assert buffer.size is not None
                size = sizes[buffer] = recycling.block_size(max(buffer.size, _LEAST_BYTES))
                offsets[buffer] = free[size].pop() if free[size] else end
                end = max(end, offsets[buffer] + size)
        for buffer in own:
            if last_use[buffer] == number:
                free[sizes[buffer]].append(offsets[buffer])
    return offsets, end


class Plan:
    """All that a routine needs, on either device."""

    def __init__(self, recorder: Recorder, results: Sequence[View]) -> None:
        results = _own_buffers(results)
        kept = [view.buffer for view in results]
        self.steps = folding.folded(recorder.steps, kept)
        self.constants = list(recorder.constants.values())
        self.results = list(map(_result_of, results))
        slotted = [*recorder.operands, *recorder.constants, *kept]
        self._places = {buffer: Place(slot, 0) for slot, buffer in enumerate(slotted)}
        self.arena_slot = len(slotted)
        offsets, self.arena_bytes = _arena(self.steps, self._places)
        self._places |= {buffer: Place(self.arena_slot, at) for buffer, at in offsets.items()}

    def words(self, step: Step) -> Array:
        """Return a step's call, with its slots and offsets filled in."""
        step.call.words = len(words_of(step.call)) + len(step.extra)
        words = np.concatenate([words_of(step.call), np.array(step.extra, np.int64)])
        words[SLOTS : SLOTS + MOST_ARRAYS] = ABSENT
        for position, view in enumerate(step.arrays):
            if view is not None:
                slot, offset = self._places[view.buffer]
                words[SLOTS + position] = slot
                words[ADDRESSES + position] = offset + view.offset
        return words
