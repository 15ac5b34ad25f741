"""The product of 16-bit matrices on the CPU.

Threads claim blocks of the result. Each packs its operands into panels (see ``vectors``),
``_DEPTH`` vectors at a time, and either feeds the pairs to the bfloat16 dot instruction or widens
them first. An element's sum is taken in the same order however the result is cut into blocks.
"""

import contextlib
import math
import struct
from typing import Any

import numpy as np

from oarlock._backend import pool
from oarlock._backend.codecs import from_bfloat16, from_float16, to_bfloat16, to_float16
from oarlock._backend.compiler import native, scalar
from oarlock._backend.devices import address
from oarlock._backend.gemm.vectors import (
    HAS_DOT,
    LANES,
    PANELS,
    ROWS,
    VECTOR,
    multiply_tile,
    pack_adjacent,
    pack_contiguous,
)
from oarlock._backend.memory import atomic_add, load, records, store
from oarlock._dtypes import Array, float16

_WIDEN_FLOAT16, _WIDEN_BFLOAT16, _DOT = range(3)

_DEPTH = 256
_TILE_COLUMNS = PANELS * LANES
_BLOCK_ROWS, _BLOCK_COLUMNS = 512, 8 * _TILE_COLUMNS  # the right panels fit the second cache
_STRIP_ROWS = 64  # left rows packed at a time
_TASK_PRODUCTS = 1 << 22  # less than this is not worth waking a thread

# A thread's scratch memory. The spare vectors keep panels and rows on different cache sets.
_PANEL_STEP = (_DEPTH + 1) * VECTOR
_ROW_STEP = 4 * _BLOCK_COLUMNS + VECTOR
_RIGHT = _STRIP_ROWS // LANES * _PANEL_STEP
_SUMS = _RIGHT + _BLOCK_COLUMNS // LANES * _PANEL_STEP
_LEAST = _SUMS + _BLOCK_ROWS * _ROW_STEP  # the least exponents that the task met in a and in b
_SCRATCH_BYTES = _LEAST + VECTOR


# What the threads of one product share. It is followed by the scratch memory of each.
_FIELDS = (
    *("claimed", "mode", "rows", "columns", "inner", "height", "width"),
    *("out", "a", "a_row", "a_inner", "b", "b_inner", "b_column"),
)
_JOB, _JOB_BYTES = struct.Struct(f"{len(_FIELDS)}q"), 128
_job_at = records(np.dtype([(name, np.int64) for name in _FIELDS]))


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


