"""PyTorch's RMSprop."""

import math
from types import MappingProxyType
from typing import ClassVar

from oarlock import _checks, optimizer
from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check, non_negative, share
from oarlock.optimizer._rmsprop import Coefficients
from oarlock.torch._front import Front, Params, Scalar


class Core(optimizer.Optimizer):
    slots = (
        Slot("square_avg", low_precision="_uncentered"),
        Slot("grad_avg", active="centered", low_precision=False),
        Slot("momentum_buffer", active="momentum"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "rho": share,
        "epsilon": non_negative,
        "momentum": non_negative,
        "centered": _checks.flag,
    }
    coefficients = staticmethod(optimizer.RMSProp.coefficients)
    settings_for = optimizer.RMSProp.settings_for  # type: ignore[assignment]

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        mean_square = c.rho * state.square_avg + c.rest * grad * grad
        mean = c.rho * state.grad_avg + c.centering * grad
        # Rounding can leave the variance of a steady gradient below zero.
        divisor = math.sqrt(abs(mean_square - mean * mean)) + c.epsilon
        velocity = c.momentum * state.momentum_buffer + grad / divisor
        return param - c.rate * velocity, (mean_square, mean, velocity)


class RMSprop(Front):
    r"""PyTorch's RMSprop: divide each gradient by its moving RMS.

    .. math::

        v &\leftarrow \alpha v + (1 - \alpha) g^2 \\
        a &\leftarrow \begin{cases} \alpha a + (1 - \alpha) g & \mathtt{centered} \\
            0 & \text{otherwise} \end{cases} \\
        b &\leftarrow \mu b + \frac{g}{\sqrt{v - a^2} + \epsilon} \\
        p &\leftarrow p - \eta b

    In :class:`oarlock.optimizer.RMSProp`, epsilon is inside the root, and the learning rate is
    inside the momentum.

    Parameters
    ----------
    alpha : float, default 0.99
        The exponential decay rate :math:`\alpha` of the moving averages, in [0, 1].
    eps : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.
    momentum : float, default 0
        The momentum factor :math:`\mu`, at least 0; 0 turns momentum off.
    centered : bool, default False
        True uses centered RMSProp, which divides by the gradient's standard deviation and stores
        one more array; False divides by its root mean square. The variance is a difference
        that rounding would swamp, so with True ``moment_bits`` applies to the momentum alone.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(2, requires_grad=True)
    >>> opt = oarlock.torch.RMSprop([w], lr=0.01)
    >>> w.grad = torch.tensor([1000.0, -0.01])
    >>> opt.step()
    >>> w.detach()  # the average starts at zero, so the first step is ten times the rate
    tensor([-0.1000,  0.1000])
    """

    _core_type = Core
    _renames = MappingProxyType({"alpha": ("rho",), "eps": ("epsilon",)})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
