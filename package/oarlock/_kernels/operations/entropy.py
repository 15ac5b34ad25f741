"""Cross-entropy with one int64 label for each row of scores, and its gradient."""

import functools

import numpy as np

from oarlock._dtypes import DType
from oarlock._kernels.maths import Real
from oarlock._kernels.operations import calls, copies
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.rows import Finish, Scoring, score
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes.access import add
from oarlock._kernels.passes.description import SUM, Across, RowBody, Rows, Team
from oarlock._runtime.compiler import scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import struct


@struct
class _Entropy(calls.Call):
    """Its arrays are the scores, any powers, the labels, and each row's loss or factor.

    The powers become the slopes.
    """

    #: The label of a row that does not count.
    ignored: int
    #: The share of a label that is spread over all the classes.
    smoothing: float
    #: For a total: how many labels are counted to divide it by.
    counted: int
    #: For a gradient: 1 if each row has a factor of its own, and 0 if all share one.
    factor_step: int


_entropy_at = calls.accessor(_Entropy)


@scalar
def _counts(address: int, row: int) -> bool:
    call = _entropy_at(address, 0)
    counts: bool = load(call.address2, row, np.int64) != call.ignored
    return counts


def _losses(dtype: DType, across: Across) -> Finish:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def loss_of_row(address: int, row: int, team: Team, top: Real, logarithm: Real) -> None:
        thread, threads, _ = team
        call = _entropy_at(address, 0)
        width, label, loss = call.width, load(call.address2, row, np.int64), 0.0
        if label != call.ignored:
            if not 0 <= label < width:
                call.refused = 1
                return
            x = call.address0 + row * width * size
            loss = np.float64(top - load(x, label, real))
            if call.smoothing:
                gaps = 0.0
                for column in range(thread, width, threads):
                    gaps = add(gaps, top - load(x, column, real))
                loss = (1 - call.smoothing) * loss if call.smoothing < 1 else 0.0
                loss += call.smoothing * across(team, SUM, gaps) / width
            loss += logarithm
        if thread == 0:
            store(call.address3, row, real(loss))

    return loss_of_row


def _total(dtype: DType, across: Across) -> RowBody:
    """Its call has other arrays: the labels, the values and their total."""
    real = dtype.type

    @scalar
    def total_per_label(address: int, row: int, team: Team) -> None:
        thread, threads, _ = team
        call = _entropy_at(address, 0)
        total, count = 0.0, 0
        for index in range(thread, call.width, threads):
            total = add(total, load(call.address1, index, real))
        for index in range(thread, call.counted, threads):
            count += load(call.address0, index, np.int64) != call.ignored
        total = across(team, SUM, total) / max(across(team, SUM, np.float64(count)), 1.0)
        if thread == 0:
            store(call.address2, 0, real(total))

    return total_per_label


def _slopes(dtype: DType, across: Across) -> Finish:
    real, size = dtype.type, dtype.itemsize

    @scalar
    def slopes_of_row(address: int, row: int, team: Team, top: Real, share: Real) -> None:
        thread, threads, _ = team
        call = _entropy_at(address, 0)
        width, label = call.width, load(call.address2, row, np.int64)
        target = call.address1 + row * width * size
        if label == call.ignored:
            for column in range(thread, width, threads):
                store(target, column, real(0))
            return
        factor = load(call.address3, row * call.factor_step, real)
        spread = call.smoothing / width
        of_label, of_others = real(1 - call.smoothing + spread), real(spread)
        for column in range(thread, width, threads):
            wanted = of_label if column == label else of_others
            store(target, column, (load(target, column, real) * real(share) - wanted) * factor)

    return slopes_of_row


_LOSSES = Scoring(_losses, takes_powers=False, needs_scores=_counts)
_SLOPES = Scoring(_slopes, takes_powers=True, needs_scores=_counts)


@functools.cache
def _totalling(dtype: DType) -> Rows:
    return Rows(functools.partial(_total, dtype))


def _reduced(values: View, labels: View, ignored: int, reduction: str) -> View:
    """Record the sum of some values. For a mean, it is divided by the rows that count."""
    if reduction == "none":
        return values
    result = values.recorder.empty((), values.dtype)
    call = _Entropy(length=labels.size, height=1, width=values.size, ignored=ignored)
    call.counted = labels.size if reduction == "mean" else 0
    values.recorder.add(Step(_totalling(values.dtype), call, [labels, values, result]))
    return result


def entropy(x: View, labels: View, ignore_index: int, reduction: str, smoothing: float) -> View:
    """Record the losses. A run is refused if a label is out of range."""
    x, labels = copies.contiguous(x), copies.contiguous(labels)
    losses = x.recorder.empty(labels.shape, x.dtype)
    call = _Entropy(length=x.size, height=labels.size, width=x.shape[-1], ignored=ignore_index)
    call.smoothing = smoothing
    score(_LOSSES, call, [x, None, labels, losses])
    return _reduced(losses, labels, ignore_index, reduction)


def entropy_gradient(
    g: View, x: View, labels: View, ignore_index: int, reduction: str, smoothing: float
) -> View:
    """Record the gradient of the scores, given that of `entropy`'s result."""
    x, labels = copies.contiguous(x), copies.contiguous(labels)
    factors = _reduced(copies.contiguous(g), labels, ignore_index, reduction)
    slopes = x.recorder.empty(x.shape, x.dtype)
    call = _Entropy(length=x.size, height=labels.size, width=x.shape[-1], ignored=ignore_index)
    call.factor_step = reduction == "none"
    call.smoothing = smoothing
    # The slopes come again, since a step's last array is its result.
    score(_SLOPES, call, [x, slopes, labels, factors, slopes])
    return slopes
