"""Bringing strided arrays and sparse gradients to the dense kernels, a chunk at a time."""

import ctypes
import mmap
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import BLOCK, Array
from oarlock._engine.binding import Operands
from oarlock._engine.descriptor import ADDRESSES, GRAD, PARAM
from oarlock._engine.scalars import descriptor_at
from oarlock._engine.schedule import NORM_PASS, UPDATE_PASS
from oarlock._kernels.passes.cpu import CHUNK
from oarlock._kernels.search import count_up_to
from oarlock._runtime import devices, memory, structs
from oarlock._runtime.compiler import native, scalar
from oarlock._runtime.memory import atomic_swap, call, load, store

# A thread's stack may be too small for a chunk, so it borrows a block of this memory: a cache line
# that says whether it is taken, then room for parameters and for gradients. A chunk of 8-bit
# state may start early, where its first block does.
_BUFFER_BYTES = 8 * (CHUNK + BLOCK)
_LINE = 64
_BLOCKS = 64
_BLOCK_BYTES = _LINE + 2 * _BUFFER_BYTES
_memory = mmap.mmap(-1, _BLOCKS * _BLOCK_BYTES, access=mmap.ACCESS_COPY)  # a child gets its own
_FIRST_BLOCK = np.frombuffer(_memory, np.uint8).ctypes.data


@structs.struct
class Gather(ctypes.Structure):
    """How to reach the elements of one parameter and its gradient."""

    #: The C function that does so.
    function: int
    blocks: int
    param_bytes: int
    grad_bytes: int
    #: The addresses of `layout.strides_of` each, or 0 where it is dense.
    param_strides: int
    grad_strides: int
    #: Of a sparse gradient: the address of its sorted rows, and how many there are.
    is_sparse: int
    rows: int
    row_count: int


_gather_at: Callable[[int, int], Gather] = memory.records(structs.dtype_of(Gather))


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
    strides: int, array: int, buffer: int, size: int, start: int, stop: int, inward: bool
) -> None:
    """Copy a range of a strided array's elements into a buffer, or back."""
    length, stride = load(strides, 0, np.int64), load(strides, 1, np.int64)
    while start < stop:
        at = array
        rest = start
        axis = 0
        while rest:
            at += rest % load(strides, axis, np.int64) * load(strides, axis + 1, np.int64)
            rest //= load(strides, axis, np.int64)
            axis += 2
        count = min(length - start % length, stop - start)
        if inward:
            _copy(buffer, size, at, stride, count, size)
        else:
            _copy(at, stride, buffer, size, count, size)
        start += count
        buffer += count * size


@scalar
def _spread(gather: Gather, values: int, width: int, buffer: int, start: int, stop: int) -> None:
    """Write a range of the dense form of a sparse gradient into a buffer."""
    size = gather.grad_bytes
    for index in range((stop - start) * size // 4):
        store(buffer, index, np.uint32(0))
    at = count_up_to(gather.rows, gather.row_count, 1, start // width - 1)
    while at < gather.row_count and load(gather.rows, at, np.int64) * width < stop:
        first = load(gather.rows, at, np.int64) * width
        low, high = max(first, start), min(first + width, stop)
        source = values + (at * width + low - first) * size
        _copy(buffer + (low - start) * size, size, source, size, high - low, size)
        at += 1


@scalar
def _borrowed(blocks: int) -> int:
    """Take the first block that is free."""
    number = 0
    while atomic_swap(blocks + number * _BLOCK_BYTES, 0, 1):
        number = (number + 1) % _BLOCKS
    return blocks + number * _BLOCK_BYTES


def _run(address: int, function: int, number: int, start: int, stop: int, partials: int) -> None:
    """Run a chunk of the pass of some number, whose kernel is ``function``."""
    descriptor = descriptor_at(address, 0)
    gather = _gather_at(descriptor.gather, 0)
    block = _borrowed(gather.blocks)
    param_buffer, grad_buffer = block + _LINE, block + _LINE + _BUFFER_BYTES
    grad = load(address, ADDRESSES + GRAD, np.int64)
    param = array = load(address, ADDRESSES + PARAM, np.int64)
    if gather.is_sparse:
        _spread(gather, grad, descriptor.slice_length, grad_buffer, start, stop)
    elif gather.grad_strides:
        _exchange(gather.grad_strides, grad, grad_buffer, gather.grad_bytes, start, stop, True)
    if gather.is_sparse or gather.grad_strides:
        grad = grad_buffer - start * gather.grad_bytes
    if gather.param_strides and number != NORM_PASS:
        _exchange(gather.param_strides, array, param_buffer, gather.param_bytes, start, stop, True)
        param = param_buffer - start * gather.param_bytes
    call(function, (address, grad, param, start, stop, partials))
    if gather.param_strides and number == UPDATE_PASS:
        _exchange(gather.param_strides, array, param_buffer, gather.param_bytes, start, stop, False)
    atomic_swap(block, 0, 0)


_compiled = native(_run)


def describe(operands: Operands, param_strides: Array | None, grad_strides: Array | None) -> Gather:
    """Return how to reach some operands. The caller keeps all the arrays alive."""
    gather = Gather(function=_compiled.address, blocks=_FIRST_BLOCK)
    gather.param_bytes = operands.param.itemsize
    gather.grad_bytes = operands.grad.itemsize
    if param_strides is not None:
        gather.param_strides = devices.address(param_strides)
    if grad_strides is not None:
        gather.grad_strides = devices.address(grad_strides)
    if operands.rows is not None:
        gather.is_sparse = True
        gather.rows = devices.address(operands.rows)
        gather.row_count = len(operands.rows)
    return gather
