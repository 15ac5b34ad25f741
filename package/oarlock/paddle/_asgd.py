"""Paddle's ASGD."""

from types import MappingProxyType

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Count, Format, Moment


class ASGD(FusedFront, paddle.optimizer.ASGD):  # type: ignore[misc]
    r"""Paddle's ASGD: step along the mean of the last gradients.

    Its rule is that of :class:`oarlock.optimizer.ASGD`.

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
    >>> opt = oarlock.paddle.ASGD(0.1, batch_num=2, parameters=[w])
    >>> for _ in range(3):
    ...     (w * paddle.to_tensor([1.0, -2.0])).sum().backward()
    ...     opt.step()
    ...     opt.clear_grad()
    >>> w.numpy().round(4), opt.state_dict()[f"{w.name}_d_0"].tolist()
    (array([0.7, 1.6], dtype=float32), [2.0, -4.0])
    """

    _core_type = optimizer.ASGD
    _keys = ("batch_num", "lazy_mode")
    _renames = MappingProxyType({**FusedFront._renames, "batch_num": "_n"})
    _format = Format(
        (
            Moment("d", "sum", "parameter", is_always_kept=True),
            Moment("y", "gradients", "parameter", is_always_kept=True, history="batch_num"),
        ),
        (Count("m"),),
        unsaved=("sum_error",),
    )

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        batch_num: int = 1,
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
