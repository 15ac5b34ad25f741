"""PyTorch's Muon."""

from types import MappingProxyType
from typing import ClassVar

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import ParamGroup

_CHECKS = optimizer.Muon._setting_checks


def _adjustment(name: str, value: object) -> object:
    return _CHECKS[name](name, "original" if value is None else value)


class Core(optimizer.Muon):
    _setting_checks: ClassVar[dict[str, Check]] = _CHECKS | {"adjust_lr_fn": _adjustment}


class Muon(Front):
    r"""PyTorch's Muon: step along each matrix's momentum, orthogonalized.

    Its rule is that of :class:`oarlock.optimizer.Muon`, but it takes only real matrices.

    Parameters
    ----------
    weight_decay : float, default 0.1
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    eps : float, default 1e-07
        The lower bound :math:`\delta` on the norm, at least 0, which prevents division by zero.
    adjust_lr_fn : str, optional
        The learning rate adjustment: ``"original"``, the default, or ``"match_rms_adamw"``.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.
    ValueError
        If a parameter is not a matrix.
    RuntimeError
        If a parameter is complex.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(2, 2, requires_grad=True)
    >>> opt = oarlock.torch.Muon([w], lr=1.0)
    >>> w.grad = torch.tensor([[100.0, 0.0], [0.0, 1.0]])
    >>> opt.step()
    >>> w.detach().round(decimals=1)
    tensor([[-0.7000,  0.0000],
            [ 0.0000, -0.7000]])
    """

    _core_type = Core
    _renames = MappingProxyType({"eps": ("ns_epsilon",)})
    _state_keys = MappingProxyType({"moment": "momentum_buffer"})
    _counts_steps = False

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise ValueError(
                    "Muon takes only real matrices, not a tensor of shape "
                    f"{list(parameter.shape)}; give the others to AdamW"
                )
            if parameter.is_complex():
                raise RuntimeError(
                    f"Muon takes only real matrices, not one of {parameter.dtype}; give it to AdamW"
                )
