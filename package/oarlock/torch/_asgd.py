"""PyTorch's ASGD."""

from typing import ClassVar, NamedTuple

from oarlock._engine.declarations import Slot
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.torch._front import Front, Params, Scalar


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    decay: float
    #: The share of the new weight in the average.
    share: float
    #: 1 - share
    rest: float
    #: The rate and the share of the next step.
    eta: float
    mu: float


class Core(Optimizer):
    slots = (
        Slot("ax", low_precision=False),
        Slot("eta", per="tensor"),
        Slot("mu", per="tensor", initial=1.0),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {"lambd": non_negative}

    @staticmethod
    def coefficients(
        rate: float, step: float, lambd: float, alpha: float, t0: float, eta: float, mu: float
    ) -> Coefficients:
        current = eta if step > 1 else rate
        return Coefficients(
            rate=current,
            decay=current * lambd,
            share=mu,
            rest=1 - mu,
            eta=rate / (1 + lambd * rate * step) ** alpha,
            mu=1 / max(1.0, step - t0),
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        weight = param - (c.decay * param + c.rate * grad)
        average = state.ax + c.share * (weight - state.ax) if c.rest else weight
        return weight, (average,)


class ASGD(Front):
    r"""PyTorch's averaged SGD (ASGD): descend at a falling rate, and average the weights.

    .. math::

        p &\leftarrow (1 - \lambda s) \, p - s g \\
        a &\leftarrow a + \mu \, (p - a) \\
        s &\leftarrow \frac{\eta}{(1 + \lambda \eta t)^\alpha} \\
        \mu &\leftarrow \frac{1}{\max(1, t - T)}

    It starts from :math:`s_0 = \eta` and :math:`\mu_0 = 1`, and keeps the average in
    ``state[p]["ax"]``. :class:`oarlock.optimizer.ASGD` is another algorithm, which averages
    gradients.

    Parameters
    ----------
    lambd : float, default 0.0001
        The decay :math:`\lambda`, at least 0, which shrinks both the weights and the rate.
    alpha : float, default 0.75
        The power :math:`\alpha` by which the rate falls.
    t0 : float, default 1000000.0
        The step :math:`T` after which averaging starts. Until then the average is the latest
        weight.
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
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.ASGD([w], lr=1.0, lambd=0, t0=0)
    >>> for gradient in (-1.0, 2.0, -2.0, 2.0, -2.0):  # the weight swings, and its average settles
    ...     w.grad = torch.tensor([gradient])
    ...     opt.step()
    >>> w.item(), round(opt.state[w]["ax"].item(), 4)
    (1.0, 0.0)
    """

    _core_type = Core

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())
