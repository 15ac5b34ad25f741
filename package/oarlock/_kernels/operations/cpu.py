"""Running all the calls of a routine on the CPU, in one native call."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from oarlock._dtypes import Array, uint8
from oarlock._kernels.operations.calls import ABSENT, ADDRESSES, MOST_ARRAYS, SLOTS, call_at
from oarlock._kernels.operations.planning import Plan, Result
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.passes import cpu
from oarlock._kernels.passes.description import Map, Rows
from oarlock._kernels.passes.tiles import quotient
from oarlock._runtime import devices, pool, recycling
from oarlock._runtime.compiler import kernel, native
from oarlock._runtime.devices import CACHE_LINE
from oarlock._runtime.memory import call, load, stack, store
from oarlock._runtime.objects import data_of, item
from oarlock._runtime.structs import WORD
from oarlock._runtime.workers import RUN

#: Room for the longest call: a copy with all the axes that NumPy allows.
_CALL_BYTES = 256 * WORD


def _run_chunk(address: int, number: int) -> None:
    task = call_at(address, 0)
    start = number * task.grain
    stop = min(start + task.grain, task.items)
    call(task.function, (address, task.address0, task.address1, start, stop, 0))


_chunk_runner = functools.cache(functools.partial(native, _run_chunk))


@kernel(_nrt=False)
def _execute(first: int, end: int, arrays: int, arena: int, queue: int, run_chunk: int) -> bool:
    """Make the calls between two addresses, given the id of a list with each slot's array."""
    address = stack(_CALL_BYTES)
    task = call_at(address, 0)
    while first < end:
        for word in range(call_at(first, 0).words):
            store(address, word, load(first, word, np.int64))
        first += task.words * WORD
        for position in range(MOST_ARRAYS):
            slot = load(address, SLOTS + position, np.int64)
            if slot != ABSENT:
                start = data_of(item(arrays, slot))
                start += -start & (CACHE_LINE - 1) if slot == arena else 0
                store(
                    address,
                    ADDRESSES + position,
                    start + load(address, ADDRESSES + position, np.int64),
                )
        if task.grain < task.items:
            chunks = quotient(task.items + task.grain - 1, task.grain)
            call(load(queue, RUN, np.int64), (queue, run_chunk, address, chunks))
        else:
            call(task.function, (address, task.address0, task.address1, 0, task.items, 0))
        if task.refused:
            return False
    return True


def _compile(step: Step) -> None:
    """Fill in a call's kernel, and how threads share it. A product has chosen that already."""
    work, task = step.work, step.call
    if not isinstance(work, Map | Rows):
        task.function = work.address
        return
    task.function = cpu.kernel_of(work).address
    task.items = work.items(task) if isinstance(work, Rows) else task.length
    is_large = task.length >= cpu.PARALLEL
    task.grain = max(1, task.items * cpu.CHUNK // task.length) if is_large else task.items


def _maker(result: Result) -> Callable[[], Array]:
    is_large = math.prod(result.shape) * result.dtype.itemsize >= recycling.LARGE
    make = functools.partial(recycling.empty if is_large else np.empty, result.shape, result.dtype)
    return make if result.order is None else lambda: make().transpose(result.order)


class CpuRoutine:
    """``numbers`` are the positions of the operands that are NumPy's scalars, and not arrays."""

    def __init__(self, plan: Plan, numbers: list[int]) -> None:
        for step in plan.steps:
            _compile(step)
        self._words = np.concatenate([np.zeros(0, np.int64), *map(plan.words, plan.steps)])
        self._first = devices.address(self._words)
        self._end = self._first + self._words.nbytes
        is_parallel = any(step.call.grain < step.call.items for step in plan.steps)
        self._run_chunk = _chunk_runner().address if is_parallel else 0
        self._numbers = numbers
        self._constants = list(map(np.array, plan.constants))
        self._arena = plan.arena_slot
        self._results = slice(self._arena - len(plan.results), self._arena)
        arena = Result((plan.arena_bytes + CACHE_LINE,), uint8, None)
        self._makers = list(
            map(_maker, [*plan.results, arena] if plan.arena_bytes else plan.results)
        )

    def run(self, operands: Sequence[Array]) -> list[Array] | None:
        arrays = [*operands, *self._constants]
        for position in self._numbers:
            arrays[position] = np.array(arrays[position])
        for make in self._makers:
            arrays.append(make())
        queue = self._run_chunk and pool.work_queue().address
        if _execute(self._first, self._end, id(arrays), self._arena, queue, self._run_chunk):
            return arrays[self._results]
        return None
