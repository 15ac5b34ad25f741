"""PyTorch's SGD."""

from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.declarations import Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.torch._front import Front, Params, Scalar


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    momentum: float
    #: The share of the gradient that joins the velocity.
    fresh: float
    grad_rate: float
    velocity_rate: float


class Core(Optimizer):
    slots = (Slot("momentum_buffer", active="momentum"),)
    _setting_checks: ClassVar[dict[str, Check]] = {
        "momentum": non_negative,
        "nesterov": _checks.flag,
    }

    @staticmethod
    def coefficients(
        rate: float, step: float, momentum: float, dampening: float, nesterov: float
    ) -> Coefficients:
        return Coefficients(
            momentum,
            fresh=1 - dampening if momentum and step > 1 else 1.0,
            grad_rate=rate * nesterov,
            velocity_rate=rate * (momentum if nesterov else 1.0),
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        velocity = c.momentum * state.momentum_buffer + c.fresh * grad
        return param - (c.grad_rate * grad + c.velocity_rate * velocity), (velocity,)

    def _ignores_zeros(self, settings: Arguments) -> bool:
        return not settings["momentum"]

    def _change_group(
        self, indices: list[int], multiplier: float | None, changes: Arguments
    ) -> None:
        records = self._stepper.records
        if changes.get("momentum") and not records[indices[0]].group["momentum"]:
            # The first step of a velocity is not dampened, so the count starts with the velocity.
            self._stepper.synchronize()
            for state in (records[index].state for index in indices):
                if "momentum_buffer" not in state.arrays:
                    state.counter[...] = 0
        super()._change_group(indices, multiplier, changes)


class SGD(Front):
    r"""PyTorch's SGD: step against the gradient, or along a velocity that accumulates it.

    .. math::

        v &\leftarrow \begin{cases} g & t = 1 \lor \mu = 0 \\
            \mu v + (1 - \tau) g & \text{otherwise} \end{cases} \\
        p &\leftarrow \begin{cases} p - \eta \, (g + \mu v) & \mathtt{nesterov} \\
            p - \eta v & \text{otherwise} \end{cases}

    Parameters
    ----------
    momentum : float, default 0
        The momentum factor :math:`\mu`, at least 0; 0 turns momentum off.
    dampening : float, default 0
        The dampening :math:`\tau`: the share of each gradient, after the first, that is left out of
        the velocity.
    weight_decay : float, default 0
        The L2 regularization coefficient, at least 0, whose penalty is added to the gradient; 0
        turns it off.
    nesterov : bool, default False
        True uses Nesterov momentum, which looks one step ahead; False uses classical momentum.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.
    ValueError
        If ``nesterov`` is True without momentum, or with dampening.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.SGD([w], lr=1.0, momentum=0.5, dampening=0.75)
    >>> for _ in range(3):  # the first gradient is not dampened
    ...     w.grad = torch.ones(1)
    ...     opt.step()
    ...     print(opt.state[w]["momentum_buffer"])
    tensor([1.])
    tensor([0.7500])
    tensor([0.6250])
    """

    _core_type = Core
    _counts_steps = False

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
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
        if nesterov and (dampening or not momentum):
            raise ValueError(
                "nesterov=True needs a momentum above 0 and no dampening, not "
                f"momentum={momentum} and dampening={dampening}"
            )
