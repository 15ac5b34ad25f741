"""The reverse walk. It computes gradients in eager mode, and appends their operations in static."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any

from numpy import ndarray

from oarlock import _checks, _writes
from oarlock._dtypes import Array
from oarlock._runtime import devices
from oarlock.autograd import _witness
from oarlock.autograd._apply import apply, is_symbolic, settings_of
from oarlock.autograd._primitive import REST, RESULT, Emit, Operand
from oarlock.autograd._run import run
from oarlock.autograd._sums import ACCUMULATE, CAST_LIKE, COPY, ONES_LIKE, SUM_LIKE
from oarlock.ir import UNKNOWN, Operation, Type
from oarlock.tensor._convert import convert
from oarlock.tensor._sparse import Gradient, SparseRows
from oarlock.tensor._tensor import GradSource, Tensor, method
from oarlock.tensor._types import TensorLike

# Every tensor is the only result of its operation, so operations serve as keys for tensors.
_data, _op, _serial = attrgetter("_data"), attrgetter("_op"), attrgetter("_op._serial")


def _check_intact(op: Operation, stops: Collection[Operation]) -> None:
    """Refuse an eager operation whose gradients need something that is freed or overwritten."""
    if not op._operands:
        raise RuntimeError(
            f'an earlier backward pass has freed the operands of "{op._name}"; give that '
            "pass retain_graph=True, or detach() what is carried between steps"
        )
    arrays = [operand._data for operand in op._operands]
    for position, operand in enumerate(op._operands):
        if operand.stop_gradient or operand._op in stops:
            continue
        for read in op._primitive.reads.get(position, ()):
            needed = {RESULT: [op._output], REST: arrays[1:]}.get(read, arrays[read : read + 1])
            if any(_writes.written_since(array, op._time) for array in needed):
                raise RuntimeError(
                    f'a value that the gradient of "{op._name}" needs was overwritten after the '
                    "forward pass, by an optimizer step or an assignment; call backward() before "
                    "that, or run the forward pass again"
                )


def trace(loss: Tensor, stops: Collection[Operation]) -> list[Tensor]:
    """Return the tensors that the gradient of ``loss`` reaches, each after its operands.

    The results of ``stops`` are treated as stopped. Whatever could make the walk fail is found
    here, before anything has changed.
    """
    if loss._stop_flags[loss._index]:
        raise RuntimeError(
            "this Tensor has stop_gradient=True, so there is no gradient to compute; it must "
            "depend on a tensor with stop_gradient=False, outside no_grad"
        )
    if loss._op in stops:
        return []
    eager = type(loss._data) is not Type
    now = _writes.latest.time
    reached, seen = [loss], {loss._op, *stops}
    for tensor in reached:
        op = tensor._op
        if not op._serial or op._primitive.derivative is None:
            continue
        if eager and (not op._operands or op._time != now):
            _check_intact(op, stops)
        for operand in op._operands:
            if not operand._stop_flags[operand._index] and operand._op not in seen:
                seen.add(operand._op)
                reached.append(operand)
    reached.sort(key=_serial)
    return reached


def walk(
    tensors: list[Tensor], seed: Operand, free: bool = False, keep: Collection[Operation] = ()
) -> list[tuple[Tensor, Any]]:
    """Consume the traced ``tensors``; return the leaves and those of ``keep``, with gradients."""
    if not tensors:
        return []
    eager = type(tensors[-1]._data) is not Type
    emit: Emit[Any] = run if eager else apply
    pending: dict[Operation, Any] = dict.fromkeys(map(_op, tensors))
    found = []
    pending[tensors[-1]._op] = seed
    while tensors:
        tensor = tensors.pop()  # so that each activation is freed as soon as it has been used
        op, data = tensor._op, tensor._data
        gradient = pending.pop(op)
        tensor._backward_done = True
        if type(gradient) is not SparseRows and gradient.dtype != data.dtype:
            gradient = emit(CAST_LIKE, gradient, data if eager else tensor)
        if not op._serial or (derivative := op._primitive.derivative) is None:
            found.append((tensor, gradient))
            continue
        if op in keep:
            found.append((tensor, gradient))
        operands: tuple[Tensor, ...] = op._operands
        attributes = op._attributes and settings_of(op)
        values = (op._output, *map(_data, operands)) if eager else (tensor, *operands)
        for position, operand in enumerate(operands):
            source = operand._op
            if source not in pending:
                continue
            part = derivative(emit, position, gradient, *values, **attributes)
            if op._primitive.broadcasts:
                shape = operand._data.shape
                if part.shape != shape or UNKNOWN in shape:
                    part = emit(SUM_LIKE, part, values[position + 1])
            so_far = pending[source]
            pending[source] = part if so_far is None else emit(ACCUMULATE, so_far, part)
        if free:
            op._operands, op._output = (), None
    return found


def _is_whole(view: Any) -> bool:
    """Say whether a view is a dense, writable arrangement of all the memory that it keeps alive."""
    flags = view.flags  # CuPy has no read-only arrays
    dense = (flags.c_contiguous or flags.f_contiguous) and getattr(flags, "writeable", True)
    return bool(dense and view.size == view.base.size)


def _deposit(
    leaves: list[tuple[Tensor, Gradient]], source: GradSource, given: Array | None
) -> None:
    """Add gradients to their leaves, so that each leaf has writable memory of its own.

    ``given`` is the caller's array, of which a gradient may be a view.
    """
    owners = set() if given is None else {id(_writes.owner_of(given))}
    for leaf, gradient in leaves:
        if leaf._grad is None or leaf._grad_source != "plain":
            leaf._grad_source = source
        if leaf._grad is not None:
            gradient = run(ACCUMULATE, leaf._grad, gradient)
            if type(gradient) is not SparseRows and gradient.dtype != leaf._data.dtype:
                gradient = run(CAST_LIKE, gradient, leaf._data)
        elif type(gradient) is not SparseRows:
            base = gradient.base
            owner = id(gradient if base is None else _writes.owner_of(gradient))
            if owner in owners or not (base is None or _is_whole(gradient)):
                gradient = run(COPY, gradient)
            owners.add(owner)
        leaf._grad = gradient


def _is_like(given: Array, loss: Array) -> bool:
    are_on_host = type(given) is type(loss) is ndarray
    return are_on_host and given.shape == loss.shape and given.dtype is loss.dtype


def backward(
    loss: Tensor,
    grad_tensor: TensorLike | None = None,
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
    elif isinstance(grad_tensor, Tensor) and _is_like(grad_tensor._data, loss._data):
        seed = grad_tensor._data
    else:
        seed = devices.move(convert(loss._fit("grad_tensor", grad_tensor), loss.dtype), loss.place)
    passes = _witness.passes
    leaves = walk(trace(loss, set(map(_op, stop_at))), seed, free)
    # A given seed may have been scaled.
    unscaled: GradSource = "plain" if grad_tensor is None else "given"
    source = unscaled if _witness.passes == passes else "scaled"
    _deposit(leaves, source, None if grad_tensor is None else seed)


@method("backward")
def _backward(
    self: Tensor, grad_tensor: TensorLike | None = None, retain_graph: bool = False
) -> None:
    """Run backpropagation from this tensor.

    Gradients accumulate in the ``grad`` of each leaf tensor that it depends on and whose
    ``stop_gradient`` is False, until they are cleared.

    Parameters
    ----------
    grad_tensor : array_like, optional
        The gradient with respect to this tensor, in its shape. By default, ones, so the tensor need
        not be a scalar.
    retain_graph : bool, default False
        True keeps the graph for another backward pass; False frees it.

    Raises
    ------
    RuntimeError
        If the tensor has ``stop_gradient=True`` or belongs to a static program, if its graph has
        been freed, or if a value that the gradient needs has been overwritten.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([1.0, 2.0])
    >>> (w * w).backward([1.0, 10.0])
    >>> w.grad.tolist()
    [2.0, 40.0]
    """
    backward(self, grad_tensor, retain_graph)
