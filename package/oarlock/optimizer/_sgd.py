"""Plain gradient descent."""

from collections.abc import Iterable

from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Decay, Optimizer, Rate, passed_on


class SGD(Optimizer):
    r"""Stochastic gradient descent (SGD): step against the gradient, keeping no state.

    .. math::

        p \leftarrow p - \eta g

    Parameters
    ----------
    learning_rate : float or LRScheduler, default 0.001
        The learning rate :math:`\eta`: a number, at least 0, or a scheduler that gives it.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.ones(1, ol.bfloat16)
    >>> opt = ol.optimizer.SGD(0.001, parameters=[w])
    >>> for _ in range(100):  # each step is too small for bfloat16, yet none is lost
    ...     opt.apply_gradients([(w, [1.0])])
    >>> float(w[0])
    0.8984375
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Iterable[object] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: tuple[float]) -> Updated:
        (rate,) = c
        return param - rate * grad, ()
