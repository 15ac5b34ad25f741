"""A whole step on the CPU in one native call, which Ctrl-C therefore cannot split."""

import math

import numpy as np

from oarlock._engine.cpu_kernels import job_at
from oarlock._engine.cpu_scan import scan
from oarlock._engine.element import begin, row_at
from oarlock._engine.table import KERNELS, NORM, REDUCE, ROW_BYTES, UPDATE
from oarlock._runtime.compiler import kernel, native, scalar
from oarlock._runtime.memory import call, load, store
from oarlock._runtime.workers import RUN

#: Elements in a chunk. Norms are summed chunk by chunk, so no thread count changes them.
CHUNK = 16384
#: Below this many elements, waking a thread costs more than it saves.
PARALLEL = 4 * CHUNK
DONE, SKIPPED, SPOILED = 0, -1, -2


def _task(address: int, index: int) -> None:
    """Run a few neighbouring chunks."""
    job = job_at(address, 0)
    chunk = index * job.grain
    end = min(chunk + job.grain, job.chunks)
    at, last = job.first, job.last
    while at < last:
        middle = (at + last) >> 1
        if row_at(job.table, middle).end_chunk <= chunk:
            at = middle + 1
        else:
            last = middle
    while chunk < end:
        row, where = row_at(job.table, at), job.table + at * ROW_BYTES
        if row.end_chunk <= chunk:
            at += 1
            continue
        start = (chunk - row.first_chunk) * CHUNK
        stop = min(start + CHUNK, row.work)
        work, norms = load(where + KERNELS, job.phase, np.int64), job.partials + 16 * chunk
        if job.phase < UPDATE:
            store(norms, 0, 0.0)
            store(norms, 1, 0.0)
        if row.route:
            call(row.route, (where, work, job.phase, start, stop, norms))
        else:
            call(work, (where, row.param, row.grad, start, stop, norms))
        chunk += 1


def _sweep(address: int, phase: int, first: int, last: int) -> None:
    """Run one pass over a range of rows."""
    job = job_at(address, 0)
    chunks = total = 0
    for index in range(first, last):
        row = row_at(job.table, index)
        row.work = row.listed * row.width if row.lazy else row.length
        if not row.grad or not load(job.table + index * ROW_BYTES + KERNELS, phase, np.int64):
            row.work = 0
        row.first_chunk = chunks
        chunks += (row.work + CHUNK - 1) // CHUNK
        row.end_chunk = chunks
        total += row.work
    job.phase, job.first, job.last, job.chunks = phase, first, last, chunks
    if job.board and total >= PARALLEL:
        job.grain = max(1, CHUNK * chunks // total)
        tasks = (chunks + job.grain - 1) // job.grain
        # Measuring backwards leaves in the cache what the update reads first.
        count = -tasks if phase < UPDATE else tasks
        call(load(job.board, RUN, np.int64), (job.board, job.task, address, count))
    else:
        job.grain = chunks
        call(job.task, (address, 0))


task, sweep = native(_task), native(_sweep)


@scalar
def _gathered(partials: int, first: int, end: int) -> float:
    norm = 0.0
    for chunk in range(first, end):
        norm = math.hypot(norm, load(partials, 2 * chunk, np.float64))
    return norm


def _step(
    address: int, board: int, arrays: int, gradients: int, none: int, rate: float, unscale: float
) -> int:
    """Scan the lists, if there are any, and step. A positive result is that of the scan.

    A job with transforms stops before the update, which the caller runs once they have succeeded.
    """
    job = job_at(address, 0)
    if gradients:
        changed = scan(job, arrays, gradients, none)
        if changed:
            return changed
    job.board, job.rate = board, rate
    joint = 0.0
    if job.guarded:
        call(job.sweep, (address, NORM, 0, job.count))
        for index in range(job.count):
            row = row_at(job.table, index)
            row.norm = _gathered(job.partials, row.first_chunk, row.end_chunk)
            if not row.norm < math.inf:
                return SKIPPED
            if row.joint:
                joint = math.hypot(joint, row.norm)
    for index in range(job.count):
        row = row_at(job.table, index)
        if row.grad:
            begin(row, joint if row.joint else row.norm, unscale)
            call(row.settle, (job.table + index * ROW_BYTES, address))
    if job.reduces:
        call(job.sweep, (address, REDUCE, 0, job.count))
        for index in range(job.count):
            row = row_at(job.table, index)
            if row.work:
                row.param_norm = _gathered(job.partials, row.first_chunk, row.end_chunk)
                row.direction_norm = _gathered(job.partials + 8, row.first_chunk, row.end_chunk)
                call(row.settle, (job.table + index * ROW_BYTES, address))
                row.step -= row.held
    if job.transforms:
        return DONE
    call(job.sweep, (address, UPDATE, 0, job.count))
    for index in range(job.count):
        if load(row_at(job.table, index).report, 0, np.int64):
            return SPOILED
    return DONE


step = kernel(_step, _nrt=False)
