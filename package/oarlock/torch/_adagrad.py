"""PyTorch's Adagrad."""

from types import MappingProxyType
from typing import ClassVar

import torch

from oarlock import optimizer
from oarlock._adapters import dtensors
from oarlock._engine.record import Arguments
from oarlock.nn.clip import Clip
from oarlock.optimizer._adagrad import Coefficients
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.torch._front import Front, Params, Scalar


class Core(optimizer.Optimizer):
    slots = optimizer.Adagrad.slots
    _setting_checks: ClassVar[dict[str, Check]] = {
        "lr_decay": non_negative,
        "eps": non_negative,
        "initial_accumulator_value": non_negative,
    }
    rule = staticmethod(optimizer.Adagrad.rule)

    def _ignores_zeros(self, settings: Arguments) -> bool:
        return True

    @staticmethod
    def coefficients(rate: float, step: float, lr_decay: float, eps: float) -> Coefficients:
        return Coefficients(rate / (1 + (step - 1) * lr_decay), eps)


class Adagrad(Front):
    r"""PyTorch's Adagrad: divide each gradient by the root of its summed squares.

    .. math::

        v &\leftarrow v + g^2 \\
        p &\leftarrow p - \frac{\eta}{1 + (t - 1) \gamma} \, \frac{g}{\sqrt{v} + \epsilon}

    Its ``state`` exists before the first step.

    Parameters
    ----------
    lr_decay : float, default 0
        The learning rate decay :math:`\gamma`, at least 0; 0 turns it off.
    weight_decay : float, default 0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.
    initial_accumulator_value : float, default 0
        The initial value :math:`a` of the sum of squared gradients, at least 0: :math:`v_0 = a`.
    eps : float, default 1e-10
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(2, requires_grad=True)
    >>> opt = oarlock.torch.Adagrad([w], lr=1.0)
    >>> for gradient in ([1.0, 0.0], [1.0, 0.0], [1.0, 1.0]):  # a rare gradient takes a full step
    ...     w.grad = torch.tensor(gradient)
    ...     opt.step()
    ...     print(w.detach())
    tensor([-1.,  0.])
    tensor([-1.7071,  0.0000])
    tensor([-2.2845, -1.0000])
    """

    _core_type = Core
    _state_keys = MappingProxyType({"moment": "sum"})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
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
        super().__init__(locals())
        for group in self.param_groups:
            for parameter in group["params"]:
                total = self._first_sum(parameter, float(group["initial_accumulator_value"]))
                self.state[parameter] = {"step": torch.zeros((), device="cpu"), "sum": total}

    def _first_sum(self, parameter: torch.Tensor, value: float) -> torch.Tensor:
        """Return a sum in the type and place that a step needs, so that it is not copied."""
        dtype = parameter.dtype
        if dtype in (torch.float16, torch.bfloat16, torch.float32):
            dtype = torch.bfloat16 if self._own["moment_bits"] == 16 else torch.float32
        on_host = self._own["offload"] and not dtensors.is_distributed(parameter)
        fill = complex(value, value) if parameter.is_complex() else value
        return torch.full_like(parameter, fill, dtype=dtype, device="cpu" if on_host else None)

    def share_memory(self) -> None:
        """Move the sums of squares to shared memory, so that several processes update the same.

        Examples
        --------
        >>> import torch
        >>> import oarlock.torch
        >>> w = torch.zeros(2, requires_grad=True)
        >>> opt = oarlock.torch.Adagrad([w])
        >>> opt.share_memory()
        >>> opt.state[w]["sum"].is_shared()
        True
        """
        self._core._stepper.synchronize()
        for entry in self.state.values():
            if "sum" in entry:
                entry["sum"].share_memory_()
