"""Prodigy."""

import functools
import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._engine.declarations import Reduction, Slot
from oarlock._engine.record import Arguments, Record
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative, optional_decay_rate


class Coefficients(NamedTuple):
    """What the rule needs in one step, and the new values of the slots per optimizer."""

    rate: float
    decay: float
    l2: float
    #: Each average keeps ``beta`` of itself, and adds ``gain`` times its new term.
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    beta3: float
    gain3: float
    progress_gain: float
    epsilon: float
    d: float
    d_max: float
    d_hat: float
    d_numerator: float
    d_denom: float
    k: float


def _terms(param: float, grad: float, state: Fields, c: Coefficients) -> tuple[float, float]:
    grad += c.l2 * param
    # Slots of a frozen group, whose gain is 0, do not count.
    size = abs(c.beta3 * state.s + c.gain3 * grad) if c.gain3 else c.gain3
    return c.progress_gain * grad * (state.p0 - param), size


def _growth(name: str, value: object) -> float | None:
    is_free = value is None or value == math.inf
    return None if is_free else _checks.real(name, value, at_least=1)


def _beta3(settings: Arguments) -> float:
    return math.sqrt(settings["beta2"]) if settings["beta3"] is None else float(settings["beta3"])


def check_one_estimate(groups: Iterable[Arguments]) -> None:
    """Refuse groups that disagree on how to estimate the one distance that they share."""
    if len({(_beta3(g), g["d0"], g["d_coef"], g["growth_rate"]) for g in groups}) > 1:
        raise ValueError(
            "Prodigy's groups share one estimate d, so they must have the same d0, d_coef, "
            "growth_rate and beta3, whose default follows beta2; give these to the constructor"
        )


