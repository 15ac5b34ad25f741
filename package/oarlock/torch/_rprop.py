"""PyTorch's Rprop."""

from types import MappingProxyType
from typing import ClassVar

import numpy as np

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.optimizer._machinery.checks import Check, numbers
from oarlock.torch._front import Front, Params, Scalar

#: The least step size. To the rule, a size of 0 means that there has been no step yet.
_TINY = float(np.finfo(np.float32).tiny)


def _step_sizes(name: str, value: object) -> tuple[float, float]:
    low, high = numbers(name, value, 2)
    if not 0 <= low <= high:
        raise ValueError(f"{name} must be (low, high) with 0 <= low <= high, not {(low, high)}")
    return low or _TINY, high or _TINY


class Core(optimizer.Rprop):
    _setting_checks: ClassVar[dict[str, Check]] = {
        **optimizer.Rprop._setting_checks,
        "learning_rate_range": _step_sizes,
    }


class Rprop(Front):
    r"""PyTorch's Rprop: adapt step sizes by gradient signs, for full batches.

    Its rule is that of :class:`oarlock.optimizer.Rprop`.

    Parameters
    ----------
    step_sizes : tuple of float, default (1e-06, 50)
        The smallest and the largest step size, :math:`(a, b)`, with ``0 <= a <= b``.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.Rprop([w], lr=1.0, etas=(0.25, 2.0))
    >>> for gradient in (5.0, 0.1, -3.0, -3.0):  # it pauses when the sign changes
    ...     w.grad = torch.tensor([gradient])
    ...     opt.step()
    ...     print(w.item(), opt.state[w]["step_size"].item())
    -1.0 1.0
    -3.0 2.0
    -3.0 0.5
    -2.5 0.5
    """

    _core_type = Core
    _renames = MappingProxyType({"step_sizes": ("learning_rate_range",)})
    _state_keys = MappingProxyType({"previous_grad": "prev"})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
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
