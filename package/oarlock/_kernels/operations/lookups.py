"""Taking rows of a table by their int64 indices on the CPU, and the gradient of that."""

import functools
import math

import numpy as np

from oarlock._dtypes import COMPUTE, DType
from oarlock._kernels.operations import calls, copies
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes import access
from oarlock._kernels.passes.description import Across, RowBody, Rows, Stream, Team
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import struct

#: A gradient's rows are cut into at most so many bands, each of which reads every index.
_BANDS = 8


@struct
class _Lookup(calls.Call):
    """Its first array is the indices."""

    indices: int
    table_rows: int
    #: What is added to a negative index: the table's rows, or else 0, which makes it invalid.
    wrap: int
    #: The row that reads as zeros and gets no gradient, or -1.
    padding: int


_lookup_at = calls.accessor(_Lookup)


@scalar
def _row_at(call: _Lookup, position: int) -> int:
    index: int = load(call.address0, position, np.int64)
    return index + call.wrap if index < 0 else index


@functools.cache
def _taking(size: int) -> Rows:
    kind = np.dtype(f"u{size}").type

    @scalar
    def take_row(address: int, position: int, team: Team) -> None:
        call = _lookup_at(address, 0)
        row, width = _row_at(call, position), call.width
        if not 0 <= row < call.table_rows:
            call.refused = 1
            return
        source, target = call.address1 + row * width * size, call.address2 + position * width * size
        is_padding = row == call.padding
        for column in range(width):
            store(target, column, kind(0) if is_padding else load(source, column, kind))

    def body_for(across: Across) -> RowBody:
        return take_row

    return Rows(body_for)


@functools.cache
def _adding(dtype: DType) -> Rows:
    """Return the pass in which a row is a band. A row's sum is in the order of the indices."""
    read, real = access.reader((Stream(1, dtype),), dtype), COMPUTE[dtype].type

    @scalar
    def add_to_band(address: int, band: int, team: Team) -> None:
        call, where = _lookup_at(address, 0), calls.addresses(address)
        width, sums = call.width, call.address2
        top = call.table_rows * band // call.height
        bottom = call.table_rows * (band + 1) // call.height
        for index in range(top * width, bottom * width):
            store(sums, index, real(0))
        for position in range(call.indices):
            row = _row_at(call, position)
            if top <= row < bottom and row != call.padding:
                for column in range(width):
                    (value,) = read(where, (position * width + column, 0, 0, 0, 0, 0))
                    store(
                        sums, row * width + column, load(sums, row * width + column, real) + value
                    )

    def body_for(across: Across) -> RowBody:
        return add_to_band

    return Rows(body_for)


def _call(table: View, indices: View, wraps: bool, padding: int | None) -> _Lookup:
    call = _Lookup(width=math.prod(table.shape[1:]), indices=indices.size, table_rows=len(table))
    call.wrap = len(table) if wraps else 0
    call.padding = -1 if padding is None else padding
    return call


def take_rows(table: View, indices: View, *, wraps: bool, padding: int | None = None) -> View:
    """Record ``table[indices]``. A run is refused if an index is out of range."""
    assert table.is_contiguous  # a copy would cost far more than the rows
    indices = copies.contiguous(indices)
    rows = table.recorder.empty(indices.shape + table.shape[1:], table.dtype)
    call = _call(table, indices, wraps, padding)
    call.length = rows.size
    call.height = indices.size
    table.recorder.add(Step(_taking(table.itemsize), call, [indices, table, rows]))
    return rows


def add_rows(
    g: View, table: View, indices: View, *, wraps: bool, padding: int | None = None
) -> View:
    """Record the gradient of the table, not yet rounded to 16 bits."""
    g, indices = copies.contiguous(g), copies.contiguous(indices)
    sums = table.recorder.empty(table.shape, COMPUTE[g.dtype])
    call = _call(table, indices, wraps, padding)
    call.length = sums.size + g.size
    call.height = max(1, min(_BANDS, call.width // 4))
    table.recorder.add(Step(_adding(g.dtype), call, [indices, g, sums]))
    return sums
