"""Lion, in PyTorch's style."""

from types import MappingProxyType

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS


class Lion(Front):
    r"""Evolved sign momentum (Lion) in PyTorch's style: step by the sign of a moving average.

    Its rule is that of :class:`oarlock.optimizer.Lion`.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.99)
        The share :math:`\beta_1` of the momentum in the direction of a step, and the exponential
        decay rate :math:`\beta_2` of the momentum, each in [0, 1).
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(3, requires_grad=True)
    >>> opt = oarlock.torch.Lion([w], lr=0.1)
    >>> w.grad = torch.tensor([1000.0, -1e-12, 0.0])
    >>> opt.step()
    >>> w.detach()
    tensor([-0.1000,  0.1000,  0.0000])
    """

    _core_type = optimizer.Lion
    _renames = BETAS
    _state_keys = MappingProxyType({"moment": "exp_avg"})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
