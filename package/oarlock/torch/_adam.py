"""PyTorch's Adam and AdamW."""

from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer import Optimizer, _adam
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS, ParamGroup
from oarlock.torch._state import MOMENTS

_adam_coefficients = _adam.coefficients_with
_adam_rule = _adam.Adam.rule


class Coefficients(NamedTuple):
    """Those of Oarlock's own Adam, and the decay that is added to the gradient."""

    rate: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    epsilon: float
    decay: float
    penalty: float


class Core(Optimizer):
    slots = _adam.Adam.slots
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "eps": non_negative,
        "amsgrad": _checks.flag,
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
        decoupled_weight_decay: float,
    ) -> Coefficients:
        decay = weight_decay * decoupled_weight_decay
        adam = _adam_coefficients(rate, step, beta1, beta2, eps, decay)
        return Coefficients(*(adam[:] + (weight_decay - decay,)))  # noqa: RUF005

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        # The decay joins Adam's change first. Taken from the weight alone, it could round away.
        change, moments = _adam_rule(-c.decay * param, grad + c.penalty * param, state, c)  # type: ignore[arg-type]
        return param + change, moments


class Adam(Front):
    r"""PyTorch's Adam: scale each step by the gradient's first two moments.

    Its rule is that of :class:`oarlock.optimizer.Adam`.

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
    amsgrad : bool, default False
        True uses AMSGrad, which divides by the largest second moment so far and stores one more
        array; False divides by the current one.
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
    >>> opt = oarlock.torch.Adam([w], lr=0.1)
    >>> w.grad = torch.tensor([1000.0, -1.0])
    >>> opt.step()
    >>> w.detach(), opt.state[w]["exp_avg"]
    (tensor([-0.1000,  0.1000]), tensor([100.0000,  -0.1000]))
    """

    _core_type = Core
    _renames = BETAS
    _state_keys = MOMENTS

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())


class AdamW(Adam):
    r"""PyTorch's AdamW: Adam with decoupled weight decay, which shrinks the weights directly.

    Its rule is that of :class:`oarlock.optimizer.AdamW`.

    Parameters
    ----------
    weight_decay : float, default 0.01
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    >>> opt = oarlock.torch.AdamW([w], lr=0.001)
    >>> for _ in range(100):
    ...     w.grad = torch.ones_like(w)
    ...     opt.step()
    >>> w.detach()  # each step alone is too small for bfloat16
    tensor([0.8984, 0.8984], dtype=torch.bfloat16)
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        Front.__init__(self, locals() | {"decoupled_weight_decay": True})

    def _loaded_groups(self, state_dict: dict[str, object]) -> list[ParamGroup]:
        groups = super()._loaded_groups(state_dict)
        return [group | {"decoupled_weight_decay": True} for group in groups]
