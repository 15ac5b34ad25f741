"""Schedule-free AdamW."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._engine.declarations import Slot
from oarlock._engine.record import Arguments, Record
from oarlock._engine.rule import Fields, Updated
from oarlock._kernels.maths import Real
from oarlock._runtime import devices
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, passed_on
from oarlock.optimizer._base.average import NewValues
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative


class Coefficients(NamedTuple):
    """What the rule needs in one step, and the new values of the slots per tensor."""

    #: After the warm-up.
    rate: float
    #: The rate at which the direction moves the parameter, which lies between x and z.
    own_rate: float
    #: The share of the new z in the average.
    share: float
    beta2: float
    #: 1 - beta2
    rest2: float
    unbias: float
    epsilon: float
    decay: float
    lr_max: float
    weight_sum: float


def coefficients_with(
    rate: float,
    step: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    warmup_steps: float,
    r: float,
    weight_lr_power: float,
    lr_max: float,
    weight_sum: float,
) -> Coefficients:
    """Return the coefficients of a step, given the largest rate and the weights before it."""
    rate *= step / max(step, warmup_steps)
    lr_max = max(lr_max, rate)
    weight = step**r * lr_max**weight_lr_power
    weight_sum += weight
    share = weight / weight_sum if weight_sum > 0 else 0.0
    root = math.sqrt(1 - beta2**step)
    return Coefficients(
        rate=rate,
        own_rate=rate * (1 - beta1 * (1 - share)),
        share=share,
        beta2=beta2,
        rest2=1 - beta2,
        unbias=root,
        epsilon=epsilon * root,
        decay=weight_decay,
        lr_max=lr_max,
        weight_sum=weight_sum,
    )


def average(beta1: float, weight: Real, z: Real) -> Real:
    """Return the average that lies beyond a trained weight, seen from z; or many."""
    return (weight - z) / beta1 + z


def averages_of(record: Record) -> NewValues:
    """Return the averages of a parameter that has been stepped."""
    record.fit_state()
    beta1, z = record.arguments["beta1"], record.state.arrays["z"]
    if record.master_type is None:
        return NewValues([z], average, beta1)
    place = devices.place_of(record.array)
    with devices.using(place):
        return NewValues([average(beta1, record.exact_weights(), devices.move(z, place))])


class ScheduleFreeAdamW(Optimizer):
    r"""Schedule-free AdamW: average the weights in place of decaying the learning rate.

    .. math::

        \gamma &\leftarrow \frac{\eta t}{\max(t, T)} \\
        \bar\gamma &\leftarrow \max(\bar\gamma, \gamma) \\
        s &\leftarrow s + t^r \bar\gamma^q \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        z &\leftarrow z - \gamma \left( \frac{g}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}
            + \lambda p \right) \\
        x &\leftarrow x + \frac{t^r \bar\gamma^q}{s} (z - x) \\
        p &\leftarrow \beta_1 x + (1 - \beta_1) z

    It starts from :math:`z_0 = p` and :math:`x_0 = p`. Gradients are taken at :math:`p`, but the
    result of training is the average :math:`x`: **evaluate and export the model inside**
    :meth:`averaged`. That works :math:`x` out from :math:`p` and :math:`z`, so the state is no
    larger than AdamW's. The rule and the defaults are those of the ``schedulefree`` package.

    Parameters
    ----------
    beta1 : float, default 0.9
        The momentum :math:`\beta_1`, in (0, 1]: the share of the average in the point at which
        gradients are taken.
    beta2 : float, default 0.999
        The exponential decay rate :math:`\beta_2` of the second moment, in [0, 1).
    epsilon : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.
    warmup_steps : int, default 0
        The number of steps :math:`T` over which the learning rate rises linearly; 0 turns the
        warm-up off.
    r : float, default 0.0
        The power :math:`r` of the step count in each step's weight in the average. Above 0, later
        steps count for more.
    weight_lr_power : float, default 2.0
        The power :math:`q`, at least 0, of the largest learning rate so far in each step's weight
        in the average. Above 0, the warm-up counts for less.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(1)
    >>> opt = ol.optimizer.ScheduleFreeAdamW(1.0, beta1=0.5, parameters=[w])
    >>> for _ in range(3):  # z goes to 1, 2 and 3
    ...     opt.apply_gradients([(w, [-1.0])])
    >>> with opt.averaged():
    ...     print(w.round(6))
    [2.]
    >>> w.round(6)  # training goes on from halfway between the average and z
    array([2.5])

    References
    ----------
    Defazio et al., `The Road Less Scheduled <https://arxiv.org/abs/2405.15682>`_.
    """

    slots = (
        Slot("z", from_weights=True, low_precision=False),
        Slot("moment2"),
        Slot("lr_max", per="tensor"),
        Slot("weight_sum", per="tensor"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta1": functools.partial(_checks.real, above=0, at_most=1),
        "beta2": decay_rate,
        "epsilon": non_negative,
        "warmup_steps": functools.partial(_checks.integer, at_least=0),
        "r": _checks.real,
        "weight_lr_power": non_negative,
    }
    _unlisted = (*Optimizer._unlisted, "average_of")  # type: ignore[assignment]
    coefficients = staticmethod(coefficients_with)

    def __init__(
        self,
        learning_rate: Rate = 0.0025,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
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

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment2 = c.beta2 * state.moment2 + c.rest2 * grad * grad
        direction = c.unbias * grad / (math.sqrt(moment2) + c.epsilon) + c.decay * param
        change = c.share * (state.z - param) - c.own_rate * direction
        return param + change, (state.z - c.rate * direction, moment2)

    @staticmethod
    def average_of(weights: Array, state: Mapping[str, Array], settings: Arguments) -> Array:
        averages: Array = average(settings["beta1"], weights, state["z"])
        return averages

    def _own_average(self, index: int) -> NewValues:
        if type(self).average_of is not ScheduleFreeAdamW.average_of:
            return super()._own_average(index)
        return averages_of(self._stepper.records[index])
