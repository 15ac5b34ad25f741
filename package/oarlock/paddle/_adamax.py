"""Paddle's Adamax."""

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Count, Format, Moment


class Adamax(FusedFront, paddle.optimizer.Adamax):  # type: ignore[misc]
    r"""Paddle's Adamax: Adam with the infinity norm in place of the second moment.

    Its rule is that of :class:`oarlock.optimizer.Adamax`.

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
    >>> opt = oarlock.paddle.Adamax(0.1, parameters=[w])
    >>> (w * paddle.to_tensor([8.0, -2.0])).sum().backward()
    >>> opt.step()
    >>> opt.state_dict()[f"{w.name}_inf_norm_0"].tolist()
    [8.0, 2.0]
    """

    _core_type = optimizer.Adamax
    _keys = ("beta1", "beta2", "epsilon", "lazy_mode")
    _format = Format(
        (Moment("moment", "moment"), Moment("inf_norm", "inf_norm")),
        (Count("beta1_pow_acc", "beta1", lead=1, width="master"),),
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
