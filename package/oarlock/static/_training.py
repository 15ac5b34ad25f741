"""Appending gradient and update operations to a program."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from oarlock.autograd import no_grad
from oarlock.autograd._apply import apply, enlist, is_symbolic, program_for
from oarlock.autograd._sums import ONES_LIKE
from oarlock.autograd._walk import trace, walk
from oarlock.ir import Operation, Program
from oarlock.static._programs import program_guard
from oarlock.tensor import Tensor
from oarlock.tensor._sparse import Gradient

Pairs: TypeAlias = list[tuple[Tensor, Tensor]]
Update: TypeAlias = Callable[[list[tuple[Tensor, Gradient]]], object]
#: Tensors of a program, or their names.
Selection: TypeAlias = Iterable[Tensor | str]
NOTHING_TO_MINIMIZE = (
    "the loss gives no gradient to any parameter of the optimizer; they may be frozen, or belong "
    "to another copy of the model"
)


class UpdateOperation(Operation):
    """An optimizer's step. Its operands are the parameters, then their gradients."""

    __slots__ = ("update",)
    update: Update


def named(program: Program, name: str) -> list[Tensor]:
    """Return the tensors of a program that have a name."""
    values: Iterable[Any] = (value for results in program._ops.values() for value in results)
    return [value for value in values if value.name == name]


def _tensors(argument: str, items: Iterable[object], program: Program) -> list[Tensor]:
    """Return ``items`` with each name replaced by the tensors that have it."""
    found: list[Tensor] = []
    for item in [items] if isinstance(items, Tensor | str) else items:
        if isinstance(item, Tensor):
            found.append(item)
        elif not isinstance(item, str):
            raise TypeError(f"{argument} must hold Tensors or names, not {type(item).__name__}")
        elif matches := named(program, item):
            found += matches
        else:
            raise ValueError(f"{argument} holds {item!r}, which names nothing in the program")
    return found


@contextlib.contextmanager
def _training(program: Program) -> Iterator[None]:
    """Mark what is appended meanwhile, for ``clone(for_test=True)`` to leave out."""
    count = len(program._ops)
    with program_guard(program), no_grad():
        yield
    program._training.update(list(program._ops)[count:])


def append_backward(
    loss: Tensor, parameter_list: Selection | None = None, no_grad_set: Selection | None = None
) -> Pairs:
    """Append the backward pass to a static program: the gradient operations of a loss.

    Parameters
    ----------
    loss : Tensor
        The loss to differentiate. If it has several elements, their sum is meant.
    parameter_list : iterable of Tensor or str, optional
        The tensors whose gradients are wanted. By default, all the program's parameters.
    no_grad_set : iterable of Tensor or str, optional
        Tensors, or their names, to treat as if ``stop_gradient`` were True. By default, none.

    Returns
    -------
    list of (Tensor, Tensor)
        A ``(parameter, gradient)`` pair for each trainable parameter that the loss depends on. The
        gradients can be fetched.

    Raises
    ------
    TypeError
        If ``loss`` is not a Tensor of a static program.
    ValueError
        If a name matches no tensor of the program.
    RuntimeError
        If ``loss`` has ``stop_gradient=True``.

    Examples
    --------
    >>> import oarlock as ol
    >>> program, w = ol.static.Program(), ol.Parameter([1.0, 2.0])
    >>> with ol.static.program_guard(program):
    ...     [(parameter, gradient)] = ol.static.append_backward((w * w).sum())
    >>> ol.static.Executor().run(program, fetch_list=[gradient])
    [array([2., 4.], dtype=float32)]
    """
    if not isinstance(loss, Tensor) or not is_symbolic(loss):
        raise TypeError("loss must be a Tensor of a static Program; in eager mode call backward()")
    program = program_for(loss)
    given = program.all_parameters() if parameter_list is None else parameter_list
    wanted = {tensor._op: tensor for tensor in _tensors("parameter_list", given, program)}
    stopped = _tensors("no_grad_set", () if no_grad_set is None else no_grad_set, program)
    # Keep only what lies between the loss and a wanted tensor, so that the rest costs nothing.
    needed: dict[Operation, Tensor] = {}
    for tensor in trace(loss, {tensor._op for tensor in stopped}):
        if tensor._op in wanted or any(operand._op in needed for operand in tensor._op._operands):
            needed[tensor._op] = tensor
    if not needed:
        return []
    with _training(program):
        found = walk(list(needed.values()), apply(ONES_LIKE, loss), keep=wanted)
    gradients = {tensor._op: gradient for tensor, gradient in found}
    return [(tensor, gradients[key]) for key, tensor in wanted.items() if key in gradients]


def append_update(
    params_grads: Iterable[tuple[Tensor, Tensor | None]], update: Update
) -> list[Operation]:
    """Append an operation that calls ``update`` with (parameter, gradient array) pairs."""
    pairs = [(parameter, gradient) for parameter, gradient in params_grads if gradient is not None]
    for parameter, gradient in pairs:
        if not all(isinstance(item, Tensor) for item in (parameter, gradient)):
            raise TypeError("in static mode, params_grads must hold pairs of Tensors")
        if is_symbolic(parameter):
            raise ValueError("only a Parameter can be updated, not a value computed by a program")
    operands = [parameter for parameter, _ in pairs] + [gradient for _, gradient in pairs]
    program = program_for(*operands)
    op = UpdateOperation("update", [enlist(program, operand) for operand in operands])
    op.update = update
    with _training(program):
        program._append(op)
    return [op]


def append_minimize(
    loss: Tensor, parameters: Selection | None, no_grad_set: Selection | None, update: Update
) -> tuple[list[Operation], Pairs]:
    """Append the gradients of ``loss`` and their update; None stands for all the parameters."""
    params_grads = append_backward(loss, parameters, no_grad_set)
    if not params_grads:
        raise ValueError(NOTHING_TO_MINIMIZE)
    with program_guard(program_for(loss)):
        return append_update(params_grads, update), params_grads
