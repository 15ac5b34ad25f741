"""Softmax, its logarithm and their gradients, as passes over rows of float32 or float64."""

import functools
import math
from collections.abc import Callable

from oarlock._dtypes import DType
from oarlock._kernels import maths
from oarlock._kernels.maths import ZERO
from oarlock._kernels.operations import copies
from oarlock._kernels.operations.calls import Call, call_at
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.rows import scores_of
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.access import add
from oarlock._kernels.passes.description import SUM, Across, RowBody, Rows, Team
from oarlock._runtime.compiler import scalar
from oarlock._runtime.layout import inverse
from oarlock._runtime.memory import load, store


def _softmax(dtype: DType, across: Across) -> RowBody:
    real, size = dtype.type, dtype.itemsize
    # A subnormal probability is kept, since its logarithm may be taken.
    largest, sum_of_powers = scores_of(dtype, across, maths.exp)

    @scalar
    def softmax_row(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        x, y = call.address0 + start, call.address1 + start
        share = real(1 / sum_of_powers(x, width, team, largest(x, width, team), y))
        for column in range(thread, width, threads):
            store(y, column, load(y, column, real) * share)

    return softmax_row


def _softmax_gradient(dtype: DType, across: Across) -> RowBody:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def softmax_gradient_row(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        g, y, target = call.address0 + start, call.address1 + start, call.address2 + start
        total = 0.0
        for column in range(thread, width, threads):
            total = add(total, load(g, column, real) * load(y, column, real))
        mean = real(across(team, SUM, total))
        for column in range(thread, width, threads):
            store(target, column, load(y, column, real) * (load(g, column, real) - mean))

    return softmax_gradient_row


def _log_softmax(dtype: DType, across: Across) -> RowBody:
    real, size = dtype.type, dtype.itemsize
    largest, sum_of_powers = scores_of(dtype, across)

    @scalar
    def log_softmax_row(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        x, y = call.address0 + start, call.address1 + start
        top = largest(x, width, team)
        logarithm = real(math.log(sum_of_powers(x, width, team, top, None)))
        for column in range(thread, width, threads):
            store(y, column, load(x, column, real) - top - logarithm)

    return log_softmax_row


def _log_softmax_gradient(dtype: DType, across: Across) -> RowBody:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def log_softmax_gradient_row(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        g, y, target = call.address0 + start, call.address1 + start, call.address2 + start
        own = 0.0
        for column in range(thread, width, threads):
            own = add(own, load(g, column, real))
        total = real(across(team, SUM, own))
        for column in range(thread, width, threads):
            # A row that counts for nothing may be all -inf, or NaN.
            share = maths.decay(load(y, column, real)) * total if total != ZERO else total
            store(target, column, load(g, column, real) - share)

    return log_softmax_gradient_row


def _along_an_axis(body_of: Callable[[DType, Across], RowBody]) -> Callable[..., View]:
    """Return the function that records a pass whose operands and result all have one form."""

    @functools.cache
    def pass_of(dtype: DType) -> Rows:
        return Rows(functools.partial(body_of, dtype))

    def record(*operands: View, axis: int) -> View:
        order = [other for other in range(operands[0].ndim) if other != axis] + [axis]
        rows = [copies.contiguous(each.transpose(order)) for each in operands]
        shape, dtype, recorder = rows[0].shape, rows[0].dtype, rows[0].recorder
        result = recorder.empty(shape, dtype)
        call = Call(length=result.size, height=math.prod(shape[:-1]), width=shape[-1])
        recorder.add(Step(pass_of(dtype), call, [*rows, result]))
        return result.transpose(inverse(order))

    return record


softmax, log_softmax = _along_an_axis(_softmax), _along_an_axis(_log_softmax)
#: These take the gradient of the result, and the result.
softmax_gradient = _along_an_axis(_softmax_gradient)
log_softmax_gradient = _along_an_axis(_log_softmax_gradient)
