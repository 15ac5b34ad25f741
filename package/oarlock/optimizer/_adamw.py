"""AdamW."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from oarlock._adapters import framework_of, own_name
from oarlock._engine.record import Arguments, Record
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._adam import Adam, Coefficients, coefficients_with
from oarlock.optimizer._base import Rate, passed_on
from oarlock.optimizer._machinery.checks import callback, non_negative
from oarlock.optimizer._machinery.groups import name_for

_adam_rule = Adam.rule


class AdamW(Adam):
    r"""Adam with decoupled weight decay (AdamW), which shrinks the weights directly.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) g^2 \\
        u &\leftarrow \begin{cases} \max(u, v) & \mathtt{amsgrad} \\
            v & \text{otherwise} \end{cases} \\
        p &\leftarrow (1 - \eta \lambda) \, p
            - \eta \, \frac{m / (1 - \beta_1^t)}{\sqrt{u / (1 - \beta_2^t)} + \epsilon}

    Parameters
    ----------
    weight_decay : float, default 0.01
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off. A
        parameter's own regularizer replaces it.
    lr_ratio : callable, optional
        Layer-wise learning rates: a function that is called once with each parameter, and returns a
        multiplier of its learning rate, at least 0. By default every multiplier is 1.
    apply_decay_param_fun : callable, optional
        A filter for weight decay, as for leaving out biases: a function that is called once with
        each parameter's name, and returns True if it decays. By default all do. If it gives one
        answer for all of Paddle's parameters, it is tried on their ``name`` attributes too.

    Raises
    ------
    TypeError
        If ``weight_decay`` is an ``L1Decay`` or ``L2Decay``, and not a number.
    ValueError
        If a hyperparameter is out of range, ``parameters`` is empty, or ``apply_decay_param_fun``
        is given and a parameter has no name.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> weight, bias = np.ones(2), np.ones(2)
    >>> opt = ol.optimizer.AdamW(
    ...     0.1,
    ...     parameters={"weight": weight, "bias": bias},
    ...     weight_decay=0.5,
    ...     apply_decay_param_fun=lambda name: name != "bias",
    ... )
    >>> gradient = np.array([0.0, 1.0])
    >>> opt.apply_gradients([(weight, gradient), (bias, gradient)])
    >>> weight.round(4), bias.round(4)  # the weight decays even where its gradient is zero
    (array([0.95, 0.85]), array([1. , 0.9]))

    References
    ----------
    Loshchilov and Hutter,
    `Decoupled Weight Decay Regularization <https://arxiv.org/abs/1711.05101>`_.
    """

    _state_kind = "Adam"

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.01,
        *,
        lr_ratio: Callable[[Any], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Clip | None = None,
        amsgrad: bool = False,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        given = passed_on(locals())
        self._ratio = callback("lr_ratio", given.pop("lr_ratio"))
        self._decays = callback("apply_decay_param_fun", given.pop("apply_decay_param_fun"))
        self._decaying: dict[str, bool] = {}
        super().__init__(**given)

    def _admit(self, records: list[Record]) -> None:
        if self._decays is None:
            return
        names = [name_for("apply_decay_param_fun", record) for record in records]
        answers = [bool(self._decays(name)) for name in names]
        theirs = [each.parameter for each in records if framework_of(each.parameter) == "paddle"]
        own = [str(own_name(parameter)[0]) for parameter in theirs]
        if len(set(answers)) == 1 and own and own != names:
            # Paddle passes the attribute, whatever name the parameter was listed under.
            with contextlib.suppress(LookupError):
                others = [bool(self._decays(name)) for name in own]
                answers = others if len(set(others)) == 2 else answers
        wanted = any(record.arguments["weight_decay"] for record in records)
        if wanted and not any(answers) and not self._decaying:
            warnings.warn(
                "apply_decay_param_fun matched no parameter, so none decays; it was given names "
                f"such as {names[0]!r}",
                stacklevel=7,
            )
        self._decaying.update(zip((record.key for record in records), answers, strict=True))

    def _arguments_for(self, record: Record) -> Arguments:
        if not (self._decays or self._ratio):
            return record.arguments
        options = dict(record.arguments)
        if not self._decaying.get(record.key, True):
            options["weight_decay"] = 0.0
        if self._ratio:
            ratio = non_negative("the result of lr_ratio", self._ratio(record.parameter))
            options["rate_factors"] += (ratio,)
        return options

    @staticmethod
    def coefficients(  # type: ignore[override]
        rate: float, step: float, beta1: float, beta2: float, epsilon: float, weight_decay: float
    ) -> Coefficients:
        return coefficients_with(rate, step, beta1, beta2, epsilon, weight_decay)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        # The decay joins Adam's change first. Taken from the weight alone, it could round away.
        change, moments = _adam_rule(-c.decay * param, grad, state, c)
        return param + change, moments
