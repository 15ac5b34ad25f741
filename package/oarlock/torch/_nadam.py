"""PyTorch's NAdam."""

import math
from typing import ClassVar, NamedTuple

from oarlock import _checks, optimizer
from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS
from oarlock.torch._state import MOMENTS

_nadam_rule = optimizer.NAdam.rule


class Coefficients(NamedTuple):
    """Those of Oarlock's own NAdam, both kinds of decay, and the product of the momenta."""

    moment_rate: float
    grad_rate: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    epsilon: float
    decay: float
    penalty: float
    mu_product: float


class Core(optimizer.Optimizer):
    # The product is stored, so it remembers the values that a scheduler has given to beta1.
    slots = (*optimizer.NAdam.slots, Slot("mu_product", per="tensor", initial=1.0))
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "eps": non_negative,
        "momentum_decay": non_negative,
        "decoupled_weight_decay": _checks.flag,
    }

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        momentum_decay: float,
        decoupled_weight_decay: float,
        mu_product: float,
    ) -> Coefficients:
        now = beta1 * (1 - 0.5 * 0.96 ** (step * momentum_decay))
        ahead = beta1 * (1 - 0.5 * 0.96 ** ((step + 1) * momentum_decay))
        product = mu_product * now
        root = math.sqrt(1 - beta2**step)
        decay = weight_decay * decoupled_weight_decay
        return Coefficients(
            moment_rate=rate * root * ahead / (1 - product * ahead),
            grad_rate=rate * root * (1 - now) / (1 - product),
            beta1=beta1,
            rest1=1 - beta1,
            beta2=beta2,
            rest2=1 - beta2,
            epsilon=eps * root,
            decay=rate * decay,
            penalty=weight_decay - decay,
            mu_product=product,
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        # The decay joins NAdam's change first. Taken from the weight alone, it could round away.
        change, moments = _nadam_rule(-c.decay * param, grad + c.penalty * param, state, c)  # type: ignore[arg-type]
        return param + change, moments


class NAdam(Front):
    r"""PyTorch's NAdam: Adam with Nesterov momentum, which grows during training.

    Its rule is that of :class:`oarlock.optimizer.NAdam`.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.999)
        The exponential decay rates :math:`\beta_1` and :math:`\beta_2` of the first and second
        moments, each in [0, 1).
    eps : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.
    momentum_decay : float, default 0.004
        The momentum decay :math:`\psi`, at least 0: the speed at which the momentum rises from half
        of ``betas[0]`` to all of it.
    decoupled_weight_decay : bool, default False
        True shrinks the weights directly, as AdamW does; False adds the decay to the gradient.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(2, requires_grad=True)
    >>> opt = oarlock.torch.NAdam([w], lr=0.1)
    >>> w.grad = torch.tensor([1000.0, -0.01])
    >>> opt.step()
    >>> w.detach()  # looking ahead, it goes a little further than Adam
    tensor([-0.1056,  0.1056])
    """

    _core_type = Core
    _renames = BETAS
    _state_keys = MOMENTS

    def __init__(
        self,
        params: Params,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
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
