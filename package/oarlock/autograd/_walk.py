"""The reverse walk. It computes gradients in eager mode, and appends their operations in static."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from oarlock import _checks, _writes
from oarlock._backend import devices
from oarlock._dtypes import float64
from oarlock.autograd._apply import apply, is_symbolic, settings_of
from oarlock.autograd._primitive import REST, RESULT, run
from oarlock.autograd._sums import ACCUMULATE, CAST_LIKE, ONES_LIKE, SUM_LIKE
from oarlock.ir import UNKNOWN, Operation
from oarlock.tensor._convert import as_array, convert
from oarlock.tensor._sparse import SparseRows
from oarlock.tensor._tensor import Tensor, method


def _check_unchanged(op: Operation, position: int) -> None:
    for read in op._primitive.reads.get(position, ()):
        operands = op._operands[1:] if read == REST else [op._operands[read]]
        arrays = [op._output] if read == RESULT else [operand._data for operand in operands]
        if any(_writes.written_since(array, op._time) for array in arrays):
            raise RuntimeError(
                f'a value that the gradient of "{op._name}" needs was overwritten after the '
                "forward pass, by an optimizer step or an assignment; call backward() before "
                "that, or run the forward pass again"
            )


def trace(loss: Tensor, stops: Collection[int]) -> list[Tensor]:
    """Return the tensors that the gradient of ``loss`` reaches, each before its operands.

    ``stops`` holds the ids of tensors to treat as stopped. Whatever could make the walk fail is
    found here, before anything has changed.
    """
    if loss._stop_flags[loss._index]:
        raise RuntimeError(
            "this Tensor has stop_gradient=True, so there is no gradient to compute; it must "
            "depend on a tensor with stop_gradient=False, outside no_grad"
        )
    if id(loss) in stops:
        return []
    eager, now = not is_symbolic(loss), _writes.latest.time
    reached, seen = [loss], {id(loss), *stops}
    for tensor in reached:
        op = tensor._op
        if not op._serial or op._primitive.derivative is None:
            continue
        if eager and not op._operands:
            raise RuntimeError(
                f'an earlier backward pass has freed the operands of "{op._name}"; give that '
                "pass retain_graph=True, or detach() what is carried between steps"
            )
        for position, operand in enumerate(op._operands):
            if not operand._stop_flags[operand._index]:
                if eager and op._time != now and id(operand) not in stops:
                    _check_unchanged(op, position)
                if id(operand) not in seen:
                    seen.add(id(operand))
                    reached.append(operand)
    reached.sort(key=lambda tensor: -tensor._op._serial)
    return reached


def walk(
    tensors: list[Tensor], seed: Any, *, free: bool = False, keep: Collection[int] = ()
) -> list[tuple[Tensor, Any]]:
    """Consume the traced ``tensors``; return the leaves, and ids in ``keep``, with gradients."""
    if not tensors:
        return []
    eager = not is_symbolic(tensors[0])
    emit: Any = run if eager else apply
    wanted, pending, leaves = set(map(id, tensors)), {id(tensors[0]): seed}, []
    tensors.reverse()
    while tensors:
        tensor = tensors.pop()  # so that each activation is freed as soon as it has been used
        op, gradient = tensor._op, pending.pop(id(tensor))
        tensor._backward_done = True
        if type(gradient) is not SparseRows and gradient.dtype != tensor._data.dtype:
            gradient = emit(CAST_LIKE, gradient, tensor._data if eager else tensor)
        if not op._serial or op._primitive.derivative is None:
            leaves.append((tensor, gradient))
            continue
        if id(tensor) in keep:
            leaves.append((tensor, gradient))
        primitive, attributes, operands = op._primitive, settings_of(op), op._operands
        values = [operand._data for operand in operands] if eager else operands
        result = op._output if eager else tensor
        for position, operand in enumerate(operands):
            key = id(operand)
            if key not in wanted:
                continue
            part = primitive.derivative(emit, position, gradient, result, *values, **attributes)
            if primitive.broadcasts:
                shape = operand._data.shape
                if part.shape != shape or UNKNOWN in shape:
                    part = emit(SUM_LIKE, part, values[position])
            pending[key] = emit(ACCUMULATE, pending[key], part) if key in pending else part
        if free:
            op._operands, op._output = (), None
    return leaves


def _is_dense(array: Any) -> bool:
    flags = array.flags  # CuPy has no read-only arrays
    return bool((flags.c_contiguous or flags.f_contiguous) and getattr(flags, "writeable", True))


def _deposit(leaves: list[tuple[Tensor, Any]]) -> None:
    """Add gradients to their leaves, so that each leaf has writable memory of its own."""
    owners = set()
    for leaf, gradient in leaves:
        if leaf._grad is not None:
            gradient = run(CAST_LIKE, run(ACCUMULATE, leaf._grad, gradient), leaf._data)
        elif type(gradient) is not SparseRows:
            owner = gradient if gradient.base is None else gradient.base
            if id(owner) in owners or owner.size != gradient.size or not _is_dense(gradient):
                gradient = convert(gradient, gradient.dtype, copy=True)
            owners.add(id(owner))
        leaf._grad = gradient


@np.errstate(all="ignore")
def backward(
    loss: Tensor,
    grad_tensor: Any = None,
    retain_graph: bool = False,
    *,
    stop_at: Iterable[Tensor] = (),
) -> None:
    """Do `Tensor.backward`, treating the tensors of ``stop_at`` as stopped."""
    if is_symbolic(loss):
        raise RuntimeError(
            "this Tensor belongs to a static Program; call optimizer.minimize(loss) or "
            "static.append_backward(loss) in place of backward()"
        )
    free = retain_graph is False or not _checks.flag("retain_graph", retain_graph)
    if grad_tensor is None:
        seed = run(ONES_LIKE, loss._data)
    else:
        seed = convert(as_array("grad_tensor", grad_tensor, float64), loss.dtype, copy=True)
        seed = devices.move(loss._fit("grad_tensor", seed), loss.place)
    _deposit(walk(trace(loss, set(map(id, stop_at))), seed, free=free))


@method("backward")
def _backward(self: Tensor, grad_tensor: Any = None, retain_graph: bool = False) -> None:
    """Add this tensor's gradient to the ``grad`` of each unstopped leaf that it depends on.

    Parameters
    ----------
    grad_tensor : array_like, optional
        The gradient with respect to this tensor. By default, ones.
    retain_graph : bool, default False
        Keep the graph for another backward pass.

    Raises
    ------
    RuntimeError
        If the tensor is stopped, its graph has been freed, or a value that the gradient needs
        has been overwritten.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([1.0, 2.0])
    >>> (w * w).backward([1.0, 10.0])
    >>> w.grad.tolist()
    [2.0, 40.0]
    """
    backward(self, grad_tensor, retain_graph)
