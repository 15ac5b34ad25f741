"""PyTorch's Adamax."""

import numpy as np

from oarlock import optimizer
from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._adamax import Coefficients
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS


class Core(optimizer.Adamax):
    slots = (Slot("exp_avg"), Slot("exp_inf"))

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment = c.beta1 * state.exp_avg + c.rest1 * grad
        inf_norm = np.maximum(c.beta2 * state.exp_inf, abs(grad) + c.epsilon)
        return param - c.rate * moment / inf_norm, (moment, inf_norm)


class Adamax(Front):
    r"""PyTorch's Adamax: Adam with the infinity norm of recent gradients as the divisor.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        u &\leftarrow \max(\beta_2 u, \lvert g \rvert + \epsilon) \\
        p &\leftarrow p - \frac{\eta}{1 - \beta_1^t} \, \frac{m}{u}

    In :class:`oarlock.optimizer.Adamax`, epsilon is added to the other side of the maximum.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.999)
        The exponential decay rates :math:`\beta_1` and :math:`\beta_2` of the first moment and the
        infinity norm, each in [0, 1).
    eps : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.Adamax([w])
    >>> for gradient in (1.0, 100.0, 1.0):  # a spike sets the divisor, and then fades slowly
    ...     w.grad = torch.tensor([gradient])
    ...     opt.step()
    ...     print(opt.state[w]["exp_inf"])
    tensor([1.])
    tensor([100.])
    tensor([99.9000])
    """

    _core_type = Core
    _renames = BETAS | {"eps": ("epsilon",)}

    def __init__(
        self,
        params: Params,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
