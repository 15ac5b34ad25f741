"""An Oarlock optimizer as a ``torch.optim.Optimizer``."""

import functools
import importlib
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from oarlock.optimizer import Optimizer


def _base() -> type:
    """Import the base class only when it is needed, so that importing Oarlock needs no torch."""
    base: type = importlib.import_module("oarlock.torch._wrapped").Wrapped
    return base


@functools.cache
def _joined() -> type:
    """Return the class whose instances stand for those of `TorchOptimizer` itself."""
    return type("TorchOptimizer", (TorchOptimizer,), {"__module__": TorchOptimizer.__module__})


class _Joining:
    """Holds ``__new__`` apart, so that a class's signature is that of its own ``__init__``."""

    def __new__(cls, *arguments: object, **options: object) -> Self:
        instance: Self = object.__new__(_joined() if cls is TorchOptimizer else cls)
        return instance


class TorchOptimizer(_Joining):
    """Wrap an optimizer as a ``torch.optim.Optimizer``, for PyTorch's schedulers and GradScaler.

    It behaves as the optimizers of :mod:`oarlock.torch` do, for any rule, a user's included. Each
    group appears in ``param_groups`` with its own ``lr`` and, where the optimizer has them,
    ``betas``, ``momentum``, ``eps`` and ``weight_decay``. A step follows any change to these, and
    to ``state``.

    Parameters
    ----------
    optimizer : Optimizer
        An optimizer of PyTorch tensors. It is kept as the attribute ``wrapped``.

    Raises
    ------
    TypeError
        If ``optimizer`` is not one of Oarlock's.
    ValueError
        If its parameters are not PyTorch tensors.

    Examples
    --------
    >>> import torch
    >>> import oarlock as ol
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = ol.interop.TorchOptimizer(ol.optimizer.SGD(1.0, parameters=[w]))
    >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, gamma=0.5)
    >>> for _ in range(3):
    ...     opt.zero_grad()
    ...     w.sum().backward()
    ...     opt.step()
    ...     scheduler.step()
    >>> w.item(), opt.param_groups[0]["lr"]
    (-1.75, 0.125)
    """

    param_groups: list[dict[str, Any]]
    wrapped: Optimizer

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if not issubclass(cls, _base()):  # trainers ask whether a class is one of torch's
            cls.__bases__ += (_base(),)

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of Oarlock's, not {reprlib.repr(optimizer)}")
        if optimizer._stepper.adapter.framework != "torch":
            raise ValueError("optimizer must have PyTorch tensors as its parameters")
        super().__init__(optimizer)  # type: ignore[call-arg]

    def __reduce__(self) -> tuple[object, ...]:
        cls = TorchOptimizer if type(self) is _joined() else type(self)
        return cls.__new__, (cls,), self.__getstate__()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter from the gradient that it holds.

        Parameters
        ----------
        closure : callable, optional
            A function of no arguments that computes the gradients and returns the loss. ``LBFGS``
            needs one; by default the gradients already held are used.

        Returns
        -------
        Tensor or None
            The loss, if there is a closure.

        Examples
        --------
        >>> import torch
        >>> import oarlock as ol
        >>> w = torch.ones(1, dtype=torch.float16, requires_grad=True)
        >>> opt = ol.interop.TorchOptimizer(ol.optimizer.SGD(0.25, parameters=[w]))
        >>> scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        >>> scaler.scale(w.float().sum()).backward()
        >>> scaler.step(opt)
        >>> w.item()
        0.75
        """
        return super().step(closure)  # type: ignore[misc]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient of every parameter.

        Parameters
        ----------
        set_to_none : bool, default True
            True sets each gradient to None; False fills it with zeros.

        Examples
        --------
        >>> import torch
        >>> import oarlock as ol
        >>> w = torch.ones(2, requires_grad=True)
        >>> opt = ol.interop.TorchOptimizer(ol.optimizer.SGD(0.1, parameters=[w]))
        >>> w.sum().backward()
        >>> opt.zero_grad(set_to_none=False)
        >>> w.grad
        tensor([0., 0.])
        """
        super().zero_grad(set_to_none)  # type: ignore[misc]

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a parameter group, with hyperparameters of its own.

        Parameters
        ----------
        param_group : dict
            ``params`` and any options, under PyTorch's names or Oarlock's.

        Raises
        ------
        TypeError
            If ``param_group`` is not a dict with the key ``params``.
        ValueError
            If a parameter is already in another group, or an option is out of range.

        Examples
        --------
        >>> import torch
        >>> import oarlock as ol
        >>> head, body = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        >>> opt = ol.interop.TorchOptimizer(ol.optimizer.Adam(0.1, parameters=head.parameters()))
        >>> opt.add_param_group({"params": body.parameters(), "lr": 0.01})
        >>> [group["lr"] for group in opt.param_groups]
        [0.1, 0.01]
        """
        super().add_param_group(param_group)  # type: ignore[misc]

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict for a checkpoint, from which training resumes exactly.

        Returns
        -------
        dict
            ``"state"`` and ``"param_groups"`` as PyTorch lays them out, with the live tensors, and
            what else the optimizer needs to resume.

        Examples
        --------
        >>> import torch
        >>> import oarlock as ol
        >>> w = torch.ones(2, requires_grad=True)
        >>> opt = ol.interop.TorchOptimizer(ol.optimizer.Momentum(0.1, parameters={"w": w}))
        >>> w.sum().backward()
        >>> opt.step()
        >>> torch.save(opt.state_dict(), "optimizer.pt")
        >>> torch.load("optimizer.pt")["state"]
        {0: {'step': tensor(1.), 'momentum_buffer': tensor([1., 1.])}}
        """
        return super().state_dict()  # type: ignore[misc, no-any-return]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict to resume, with the hyperparameters of its ``param_groups``.

        Parameters
        ----------
        state_dict : dict
            What :meth:`state_dict` returned, or that of PyTorch's Adam, AdamW or momentum SGD.

        Raises
        ------
        ValueError
            If another kind of optimizer saved it, or it does not fit the parameters or the options.
            Nothing is changed.

        Examples
        --------
        >>> import torch
        >>> import oarlock as ol
        >>> w = torch.zeros(1, requires_grad=True)
        >>> theirs = torch.optim.SGD([w], lr=1.0, momentum=0.5)
        >>> w.sum().backward()
        >>> theirs.step()
        >>> opt = ol.interop.TorchOptimizer(ol.optimizer.Momentum(parameters=[w]))
        >>> opt.load_state_dict(theirs.state_dict())
        >>> opt.step()
        >>> w.item()
        -2.5
        """
        super().load_state_dict(state_dict)  # type: ignore[misc]
