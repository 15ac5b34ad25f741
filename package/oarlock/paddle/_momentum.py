"""Paddle's Momentum."""

import paddle

from oarlock import optimizer
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.fronts import ParamGroup
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._groups import as_regularizer
from oarlock.paddle._pdopt import Format, Moment
from oarlock.paddle._settings import GroupOptions


class Momentum(FusedFront, paddle.optimizer.Momentum):  # type: ignore[misc]
    r"""Paddle's Momentum: gradient descent with a velocity.

    Its rule is that of :class:`oarlock.optimizer.Momentum`.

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
    >>> w = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
    >>> opt = oarlock.paddle.Momentum(0.1, 0.5, [w])
    >>> for _ in range(2):
    ...     (w * paddle.to_tensor([1.0, -2.0])).sum().backward()
    ...     opt.step()
    ...     opt.clear_grad()
    >>> w.numpy().round(4), opt.state_dict()[f"{w.name}_velocity_0"].tolist()
    (array([0.75, 1.5 ], dtype=float32), [1.5, -3.0])
    """

    _core_type = optimizer.Momentum
    _keys = (
        "momentum",
        "use_nesterov",
        "rescale_grad",
        "regularization_method",
        "regularization_coeff",
        "lazy_mode",
    )
    _format = Format((Moment("velocity", "velocity", "master"),))

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: GradClip = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _prepared(self, group: ParamGroup) -> ParamGroup:
        """Move a group's own L2 decay to the two keys in which Paddle's kernel looks for it."""
        if "weight_decay" in group:
            decay = as_regularizer(group["weight_decay"])
            method, coefficient = self._update_regularization(decay)
            group["regularization_method"] = method
            group["regularization_coeff"] = coefficient
            group["weight_decay"] = None if method else decay
        return group

    def _decays_of(self, own: object, options: GroupOptions) -> tuple[object, float]:
        if isinstance(own, paddle.regularizer.L2Decay):
            return None, non_negative("a regularizer's coefficient", own._coeff)
        if own is not None or not options["regularization_method"]:
            return super()._decays_of(own, options)
        if options["regularization_method"] != "l2_decay":
            raise ValueError("regularization_method must be 'l2_decay' or ''")
        return self.regularization, non_negative("weight_decay", options["regularization_coeff"])
