"""Paddle's RMSProp."""

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Format, Moment


class RMSProp(FusedFront, paddle.optimizer.RMSProp):  # type: ignore[misc]
    r"""Paddle's RMSProp: divide each step by the root of a moving average of squared gradients.

    Its rule is that of :class:`oarlock.optimizer.RMSProp`.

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
    >>> opt = oarlock.paddle.RMSProp(0.1, rho=0.75, parameters=[w])
    >>> (w * paddle.to_tensor([100.0, -1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.8, 1.2], dtype=float32)
    """

    _core_type = optimizer.RMSProp
    _keys = ("rho", "epsilon", "momentum", "centered", "lazy_mode")
    _format = Format(
        tuple(
            Moment(name, name, "master", is_always_kept=True)
            for name in ("momentum", "mean_square", "mean_grad")
        )
    )

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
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
