"""Paddle's SGD."""

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront


class SGD(FusedFront, paddle.optimizer.SGD):  # type: ignore[misc]
    r"""Paddle's SGD: stochastic gradient descent.

    Its rule is that of :class:`oarlock.optimizer.SGD`.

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
    >>> clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    >>> opt = oarlock.paddle.SGD(0.1, [w], grad_clip=clip)
    >>> (w * paddle.to_tensor([3.0, 4.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.94, 0.92], dtype=float32)
    """

    _core_type = optimizer.SGD
    _keys = ("lazy_mode",)

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters = None,
        weight_decay: Decay = None,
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
