"""Paddle's Adadelta."""

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Format, Moment


class Adadelta(FusedFront, paddle.optimizer.Adadelta):  # type: ignore[misc]
    r"""Paddle's Adadelta: scale each step by the ratio of past updates to past gradients.

    Its rule is that of :class:`oarlock.optimizer.Adadelta`.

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
    >>> opt = oarlock.paddle.Adadelta(1.0, parameters=[w])
    >>> (w * paddle.to_tensor([100.0, -1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.9955, 1.0045], dtype=float32)
    """

    _core_type = optimizer.Adadelta
    _keys = ("epsilon", "rho", "lazy_mode")
    _format = Format(
        (
            Moment("_avg_squared_grad", "avg_squared_grad", "master"),
            Moment("_avg_squared_update", "avg_squared_update", "master"),
        )
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: GradClip = None,
        name: str | None = None,
        *,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
