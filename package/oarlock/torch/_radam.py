"""PyTorch's RAdam."""

from typing import ClassVar, NamedTuple

from oarlock import _checks, optimizer
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import BETAS
from oarlock.torch._state import MOMENTS

_radam_coefficients = optimizer.RAdam.coefficients
_radam_rule = optimizer.RAdam.rule


class Coefficients(NamedTuple):
    """Those of Oarlock's own RAdam, and both kinds of decay."""

    rate: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    floor: float
    adapts: float
    decay: float
    penalty: float


class Core(optimizer.Optimizer):
    slots = optimizer.RAdam.slots
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "eps": non_negative,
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
        radam = _radam_coefficients(rate, step, beta1, beta2, eps)
        return Coefficients(*(radam[:] + (rate * decay, weight_decay - decay)))  # noqa: RUF005

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        # The decay joins RAdam's change first. Taken from the weight alone, it could round away.
        change, moments = _radam_rule(-c.decay * param, grad + c.penalty * param, state, c)  # type: ignore[arg-type]
        return param + change, moments


class RAdam(Front):
    r"""PyTorch's RAdam: Adam that uses the second moment only once its estimate is reliable.

    Its rule is that of :class:`oarlock.optimizer.RAdam`.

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
    >>> opt = oarlock.torch.RAdam([w], lr=0.1)
    >>> w.grad = torch.tensor([1.0, 10.0])
    >>> for step in range(1, 7):  # the sixth step is the first that ignores the gradient's size
    ...     before = w.detach().clone()
    ...     opt.step()
    ...     if step >= 5:
    ...         print(before - w.detach())
    tensor([0.1000, 1.0000])
    tensor([0.0026, 0.0026])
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
