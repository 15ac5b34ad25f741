"""Adafactor."""

import functools
import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from oarlock import _checks
from oarlock._engine.declarations import Reduction, Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Rate, Shaped, passed_on
from oarlock.optimizer._machinery.checks import Check, non_negative

#: The mean squares of a parameter's weights, and of its direction.
_MEAN_SQUARES = ("weight_square", "direction_square")


class Coefficients(NamedTuple):
    """What the rules and their stages need in one step."""

    rate: float
    decay: float
    beta2: float
    #: 1 - beta2
    rest2: float
    #: The least divisor.
    floor: float


def _coefficients(
    rate: float,
    step: float,
    beta2_decay: float,
    _floor: float,
    epsilon2: float,
    clip_threshold: float,
    weight_decay: float,
    weight_square: float,
    direction_square: float,
) -> Coefficients:
    size = min(rate, 1 / math.sqrt(step)) * max(epsilon2, math.sqrt(weight_square))
    excess = max(1.0, math.sqrt(direction_square) / clip_threshold)
    rest2 = step**beta2_decay
    return Coefficients(size / excess, rate * weight_decay, 1 - rest2, rest2, _floor)


def _variance(grad: float, old: float, c: Coefficients) -> float:
    return c.beta2 * old + c.rest2 * grad * grad


def _direction(grad: float, variance: float, c: Coefficients) -> float:
    return grad / np.maximum(math.sqrt(variance), c.floor)  # type: ignore[no-any-return]


def _vector_squares(
    param: float, grad: float, state: Fields, c: Coefficients
) -> tuple[float, float]:
    direction = _direction(grad, _variance(grad, state.variance, c), c)
    return param * param, direction * direction


# Vectors and single numbers have a variance for each element.
class Unfactored(Optimizer):
    slots = (Slot("variance"),)
    stages = (Reduction(_MEAN_SQUARES, _vector_squares, by="mean"),)
    coefficients = staticmethod(_coefficients)

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        variance = _variance(grad, state.variance, c)
        return param - (c.decay * param + c.rate * _direction(grad, variance, c)), (variance,)


def _row_variance(param: float, grad: float, state: Fields, c: Coefficients) -> float:
    return _variance(grad, state.row_var, c)


def _column_variance(param: float, grad: float, state: Fields, c: Coefficients) -> float:
    return _variance(grad, state.col_var, c)


def _new_row_variance(param: float, grad: float, state: Fields, c: Coefficients) -> float:
    return state.row_var


def _factored_direction(grad: float, state: Fields, c: Coefficients) -> float:
    row_share = state.row_var / np.maximum(state.matrix_var, c.floor)
    return _direction(grad, row_share * state.col_var, c)


def _matrix_squares(
    param: float, grad: float, state: Fields, c: Coefficients
) -> tuple[float, float]:
    direction = _factored_direction(grad, state, c)
    return param * param, direction * direction


def _optional_floor(name: str, value: object) -> float | None:
    return None if value is None else non_negative(name, value)


class Adafactor(Optimizer):
    r"""Adafactor: keep the second moment of a matrix as one row and one column, to save memory.

    .. math::

        v &\leftarrow (1 - t^\tau) \, v + t^\tau g^2 \\
        \hat v &\leftarrow \begin{cases}
            \frac{\operatorname{rowmean}(v) \operatorname{colmean}(v)}
                {\max(\operatorname{mean}(v), \epsilon_1)} & \operatorname{ndim}(p) > 1 \\
            v & \text{otherwise}
        \end{cases} \\
        u &\leftarrow \frac{g}{\max(\sqrt{\hat v}, \epsilon_1)} \\
        s &\leftarrow \min(\eta, 1 / \sqrt{t}) \max(\epsilon_2, \operatorname{rms}(p)) \\
        p &\leftarrow (1 - \eta \lambda) \, p - \frac{s u}{\max(1, \operatorname{rms}(u) / d)}

    A matrix, in the last two axes of a parameter, stores only the means of :math:`v` over each row
    and each column. The learning rate is a share of the root mean square (RMS) of the tensor's
    weights. The rule and the defaults are PyTorch's.

    Parameters
    ----------
    beta2_decay : float, default -0.8
        The power :math:`\tau`, at most 0, by which the share of each new gradient in the second
        moment falls.
    epsilon1 : float, optional
        The lower bound :math:`\epsilon_1` on the divisor, at least 0. By default it is the machine
        epsilon of float32, or of float64 for a float64 parameter.
    epsilon2 : float, default 0.001
        The lower bound :math:`\epsilon_2` on the RMS of the weights, at least 0, which lets a
        tensor of zeros move.
    clip_threshold : float, default 1.0
        The clipping threshold :math:`d`, at least 1: the largest RMS of a step's direction.
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.

    Raises
    ------
    TypeError
        If a parameter is complex.
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is empty.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.full((200, 300), 5.0)
    >>> opt = ol.optimizer.Adafactor(0.1, parameters=[w])
    >>> opt.apply_gradients([(w, np.ones((200, 300)))])
    >>> w[0, :2]  # the rate is a share of the size of the weights
    array([4.5, 4.5])
    >>> state = opt.state_of(w)
    >>> state["row_var"].shape, state["col_var"].shape
    ((200, 1), (1, 300))

    References
    ----------
    Shazeer and Stern, `Adafactor: Adaptive Learning Rates with Sublinear Memory Cost
    <https://arxiv.org/abs/1804.04235>`_.
    """

    slots = (Slot("row_var", per="row"), Slot("col_var", per="column"))
    stages = (
        Reduction("row_var", _row_variance, per="row", by="mean"),
        Reduction("col_var", _column_variance, per="column", by="mean"),
        Reduction("matrix_var", _new_row_variance, per="matrix", by="mean"),
        Reduction(_MEAN_SQUARES, _matrix_squares, by="mean"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta2_decay": functools.partial(_checks.real, at_most=0),
        "epsilon1": _optional_floor,
        "epsilon2": non_negative,
        "clip_threshold": functools.partial(_checks.real, at_least=1),
    }
    coefficients = staticmethod(_coefficients)

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        beta2_decay: float = -0.8,
        epsilon1: float | None = None,
        epsilon2: float = 1e-3,
        clip_threshold: float = 1.0,
        parameters: Iterable[object] | None = None,
        weight_decay: float = 0.0,
        *,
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
        dtype = str(parameter.dtype)  # type: ignore[attr-defined]  # each framework has its own
        if "complex" in dtype:
            raise TypeError(f"Adafactor takes only real parameters, not one of {dtype}; use AdamW")
        floor = settings["epsilon1"]
        if floor is None:
            floor = np.finfo(np.float64 if "float64" in dtype else np.float32).eps
        return settings | {"_floor": floor}

    def rule_for(self, parameter: Shaped, settings: Arguments) -> type[Optimizer]:
        return type(self) if len(parameter.shape) > 1 else Unfactored

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        return param - (c.decay * param + c.rate * _factored_direction(grad, state, c)), ()
