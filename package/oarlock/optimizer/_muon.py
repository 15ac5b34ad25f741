"""Muon."""

import functools
import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from oarlock import _checks
from oarlock._backend import devices, gemm
from oarlock._backend.engine import Entry, Slot
from oarlock._dtypes import DType, bfloat16, float64
from oarlock.nn.clip import Clip
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._base import Optimizer, Rate, arguments
from oarlock.optimizer._declarations import Check, Declarations, decay_rate, non_negative, numbers
from oarlock.optimizer._groups import Member
from oarlock.tensor._convert import as_dtype

_ADAMW = Declarations(AdamW)
_GAINS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _gain_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in _GAINS:
        raise ValueError(f"{name} must be {' or '.join(map(repr, _GAINS))}, not {value!r}")
    return value


def _iteration_type(name: str, value: Any) -> DType | None:
    return None if value is None else as_dtype(value, floating=True)


def _unit(quintic: float) -> float:
    """Return the factor on X that turns the last coefficient into 1, where there is one."""
    return math.sqrt(math.sqrt(quintic)) if quintic > 0 else 1.0


def _add_to_diagonal(square: Any, value: float) -> Any:
    diagonal = square.reshape(-1)[:: len(square) + 1]
    diagonal[...] = diagonal.astype(float64) + value
    return square


@np.errstate(all="ignore")  # a warning made an error would stop the step halfway
def _orthogonalized(options: dict[str, Any], matrix: Any) -> Any:
    """Return `_unit` times the result of the iteration, overwriting ``matrix``.

    In those units a round is ``X = (A (A + b I) + a I) X`` with ``A = X X^T``, so that between
    the products only diagonals change.
    """
    (a, b, c), epsilon = options["ns_coefficients"], options["ns_epsilon"]
    xp, unit, tall = devices.namespace(matrix), _unit(c), matrix.shape[0] > matrix.shape[1]
    dtype = options["ns_dtype"]
    if dtype is None:
        dtype = float64 if matrix.dtype == float64 else bfloat16
    peak = xp.maximum(xp.maximum(matrix.max(), -matrix.min()), max(epsilon, 1e-30))
    matrix *= 1 / peak  # so that the squares cannot overflow
    norm = xp.sqrt(xp.einsum("ij,ij->i", matrix, matrix).sum())
    matrix *= unit / xp.maximum(xp.maximum(norm, epsilon / peak), 1e-30)
    x = matrix.astype(dtype, copy=False)
    for _ in range(options["ns_steps"]):
        gram = gemm.symmetric_matmul(x.T, x) if tall else gemm.symmetric_matmul(x, x.T)
        inner = gram.copy() if c > 0 else (gram * c).astype(dtype)
        factor = _add_to_diagonal(
            gemm.symmetric_matmul(gram, _add_to_diagonal(inner, b / unit**2)), a
        )
        x = gemm.matmul(x, factor) if tall else gemm.matmul(factor, x)
    return x


class Muon(Optimizer):
    r"""Step along each matrix's momentum with its singular values brought near 1.

    .. math::

        m &\leftarrow \mu m + (1 - \mu) g \\
        d &\leftarrow \begin{cases} \mu m + (1 - \mu) g & \mathtt{nesterov} \\
            m & \text{otherwise} \end{cases} \\
        X &\leftarrow d / \max(\lVert d \rVert, \delta) \\
        X &\leftarrow a X + b (X X^\top) X + c (X X^\top)^2 X \\
        p &\leftarrow (1 - \eta \lambda) \, p - \eta \gamma X

    The fourth line is run ``ns_steps`` times. A parameter that is not a matrix is updated by
    :class:`AdamW`, with the same rate and decay.

    Parameters
    ----------
    weight_decay : float, default 0.1
        The strength :math:`\lambda` of the decoupled decay. A parameter's own regularizer
        replaces it.
    momentum : float, default 0.95
        The exponential decay rate :math:`\mu` of the moment.
    nesterov : bool, default True
        Whether to use Nesterov momentum, which looks one step ahead.
    ns_coefficients : tuple of float, default (3.4445, -4.775, 2.0315)
        The coefficients :math:`(a, b, c)` of the Newton-Schulz iteration.
    ns_steps : int, default 5
        The number of iterations.
    ns_epsilon : float, default 1e-07
        A small number :math:`\delta` that keeps the divisor above zero.
    ns_dtype : str or dtype, optional
        The type in which to iterate. By default bfloat16, or float64 for float64 parameters.
    adjust_lr_fn : str, default 'original'
        The gain :math:`\gamma` for a matrix of :math:`r` rows and :math:`k` columns:
        ``"original"`` is :math:`\sqrt{\max(1, r / k)}`, and ``"match_rms_adamw"`` is
        :math:`0.2 \sqrt{\max(r, k)}`, which suits a rate tuned for AdamW.
    orthogonalize : bool, default True
        False updates matrices by AdamW too. Set it in the group of embeddings and output layers.
    beta1 : float, default 0.9
        AdamW's ``beta1``.
    beta2 : float, default 0.999
        AdamW's ``beta2``.
    epsilon : float, default 1e-08
        AdamW's ``epsilon``.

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
    _setting_checks: ClassVar[dict[str, Check]] = {
        "momentum": decay_rate,
        "nesterov": _checks.flag,
        "ns_coefficients": functools.partial(numbers, count=3),
        "ns_steps": functools.partial(_checks.integer, at_least=0),
        "ns_epsilon": non_negative,
        "ns_dtype": _iteration_type,
        "adjust_lr_fn": _gain_name,
        "orthogonalize": _checks.flag,
        "beta1": decay_rate,
        "beta2": decay_rate,
        "epsilon": non_negative,
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_steps: int = 5,
        ns_epsilon: float = 1e-7,
        ns_dtype: Any = None,
        adjust_lr_fn: str = "original",
        orthogonalize: bool = True,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        use_lowprecision_moment: bool = False,
        offload: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(**arguments(locals()))

    def _entry(self, member: Member, array: Any, options: dict[str, Any]) -> Entry:
        if not (array.ndim == 2 and array.size and options["orthogonalize"]):
            return _ADAMW.entry(member.key, array, member.state, options | {"amsgrad": False})
        if options["lazy_mode"]:
            raise ValueError(
                f"Muon updates all of matrix {member.key} at once, so lazy_mode cannot apply; "
                "set orthogonalize=False in its group"
            )
        gain = _GAINS[options["adjust_lr_fn"]](*array.shape) / _unit(options["ns_coefficients"][2])
        own = {"_gain": gain, "transform": functools.partial(_orthogonalized, options)}
        return super()._entry(member, array, options | own)

    @staticmethod
    def coefficients(
        rate: float,
        step: float,
        momentum: float,
        nesterov: float,
        weight_decay: float,
        _gain: float,
    ) -> Any:
        kept = momentum * momentum if nesterov else momentum
        return rate * _gain, rate * weight_decay, momentum, 1 - momentum, kept, 1 - kept

    @staticmethod
    def direction(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        return coefficients[4] * state[0] + coefficients[5] * grad

    @staticmethod
    def rule(param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        rate, decay, momentum, rest, _, _ = coefficients
        moment, direction = state
        return param - (decay * param + rate * direction), (momentum * moment + rest * grad,)
