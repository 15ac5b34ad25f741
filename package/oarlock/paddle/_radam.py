"""Paddle's RAdam."""

import numpy as np
import paddle

from oarlock import optimizer
from oarlock._engine.record import Arguments
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Count, Format, Moment


def _shortfall(step: int, arguments: Arguments) -> float:
    """Return half of what the moving average's length lacks of its limit."""
    power = float(np.float32(arguments["beta2"])) ** step  # Paddle's kernel has it in float32
    return step * power / (1 - power) if step else 1.0


class RAdam(FusedFront, paddle.optimizer.RAdam):  # type: ignore[misc]
    r"""Paddle's RAdam: Adam whose adaptive rate is rectified in the first steps.

    Its rule is that of :class:`oarlock.optimizer.RAdam`.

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
    >>> opt = oarlock.paddle.RAdam(0.1, parameters=[w])
    >>> (w * paddle.to_tensor([2.0, -1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.8, 1.1], dtype=float32)
    """

    _core_type = optimizer.RAdam
    _keys = ("beta1", "beta2", "epsilon", "lazy_mode")
    _format = Format(
        (Moment("moment1", "moment1"), Moment("moment2", "moment2")),
        (
            Count("beta1_pow", "beta1", is_spread=True),
            Count("beta2_pow", "beta2", is_spread=True),
            Count("rho", formula=_shortfall, is_spread=True),
        ),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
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
