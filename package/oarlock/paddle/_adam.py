"""Paddle's Adam."""

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate, Scalar
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import POWERS, Format, Moment

FORMAT = Format(tuple(Moment(slot.name, slot.name) for slot in optimizer.Adam.slots), POWERS)


class Adam(FusedFront, paddle.optimizer.Adam):  # type: ignore[misc]
    r"""Paddle's Adam: scale each step by the gradient's first two moments.

    Its rule is that of :class:`oarlock.optimizer.Adam`.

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
    >>> rate = paddle.optimizer.lr.StepDecay(0.1, step_size=10)
    >>> opt = oarlock.paddle.Adam(rate, parameters=[w])
    >>> (w * paddle.to_tensor([1000.0, -1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.9, 1.1], dtype=float32)
    """

    _core_type = optimizer.Adam
    _keys = ("beta1", "beta2", "epsilon", "lazy_mode", "amsgrad")
    _format = FORMAT

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: Scalar = 0.9,
        beta2: Scalar = 0.999,
        epsilon: Scalar = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
