"""What an optimizer tells the engine: its rule, its slots, and the settings of each parameter."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock._dtypes import COMPUTE, DType, bfloat16, float32

if TYPE_CHECKING:
    from oarlock._engine.state import State

MAX_SLOTS = 4


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of an optimizer's state, with a value for each element of a parameter.

    ``initial``, ``active`` and ``history`` may each be the name of one of the optimizer's
    settings, whose value is then used.

    Parameters
    ----------
    name : str
        Its key in the state dict.
    initial : float or str, default 0.0
        Its value before the first step.
    active : bool or str, default True
        False stores nothing, and the rule always reads zero.
    fallback : str, optional
        The slot to copy when a checkpoint lacks this one.
    low_precision : bool, default True
        Whether ``use_lowprecision_moment`` may store it as bfloat16.
    history : int or str, optional
        Keep this many arrays and use them in turn, one per step. Only the first slot can.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> class Tally(ol.optimizer.Optimizer):
    ...     slots = (ol.optimizer.Slot("total", initial=10.0),)
    ...     @staticmethod
    ...     def rule(param, grad, state, coefficients):
    ...         return param, (state[0] + grad,)
    >>> w = np.zeros(2)
    >>> opt = Tally(0.1, {"w": w})
    >>> opt.apply_gradients([(w, [1.0, 2.0])])
    >>> opt.state_dict()["state"]["w"]["total"]
    array([11., 12.])
    """

    name: str
    _: dataclasses.KW_ONLY
    initial: Any = 0.0
    active: Any = True
    fallback: str | None = None
    low_precision: bool = True
    history: Any = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """The scalar functions that define an optimizer."""

    #: (param, grad, state, coefficients) -> (param, state)
    update: Callable[..., Any]
    #: (rate, step, *settings) -> coefficients, in float64
    coefficients: Callable[..., Any]
    setting_count: int
    coefficient_count: int
    #: Whether each slot must stay finite, as all must but those that start otherwise.
    finite_slots: tuple[bool, ...]
    #: The whole-tensor hook, (param, grad, state, coefficients) -> value, run before `update`.
    #: If `reduces`, the norms of the parameter and of these values follow the settings.
    #: Otherwise `Entry.transform` maps a stack of such arrays, and the result follows the state.
    direction: Callable[..., Any] | None = None
    reduces: bool = False


class Limits(NamedTuple):
    """How a gradient is clipped. If ``joint``, its norm is that of all such gradients together."""

    low: float = -math.inf
    high: float = math.inf
    norm: float = math.inf
    joint: bool = False


@dataclasses.dataclass
class Entry:
    """One parameter, and all that decides how it is updated."""

    name: str
    array: Any
    state: "State"
    rule: Rule
    slots: tuple[Slot, ...]
    settings: tuple[float, ...]
    #: Equal ones may be called once for several parameters. It must return a new array.
    transform: Callable[[Any], Any] | None = None
    rate_factor: float = 1.0
    #: A factor on the gradient, after clipping and before the penalties.
    gain: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    limits: Limits = dataclasses.field(default_factory=Limits)
    multi_precision: bool = True
    low_precision: bool = False
    lazy: bool = False
    offload: bool = False
    #: Whether another optimizer updates the same 16-bit weights.
    shared: bool = False

    @property
    def has_master(self) -> bool:
        """Whether a float32 copy of the weights is kept."""
        return self.multi_precision and self.array.itemsize == 2

    def slot_type(self, slot: Slot) -> DType:
        """Return the type in which a slot is stored."""
        real = COMPUTE[self.array.dtype]
        return bfloat16 if self.low_precision and slot.low_precision and real == float32 else real

    def slot_shape(self, slot: Slot) -> tuple[int, ...]:
        """Return the shape of a slot's array."""
        shape: tuple[int, ...] = self.array.shape
        return shape if slot.history is None else (slot.history, *shape)


@dataclasses.dataclass(frozen=True)
class Variant:
    """All that the code of a kernel depends on. Everything else is read from the table."""

    rule: Rule
    grad: DType
    param: DType
    master: bool
    #: The type of each slot, or None where it is not stored.
    slots: tuple[DType | None, ...]
    #: Whether any parameter of the plan is clipped by value or has an L1 or L2 penalty.
    penalized: bool
    #: Whether the master weights must survive another optimizer's writes.
    shared: bool = False

    @property
    def real(self) -> DType:
        """The type of the arithmetic."""
        return COMPUTE[self.param]
