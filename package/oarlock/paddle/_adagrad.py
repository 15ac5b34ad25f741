"""Paddle's Adagrad."""

from types import MappingProxyType

import paddle

from oarlock import optimizer
from oarlock.paddle._front import Decay, GradClip, Parameters, Rate
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._pdopt import Format, Moment


class Adagrad(FusedFront, paddle.optimizer.Adagrad):  # type: ignore[misc]
    r"""Paddle's Adagrad: divide each step by the root of all past squared gradients.

    Its rule is that of :class:`oarlock.optimizer.Adagrad`.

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
    >>> opt = oarlock.paddle.Adagrad(0.1, parameters=[w], initial_accumulator_value=9.0)
    >>> (w * paddle.to_tensor([4.0, 0.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.92, 1.  ], dtype=float32)
    """

    _core_type = optimizer.Adagrad
    _keys = ("epsilon", "initial_accumulator_value", "lazy_mode")
    _renames = MappingProxyType(
        {**FusedFront._renames, "initial_accumulator_value": "initial_accumulator_value"}
    )
    _format = Format((Moment("moment", "moment", "master"),))

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: GradClip = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
        *,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
