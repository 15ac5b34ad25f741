"""Lamb, in PyTorch's style."""

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS
from oarlock.torch._state import MOMENTS


class Lamb(Front):
    r"""Layer-wise adaptive moments (LAMB) in PyTorch's style: Adam with a trust ratio.

    Its rule is that of :class:`oarlock.optimizer.Lamb`.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.999)
        The exponential decay rates :math:`\beta_1` and :math:`\beta_2` of the first and second
        moments, each in [0, 1).
    eps : float, default 1e-06
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0.01
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    always_adapt : bool, default False
        True applies the trust ratio to every parameter; False only to those with weight decay.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.tensor([100.0], requires_grad=True)
    >>> opt = oarlock.torch.Lamb([w], lr=0.1)
    >>> w.sum().backward()
    >>> opt.step()
    >>> w.detach()
    tensor([90.])
    """

    _core_type = optimizer.Lamb
    _renames = BETAS | {"eps": ("epsilon",), "weight_decay": ("lamb_weight_decay",)}
    _state_keys = MOMENTS

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        always_adapt: bool = False,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
