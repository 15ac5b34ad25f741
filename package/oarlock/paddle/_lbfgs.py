"""Paddle's LBFGS."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn

import paddle

from oarlock import optimizer
from oarlock._adapters.paddle import ours_for
from oarlock.optimizer._machinery.fronts import ParamGroup, members, same_objects
from oarlock.paddle._front import Decay, Front, GradClip, Parameters, Rate, StateDict, eagerly

#: The attributes that are arguments of the core.
_LIMITS = (
    "max_iter",
    "max_eval",
    "tolerance_grad",
    "tolerance_change",
    "history_size",
    "line_search_fn",
)


class LBFGS(Front, paddle.optimizer.LBFGS):  # type: ignore[misc]
    r"""Paddle's LBFGS: a quasi-Newton method, whose step takes a closure.

    Its rule is that of :class:`oarlock.optimizer.LBFGS`. It applies ``weight_decay`` and updates
    every group, which Paddle's does not. Its state dict is its own, and Paddle's cannot be loaded.

    Parameters
    ----------
    grad_clip : None, optional
        Must be None, since the line search needs the true gradient.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is missing or empty.
    RuntimeError
        If Paddle is in static mode.

    Examples
    --------
    >>> import paddle
    >>> import oarlock.paddle
    >>> w = paddle.to_tensor([5.0, -1.0], stop_gradient=False)
    >>> opt = oarlock.paddle.LBFGS(parameters=[w], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     opt.clear_grad()
    ...     loss = (w - 3).square().sum()
    ...     loss.backward()
    ...     return loss
    >>> opt.step(closure).item(), w.numpy().round(4)
    (20.0, array([3., 3.], dtype=float32))
    """

    _core_type = optimizer.LBFGS

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: GradClip = None,
        name: str | None = None,
    ) -> None:
        super().__init__(locals())

    # Paddle's step reads only this, and its other methods only `_learning_rate`.
    @property
    def learning_rate(self) -> Rate:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Rate) -> None:
        self._learning_rate = rate

    @property
    def state(self) -> Mapping[str, int]:
        return MappingProxyType({"func_evals": self._evaluations})

    @state.setter
    def state(self, state: Mapping[str, object]) -> None:
        if state:
            raise ValueError("state can only be emptied; load a history with set_state_dict")
        self._evaluations = 0
        self._core: optimizer.LBFGS | None = None

    def _check_options(self, group: ParamGroup) -> None:
        if group.get("grad_clip", self._grad_clip) is not None:
            raise ValueError("LBFGS takes no grad_clip; use line_search_fn='strong_wolfe' instead")

    def _follow(self) -> None:
        groups = self._follow_groups()
        for group in groups:
            self._check_options(group)
        parameters = list(members(groups))
        limits = {name: getattr(self, name) for name in _LIMITS}
        decay: Any = ours_for(self.regularization)
        settings = limits, repr(decay)
        old = self._core if self._core and same_objects(parameters, self._members) else None
        if old is None or settings != self._settings:
            core = optimizer.LBFGS(**limits, parameters=parameters, weight_decay=decay)
            if old is not None:
                core.set_state_dict(old.state_dict(copy=False) | {"settings": []})
            self._core = core
            self._members: list[paddle.Tensor] = parameters
            self._settings: tuple[object, str] = settings

    def _current_core(self) -> optimizer.LBFGS:
        self._follow()
        assert self._core is not None
        return self._core

    @eagerly
    def step(self, closure: Callable[[], Any]) -> Any:
        if self._get_auxiliary_var("found_inf") is not None:
            raise RuntimeError("LBFGS computes its own gradients, so a scaler cannot step it")
        if not callable(closure):
            raise TypeError("closure must be a function that computes the loss and its gradients")
        core = self._current_core()
        core.set_lr(self.get_lr())

        def evaluate() -> Any:
            self._evaluations += 1
            with paddle.enable_grad():
                return closure()

        return core.step(evaluate)

    def apply_gradients(self, params_grads: object) -> NoReturn:
        raise TypeError("LBFGS evaluates the loss many times in a step; call its step(closure)")

    def state_dict(self) -> StateDict:
        saved = self._current_core().state_dict()
        del saved["learning_rate"]
        return {"state": dict(self.state), "history": saved} | self._saved_rate()

    def _load_state(self, state_dict: StateDict) -> None:
        if state_dict.keys() != {"state", "history"}:
            raise ValueError(
                "state_dict is not from oarlock.paddle.LBFGS; Paddle's own cannot be continued, so "
                "start with an empty history"
            )
        evaluations = int(state_dict["state"]["func_evals"])
        self._current_core().set_state_dict(state_dict["history"])
        self._evaluations = evaluations
