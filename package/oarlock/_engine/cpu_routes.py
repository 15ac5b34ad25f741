"""Bringing strided arrays and sparse gradients to the dense kernels, a chunk at a time."""

import math
import mmap
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array
from oarlock._engine.cpu_driver import CHUNK
from oarlock._engine.element import row_at
from oarlock._engine.table import APPLY, NORM, UPDATE
from oarlock._runtime.compiler import kernel, native, scalar
from oarlock._runtime.memory import atomic_swap, call, load, prefetch, store

# A thread's stack may be too small for a chunk, so it borrows a block of this memory: a cache line
# that says whether it is taken, then room for parameters and for gradients.
_BUFFER_BYTES, _LINE, _BLOCKS = 8 * CHUNK, 64, 64
_BLOCK_BYTES = _LINE + 2 * _BUFFER_BYTES
_memory = mmap.mmap(-1, _BLOCKS * _BLOCK_BYTES, access=mmap.ACCESS_COPY)  # a child gets its own
BUFFERS = np.frombuffer(_memory, np.uint8).ctypes.data
# How far a lazy update looks ahead, in rows, and how much of each row it asks for.
_AHEAD, _AHEAD_ELEMENTS = 4, 128


@scalar
def _copy(target: int, target_step: int, source: int, step: int, count: int, size: int) -> None:
    for index in range(count):
        to, at = target + index * target_step, source + index * step
        if size == 4:
            store(to, 0, load(at, 0, np.uint32))
        elif size == 2:
            store(to, 0, load(at, 0, np.uint16))
        else:
            store(to, 0, load(at, 0, np.uint64))


@scalar
def _exchange(
    walk: int, array: int, buffer: int, size: int, start: int, stop: int, inward: bool
) -> None:
    """Copy a range of a strided array's elements into a buffer, or back."""
    length, stride = load(walk, 0, np.int64), load(walk, 1, np.int64)
    while start < stop:
        at, rest, axis = array, start, 0
        while rest:
            at += rest % load(walk, axis, np.int64) * load(walk, axis + 1, np.int64)
            rest //= load(walk, axis, np.int64)
            axis += 2
        count = min(length - start % length, stop - start)
        if inward:
            _copy(buffer, size, at, stride, count, size)
        else:
            _copy(at, stride, buffer, size, count, size)
        start += count
        buffer += count * size


@scalar
def _spread(row: Any, buffer: int, start: int, stop: int) -> None:
    """Write a range of the dense form of a sparse gradient into a buffer."""
    size, width = row.grad_bytes, row.width
    for index in range((stop - start) * size // 4):
        store(buffer, index, np.uint32(0))
    at, last = 0, row.listed
    while at < last:
        middle = (at + last) >> 1
        if (load(row.rows, middle, np.int64) + 1) * width <= start:
            at = middle + 1
        else:
            last = middle
    while at < row.listed and load(row.rows, at, np.int64) * width < stop:
        first = load(row.rows, at, np.int64) * width
        low, high = max(first, start), min(first + width, stop)
        source = row.grad + (at * width + low - first) * size
        _copy(buffer + (low - start) * size, size, source, size, high - low, size)
        at += 1


@scalar
def _fetch(array: int, size: int, first: int, count: int) -> None:
    if array:
        for line in range((array + first * size) >> 6, (array + (first + count) * size + 63) >> 6):
            prefetch(line << 6)


@scalar
def _look_ahead(row: Any, listed: int) -> None:
    """Ask for a row that is coming, since the processor cannot guess scattered ones."""
    first, count = load(row.rows, listed, np.int64) * row.width, min(row.width, _AHEAD_ELEMENTS)
    _fetch(row.param, row.param_bytes, first, count)
    for array in (row.master, row.slot0, row.slot1, row.slot2):
        _fetch(array, max(row.param_bytes, 4), first, count)


@scalar
def _borrowed(buffers: int) -> int:
    """Take the first block that is free."""
    number = 0
    while atomic_swap(buffers + number * _BLOCK_BYTES, 0, 1):
        number = (number + 1) % _BLOCKS
    return buffers + number * _BLOCK_BYTES


def _route(address: int, work: int, phase: int, start: int, stop: int, norms: int) -> None:
    row = row_at(address, 0)
    block = _borrowed(row.buffers)
    params, grads = block + _LINE, block + _LINE + _BUFFER_BYTES
    writes = (phase == UPDATE) | (phase == APPLY)
    while start < stop:
        # A lazy row numbers only its listed elements, and is run one listed row at a time.
        first, count, param, grad = start, stop - start, row.param, row.grad
        if row.lazy:
            listed = start // row.width
            offset = start - listed * row.width
            first = load(row.rows, listed, np.int64) * row.width + offset
            count = min(row.width - offset, count)
            grad += (start - first) * row.grad_bytes
            if writes and listed + _AHEAD < row.listed:
                _look_ahead(row, listed + _AHEAD)
        elif row.rows or row.grad_walk:
            if row.rows:
                _spread(row, grads, start, stop)
            else:
                _exchange(row.grad_walk, grad, grads, row.grad_bytes, start, stop, True)
            grad = grads - start * row.grad_bytes
        end, strided = first + count, row.param_walk and phase != NORM
        if strided:
            _exchange(row.param_walk, row.param, params, row.param_bytes, first, end, True)
            param = params - first * row.param_bytes
        call(work, (address, param, grad, first, end, norms))
        if strided and writes:
            _exchange(row.param_walk, row.param, params, row.param_bytes, first, end, False)
        start += count
    atomic_swap(block, 0, 0)


route = native(_route)


@kernel
def _sum_rows(rows: Array, values: Array, order: Array, unique: Array, sums: Array) -> int:
    count = 0
    for at in order:
        fresh = count == 0 or rows[at] != unique[count - 1]
        count += fresh
        unique[count - 1], source, target = rows[at], values[at], sums[count - 1]
        if fresh:
            for column in range(len(source)):
                target[column] = source[column]
        else:
            for column in range(len(source)):
                target[column] += source[column]
    return count


def coalesce(rows: Array, values: Array, height: int) -> tuple[Array, Array]:
    """Return the distinct rows in order, and the sum of each one's values in the order given."""
    count, rows = len(rows), np.array(rows)
    width = math.prod(values.shape[1:])
    values = np.require(values, COMPUTE[values.dtype], ["C", "A", "W"]).reshape(count, width)
    if height * count < 2**63:  # NumPy's plain sort is many times faster than its stable one
        order = np.sort(rows * count + np.arange(count)) % max(count, 1)
    else:
        order = np.argsort(rows, kind="stable")
    unique, sums = np.empty_like(rows), np.empty_like(values)
    count = _sum_rows(rows, values, order, unique, sums)
    return unique[:count], sums[:count]
