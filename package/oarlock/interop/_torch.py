"""An Oarlock optimizer as a ``torch.optim.Optimizer``."""

import copy
import functools
import inspect
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oarlock._dtypes import bfloat16
from oarlock._runtime import signals
from oarlock.interop import _options
from oarlock.optimizer import Lamb, Optimizer
from oarlock.optimizer._machinery import imports
from oarlock.optimizer.lr import LRScheduler

_LISTS = ("params", "param_names")


@functools.cache
def _joined(cls: Any) -> type:
    """Give a class torch's base only now, so that importing Oarlock needs no torch."""
    torch = sys.modules["torch"]
    base, step = torch.optim.Optimizer, torch._disable_dynamo(cls.step)
    bases = (cls,) if issubclass(cls, base) else (cls, base)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "_public": cls, "step": step})


def _as_tensors(value: Any) -> Any:
    """Replace the arrays in a snapshot, which ``torch.load`` would refuse."""
    torch = sys.modules["torch"]
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_tensors(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == bfloat16:
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


class TorchOptimizer:
    """Wrap an optimizer as a ``torch.optim.Optimizer``, for PyTorch's schedulers and GradScaler.

    Each group appears in ``param_groups`` with its own ``lr`` and, where the optimizer has them,
    ``betas``, ``momentum``, ``eps`` and ``weight_decay``. A step follows any change to these.

    Parameters
    ----------
    optimizer : Optimizer
        An optimizer of PyTorch tensors. It is kept as the attribute ``optimizer``.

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
    _public: type

    def __new__(cls, optimizer: Optimizer) -> "TorchOptimizer":
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of Oarlock's, not {reprlib.repr(optimizer)}")
        if optimizer._stepper.adapter.framework != "torch":
            raise ValueError("optimizer must have PyTorch tensors as its parameters")
        return object.__new__(_joined(cls))  # type: ignore[arg-type]

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._groups: list[_options.Group] = []
        self._rate: float | None = None  # the optimizer's, when param_groups last agreed with it
        self._closure = "closure" in inspect.signature(optimizer.step).parameters
        defaults = _options.shown(optimizer, optimizer._defaults)
        super().__init__([{"params": []}], defaults)  # type: ignore[call-arg]

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("_groups", "_rate", "_closure", "optimizer", "defaults", "state", "param_groups")
        state = {name: getattr(self, name) for name in kept}
        return self._public.__new__, (self._public, self.optimizer), state

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to the step, which float16 gradients need."""
        return not self.optimizer._has_own_step()

    def _show_new_groups(self) -> None:
        for group in _options.groups_of(self.optimizer, sum(len(g.rows) for g in self._groups)):
            shown = {"params": [record.parameter for record in group.records], **group.keys}
            if all(record.name for record in group.records):
                shown["param_names"] = [record.name for record in group.records]
            if "name" in group.options:
                shown["name"] = group.options["name"]
            self._groups.append(group)
            self.param_groups.append(shown)

    def _agree(self) -> None:
        """Carry changes of ``param_groups`` to the optimizer, or else its new rate to them."""
        optimizer, groups, shown = self.optimizer, self._groups, self.param_groups
        if len(groups) != len(shown):
            raise RuntimeError("param_groups has changed length; add groups with add_param_group")
        pairs = list(zip(groups, shown, strict=True))
        if not all(group.keys.items() <= keys.items() for group, keys in pairs):
            found = _options.changes(optimizer, groups, shown)
            rates = any(g.keys["lr"] != rate for g, (rate, _) in zip(groups, found, strict=True))
            _options.apply(optimizer, groups, found, rates=rates)
            for (group, keys), (rate, _) in zip(pairs, found, strict=True):
                # A copy, since a scheduler fills a tensor in place.
                group.keys = {k: copy.copy(keys.get(k, old)) for k, old in group.keys.items()}
                group.keys["lr"] = rate
            if rates:
                self._rate = optimizer.get_lr()
        if (rate := optimizer.get_lr()) != self._rate:
            self._rate = rate
            for group, keys in pairs:
                keys["lr"] = group.keys["lr"] = rate * group.options["rate_factors"][0]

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
        optimizer, loss = self.optimizer, None
        self._agree()
        if closure is not None:
            closure = sys.modules["torch"].enable_grad()(closure)
        if self._closure:
            return optimizer.step(closure)  # type: ignore[call-arg]
        if closure is not None:
            loss = closure()
        scale = getattr(self, "grad_scale", None)
        if getattr(self, "found_inf", False):
            optimizer._stepper.count_skip()
        elif scale is None:
            optimizer.step()
        else:
            optimizer._update(unscale=1 / float(scale))
        return loss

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
        self.optimizer.clear_grad(not set_to_none)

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
            If a parameter is already in another group, or an option is unknown or out of range.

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
        if self._groups:  # otherwise torch's constructor is calling
            self._agree()
            _options.add(self.optimizer, param_group)
        self._show_new_groups()
        self._agree()
        if "lr" in param_group:
            self.param_groups[-1]["lr"] = param_group["lr"]

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict for a checkpoint, from which training resumes exactly.

        Returns
        -------
        dict
            The optimizer's own, with tensors for arrays and with ``"param_groups"``.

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
        {'w': {'step': 1, 'velocity': tensor([1., 1.])}}
        """
        for hook in vars(self)["_optimizer_state_dict_pre_hooks"].values():
            hook(self)
        self._agree()
        snapshot: dict[str, Any] = _as_tensors(self.optimizer.state_dict())
        snapshot["settings"] = _options.unshown(snapshot["settings"])
        snapshot["param_groups"] = [
            copy.deepcopy({**keys, "params": [record.key for record in group.records]})
            for group, keys in zip(self._groups, self.param_groups, strict=True)
        ]
        return self._hooked("_optimizer_state_dict_post_hooks", snapshot)

    def _hooked(self, hooks: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in vars(self)[hooks].values():
            result = hook(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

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
        saved = self._hooked("_optimizer_load_state_dict_pre_hooks", dict(state_dict))
        with signals.deferred():
            self._agree()
            if "param_groups" in saved:
                self._load_with_groups(saved)
            else:
                self.optimizer.set_state_dict(saved)
            self._agree()
        for hook in vars(self)["_optimizer_load_state_dict_post_hooks"].values():
            hook(self)

    def _load_with_groups(self, saved: dict[str, Any]) -> None:
        optimizer = self.optimizer
        pairs = imports.torch_pairs(saved, optimizer._stepper.records)
        origin = imports.torch_origin(saved, pairs, type(optimizer))
        sources = [[pairs[row][2] for row in group.rows] for group in self._groups]
        if any(source is not each[0] for each in sources for source in each):
            raise ValueError("state_dict has other parameter groups; build the same ones")
        wanted = [{k: v for k, v in each[0].items() if k not in _LISTS} for each in sources]
        if "kind" not in saved and isinstance(optimizer, Lamb):
            for loaded in wanted:  # before states recorded their kind, this was not Lamb's decay
                loaded.pop("weight_decay", None)
        _options.changes(optimizer, self._groups, wanted)
        rest = {key: value for key, value in saved.items() if key != "param_groups"}
        optimizer.set_state_dict(rest | origin | {"state": imports.torch_state(saved, pairs)})
        self._agree()
        scheduled = isinstance(optimizer._rate, LRScheduler)
        for keys, loaded in zip(self.param_groups, wanted, strict=True):
            # Of torch's own options, keep those that we follow, and what schedulers added.
            foreign = loaded.keys() & _options.TORCH_ONLY | ({"lr"} if scheduled else set())
            keys.update(copy.deepcopy({k: v for k, v in loaded.items() if k not in foreign}))
