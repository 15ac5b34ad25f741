"""Paddle's Lamb."""

from collections.abc import Callable
from types import MappingProxyType

import paddle

from oarlock import optimizer
from oarlock.optimizer._machinery.fronts import ParamGroup
from oarlock.paddle._front import GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import POWERS, Format, Moment
from oarlock.paddle._settings import GroupOptions


class Lamb(FusedFront, paddle.optimizer.Lamb):  # type: ignore[misc]
    r"""Paddle's Lamb: Adam with a trust ratio for each parameter.

    Its rule is that of :class:`oarlock.optimizer.Lamb`.

    Parameters
    ----------
    learning_rate : float or paddle.optimizer.lr.LRScheduler
        The learning rate :math:`\eta`: a number of at least 0, or one of Paddle's schedulers.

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
    >>> w = paddle.to_tensor([100.0], stop_gradient=False)
    >>> opt = oarlock.paddle.Lamb(0.1, parameters=[w])
    >>> (w * paddle.to_tensor([1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([90.], dtype=float32)
    """

    _core_type = optimizer.Lamb
    _keys = ("lamb_weight_decay", "beta1", "beta2", "epsilon", "always_adapt")
    _callback_keys = ("exclude_from_weight_decay_fn",)
    _decay_key = "lamb_weight_decay"
    _renames = MappingProxyType({**FusedFront._renames, "always_adapt": "always_adapt"})
    _format = Format((Moment("moment1", "moment1"), Moment("moment2", "moment2")), POWERS)

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        grad_clip: GradClip = None,
        exclude_from_weight_decay_fn: Callable[[paddle.Tensor], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
        name: str | None = None,
        *,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _options_of(self, group: ParamGroup, defaults: GroupOptions) -> GroupOptions:
        options = super()._options_of(group, defaults)
        if group.get("weight_decay") == 0 and "lamb_weight_decay" not in group:
            options["lamb_weight_decay"] = 0.0  # the group asks for no decay, which Paddle misses
        return options

    def _ask(self, parameter: paddle.Tensor, options: GroupOptions) -> tuple[bool, float]:
        excludes = options["exclude_from_weight_decay_fn"]
        return excludes is None or not excludes(parameter), 1.0
