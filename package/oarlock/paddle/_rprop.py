"""Paddle's Rprop."""

from typing import Any

import paddle

from oarlock import optimizer
from oarlock._engine.record import Arguments
from oarlock.optimizer._machinery.fronts import ParamGroup
from oarlock.paddle._front import GradClip, Parameters
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Format, Moment
from oarlock.paddle._settings import GroupOptions


class Rprop(FusedFront, paddle.optimizer.Rprop):  # type: ignore[misc]
    r"""Paddle's Rprop: give each weight a step size that grows while its gradient keeps its sign.

    Its rule is that of :class:`oarlock.optimizer.Rprop`.

    Parameters
    ----------
    learning_rate : float, default 0.001
        The first step size :math:`\eta`, within ``learning_rate_range``. As in Paddle, no group or
        parameter multiplies it. It cannot change once a step has been taken.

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
    >>> w = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
    >>> opt = oarlock.paddle.Rprop(0.1, parameters=[w])
    >>> for _ in range(2):
    ...     (w * paddle.to_tensor([100.0, -0.01])).sum().backward()
    ...     opt.step()
    ...     opt.clear_grad()
    >>> w.numpy().round(4)
    array([0.78, 1.22], dtype=float32)
    """

    _core_type = optimizer.Rprop
    _keys = ("learning_rate_range", "etas", "lazy_mode")
    _format = Format(
        (
            Moment("prevs", "previous_grad", "parameter"),
            Moment("learning_rates", "step_size", "parameter", initial="_first_size"),
        )
    )

    def __init__(
        self,
        learning_rate: float = 0.001,
        learning_rate_range: tuple[float, float] = (1e-5, 50),
        parameters: Parameters = None,
        etas: tuple[float, float] = (0.5, 1.2),
        grad_clip: GradClip = None,
        multi_precision: bool = False,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _options_of(self, group: ParamGroup, defaults: GroupOptions) -> GroupOptions:
        options = super()._options_of(group, defaults)
        for key in ("learning_rate_range", "etas"):
            if isinstance(options[key], tuple) and len(options[key]) == 1:
                (options[key],) = options[key]  # Paddle keeps each pair in a list
        return options

    def _group_arguments(self, options: GroupOptions) -> Arguments:
        return super()._group_arguments(options) | {"_first_size": self._initial_learning_rate}

    def _multiplier(self, own_rate: object) -> float:
        return 1.0

    def _rate_of_pair(self, pair: tuple[Any, Any]) -> float:
        return self.get_lr()

    def _rate_of_step(self) -> float:
        rate = super()._rate_of_step()
        if rate != self._initial_learning_rate:
            if any(record.state.step for record in self._records.all):
                raise RuntimeError(
                    "Rprop's learning rate is only its first step size, so it cannot change from "
                    f"{self._initial_learning_rate} to {rate}; change learning_rate_range instead"
                )
            self._initial_learning_rate: float = rate
        return rate

    def set_state_dict(self, state_dict: Any) -> None:
        super().set_state_dict(state_dict)
        self._initial_learning_rate = self.get_lr()
