"""The methods of an optimizer that start from a loss."""

import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from oarlock import autograd
from oarlock._adapters import framework_of
from oarlock.autograd._apply import is_symbolic
from oarlock.ir import Operation
from oarlock.optimizer._machinery import groups
from oarlock.optimizer._machinery.nests import KnownPairs
from oarlock.optimizer._machinery.nests import Pairs as Pairs
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.static import _training
from oarlock.tensor import Tensor


class LossMethods:
    _stepper: Stepper
    #: Whether it was given no parameters, and so takes those that a loss needs.
    _open: bool
    _take: Callable[[object], None]
    apply_gradients: Callable[[Pairs], list[Operation] | None]

    def _include(self, parameters: list[object]) -> None:
        """Make sure of having these parameters, which only an optimizer given none may add."""
        new = [p for p in parameters if self._stepper.index_of(p) is None]
        if new and not self._open:
            raise ValueError(f"{reprlib.repr(new[0])} is not among the optimizer's parameters")
        if new:
            self._take(new)

    def _chosen(self, parameters: object) -> list[Any] | None:
        if parameters is None:
            return None if self._open else [record.parameter for record in self._stepper.records]
        records = self._stepper.records
        by_name = {record.name: record.parameter for record in records if record.name}
        if isinstance(parameters, list | tuple):
            parameters = [by_name.get(p, p) if isinstance(p, str) else p for p in parameters]
        chosen = [parameter for _, parameter in groups.named(parameters)]
        self._include(chosen)
        return chosen

    def backward(
        self,
        loss: Tensor,
        startup_program: object = None,
        parameters: Iterable[object] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> Pairs:
        """Run backpropagation from a loss, and return the gradients without updating anything.

        If ``loss.backward()`` has already run, its gradients are used. In static mode, the gradient
        operations are appended to the program.

        Parameters
        ----------
        loss : Tensor
            The loss to minimize. For a PyTorch or Paddle tensor, call ``loss.backward()`` first.
        startup_program : Program, optional
            Has no effect, since the optimizer's state is created at the first step. It is accepted
            for compatibility with Paddle.
        parameters : iterable, optional
            The parameters to train, or their names. By default, all of the optimizer's.
        no_grad_set : iterable, optional
            Tensors, or their names, to treat as constants: no gradient flows to or through them.
            By default there are none.

        Returns
        -------
        list
            ``(parameter, gradient)`` pairs for :meth:`apply_gradients`.

        Raises
        ------
        TypeError
            If ``loss`` is not a tensor.
        ValueError
            If ``parameters`` holds one that this optimizer lacks.
        RuntimeError
            If ``loss`` has ``stop_gradient=True``, or is PyTorch's or Paddle's and no parameter has
            a gradient.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> [gradient.tolist() for _, gradient in opt.backward((w * w).sum())]
        [[2.0, 4.0]]
        """
        ours = isinstance(loss, Tensor)
        if not ours and not framework_of(loss):
            raise TypeError(f"loss must be a Tensor, not {reprlib.repr(loss)}")
        chosen = self._chosen(parameters)
        if ours and is_symbolic(loss):
            return _training.append_backward(loss, chosen, no_grad_set)
        if chosen is None:
            raise ValueError("pass parameters= to the optimizer or to this call")
        stopped = groups.resolve(no_grad_set, self._stepper.records)
        if ours and not loss._backward_done:
            autograd.backward(loss, stop_at=stopped)
        left_out = set(map(id, stopped))
        held = zip(self._stepper.records, self._stepper.adapter.gradients(), strict=True)
        live = {id(record.parameter): gradient for record, gradient in held if gradient is not None}
        if not ours and not live:
            raise RuntimeError(
                f"no parameter has a gradient; for a {framework_of(loss)} loss, call "
                "loss.backward() first"
            )
        chosen = [each for each in chosen if id(each) in live and id(each) not in left_out]
        return KnownPairs((each, each.grad if ours else live[id(each)]) for each in chosen)

    def minimize(
        self,
        loss: Tensor,
        startup_program: object = None,
        parameters: Iterable[object] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Operation], Pairs]:
        """Minimize a loss by one step: run :meth:`backward`, then update the parameters.

        In static mode, the gradient and update operations are appended to the program instead.

        Parameters
        ----------
        loss : Tensor
            The loss to minimize. For a PyTorch or Paddle tensor, call ``loss.backward()`` first.
        startup_program : Program, optional
            Has no effect, since the optimizer's state is created at the first step. It is accepted
            for compatibility with Paddle.
        parameters : iterable, optional
            The parameters to train, or their names. By default, all of the optimizer's.
        no_grad_set : iterable, optional
            Tensors, or their names, to treat as constants: no gradient flows to or through them.
            By default there are none.

        Returns
        -------
        tuple
            ``(optimize_ops, params_grads)``: the list of update operations, which is empty in
            eager mode, and the list of ``(parameter, gradient)`` pairs.

        Raises
        ------
        TypeError
            If ``loss`` is not a tensor.
        ValueError
            If ``loss`` has gradients, but none for a parameter that is being trained.
        RuntimeError
            If ``loss`` has ``stop_gradient=True``, or is PyTorch's or Paddle's and no parameter has
            a gradient.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> optimize_ops, params_grads = opt.minimize((w * w).sum())
        >>> params_grads[0][1].tolist()
        [[2.0, 4.0]]
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        if isinstance(loss, Tensor) and is_symbolic(loss):
            chosen = self._chosen(parameters)
            ops, pairs = _training.append_minimize(loss, chosen, no_grad_set, self.apply_gradients)
            self._include([parameter for parameter, _ in pairs])
            return ops, pairs
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        if not pairs:
            raise ValueError(_training.NOTHING_TO_MINIMIZE)
        self.apply_gradients(pairs)
        return [], pairs
