"""Softmax, its logarithm and their gradients, as passes over rows of float32 or float64."""

import functools
import math
from collections.abc import Callable

from oarlock._dtypes import DType
from oarlock._kernels import maths
from oarlock._kernels.maths import ZERO, Real
from oarlock._kernels.operations import copies
from oarlock._kernels.operations.calls import Call, call_at
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.rows import Finish, Scoring, score
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.access import add
from oarlock._kernels.passes.description import SUM, Across, RowBody, Rows, Team
from oarlock._runtime.compiler import scalar
from oarlock._runtime.layout import inverse
from oarlock._runtime.memory import load, store

BodyOf = Callable[[DType, Across], RowBody]


def _softmax(dtype: DType, across: Across) -> Finish:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def softmax_row(address: int, row: int, team: Team, top: Real, share: Real) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width = call.width
        y = call.address1 + row * width * size
        for column in range(thread, width, threads):
            store(y, column, load(y, column, real) * real(share))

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


def _log_softmax(dtype: DType, across: Across) -> Finish:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def log_softmax_row(address: int, row: int, team: Team, top: Real, logarithm: Real) -> None:
        thread, threads, _ = team
        call = call_at(address, 0)
        width, start = call.width, row * call.width * size
        x, y = call.address0 + start, call.address1 + start
        for column in range(thread, width, threads):
            store(y, column, load(x, column, real) - top - real(logarithm))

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


@functools.cache
def _pass_of(body_of: BodyOf, dtype: DType) -> Rows:
    return Rows(functools.partial(body_of, dtype))


def _along_an_axis(work: Scoring | BodyOf, *operands: View, axis: int) -> View:
    """Record a pass whose operands and result all have one form."""
    order = [other for other in range(operands[0].ndim) if other != axis] + [axis]
    rows = [copies.contiguous(each.transpose(order)) for each in operands]
    shape, dtype, recorder = rows[0].shape, rows[0].dtype, rows[0].recorder
    result = recorder.empty(shape, dtype)
    call = Call(length=result.size, height=math.prod(shape[:-1]), width=shape[-1])
    if isinstance(work, Scoring):
        score(work, call, [*rows, result])
    else:
        recorder.add(Step(_pass_of(work, dtype), call, [*rows, result]))
    return result.transpose(inverse(order))


# A subnormal probability is kept, since its logarithm may be taken.
softmax = functools.partial(_along_an_axis, Scoring(_softmax, takes_powers=True, exp=maths.exp))
log_softmax = functools.partial(_along_an_axis, Scoring(_log_softmax, takes_powers=False))
#: These take the gradient of the result, and the result.
softmax_gradient = functools.partial(_along_an_axis, _softmax_gradient)
log_softmax_gradient = functools.partial(_along_an_axis, _log_softmax_gradient)
