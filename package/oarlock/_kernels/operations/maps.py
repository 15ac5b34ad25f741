"""A formula of single elements, over operands that broadcast."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from oarlock._dtypes import COMPUTE, DType, bfloat16
from oarlock._kernels import codecs
from oarlock._kernels import polynomials as polynomials  # importing it lets formulas compile
from oarlock._kernels.maths import Real
from oarlock._kernels.operations import calls, copies, lines
from oarlock._kernels.operations.calls import Call
from oarlock._kernels.operations.recorder import Role, Step
from oarlock._kernels.operations.views import View, merged
from oarlock._kernels.passes.description import COLUMN, ELEMENT, MATRIX, ROW, Map, Stream, Values
from oarlock._runtime.compiler import scalar

Formula = Callable[..., Real]
#: For each way to index an operand: whether it varies with the matrix, the row and the column.
_VARIES = {
    ELEMENT: (True, True, True),
    ROW: (True, True, False),
    COLUMN: (True, False, True),
    MATRIX: (True, False, False),
}

compilable: Callable[[Formula], Formula] = functools.cache(scalar)


@scalar
def _to_bfloat16(value: Real) -> Real:
    return codecs.from_bfloat16(codecs.to_bfloat16(np.float32(value)))


@compilable
def itself(value: Real) -> Real:
    """The formula that changes nothing."""
    return value


def rounder(dtype: DType) -> Formula:
    """Return what a value goes through before it is stored. A store rounds all but bfloat16."""
    return _to_bfloat16 if dtype == bfloat16 else itself


@functools.cache
def _element_of(formula: Formula, dtype: DType) -> lines.Element:
    compute, rounded = compilable(formula), rounder(dtype)

    @scalar
    def element(values: Values, constants: int, index: int) -> tuple[bool, Values]:
        return False, (rounded(compute(*values)),)

    return element


@functools.cache
def _pass_of(formula: Formula, reads: tuple[Stream, ...], dtype: DType) -> Map[int]:
    element = _element_of(formula, dtype)
    writes = (Stream(len(reads), dtype),)
    shared = calls.addresses, calls.no_constants
    return Map(reads, COMPUTE[dtype], *shared, writes, element, calls.never_rejected)


def _indexing(operand: View) -> int | None:
    """Return how a pass can index an operand, whose axes have been merged."""
    if operand.ndim > 3:
        return None
    for indexing, varies in _VARIES.items():
        strides, step = [], operand.itemsize
        for length, varying in zip(operand.shape[::-1], varies[::-1], strict=False):
            strides.append(step if varying else 0)
            step *= length if varying else 1
        if tuple(strides[::-1]) == operand.strides:
            return indexing
    return None


def _streams(operands: Sequence[View], result: View) -> tuple[list[View], list[int | None]]:
    """Return the operands and the result with merged axes, and how each operand is indexed."""
    order = result.memory_order
    views = merged(
        [each.broadcast_to(result.shape).transpose(order) for each in (*operands, result)]
    )
    return views, list(map(_indexing, views[:-1]))


def elementwise(
    formula: Formula, operands: Sequence[View], dtype: DType, role: Role = None
) -> View:
    """Record a formula. Its result lies in the order of the first operand that has its shape."""
    axes = itertools.zip_longest(*(each.shape[::-1] for each in operands), fillvalue=1)
    shape = tuple(max(lengths) if all(lengths) else 0 for lengths in axes)[::-1]
    order = next((operand.memory_order for operand in operands if operand.shape == shape), None)
    result = operands[0].recorder.empty(shape, dtype, order)
    if not result.size:
        return result
    views, indexings = _streams(operands, result)
    if all(map(lines.can_read, views)):
        lines.record(_element_of(formula, dtype), views, role)
        return result
    if None in indexings:  # copy what has gaps; and if that is not enough, what is broadcast
        operands = [copies.in_order_of(result, each) for each in operands]
        views, indexings = _streams(operands, result)
    if None in indexings:
        operands = [copies.in_order_of(result, each.broadcast_to(shape)) for each in operands]
        views, indexings = _streams(operands, result)

    pairs = enumerate(zip(operands, indexings, strict=True))
    reads = tuple(Stream(at, each.dtype, indexing or ELEMENT) for at, (each, indexing) in pairs)
    *_, height, width = 1, 1, *views[-1].shape
    call = Call(length=result.size, height=height, width=width)
    result.recorder.add(Step(_pass_of(formula, reads, dtype), call, [*views], role=role))
    return result


def cast(x: View, dtype: DType) -> View:
    """Record a change of float type, if there is one."""
    return x if x.dtype == dtype else elementwise(itself, [x], dtype)
