"""A formula over matrices on the CPU, whose rows may repeat, have gaps between them, or be short.

Each operand has a stride from row to row, so that none is copied and no row needs a division.
"""

import functools
from collections.abc import Callable, Sequence

from oarlock._dtypes import COMPUTE, DType
from oarlock._kernels.operations import calls
from oarlock._kernels.operations.recorder import Role, Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes import access
from oarlock._kernels.passes.description import (
    ELEMENT,
    ROW,
    Across,
    RowBody,
    Rows,
    Stream,
    Team,
    Values,
)
from oarlock._kernels.passes.tiles import quotient
from oarlock._runtime.compiler import scalar
from oarlock._runtime.structs import struct

#: About so many elements make a piece: part of a long row, or several short ones.
_PIECE = 8192

#: As a map's element: (values, constants, index) -> (whether it is rejected, the values to store)
Element = Callable[[Values, int, int], tuple[bool, Values]]


@struct
class _Lines(calls.Call):
    """Its height counts the pieces."""

    rows: int
    #: The rows in a piece, and the pieces in a row.
    together: int
    pieces: int
    #: For each array, the bytes from one row to the next.
    stride0: int
    stride1: int
    stride2: int
    stride3: int
    stride4: int


_lines_at = calls.accessor(_Lines)


@functools.cache
def _pass_of(element: Element, reads: tuple[Stream, ...], dtype: DType) -> Rows:
    read = access.reader(reads, COMPUTE[dtype])
    write = access.writer((Stream(len(reads), dtype),))

    @scalar
    def map_piece(address: int, piece: int, team: Team) -> None:
        call = _lines_at(address, 0)
        group = quotient(piece, call.pieces)
        first, top = (piece - group * call.pieces) * _PIECE, group * call.together
        columns = range(first, min(first + _PIECE, call.width))
        starts = calls.addresses(address)
        strides = call.stride0, call.stride1, call.stride2, call.stride3, call.stride4
        for row in range(top, min(top + call.together, call.rows)):
            where = (
                starts[0] + row * strides[0],
                starts[1] + row * strides[1],
                starts[2] + row * strides[2],
                starts[3] + row * strides[3],
                starts[4] + row * strides[4],
            )
            for column in columns:
                at = column, 0, 0, 0, 0, 0
                write(where, at, element(read(where, at), 0, column)[1])

    def body_for(across: Across) -> RowBody:
        return map_piece

    return Rows(body_for)


def can_read(view: View) -> bool:
    """Say whether a view is a matrix on the CPU, each row of which is one number or has no gaps."""
    return not view.recorder.on_gpu and view.ndim == 2 and view.strides[1] in (0, view.itemsize)


def record(element: Element, views: Sequence[View], role: Role) -> None:
    """Record a pass over operands that it `can_read`, which the result follows."""
    *operands, result = views
    rows, width = result.shape
    call = _Lines(length=result.size, width=width, rows=rows)
    call.together = max(1, _PIECE // width)
    call.pieces = -(-width // _PIECE)
    call.height = -(-rows // call.together) * call.pieces
    for position, view in enumerate(views):
        setattr(call, f"stride{position}", view.strides[0])
    reads = tuple(
        Stream(position, each.dtype, ELEMENT if each.strides[1] else ROW)
        for position, each in enumerate(operands)
    )
    result.recorder.add(Step(_pass_of(element, reads, result.dtype), call, [*views], role=role))
