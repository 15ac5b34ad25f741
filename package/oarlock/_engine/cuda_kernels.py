"""The kernels of a step on a GPU. Their arguments are addresses and numbers, and nothing else.

A kernel made for a rule takes the rule's ``number``, and leaves alone the rows that have another
in their ``settle`` field.
"""

import functools
import math
from typing import Any

import numpy as np

from oarlock._dtypes import DType
from oarlock._engine import cuda_threads, element
from oarlock._engine.cuda_threads import TABLE, Geometry, row_of
from oarlock._engine.description import Rule
from oarlock._engine.element import Pass, begin, row_at
from oarlock._engine.table import ROW_BYTES
from oarlock._runtime import devices
from oarlock._runtime.compiler import kernel, scalar
from oarlock._runtime.memory import load, store

cuda: Any = None  # `cuda_launch` fills it in

CARD = Geometry(threads=256, chunk=8192)
GEOMETRY = Geometry(threads=2, chunk=32) if devices.simulated() else CARD
_THREADS = GEOMETRY.threads


@scalar
def _combined(first: float, second: float) -> Any:
    """Return the norms of the two numbers of all threads in the block, taken in a fixed order."""
    norms = cuda.shared.array((2, _THREADS), np.float64)
    thread, half = cuda.threadIdx.x, _THREADS // 2
    norms[0, thread], norms[1, thread] = first, second
    cuda.syncthreads()
    while half:
        if thread < half:
            norms[0, thread] = math.hypot(norms[0, thread], norms[0, thread + half])
            norms[1, thread] = math.hypot(norms[1, thread], norms[1, thread + half])
        cuda.syncthreads()
        half >>= 1
    return norms[0, 0], norms[1, 0]


@scalar
def _gathered(partials: int, first_chunk: int, end_chunk: int) -> Any:
    first = second = 0.0
    for chunk in range(first_chunk + cuda.threadIdx.x, end_chunk, _THREADS):
        first = math.hypot(first, load(partials, 2 * chunk, np.float64))
        second = math.hypot(second, load(partials, 2 * chunk + 1, np.float64))
    return _combined(first, second)


@functools.cache
def pass_kernel(work: Pass) -> Any:
    """Return the kernel of a pass that follows the verdict on the step."""
    if work.writes is not None:
        run = cuda_threads.writing(work, GEOMETRY)

        def update(job: int, count: int, first_chunk: int, partials: int) -> None:
            chunk = first_chunk + cuda.blockIdx.x
            if not load(job, 0, np.int64):
                run(row_of(job, count, chunk), chunk, np.int64(cuda.threadIdx.x))

        return update
    share = cuda_threads.measuring(work, GEOMETRY)

    def measure(job: int, count: int, first_chunk: int, partials: int) -> None:
        chunk = first_chunk + cuda.blockIdx.x
        if load(job, 0, np.int64):
            return
        first, second = share(row_of(job, count, chunk), chunk, np.int64(cuda.threadIdx.x))
        first, second = _combined(first, second)
        if cuda.threadIdx.x == 0:
            store(partials, 2 * chunk, np.float64(first))
            store(partials, 2 * chunk + 1, np.float64(second))

    return measure


@functools.cache
def norm_kernel(grad: DType) -> Any:
    """Return the kernel that notes each chunk's norm and its share of the joint norm.

    It marks the step as skipped if a norm is not finite.
    """
    share = cuda_threads.measuring(element.norm_pass(grad), GEOMETRY)

    def norms(job: int, count: int, first_chunk: int, partials: int) -> None:
        chunk = first_chunk + cuda.blockIdx.x
        address = row_of(job, count, chunk)
        norm, _ = share(address, chunk, np.int64(cuda.threadIdx.x))
        norm, _ = _combined(norm, 0.0)
        if cuda.threadIdx.x == 0:
            store(partials, 2 * chunk, np.float64(norm))
            store(partials, 2 * chunk + 1, np.float64(norm if row_at(address, 0).joint else 0.0))
            if not norm < math.inf:
                store(job, 0, np.int64(1))

    return norms


@scalar
def _clips_alone(row: Any) -> Any:
    return row.joint == 0 and row.clip_norm < math.inf


@functools.cache
def clip_kernel(rule: Rule) -> Any:
    """Return the kernel that counts the step in ``steps``, or else the skip in ``tally``.

    Block ``i + 1`` settles row ``i`` if its own norm clips it, and block 0 settles the rest.
    """
    settle = element.settler(rule)

    def clip(
        job: int, number: int, count: int, chunks: int, partials: int, steps: int, tally: int,
        rate: float, unscale: float,
    ) -> None:  # fmt: skip
        table, block, thread = job + TABLE, int(cuda.blockIdx.x), int(cuda.threadIdx.x)
        if load(job, 0, np.int64):
            if number == 0 and block == 0 and thread == 0:
                store(tally, 0, load(tally, 0, np.int64) + 1)
            return
        alone, first, last, first_chunk, end_chunk = block > 0, 0, count, 0, chunks
        if alone:
            own = row_at(table, block - 1)
            first, last, first_chunk, end_chunk = block - 1, block, own.first_chunk, own.end_chunk
        norm, joint = _gathered(partials, first_chunk, end_chunk)
        for index in range(first + thread, last, _THREADS):
            row = row_at(table, index)
            if row.grad != 0 and row.settle == number and _clips_alone(row) == alone:
                row.step = load(steps, index, np.int64)
                begin(row, norm if alone else joint, unscale)
                store(steps, index, row.step)
                settle(table + index * ROW_BYTES, rate)

    return clip


@functools.cache
def adapt_kernel(rule: Rule) -> Any:
    """Return the kernel in which each block gives a row the norms of its direction pass."""
    settle = element.settler(rule)

    def adapt(job: int, number: int, partials: int, rate: float) -> None:
        address = job + TABLE + np.int64(cuda.blockIdx.x) * ROW_BYTES
        row = row_at(address, 0)
        if load(job, 0, np.int64) != 0 or row.work == 0 or row.settle != number:
            return
        param_norm, direction_norm = _gathered(partials, row.first_chunk, row.end_chunk)
        if cuda.threadIdx.x == 0:
            row.param_norm, row.direction_norm = param_norm, direction_norm
            settle(address, rate)

    return adapt


@functools.cache
def host_settler(rule: Rule) -> Any:
    """Return the CPU's function that writes the constants of a table, and may count a step."""
    settle = element.settler(rule)

    def settle_rows(table: int, number: int, count: int, rate: float, counts: bool) -> None:
        for index in range(count):
            row = row_at(table, index)
            if row.grad != 0 and row.settle == number:
                if counts:
                    begin(row, 0.0, 1.0)
                settle(table + index * ROW_BYTES, rate)

    return kernel(settle_rows, _nrt=False)
