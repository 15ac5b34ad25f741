"""Queueing the calls of a routine on a GPU's current stream.

The calls reach the GPU as the arguments of a small kernel that stores them. Unlike a copy from
host memory, that needs no buffer to outlive the run, and a CUDA graph can capture it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock._dtypes import Array, int64, uint8
from oarlock._kernels.operations.calls import ABSENT, ADDRESSES, MOST_ARRAYS, SLOTS, words_of
from oarlock._kernels.operations.planning import Plan
from oarlock._kernels.passes import cuda as passes
from oarlock._kernels.passes.access import write_tuple
from oarlock._kernels.passes.description import Map, Rows, TaskList
from oarlock._runtime import cuda_launch, devices
from oarlock._runtime.cuda_launch import WORD_COUNT, Words
from oarlock._runtime.structs import WORD

cuda: Any = None  # `cuda_launch` fills it in

#: An empty task list comes first, since every pass looks in one for whether it is skipped.
_HEADER = words_of(TaskList())


class _Launch(NamedTuple):
    kernel: passes.Kernel
    blocks: int
    #: Where its listing is among the words, in bytes.
    listing: int


def store_words(target: int, words: Words) -> None:
    """The kernel that stores its arguments."""
    write_tuple(target, words, np.int64)


def _send(words: Array, block: Array) -> None:
    if devices.simulated():
        block[: len(words)] = words
        return
    address, numbers = devices.address(block), words.tolist()
    for first in range(0, len(words), WORD_COUNT):
        some = numbers[first : first + WORD_COUNT]
        cuda_launch.launch(store_words, 1, (1,), address + WORD * first, *some)


class CudaRoutine:
    """Its words are the header, each call after its listing, and one word for each slot.

    A slot that is one number has that in its word. The arena follows the words on the GPU.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._launches: list[_Launch] = []
        #: The word that holds each address, and its slot.
        self._addresses: list[tuple[int, int]] = []
        words = _HEADER.tolist()
        for step in plan.steps:
            assert isinstance(step.work, Map | Rows)
            blocks = passes.block_count(step.work, step.call)
            self._launches.append(_Launch(passes.kernel_of(step.work), blocks, WORD * len(words)))
            start, call = len(words) + 2, plan.words(step)
            words += [blocks, WORD * start, *call.tolist()]
            for position, slot in enumerate(call[SLOTS : SLOTS + MOST_ARRAYS].tolist()):
                if slot != ABSENT:
                    self._addresses.append((start + ADDRESSES + position, slot))
        self._numbers = len(words)
        count = self._numbers + plan.arena_slot
        self._words = np.zeros(count + -count % WORD_COUNT, int64)
        self._words[: len(words)] = words

    def __call__(self, operands: Sequence[Array]) -> list[Array]:
        plan, words = self._plan, self._words.copy()
        place = next(
            devices.place_of(each) for each in operands if not isinstance(each, np.generic)
        )
        results = [devices.empty(each.shape, each.dtype, place) for each in plan.results]
        block = devices.empty(len(words) + plan.arena_bytes // WORD, int64, place)
        start = devices.address(block)
        starts = []
        arrays: list[Array | np.generic] = [*operands, *plan.constants, *results]
        for slot, each in enumerate(arrays):
            if isinstance(each, np.generic):
                word = self._numbers + slot
                words[word:].view(uint8)[: each.itemsize] = np.array([each]).view(uint8)
                starts.append(start + WORD * word)
            else:
                starts.append(devices.address(each))
        starts.append(start + words.nbytes)
        for word, slot in self._addresses:
            words[word] += starts[slot]
        _send(words, block)
        for kernel, blocks, listing in self._launches:
            cuda_launch.launch(kernel, blocks, (passes.THREADS,), start, start + listing, 1)
        return [
            array if each.order is None else array.transpose(each.order)
            for array, each in zip(results, plan.results, strict=True)
        ]
