"""Muon."""

import functools
import math
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from oarlock import _checks
from oarlock._adapters import framework_of
from oarlock._dtypes import Array, DType, bfloat16, float64
from oarlock._engine.declarations import Slot, Transform
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.ir import DTypeLike
from oarlock.nn.clip import Clip
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._base import Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check, decay_rate, non_negative, numbers
from oarlock.optimizer._newton_schulz import NewtonSchulz
from oarlock.tensor._convert import as_dtype

_GAINS = {
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
}


class Coefficients(NamedTuple):
    """What the rule needs in one step."""

    rate: float
    decay: float
    momentum: float
    #: 1 - momentum
    rest: float
    #: The shares of the old moment and of the gradient in the direction.
    kept: float
    fresh: float


def _one_of(choices: tuple[str | None, ...], name: str, value: object) -> str | None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _gain_name(name: str, value: object) -> str | None:
    return _one_of(tuple(_GAINS), name, value)


def _iteration_type(name: str, value: Any) -> DType | None:
    return None if value is None else as_dtype(value, floating=True)


def _outputs_last(parameter: Shaped, layout: str | None) -> bool:
    """Say whether a parameter's last axis is that of its outputs, and not its first."""
    if layout is not None:
        return layout == "in_out"
    if framework_of(parameter) == "paddle":
        return len(parameter.shape) == 2
    return getattr(parameter, "_outputs_last", False)


def _direction(param: float, grad: float, state: Fields, c: Coefficients) -> float:
    return c.kept * state.moment + c.fresh * grad


def _orthogonalized(directions: Array, _iteration: NewtonSchulz) -> Array:
    return _iteration(directions)


