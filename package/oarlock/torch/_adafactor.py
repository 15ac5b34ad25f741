"""PyTorch's Adafactor."""

import functools
import math
from types import MappingProxyType
from typing import ClassVar, NamedTuple, cast

import numpy as np
import torch

from oarlock import _checks
from oarlock._engine.declarations import Reduction, Slot
from oarlock._engine.record import Arguments
from oarlock._engine.rule import Fields, Updated
from oarlock.nn.clip import Clip
from oarlock.optimizer._base import Optimizer, Shaped
from oarlock.optimizer._machinery.checks import Check, non_negative
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import ParamGroup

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
    eps2: float,
    d: float,
    weight_decay: float,
    weight_square: float,
    direction_square: float,
) -> Coefficients:
    size = min(rate, 1 / math.sqrt(step)) * max(eps2, math.sqrt(weight_square))
    excess = max(1.0, math.sqrt(direction_square) / d)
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


class Core(Optimizer):
    slots = (Slot("row_var", per="row"), Slot("col_var", per="column"))
    stages = (
        Reduction("row_var", _row_variance, per="row", by="mean"),
        Reduction("col_var", _column_variance, per="column", by="mean"),
        Reduction("matrix_var", _new_row_variance, per="matrix", by="mean"),
        Reduction(_MEAN_SQUARES, _matrix_squares, by="mean"),
    )
    _setting_checks: ClassVar[dict[str, Check]] = {
        "beta2_decay": functools.partial(_checks.real, at_most=0),
        "eps1": _optional_floor,
        "eps2": non_negative,
        "d": functools.partial(_checks.real, at_least=1),
    }
    coefficients = staticmethod(_coefficients)

    def settings_for(self, parameter: Shaped, settings: Arguments) -> Arguments:
        floor = settings["eps1"]
        if floor is None:
            floor = torch.finfo(cast("torch.Tensor", parameter).dtype).eps
        return settings | {"_floor": floor}

    def rule_for(self, parameter: Shaped, settings: Arguments) -> type[Optimizer]:
        return type(self) if len(parameter.shape) > 1 else Unfactored

    @staticmethod
    def rule(param: float, grad: float, state: Fields, c: Coefficients) -> Updated:
        return param - (c.decay * param + c.rate * _factored_direction(grad, state, c)), ()


class Adafactor(Front):
    r"""PyTorch's Adafactor: keep a matrix's second moment as one row and one column.

    .. math::

        v &\leftarrow (1 - t^\tau) \, v + t^\tau g^2 \\
        u &\leftarrow \frac{g}{\max(\sqrt{v}, \epsilon_1)} \\
        s &\leftarrow \min(\eta, 1 / \sqrt{t}) \max(\epsilon_2, \lVert p \rVert / \sqrt{n}) \\
        p &\leftarrow (1 - \eta \lambda) \, p
            - \frac{s u}{\max(1, \lVert u \rVert / (d \sqrt{n}))}

    That is the rule for a vector of :math:`n` elements. A matrix, in the last two axes of a
    parameter, keeps only the means of :math:`v` over each row and each column, :math:`r` and
    :math:`c`, and uses :math:`r c / \max(\bar r, \epsilon_1)` in its place, where :math:`\bar r` is
    the mean of :math:`r`.

    Parameters
    ----------
    beta2_decay : float, default -0.8
        The power :math:`\tau`, at most 0, by which the share of each new gradient in the second
        moment falls.
    eps : tuple of float, default (None, 0.001)
        The lower bounds :math:`(\epsilon_1, \epsilon_2)` on the divisor and on the RMS of the
        weights, each at least 0. If the first is None, it is the machine epsilon of the parameter's
        dtype.
    d : float, default 1.0
        The clipping threshold :math:`d`, at least 1: the largest RMS of a step's direction.
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.
    RuntimeError
        If a parameter is complex.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.full((200, 300), 5.0, requires_grad=True)
    >>> opt = oarlock.torch.Adafactor([w], lr=0.1)
    >>> w.sum().backward()
    >>> opt.step()
    >>> w[0, 0].item()  # the rate is a share of the size of the weights
    4.5
    >>> opt.state[w]["row_var"].shape, opt.state[w]["col_var"].shape
    (torch.Size([200, 1]), torch.Size([1, 300]))

    References
    ----------
    Shazeer and Stern, `Adafactor: Adaptive Learning Rates with Sublinear Memory Cost
    <https://arxiv.org/abs/1804.04235>`_.
    """

    _core_type = Core
    _renames = MappingProxyType({"eps": ("eps1", "eps2")})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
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
            if parameter.is_complex():
                raise RuntimeError(
                    f"Adafactor takes only real parameters, not one of {parameter.dtype}; give it "
                    "to AdamW"
                )
