"""Argument checks: each returns the clean value, or raises an error that names the argument."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from oarlock._dtypes import is_real


def _scalar(value: object) -> object:
    """Unwrap a NumPy scalar or a one-element array or Tensor; leave anything else as it is."""
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size == 1 and (is_real(array.dtype) or array.dtype == np.bool_):
            return array.item()
    return value


def shown(value: object) -> str:
    """Describe a refused value. For a scheduler, clip or regularizer of Paddle's, name the cure."""
    homes = {"paddle.optimizer.lr", "paddle.nn.clip", "paddle.regularizer"}
    if homes.isdisjoint(cls.__module__ for cls in type(value).__mro__):
        return reprlib.repr(value)
    return f"Paddle's {type(value).__name__}, which is for the optimizers of oarlock.paddle"


def real(
    name: str,
    value: object,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """Return ``value`` as a finite float within the given bounds."""
    if type(value) is not float:
        number = _scalar(value)
        if isinstance(number, bool) or not isinstance(number, numbers.Real | Decimal):
            raise TypeError(f"{name} must be a number, not {shown(value)}")
        value = float(number)
    if not (above < value < below and at_least <= value <= at_most):
        bounds = {"at least": at_least, "above": above, "below": below, "at most": at_most}
        wanted = [f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound)]
        raise ValueError(f"{name} must be {' and '.join(['finite', *wanted])}, not {value}")
    return float(value)


def integer(name: str, value: object, *, at_least: int | None = None) -> int:
    """Return ``value`` as an int; a float counts if it is whole, as ``1e6`` is."""
    if type(value) is int and (at_least is None or value >= at_least):
        return value
    number = _scalar(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if at_least is not None and number < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {number}")
    return int(number)


def flag(name: str, value: object) -> bool:
    """Return ``value`` as a bool, refusing the likes of ``"False"``, which would count as true."""
    number = _scalar(value)
    if not isinstance(number, int) or number not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(number)


def state(state_dict: object, keys: tuple[str, ...], source: str) -> None:
    """Check that ``state_dict`` is a dict with exactly these keys, as ``source`` returns."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, not {reprlib.repr(state_dict)}")
    if set(state_dict) != set(keys):
        raise ValueError(
            f"state_dict must have the keys {', '.join(map(repr, keys[:-1]))} and {keys[-1]!r}, "
            f"not {list(state_dict)}; pass what {source} returned"
        )
