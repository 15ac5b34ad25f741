"""A pass as a CUDA kernel.

Its arguments are the address of a `TaskList`, and the address and length of a listing.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._kernels.block_codes import Extremes, joined
from oarlock._kernels.passes import cuda_blocks, cuda_threads
from oarlock._kernels.passes.combining import combined, finished
from oarlock._kernels.passes.cuda_threads import Geometry, chunk_of
from oarlock._kernels.passes.description import Constants, Each, Map, Pass, Reduce, Rows, Task, Team
from oarlock._kernels.passes.tiles import quotient, task_at, task_list_at
from oarlock._runtime import devices
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import store

cuda: Any = None  # `cuda_launch` fills it in

CARD = Geometry(threads=256, warp=32, chunk=8192)
GEOMETRY = Geometry(threads=2, warp=2, chunk=32) if devices.simulated() else CARD
THREADS = GEOMETRY.threads
#: The neighbouring columns that one thread reduces together.
COLUMNS = 1
#: A row of up to this many elements is given a warp, and a longer one a whole block.
_NARROW = 1024
_WARP = GEOMETRY.warp

Kernel = Callable[[int, int, int], None]


@scalar
def _block() -> int:
    return np.int64(cuda.blockIdx.x)  # type: ignore[return-value]


@scalar
def _thread() -> int:
    return np.int64(cuda.threadIdx.x)  # type: ignore[return-value]


@scalar
def across_block(team: Team, by: int, partial: float) -> float:
    """Combine a partial result from every thread of the block, in a fixed order."""
    thread, _, partials = team
    half = THREADS // 2
    cuda.syncthreads()  # all have read the result of any earlier call
    partials[thread] = partial
    cuda.syncthreads()
    while half:
        if thread < half:
            partials[thread] = combined(by, partials[thread], partials[thread + half])
        cuda.syncthreads()
        half >>= 1
    result: float = partials[0]
    return result


@scalar
def _shuffled(value: np.uint16, distance: int) -> np.uint16:
    return np.uint16(cuda.shfl_xor_sync(0xFFFFFFFF, np.int32(value), distance))


def _exchanged(value: np.uint16, distance: int) -> np.uint16:
    """Do as `_shuffled` on the simulator, which has no warps but a block of one warp's size."""
    values = cuda.shared.array(THREADS, np.uint16)
    cuda.syncthreads()
    values[_thread()] = value
    cuda.syncthreads()
    return np.uint16(values[_thread() ^ distance])


_from_neighbour = _exchanged if devices.simulated() else _shuffled
_DISTANCES = tuple(1 << power for power in range(GEOMETRY.warp.bit_length() - 1))


@scalar
def _across_warp(extremes: Extremes) -> Extremes:
    """Join the extremes that the threads of a warp have found."""
    for distance in _DISTANCES:
        least = _from_neighbour(extremes[0], distance)
        largest = _from_neighbour(extremes[1], distance)
        extremes = joined(extremes, (least, largest, _from_neighbour(extremes[2], distance)))
    return extremes


@scalar
def _across_shuffled(team: Team, by: int, partial: float) -> float:
    """Combine a partial result from every thread of a team, which is a warp or the block."""
    if team[1] == THREADS:
        return across_block(team, by, partial)
    result: float = np.float64(partial)
    for distance in _DISTANCES:
        result = combined(by, result, cuda.shfl_xor_sync(0xFFFFFFFF, result, distance))
    return result


@scalar
def _team_size(task: Task) -> int:
    return _WARP if task.width <= _NARROW else THREADS


@scalar
def barrier() -> None:
    """Wait for every thread of the block, and then see what each has written."""
    cuda.syncthreads()


def block_kernel(body: Callable[[int, int, int, int, Team], None]) -> Kernel:
    """Return a kernel that calls a function with its arguments, its block and its `Team`.

    The function may call `across_block` and `barrier`, which only this module's kernels can.
    """

    def run_scalars(first: int, second: int, third: int) -> None:
        team = _thread(), THREADS, cuda.shared.array(THREADS, np.float64)
        body(first, second, third, _block(), team)

    return run_scalars


def _mapping(work: Map[Constants]) -> Kernel:
    if work.writes_codes:
        run = cuda_blocks.mapping(work, GEOMETRY, _across_warp)
    else:
        run = cuda_threads.mapping(work, GEOMETRY)

    def map_chunk(task_list: int, listing: int, count: int) -> None:
        if not task_list_at(task_list, 0).skipped:
            task, chunk = chunk_of(task_list, listing, count, _block())
            run(task, chunk, _thread())

    return map_chunk


def _reducing(work: Reduce[Constants]) -> Kernel:
    run, by, results = cuda_threads.reducing(work, GEOMETRY), work.by, work.count

    def reduce_chunk(task_list: int, listing: int, count: int) -> None:
        tasks = task_list_at(task_list, 0)
        if tasks.skipped:
            return
        task, chunk = chunk_of(task_list, listing, count, _block())
        totals, shrink = run((task, chunk, _thread()))
        team = _thread(), THREADS, cuda.shared.array(THREADS, np.float64)
        position = (task_at(task, 0).first_chunk + chunk) * results
        for total in totals:
            partial = across_block(team, by, finished(by, total, shrink))
            if cuda.threadIdx.x == 0:
                store(tasks.partials, position, np.float64(partial))
            position += 1

    return reduce_chunk


def _itemwise(work: Each) -> Kernel:
    body, addresses, items = work.body, work.addresses, work.items

    def run_items(task_list: int, listing: int, count: int) -> None:
        if task_list_at(task_list, 0).skipped:
            return
        task, chunk = chunk_of(task_list, listing, count, _block())
        item, where = chunk * THREADS + cuda.threadIdx.x, addresses(task)
        if item < items(task_at(task, 0)) and not task_at(task, 0).held:
            body(task, where[0], where[1], item)

    return run_items


def _by_rows(work: Rows) -> Kernel:
    body = work.body_for(_across_shuffled)

    def run_rows(task_list: int, listing: int, count: int) -> None:
        task, chunk = chunk_of(task_list, listing, count, _block())
        size, shared = _team_size(task_at(task, 0)), cuda.shared.array(THREADS, np.float64)
        row = quotient(chunk * THREADS + _thread(), size)
        if row < task_at(task, 0).height:
            body(task, row, (_thread() & (size - 1), size, shared))

    return run_rows


@functools.cache
def kernel_of(work: Pass[Constants]) -> Kernel:
    """Return the kernel of a pass, for `cuda_launch` to compile."""
    if isinstance(work, Rows):
        return _by_rows(work)
    if isinstance(work, Each):
        return _itemwise(work)
    return _mapping(work) if isinstance(work, Map) else _reducing(work)


def block_count(work: Pass[Constants], task: Task) -> int:
    """Return how many blocks a task takes."""
    if isinstance(work, Rows):
        return -(-task.height * _team_size(task) // THREADS)
    if isinstance(work, Each):
        return -(-int(work.items(task)) // THREADS)
    return -(-task.length // GEOMETRY.chunk)
