"""Sums over axes. They are taken in float64, in pieces that no thread count changes."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from oarlock._dtypes import DType, float64
from oarlock._kernels.maths import Real
from oarlock._kernels.operations import calls, copies, maps
from oarlock._kernels.operations.calls import Call
from oarlock._kernels.operations.maps import Formula, itself
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes import access
from oarlock._kernels.passes.description import (
    COLUMN,
    ELEMENT,
    ROW,
    SUM,
    Across,
    Addresses,
    RowBody,
    Rows,
    Stream,
    Team,
)
from oarlock._kernels.passes.tiles import quotient
from oarlock._runtime.compiler import scalar
from oarlock._runtime.layout import inverse
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import WORD, struct
from oarlock.ir import Dims

#: A longer row is summed in pieces, and then those are summed.
_PIECE = 16384
#: So are longer columns, in bands of so many rows. A team takes some columns of a band together.
_BAND, _CPU_COLUMNS, _GPU_COLUMNS = 256, 4096, 256


@struct
class _Columns(Call):
    #: Those of one matrix.
    rows: int


_columns_at = calls.accessor(_Columns)


def _ratio(x: Real, y: Real) -> Real:
    return x / y


def _times(x: Real, y: Real) -> Real:
    return x * y


def _streams(operands: Sequence[View], indexing: int) -> tuple[Stream, ...]:
    """The first has a value for each element, and any other one is indexed in a given way."""
    return tuple(Stream(at, x.dtype, indexing if at else ELEMENT) for at, x in enumerate(operands))


@functools.cache
def _along_rows(formula: Formula, reads: tuple[Stream, ...]) -> Rows:
    """Return the pass in which a row is a piece."""
    read, compute, totals = access.reader(reads, float64), maps.compilable(formula), len(reads)

    def body_for(across: Across) -> RowBody:
        @scalar
        def sum_piece(address: int, piece: int, team: Team) -> None:
            thread, threads, _ = team
            width, where = calls.call_at(address, 0).width, calls.addresses(address)
            pieces = quotient(width + _PIECE - 1, _PIECE)
            row = quotient(piece, pieces) if width > _PIECE else piece  # short rows feel a division
            first = (piece - row * pieces) * _PIECE
            total = 0.0
            for offset in range(thread, min(_PIECE, width - first), threads):
                column = first + offset
                values = read(where, (row * width + column, 0, row, column, 0, 0))
                total = access.add(total, compute(*values))
            total = across(team, SUM, total)
            if thread == 0:
                store(where[totals], piece, np.float64(total))

        return sum_piece

    return Rows(body_for)


@functools.cache
def _down_columns(formula: Formula, reads: tuple[Stream, ...], together: int) -> Rows:
    """Return the pass in which a row is one band of so many columns together."""
    read, compute, totals = access.reader(reads, float64), maps.compilable(formula), len(reads)

    @scalar
    def term(where: Addresses, row: int, width: int, column: int) -> np.float64:
        return np.float64(compute(*read(where, (row * width + column, 0, row, column, 0, 0))))

    @scalar
    def four_terms(where: Addresses, row: int, width: int, column: int) -> np.float64:
        upper = term(where, row, width, column) + term(where, row + 1, width, column)
        return upper + (term(where, row + 2, width, column) + term(where, row + 3, width, column))

    @scalar
    def sum_band(address: int, item: int, team: Team) -> None:
        thread, threads, _ = team
        call, where = _columns_at(address, 0), calls.addresses(address)
        width, bands = call.width, quotient(call.rows + _BAND - 1, _BAND)
        groups = quotient(width + together - 1, together)
        band = quotient(item, groups)
        first, matrix = (item - band * groups) * together, quotient(band, bands)
        top = matrix * call.rows + (band - matrix * bands) * _BAND
        bottom = min(top + _BAND, (matrix + 1) * call.rows)
        columns = range(first + thread, min(first + together, width), threads)
        sums, middle = where[totals] + WORD * band * width, bottom - ((bottom - top) & 7)
        for column in columns:
            store(sums, column, np.float64(0))
        for row in range(top, middle, 8):  # so that the sums are read and written less often
            for column in columns:
                upper = four_terms(where, row, width, column)
                lower = four_terms(where, row + 4, width, column)
                store(sums, column, load(sums, column, np.float64) + (upper + lower))
        for row in range(middle, bottom):
            for column in columns:
                store(
                    sums, column, load(sums, column, np.float64) + term(where, row, width, column)
                )

    def body_for(across: Across) -> RowBody:
        return sum_band

    return Rows(body_for)


def _row_sums(
    formula: Formula, operands: Sequence[View], shape: Dims, indexing: int = ELEMENT
) -> View:
    (rows, width), recorder = shape, operands[0].recorder
    sums = recorder.empty((rows, -(-width // _PIECE)), float64)
    call = Call(length=rows * width, height=sums.size, width=width)
    recorder.add(Step(_along_rows(formula, _streams(operands, indexing)), call, [*operands, sums]))
    return sums if width <= _PIECE else _row_sums(itself, [sums], sums.shape)


def _column_sums(formula: Formula, operands: Sequence[View], shape: Dims) -> View:
    (matrices, height, width), recorder = shape, operands[0].recorder
    sums = recorder.empty((matrices, -(-height // _BAND), width), float64)
    together = _GPU_COLUMNS if recorder.on_gpu else _CPU_COLUMNS
    call = _Columns(length=math.prod(shape), width=width, rows=height)
    call.height = matrices * sums.shape[1] * -(-width // together)
    work = _down_columns(formula, _streams(operands, ROW), together)
    recorder.add(Step(work, call, [*operands, sums]))
    return sums if height <= _BAND else _column_sums(itself, [sums], sums.shape)


def _sums(formula: Formula, operands: Sequence[View], summed: Dims) -> View:
    """Return the float64 sums, with the other axes in their order."""
    first = operands[0]
    kept = [axis for axis in range(first.ndim) if axis not in summed]
    if not first.size:
        return first.recorder.constant(0, float64).broadcast_to(
            tuple(first.shape[at] for at in kept)
        )
    order = list(first.memory_order)
    positions = [at for at, axis in enumerate(order) if axis in summed and first.shape[axis] > 1]
    start, stop = (positions[0], positions[-1] + 1) if positions else (first.ndim, first.ndim)
    if any(axis in kept and first.shape[axis] > 1 for axis in order[start:stop]):
        order, start, stop = [*kept, *summed], len(kept), first.ndim  # so that they are neighbours
    operands = [copies.contiguous(each.transpose(order)) for each in operands]
    shape = operands[0].shape
    outer, length, inner = map(math.prod, (shape[:start], shape[start:stop], shape[stop:]))
    if inner == 1:
        sums = _row_sums(formula, operands, (outer, length))
    else:
        sums = _column_sums(formula, operands, (outer, length, inner))
    stored = [axis for axis in order if axis in kept]
    sums = copies.reshape(sums, tuple(first.shape[axis] for axis in stored))
    return sums.transpose(inverse([kept.index(axis) for axis in stored]))


def divided(x: View, divisor: float, dtype: DType) -> View:
    """Record a division, which is done in float64."""
    return maps.elementwise(_ratio, [x, x.recorder.constant(divisor, float64)], dtype)


def weighted_rows(matrix: View, weights: View) -> View:
    """Record the sum of a matrix's rows, each times its weight."""
    weights = copies.contiguous(weights)
    if matrix.T.is_contiguous:
        sums = _row_sums(_times, [matrix, weights], matrix.T.shape, COLUMN)
    else:
        sums = _column_sums(_times, [copies.contiguous(matrix), weights], (1, *matrix.shape))
    return divided(sums, 1, matrix.dtype)


def total(
    operands: Sequence[View],
    summed: Dims,
    dtype: DType,
    divisor: int = 1,
    formula: Formula = itself,
) -> View:
    """Record the sum of an operand over some axes, which are dropped, divided by a number.

    Over all the axes, it may be the sum of a formula of several operands of one shape.
    """
    assert formula is itself or len(summed) == operands[0].ndim
    return divided(_sums(formula, operands, summed), divisor, dtype)
