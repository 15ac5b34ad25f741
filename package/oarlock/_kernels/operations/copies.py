"""Copies between any two layouts, and the operations that need no more than those."""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np

from oarlock._kernels.operations import calls
from oarlock._kernels.operations.calls import Call
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View, dense_strides, merged
from oarlock._kernels.passes.description import Across, RowBody, Rows, Team
from oarlock._kernels.passes.tiles import quotient
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import struct
from oarlock.ir import Dims

#: A longer line is cut into pieces, which threads can share. The CPU takes short ones together.
_PIECE = 16384


@struct
class _Copy(Call):
    """A row is a piece: part of one line along the last axis, or several whole lines.

    For each axis before the last two, from the last, its length and two strides follow.
    """

    source_step: int
    target_step: int
    #: The pieces in a line.
    pieces: int
    #: The length of the axis before the last, its strides, and how much of it a piece takes.
    lines: int
    source_line: int
    target_line: int
    together: int
    outer_axes: int


_copy_at = calls.accessor(_Copy)
_AXES = ctypes.sizeof(_Copy)


@functools.cache
def _pass_of(size: int) -> Rows:
    kind = np.dtype(f"u{size}").type

    @scalar
    def copy_piece(address: int, row: int, team: Team) -> None:
        thread, threads, _shared = team
        call = _copy_at(address, 0)
        source_step, target_step = call.source_step, call.target_step
        groups = quotient(call.lines + call.together - 1, call.together)
        group = quotient(row, call.pieces)
        rest = quotient(group, groups)
        first, top = (row - group * call.pieces) * _PIECE, (group - rest * groups) * call.together
        source_line, target_line = call.source_line, call.target_line
        source = call.address0 + first * source_step + top * source_line
        target = call.address1 + first * target_step + top * target_line
        for word in range(0, 3 * call.outer_axes, 3):
            length = load(address + _AXES, word, np.int64)
            outer = quotient(rest, length)
            source += (rest - outer * length) * load(address + _AXES, word + 1, np.int64)
            target += (rest - outer * length) * load(address + _AXES, word + 2, np.int64)
            rest = outer
        columns = range(thread, min(_PIECE, call.width - first), threads)
        for _ in range(min(call.together, call.lines - top)):
            if target_step == size and source_step == size:
                for column in columns:
                    store(target, column, load(source, column, kind))
            elif target_step == size and source_step == 0:
                value = load(source, 0, kind)
                for column in columns:
                    store(target, column, value)
            else:
                for column in columns:
                    value = load(source + column * source_step, 0, kind)
                    store(target + column * target_step, 0, value)
            source += source_line
            target += target_line

    def body_for(across: Across) -> RowBody:
        return copy_piece

    return Rows(body_for)


def assign(target: View, source: View) -> None:
    """Record a copy into a view of the same shape."""
    order = target.memory_order
    source, target = merged([source.transpose(order), target.transpose(order)])
    given = list(zip(target.shape, source.strides, target.strides, strict=True))
    *outer, before_last, last = [(1, 0, 0)] * (2 - len(given)) + given
    call = _Copy(length=target.size)
    call.width, call.source_step, call.target_step = last
    call.lines, call.source_line, call.target_line = before_last
    call.pieces = -(-call.width // _PIECE)
    call.together = 1 if target.recorder.on_gpu else max(1, _PIECE // 4 // max(call.width, 1))
    call.height = math.prod(target.shape[:-2]) * -(-call.lines // call.together) * call.pieces
    call.outer_axes = len(outer)
    axes = [number for axis in reversed(outer) for number in axis]
    target.recorder.add(Step(_pass_of(target.itemsize), call, [source, target], axes))


def copy(view: View, order: Dims | None = None) -> View:
    """Record a copy whose axes lie in an order; by default, in that of the original."""
    result = view.recorder.empty(view.shape, view.dtype, order or view.memory_order)
    assign(result, view)
    return result


def contiguous(view: View) -> View:
    """Return a view in C order, which is a copy if need be."""
    return view if view.is_contiguous else copy(view, tuple(range(view.ndim)))


def in_order_of(model: View, view: View) -> View:
    """Return a view with no gaps, whose axes lie as those of one to which it broadcasts."""
    view = view.broadcast_to((1,) * (model.ndim - view.ndim) + view.shape)
    order = model.memory_order
    return view if view.transpose(order).is_contiguous else copy(view, order)


def reshape(view: View, shape: Dims) -> View:
    """Do as NumPy's function, given every length."""
    if shape == view.shape:
        return view
    return contiguous(view).laid_out(shape, dense_strides(shape, view.itemsize))


def scattered(values: View, shape: Dims, index: object) -> View:
    """Record an array of zeros, but for some values at a basic index."""
    whole = copy(values.recorder.constant(0, values.dtype).broadcast_to(shape))
    assign(whole.indexed(index), values)
    return whole


def concatenate(parts: Sequence[View], axis: int) -> View:
    """Do as NumPy's function, given parts that fit together."""
    first = parts[0]
    length = sum(part.shape[axis] for part in parts)
    joined = first.recorder.empty(first.part(axis, 0, length).shape, first.dtype)
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        assign(joined.part(axis, start, stop), part)
        start = stop
    return joined