class Prodigy(Optimizer):
    r"""Prodigy: Adam that finds its own step size, by estimating the distance to the solution.

    .. math::

        \gamma &\leftarrow \eta d \begin{cases}
            \frac{\sqrt{1 - \beta_2^t}}{1 - \beta_1^t} & \mathtt{use\_bias\_correction} \\
            1 & \text{otherwise}
        \end{cases} \\
        g &\leftarrow g + [\lnot \mathtt{decouple}] \, \lambda p \\
        r &\leftarrow \beta_3 r + \gamma d \operatorname{sum}(g (a - p)) / \delta \\
        s &\leftarrow \beta_3 s + \frac{d g}{\delta} \begin{cases}
            d & \mathtt{safeguard\_warmup} \\
            \gamma & \text{otherwise}
        \end{cases} \\
        \hat d &\leftarrow \max(\hat d, c r / \operatorname{sum}(|s|)) \\
        \tilde d &\leftarrow \begin{cases}
            \hat d & d = \delta \\
            \min(\hat d, \rho d) & \text{otherwise}
        \end{cases} \\
        m &\leftarrow \begin{cases}
            \beta_1 m + (1 - \beta_1) d g & \beta_1 > 0 \\
            \tilde d g & \text{otherwise}
        \end{cases} \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) d^2 g^2 \\
        p &\leftarrow p - \gamma \left( \frac{m}{\sqrt{v} + \epsilon \tilde d}
            + [\mathtt{decouple}] \, \lambda p \right) \\
        d &\leftarrow \tilde d

    It starts from :math:`a_0 = p`, :math:`d_0 = \delta` and :math:`\hat d_0 = \delta`. The sums
    run over all parameters, which share the estimate :math:`d`; read it as ``"d"`` in
    :meth:`state_of`. Leave the learning rate at 1, or let a scheduler decay it from there. A group
    whose rate is 0 is left out of a step. The rule and the defaults are those of the
    ``prodigyopt`` package.

    Parameters
    ----------
    beta1 : float, default 0.9
        The exponential decay rate :math:`\beta_1` of the first moment, in [0, 1).
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    beta3 : float, optional
        The exponential decay rate :math:`\beta_3` of the sums that estimate the distance, in
        [0, 1). By default :math:`\beta_3 = \sqrt{\beta_2}`.
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0.0
        The weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    decouple : bool, default True
        True shrinks the weights directly, as AdamW does; False adds the decay to the gradient.
    use_bias_correction : bool, default False
        True applies Adam's bias correction to the step size; False does not.
    safeguard_warmup : bool, default False
        True keeps a warm-up's small learning rates from inflating the estimate; False is the plain
        rule.
    d0 : float, default 1e-06
        The first estimate :math:`\delta` of the distance, above 0. It only grows from there.
    d_coef : float, default 1.0
        The factor :math:`c` on the estimate, above 0. Tune this in place of the learning rate.
    growth_rate : float, optional
        The largest factor :math:`\rho`, at least 1, by which the estimate grows in a step after its
        first rise. By default :math:`\rho = \infty`.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, ``parameters`` is empty, or groups differ in ``beta3``,
        ``d0``, ``d_coef`` or ``growth_rate``.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> for target in (0.01, 100.0):  # no rate is chosen for either
    ...     w = np.zeros(1)
    ...     opt = ol.optimizer.Prodigy(parameters=[w])
    ...     for _ in range(300):
    ...         opt.apply_gradients([(w, w - target)])
    ...     print(f"{w[0]:.3g} with d = {opt.state_of(w)['d']:.2g}")
    0.01 with d = 0.0038
    100 with d = 47

    References
    ----------
    Mishchenko and Defazio, `Prodigy: An Expeditiously Adaptive Parameter-Free Learner
    <https://arxiv.org/abs/2306.06101>`_.
    """

    slots = (
        Slot("moment1", active="beta1"),
        Slot("moment2"),
        Slot("s"),
        Slot("p0", from_weights=True, constant=True),
        *(Slot(name, per="optimizer", initial="d0") for name in ("d", "d_max", "d_hat")),
        *(Slot(name, per="optimizer") for name in ("d_numerator", "d_denom", "k")),
    )
    stages = (Reduction(("progress", "size"), _terms, per="optimizer"),)
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": decay_rate,
        "beta2": decay_rate,
        "beta3": optional_decay_rate,
        "epsilon": non_negative,
        "decouple": _checks.flag,
        "use_bias_correction": _checks.flag,
        "safeguard_warmup": _checks.flag,
        "d0": functools.partial(_checks.real, above=0),
        "d_coef": functools.partial(_checks.real, above=0),
        "growth_rate": _growth,
    }

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        beta3: float | None = None,
        epsilon: float = 1e-8,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.0,
        *,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float | None = None,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _admit(self, records: list[Record]) -> None:
        check_one_estimate(each.arguments for each in [*self._stepper.records[:1], *records])

    def settings_for(self, parameter: Shaped, settings: Arguments) -> Arguments:
        growth = settings["growth_rate"] or math.inf
        return settings | {"_beta3": _beta3(settings), "_growth": growth}

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        beta1: float,
        beta2: float,
        _beta3: float,
        epsilon: float,
        weight_decay: float,
        decouple: float,
        use_bias_correction: float,
        safeguard_warmup: float,
        d0: float,
        d_coef: float,
        _growth: float,
        progress: float,
        size: float,
        d: float,
        d_max: float,
        d_hat: float,
        d_numerator: float,
        d_denom: float,
        k: float,
    ) -> Coefficients:
        is_on = rate > 0
        rate *= d
        if use_bias_correction:
            rate *= math.sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1))
        new_d = d
        if size > 0:  # or else every rate is 0, or every gradient has been
            k += 1
            d_numerator = _beta3 * d_numerator + progress
            d_denom = size
            d_hat = d_coef * d_numerator / d_denom
            d_max = max(d_max, d_hat)
            new_d = min(d_max, _growth * (max(d, d_hat) if d == d0 else d))
        gain1 = (1 - beta1) * d if beta1 > 0 else new_d
        gain3 = (d / d0) * (d if safeguard_warmup else rate)
        decay = weight_decay if decouple else 0.0
        if not is_on:
            beta1 = beta2 = _beta3 = 1.0
            gain1 = gain3 = 0.0
        return Coefficients(
            rate=rate * (size > 0),
            decay=decay,
            l2=weight_decay - decay,
            beta1=beta1,
            gain1=gain1,
            beta2=beta2,
            gain2=(1 - beta2) * d * d,
            beta3=_beta3,
            gain3=gain3,
            progress_gain=(d / d0) * rate,
            epsilon=epsilon * new_d,
            d=new_d,
            d_max=d_max,
            d_hat=d_hat,
            d_numerator=d_numerator,
            d_denom=d_denom,
            k=k,
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        grad += c.l2 * param
        moment1 = c.beta1 * state.moment1 + c.gain1 * grad
        moment2 = c.beta2 * state.moment2 + c.gain2 * grad * grad
        direction = moment1 / (math.sqrt(moment2) + c.epsilon) + c.decay * param
        s = c.beta3 * state.s + c.gain3 * grad
        return param - c.rate * direction, (moment1, moment2, s)