@scalar
def _pack(
    mode: int, target: int, source: int, lines: int, line_step: int, length: int, step: int
) -> int:
    """Write lines of ``length`` elements as panels; for ``_DOT``, return the least exponent."""
    panels, words = -(-lines // LANES), (length + 1) // 2
    fast_panels = fast_words = 0
    if step == 2:
        fast_panels, fast_words = panels, length // (2 * LANES) * LANES
        for panel in range(panels):
            start, count = source + panel * LANES * line_step, lines - panel * LANES
            for word in range(0, fast_words, LANES):
                home = target + panel * _PANEL_STEP + word * VECTOR
                pack_contiguous((home, start + 4 * word, line_step, count))
    elif line_step == 2:
        fast_panels, fast_words = lines // LANES, length // 2
        for word in range(fast_words):
            for panel in range(fast_panels):
                start = source + 2 * word * step + 2 * LANES * panel
                pack_adjacent((target + panel * _PANEL_STEP + word * VECTOR, start, start + step))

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
    return (least + 1) >> 7


@scalar
def _lower(home: int, exponent: int) -> None:
    store(home, 0, np.uint8(min(load(home, 0, np.uint8), exponent)))


@scalar
def _multiply_block(job: Any, scratch: int, block: int) -> None:
    across = -(-job.columns // job.width)
    first_row, first_column = block // across * job.height, block % across * job.width
    rows = min(job.height, job.rows - first_row)
    columns = min(job.width, job.columns - first_column)
    a, b = job.a + first_row * job.a_row, job.b + first_column * job.b_column
    out = job.out + 2 * (first_row * job.columns + first_column)

    mode, inner = job.mode, job.inner
    dot = int(mode == _DOT)
    stride = _DEPTH * (1 + dot)
    panels = -(-columns // LANES)
    for done in range(0, inner, stride):
        length = min(stride, inner - done)
        depth = (length + 1) // 2 * (2 - dot)
        source = b + done * job.b_inner
        least = _pack(mode, scratch + _RIGHT, source, columns, job.b_column, length, job.b_inner)
        _lower(scratch + _LEAST + 1, least)
        for top in range(0, rows, _STRIP_ROWS):
            height = min(_STRIP_ROWS, rows - top)
            source = a + top * job.a_row + done * job.a_inner
            least = _pack(mode, scratch, source, height, job.a_row, length, job.a_inner)
            _lower(scratch + _LEAST, least)
            sums = scratch + _SUMS + (top * _ROW_STEP if inner > stride else 0)
            panel = 0
            while panel < panels:
                width = PANELS if panels - panel >= PANELS else 1
                right = scratch + _RIGHT + panel * _PANEL_STEP
                for row in range(0, height, ROWS):
                    shape = (dot, ROWS if height - row > ROWS // 2 else ROWS // 2, width)
                    home = sums + row * _ROW_STEP + panel * VECTOR
                    left = scratch + row // LANES * _PANEL_STEP + row % LANES * 4
                    multiply_tile((*shape, home, _ROW_STEP, left, right, _PANEL_STEP, depth, done))
                panel += width
            if done + length == inner:
                for row in range(height):
                    source, target = sums + row * _ROW_STEP, out + 2 * (top + row) * job.columns
                    if mode == _WIDEN_FLOAT16:
                        for column in range(columns):
                            store(target, column, to_float16(load(source, column, np.float32)))
                    else:
                        for column in range(columns):
                            store(target, column, to_bfloat16(load(source, column, np.float32)))


@native
def _task(start: int, index: int) -> None:
    job, scratch = _job_at(start, 0), start + _JOB_BYTES + index * _SCRATCH_BYTES
    blocks = -(-job.rows // job.height) * -(-job.columns // job.width)
    store(scratch + _LEAST, 0, np.uint16(0xFFFF))
    while True:
        block = atomic_add(start, 0, 1)
        if block >= blocks:
            break
        _multiply_block(job, scratch, block)


def _block_shape(rows: int, columns: int, tasks: int) -> tuple[int, int]:
    """Return the shape of even blocks that fit the scratch memory and share out among tasks."""
    down, across = -(-rows // _BLOCK_ROWS), -(-columns // _BLOCK_COLUMNS)
    while down * across % tasks > 0 and down * across < 4 * tasks:
        if rows * across > columns * down:
            down += 1
        else:
            across += 1
    height = math.ceil(rows / (down * LANES)) * LANES
    return height, math.ceil(columns / (across * _TILE_COLUMNS)) * _TILE_COLUMNS


def _multiply(mode: int, a: Array, b: Array, out: Array) -> tuple[int, int]:
    """Write the product; for ``_DOT``, return the least exponent of each operand."""
    (rows, columns), inner = out.shape, len(b)
    tasks = max(rows, LANES) * max(columns, LANES) * inner // _TASK_PRODUCTS
    tasks = min(tasks, pool.get_num_threads()) if tasks > 1 else 1
    memory, start = _workspace(tasks)
    _JOB.pack_into(
        memory,
        0,
        *(0, mode, rows, columns, inner, *_block_shape(rows, columns, tasks)),
        *(address(out), address(a), *a.strides, address(b), *b.strides),
    )
    if tasks > 1:
        pool.board().run(_task.address, start, tasks)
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


def matmul(a: Array, b: Array) -> Array:
    """Return the product of two float16 or two bfloat16 matrices."""
    if not (a.size and b.size):
        return np.zeros((len(a), b.shape[1]), a.dtype)
    out = np.empty((len(a), b.shape[1]), a.dtype)
    if a.dtype == float16:
        _multiply(_WIDEN_FLOAT16, a, b, out)
    elif not (HAS_DOT and _dot_was_exact(*_multiply(_DOT, a, b, out))):
        _multiply(_WIDEN_BFLOAT16, a, b, out)
    return out
