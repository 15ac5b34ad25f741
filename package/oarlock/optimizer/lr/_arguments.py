"""Checks for the kinds of argument that only schedulers take."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from oarlock import _checks

_Function = TypeVar("_Function", bound=Callable[..., float])


def rate(name: str, value: object) -> float:
    """Return ``value`` as a learning rate."""
    return _checks.real(name, value, at_least=0)


def epoch(name: str, value: object) -> float:
    """Return ``value`` as an epoch: an int if it is whole, since it may be used as an index."""
    if type(value) is int and value >= 0:
        return value
    number = _checks.real(name, value, at_least=0)
    return int(number) if number.is_integer() else number


def numbers(name: str, values: object, check: Callable[[str, object], float]) -> list[float]:
    """Return a list of ``values``, each passed through ``check``."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list of numbers, not {reprlib.repr(values)}")
    return [check(f"{name}[{index}]", value) for index, value in enumerate(values)]


def ascending_epochs(name: str, values: object) -> list[float]:
    """Return ``values`` as a list of epochs, refusing one that is out of order."""
    epochs = numbers(name, values, epoch)
    if epochs != sorted(epochs):
        raise ValueError(f"{name} must be in ascending order, not {reprlib.repr(epochs)}")
    return epochs


def choice(name: str, value: object, *options: str) -> str:
    """Return the one of ``options`` that ``value`` spells, in either case."""
    if not isinstance(value, str) or value.lower() not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}")
    return value.lower()


def function(name: str, value: _Function) -> _Function:
    """Return ``value``, which must be callable."""
    if not callable(value):
        raise TypeError(f"{name} must be a function of one number, not {reprlib.repr(value)}")
    return value


#: Paddle's default for the last rate. Being one object, it can be told from a 0.0001 that is given.
DEFAULT_END = 0.0001


def end_rate(name: str, value: object, peak: object) -> float:
    """Check the rate that a schedule falls to, whose default may lie above a small peak."""
    if value is DEFAULT_END and rate("learning_rate", peak) < value:
        raise ValueError(
            f"{name} is {value} by default, so the rate would rise from {peak}; pass {name}"
        )
    return rate(name, value)