class Muon(Optimizer):
    r"""Muon: step along each matrix's momentum, orthogonalized by Newton-Schulz iteration.

    .. math::

        m &\leftarrow \mu m + (1 - \mu) g \\
        d &\leftarrow \begin{cases} \mu m + (1 - \mu) g & \mathtt{nesterov} \\
            m & \text{otherwise} \end{cases} \\
        X &\leftarrow d / \max(\lVert d \rVert, \delta) \\
        X &\leftarrow a X + b (X X^\top) X + c (X X^\top)^2 X \\
        p &\leftarrow (1 - \eta \lambda) \, p - \eta \gamma X

    The fourth line is run ``ns_steps`` times. A convolution's kernel is flattened to a matrix of
    outputs by inputs. Vectors are updated by :class:`AdamW`, with the same rate and decay, and so
    is a kernel with a single output or input. A step holds the results for all matrices, in
    ``ns_dtype``, until it applies them.

    Parameters
    ----------
    weight_decay : float, default 0.1
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off. A
        parameter's own regularizer replaces it.
    momentum : float, default 0.95
        The momentum factor :math:`\mu`, in [0, 1): the exponential decay rate of the gradient's
        moving average.
    nesterov : bool, default True
        True uses Nesterov momentum, which looks one step ahead; False uses classical momentum.
    ns_coefficients : tuple of float, default (3.4445, -4.775, 2.0315)
        The coefficients :math:`(a, b, c)` of the Newton-Schulz iteration.
    ns_steps : int, default 5
        The number of Newton-Schulz iterations, at least 0. They bring the singular values near 1.
    ns_epsilon : float, default 1e-07
        The lower bound :math:`\delta` on the norm, at least 0, which prevents division by zero.
    ns_dtype : str or dtype, optional
        The floating-point dtype of the Newton-Schulz iteration. By default bfloat16, or float64 for
        float64 parameters.
    adjust_lr_fn : str, default 'original'
        The learning rate adjustment :math:`\gamma` for a matrix of :math:`r` outputs and :math:`k`
        inputs: ``"original"`` is :math:`\sqrt{\max(1, r / k)}`, and ``"match_rms_adamw"`` is
        :math:`0.2 \sqrt{\max(r, k)}`, which suits a learning rate tuned for AdamW.
    weight_layout : str, optional
        ``"out_in"`` if the first axis is that of the outputs, or ``"in_out"`` if the last is, as in
        JAX. By default the weights of Oarlock's ``Linear`` and ``fc`` and all of Paddle's matrices
        are ``"in_out"``, and all else is ``"out_in"``.
    orthogonalize : bool, default True
        True updates matrices by Muon; False updates them by AdamW too. Set it to False in the
        parameter group of embeddings and output layers.
    beta1 : float, default 0.9
        The ``beta1`` of the parameters that AdamW updates, in [0, 1).
    beta2 : float, default 0.999
        The ``beta2`` of the parameters that AdamW updates, in [0, 1).
    epsilon : float, default 1e-08
        The ``epsilon`` of the parameters that AdamW updates, at least 0.

    Raises
    ------
    TypeError
        If ``weight_decay`` is an ``L1Decay`` or ``L2Decay``, and not a number.
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros((2, 2))
    >>> opt = ol.optimizer.Muon(1.0, parameters=[w])
    >>> opt.apply_gradients([(w, np.diag([100.0, 1.0]))])
    >>> w.round(2)  # the weak direction moves as far as the strong one
    array([[-0.7,  0. ],
           [ 0. , -0.7]])
    """

    slots = (Slot("moment"),)
    stages = (Transform("orthogonal", _direction, _orthogonalized, dtype="_result_type"),)
    _setting_checks: ClassVar[dict[str, Check]] = {
        "momentum": decay_rate,
        "nesterov": _checks.flag,
        "ns_coefficients": functools.partial(numbers, count=3),
        "ns_steps": functools.partial(_checks.integer, at_least=0),
        "ns_epsilon": non_negative,
        "ns_dtype": _iteration_type,
        "adjust_lr_fn": _gain_name,
        "weight_layout": functools.partial(_one_of, ("out_in", "in_out", None)),
        "orthogonalize": _checks.flag,
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5,
        ns_epsilon: float = 1e-7,
        ns_dtype: DTypeLike | None = None,
        adjust_lr_fn: str = "original",
        weight_layout: str | None = None,
        orthogonalize: bool = True,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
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

    def settings_for(self, parameter: Shaped, settings: Arguments) -> Arguments:
        shape = tuple(parameter.shape)
        last = _outputs_last(parameter, settings["weight_layout"])
        outputs = inputs = 0
        if len(shape) > 1 and all(shape) and settings["orthogonalize"]:
            outputs = shape[-1 if last else 0]
            inputs = math.prod(shape) // outputs
        if min(outputs, inputs) < (1 if len(shape) == 2 else 2):
            return settings | {"amsgrad": False}
        dtype = settings["ns_dtype"]
        if dtype is None:
            kind = str(getattr(parameter, "dtype", ""))
            is_double = kind.endswith("128" if "complex" in kind else "64")
            dtype = float64 if is_double else bfloat16
        iteration = NewtonSchulz(
            coefficients=settings["ns_coefficients"],
            steps=settings["ns_steps"],
            epsilon=settings["ns_epsilon"],
            dtype=dtype,
            rows=inputs if last else outputs,
        )
        gain = _GAINS[settings["adjust_lr_fn"]](outputs, inputs) / iteration.unit
        return settings | {"_iteration": iteration, "_result_type": dtype, "_gain": gain}

    def rule_for(self, parameter: Shaped, settings: Arguments) -> type[Optimizer]:
        return type(self) if "_iteration" in settings else AdamW

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        momentum: float,
        nesterov: float,
        weight_decay: float,
        _gain: float,
    ) -> Coefficients:
        kept = momentum * momentum if nesterov else momentum
        return Coefficients(
            rate * _gain, rate * weight_decay, momentum, 1 - momentum, kept, 1 - kept
        )

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        moment = c.momentum * state.moment + c.rest * grad
        return param - (c.decay * param + c.rate * state.orthogonal), (moment,)
