"""Paddle's NAdam."""

import paddle

from oarlock import optimizer
from oarlock._engine.record import Arguments
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Count, Format, Moment

_DECAY_BASE = 0.96


def _momentum_product(step: int, arguments: Arguments) -> float:
    """Return the product of the momenta of all steps so far."""
    product = 1.0
    for count in range(1, step + 1):
        lag = 0.5 * _DECAY_BASE ** (count * arguments["momentum_decay"])
        product *= arguments["beta1"] * (1 - lag)
        if product < 1e-45:
            return 0.0
    return product


class NAdam(FusedFront, paddle.optimizer.NAdam):  # type: ignore[misc]
    r"""Paddle's NAdam: Adam with Nesterov momentum.

    Its rule is that of :class:`oarlock.optimizer.NAdam`.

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
    >>> opt = oarlock.paddle.NAdam(0.1, parameters=[w])
    >>> (w * paddle.to_tensor([100.0, -1.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.8944, 1.1056], dtype=float32)
    """

    _core_type = optimizer.NAdam
    _keys = ("beta1", "beta2", "epsilon", "momentum_decay", "lazy_mode")
    _format = Format(
        (Moment("moment1", "moment1"), Moment("moment2", "moment2")),
        (
            Count("momentum_decay_pow", _DECAY_BASE, is_spread=True),
            Count("beta2_pow", "beta2", is_spread=True),
            Count("mu_product", formula=_momentum_product, is_spread=True),
        ),
        outlasts_powers=True,
    )

    def __init__(
        self,
        learning_rate: Rate = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        momentum_decay: float = 0.004,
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
