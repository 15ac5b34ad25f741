"""The product of 16-bit matrices on the CPU.

Threads claim blocks of the result. Each packs its operands into panels (see ``vectors``),
``_DEPTH`` vectors at a time, and either feeds the pairs to the bfloat16 dot instruction or widens
them first. An element's sum is taken in the same order however the result is cut into blocks.
"""

import contextlib
import ctypes
from struct import Struct

import numpy as np

from oarlock._dtypes import Array, float16
from oarlock._kernels.codecs import from_bfloat16, from_float16, to_bfloat16, to_float16
from oarlock._kernels.gemm import blocks
from oarlock._kernels.gemm.vectors import (
    HAS_DOT,
    LANES,
    PANELS,
    ROWS,
    VECTOR,
    instructions_for,
    pack_pairs,
)
from oarlock._runtime import pool, recycling
from oarlock._runtime.compiler import native
from oarlock._runtime.devices import address
from oarlock._runtime.memory import atomic_add, call, load, records, store
from oarlock._runtime.structs import dtype_of, struct

_WIDEN_FLOAT16, _WIDEN_BFLOAT16, _DOT = range(3)

_, pack_contiguous, multiply_tile, _ = instructions_for(4, may_dot=HAS_DOT)

_DEPTH = 256
_TILE_COLUMNS = PANELS * LANES
_BLOCK_ROWS, _BLOCK_COLUMNS = 512, 8 * _TILE_COLUMNS  # the right panels fit the second cache
_STRIP_ROWS = 64  # left rows packed at a time
_MIRRORED_ROWS = 8  # few enough to stay cached when they all fall on one set

# A thread's scratch memory. The spare vectors keep panels and rows on different cache sets.
_PANEL_STEP = (_DEPTH + 1) * VECTOR
_ROW_STEP = 4 * _BLOCK_COLUMNS + VECTOR
_RIGHT = _STRIP_ROWS // LANES * _PANEL_STEP
_SUMS = _RIGHT + _BLOCK_COLUMNS // LANES * _PANEL_STEP
_LEAST = _SUMS + _BLOCK_ROWS * _ROW_STEP  # the least exponents that the task met in a and in b
_SCRATCH_BYTES = _LEAST + VECTOR


@struct
class _Job(ctypes.Structure):
    """What the threads of a stack of products share. The scratch memory of each follows it."""

    claimed: int
    pack: int
    accumulate: int
    narrow: int
    mirror: int
    mode: int
    #: Whether each strip of rows starts at the diagonal, and is mirrored below that.
    is_symmetric: int
    count: int
    rows: int
    columns: int
    inner: int
    #: The shape of a block.
    height: int
    width: int
    out: int
    a: int
    a_matrix: int
    a_row: int
    a_inner: int
    b: int
    b_matrix: int
    b_inner: int
    b_column: int


