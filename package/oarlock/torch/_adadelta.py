"""PyTorch's Adadelta."""

from types import MappingProxyType
from typing import ClassVar

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check, share
from oarlock.torch._front import Front, Params, Scalar


class Core(optimizer.Adadelta):
    _setting_checks: ClassVar[dict[str, Check]] = {
        **optimizer.Adadelta._setting_checks,
        "rho": share,
    }


class Adadelta(Front):
    r"""PyTorch's Adadelta: scale each gradient by the RMS of recent steps over that of gradients.

    Its rule is that of :class:`oarlock.optimizer.Adadelta`.

    Parameters
    ----------
    rho : float, default 0.9
        The exponential decay rate :math:`\rho` of the moving averages, in [0, 1].
    eps : float, default 1e-06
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
    >>> w = torch.zeros(2, requires_grad=True)
    >>> opt = oarlock.torch.Adadelta([w], rho=0.75, eps=1e-4)
    >>> w.grad = torch.tensor([1000.0, -10.0])
    >>> opt.step()
    >>> w.detach()  # epsilon, not the gradient, sets the size of the first step
    tensor([-0.0200,  0.0200])
    """

    _core_type = Core
    _renames = MappingProxyType({"eps": ("epsilon",)})
    _state_keys = MappingProxyType(
        {"avg_squared_grad": "square_avg", "avg_squared_update": "acc_delta"}
    )

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