_JOB_BYTES = -(-ctypes.sizeof(_Job) // VECTOR) * VECTOR
_job_at = records(dtype_of(_Job))
# It fills in a job in a fraction of the time that ctypes takes.
_write_job = Struct(f"{len(_Job._fields_)}q").pack_into


# Memory kept from one product to the next, with its address. Whoever pops an entry owns it.
_spare: list[tuple[memoryview, int]] = []


def _workspace(tasks: int) -> tuple[memoryview, int]:
    size = _JOB_BYTES + tasks * _SCRATCH_BYTES
    with contextlib.suppress(IndexError):
        if len((kept := _spare.pop())[0]) >= size:
            return kept
    memory = np.empty(VECTOR + size, np.uint8)
    memory = memory[-address(memory) % VECTOR :]
    return memory.data, address(memory)


@native
def _pack(
    mode: int,
    target: int,
    note: int,
    source: int,
    lines: int,
    line_step: int,
    length: int,
    step: int,
) -> None:
    """Write lines of ``length`` elements as panels, and note their least exponent for ``_DOT``."""
    panels, words = -(-lines // LANES), (length + 1) // 2
    fast_panels = fast_words = 0
    if step == 2:
        fast_panels, fast_words = panels, length // (2 * LANES) * LANES
        for panel in range(panels):
            start, count = source + panel * LANES * line_step, lines - panel * LANES
            for word in range(0, fast_words, LANES):
                home = target + panel * _PANEL_STEP + word * VECTOR
                pack_contiguous((home, start + 4 * word, line_step, count, LANES))
    elif line_step == 2:
        fast_panels, fast_words = lines // LANES, length // 2
        for word in range(fast_words):
            for panel in range(fast_panels):
                start = source + 2 * word * step + 2 * LANES * panel
                pack_pairs((target + panel * _PANEL_STEP + word * VECTOR, start, start + step))

    least = np.uint16(0x7FFF)
    for panel in range(panels):
        home, count = target + panel * _PANEL_STEP, min(LANES, lines - panel * LANES)
        for word in range(fast_words if panel < fast_panels else 0, words):
            for lane in range(LANES):
                store(home, word * LANES + lane, np.uint32(0))
            for half in range(min(2, length - 2 * word)):
                start = source + panel * LANES * line_step + (2 * word + half) * step
                for lane in range(count):
                    bits = load(start + lane * line_step, 0, np.uint16)
                    store(home, 2 * (word * LANES + lane) + half, bits)

        size = words * LANES
        if mode == _DOT:
            for index in range(2 * size):
                # Taking one away sends zeros to the top.
                magnitude = np.uint16((load(home, index, np.uint16) & 0x7FFF) - 1)
                least = min(least, magnitude)
        elif mode == _WIDEN_FLOAT16:
            for index in range(size):
                pair = load(home, index, np.uint32)
                store(home, index, from_float16(np.uint16(pair)))
                store(home, size + index, from_float16(np.uint16(pair >> 16)))
        else:
            for index in range(size):
                pair = load(home, index, np.uint32)
                store(home, index, from_bfloat16(np.uint16(pair)))
                store(home, size + index, from_bfloat16(np.uint16(pair >> 16)))
    store(note, 0, np.uint8(min(load(note, 0, np.uint8), (least + 1) >> 7)))


@native
def _narrow(mode: int, out: int, out_step: int, sums: int, rows: int, columns: int) -> None:
    for row in range(rows):
        source, target = sums + row * _ROW_STEP, out + row * out_step
        if mode == _WIDEN_FLOAT16:
            for column in range(columns):
                store(target, column, to_float16(load(source, column, np.float32)))
        else:
            for column in range(columns):
                store(target, column, to_bfloat16(load(source, column, np.float32)))


@native
def _mirror(out: int, size: int, top: int, bottom: int, left: int, right: int) -> None:
    """Copy a part of a square matrix to its mirror image. Only a whole strip has one."""
    for first in range(top, bottom, _MIRRORED_ROWS):
        for column in range(left, right):
            for row in range(first, first + _MIRRORED_ROWS):
                store(out, column * size + row, load(out, row * size + column, np.uint16))


@native
def _accumulate(
    dot: int, sums: int, scratch: int, rows: int, start: int, columns: int, length: int, resume: int
) -> None:
    """Multiply the packed strip of the left matrix by the packed block, from a column on."""
    depth = (length + 1) // 2 * (2 - dot)
    panel, panels = start // LANES, -(-columns // LANES)
    while panel < panels:
        width = min(PANELS, panels - panel)
        right = scratch + _RIGHT + panel * _PANEL_STEP
        for row in range(0, rows, ROWS):
            shape = (dot, ROWS if rows - row > ROWS // 2 else ROWS // 2, width)
            home = sums + row * _ROW_STEP + panel * VECTOR
            left = scratch + row // LANES * _PANEL_STEP + row % LANES * 4
            factors = (left, 4, VECTOR, right, _PANEL_STEP, VECTOR)
            multiply_tile((*shape, home, _ROW_STEP, *factors, depth, resume))
        panel += width


# They are called by address because Numba would optimise a callee again in each caller.
_STAGES = _pack.address, _accumulate.address, _narrow.address, _mirror.address


@native
def _task(start: int, index: int) -> None:
    """Compute blocks of the product until none is left to claim."""
    job, scratch = _job_at(start, 0), start + _JOB_BYTES + index * _SCRATCH_BYTES
    mode, inner, note = job.mode, job.inner, scratch + _LEAST
    dot = np.int64(mode == _DOT)
    stride, across = _DEPTH * (1 + dot), -(-job.columns // job.width)
    down = -(-job.rows // job.height)
    store(note, 0, np.uint16(0xFFFF))
    while True:
        matrix, block = divmod(atomic_add(start, 0, 1), across * down)
        if matrix >= job.count:
            return
        top, left = block // across * job.height, block % across * job.width
        first, second = job.a + matrix * job.a_matrix, job.b + matrix * job.b_matrix
        bottom, columns = min(top + job.height, job.rows), min(job.width, job.columns - left)
        out = job.out + 2 * matrix * job.rows * job.columns
        stop = min(bottom, left + columns) if job.is_symmetric else bottom
        if stop <= top:
            continue
        for done in range(0, inner, stride):
            length = min(stride, inner - done)
            b = (second + left * job.b_column + done * job.b_inner, columns, job.b_column)
            call(job.pack, (mode, scratch + _RIGHT, note + 1, *b, length, job.b_inner))
            for row in range(top, stop, _STRIP_ROWS):
                rows = min(_STRIP_ROWS, bottom - row)
                a = (first + row * job.a_row + done * job.a_inner, rows, job.a_row)
                call(job.pack, (mode, scratch, note, *a, length, job.a_inner))
                sums = scratch + _SUMS + ((row - top) * _ROW_STEP if inner > stride else 0)
                skip = max(row - left, 0) if job.is_symmetric else 0
                call(job.accumulate, (dot, sums, scratch, rows, skip, columns, length, done))
                if done + length < inner:
                    continue
                corner = out + 2 * (row * job.columns + left + skip), 2 * job.columns
                call(job.narrow, (mode, *corner, sums + 4 * skip, rows, columns - skip))
                if job.is_symmetric:
                    beyond = max(row + rows, left), left + columns
                    call(job.mirror, (out, job.columns, row, row + rows, *beyond))


def _multiply(mode: int, a: Array, b: Array, out: Array, symmetric: bool) -> tuple[int, int]:
    """Write the product; for ``_DOT``, return the least exponent of each operand."""
    (count, rows, columns), inner = out.shape, a.shape[2]
    tasks = blocks.task_count(count * rows, columns, inner, LANES, pool.get_num_threads)
    shares = tasks if count < 2 * tasks else 1
    unit = LANES, _TILE_COLUMNS
    if symmetric:  # its blocks are uneven, and its strips must not depend on the threads
        shares *= 4 if shares > 1 else 1
        unit = _STRIP_ROWS, _TILE_COLUMNS
    block = blocks.block_shape((rows, columns), (_BLOCK_ROWS, _BLOCK_COLUMNS), unit, shares)
    memory, start = _workspace(tasks)
    sizes = count, rows, columns, inner, *block
    arrays = address(out), address(a), *a.strides, address(b), *b.strides
    _write_job(memory, 0, 0, *_STAGES, mode, symmetric, *sizes, *arrays)
    if tasks > 1:
        pool.work_queue().run(_task.address, start, tasks)
    else:
        _task.ctypes(start, 0)
    least = memory[_JOB_BYTES + _LEAST : _JOB_BYTES + tasks * _SCRATCH_BYTES]
    exponents = min(least[::_SCRATCH_BYTES]), min(least[1::_SCRATCH_BYTES])
    _spare.append((memory, start))
    return exponents


def _dot_was_exact(least_a: int, least_b: int) -> bool:
    """Say whether operands with these least biased exponents gave the dot nothing to flush.

    It reads and writes subnormals as zero. A normal bfloat16 is a multiple of
    ``2 ** (exponent - 134)``, so no sum is subnormal if all products are multiples of 2 ** -126.
    """
    return least_a > 0 and least_b > 0 and least_a + least_b - 2 * 134 >= -126


def stacked_matmul(a: Array, b: Array, *, symmetric: bool = False) -> Array:
    """Return the product of each pair in two stacks of float16 or bfloat16 matrices."""
    shape = *a.shape[:2], b.shape[2]
    if not (a.size and b.size):
        return np.zeros(shape, a.dtype)
    out = recycling.empty(shape, a.dtype)
    if a.dtype == float16:
        _multiply(_WIDEN_FLOAT16, a, b, out, symmetric)
    elif not (HAS_DOT and _dot_was_exact(*_multiply(_DOT, a, b, out, symmetric))):
        _multiply(_WIDEN_BFLOAT16, a, b, out, symmetric)
    return out
