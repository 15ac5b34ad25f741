"""The checks of optimizers' arguments. Each returns the clean value, or names the argument."""

import reprlib
from collections.abc import Callable, Hashable, Sized
from typing import TypeVar

from oarlock import _checks
from oarlock._adapters.paddle import ours_for
from oarlock._engine.record import Clipping
from oarlock.nn.clip import Clip, ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from oarlock.regularizer import L2Decay, Regularizer

Check = Callable[[str, object], object]
Function = TypeVar("Function", bound=Callable[..., object])


def non_negative(name: str, value: object) -> float:
    """Check a rate, a decay or an epsilon."""
    return _checks.real(name, value, at_least=0)


def decay_rate(name: str, value: object) -> float:
    """Check the weight that a moving average gives to its past."""
    return _checks.real(name, value, at_least=0, below=1)


def share(name: str, value: object) -> float:
    """Check a momentum."""
    return _checks.real(name, value, at_least=0, at_most=1)


def optional_decay_rate(name: str, value: object) -> float | None:
    """Check the decay of a moving average that need not be kept."""
    return None if value is None else decay_rate(name, value)


def bits(name: str, value: object, choices: tuple[int, ...]) -> int:
    """Check the width in which something is stored."""
    count = _checks.integer(name, value)
    if count not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(str, choices))}, not {count}")
    return count


def paddles_moment_bits(use_lowprecision_moment: object, moment_bits: object) -> int:
    """Return the bits that Paddle's flag asks for, unless ``moment_bits`` says otherwise."""
    meant = 16 if _checks.flag("use_lowprecision_moment", use_lowprecision_moment) else 32
    if moment_bits not in (None, meant):
        raise ValueError(
            f"use_lowprecision_moment={use_lowprecision_moment} means moment_bits={meant}, not "
            f"{moment_bits!r}; give only one of them"
        )
    return meant


def numbers(name: str, value: object, count: int) -> tuple[float, ...]:
    """Check a pair or a longer tuple."""
    if isinstance(value, str) or not isinstance(value, Sized) or len(value) != count:
        raise TypeError(f"{name} must be a tuple of {count} numbers, not {reprlib.repr(value)}")
    return tuple(_checks.real(f"each of {name}", item) for item in value)  # type: ignore[attr-defined]


def step_count(name: str, value: object, least: int) -> int:
    """Check a number of steps, which the kernels must be able to count on from in float64."""
    if type(value) is not int or value < least:
        value = _checks.integer(name, value, at_least=least)
    if value >= 2**52:
        raise ValueError(f"{name} must be below 2**52, not {value}")
    return value


def callback(name: str, value: Function | None) -> Function | None:
    """Check an optional function."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, not {reprlib.repr(value)}")
    return value


def number(name: str, value: object) -> float:
    """Check a setting that may be any number, or a flag."""
    return value if isinstance(value, bool) else _checks.real(name, value)


def hashable(name: str, value: object) -> Hashable:
    """Check a setting of a transform, by which parameters are sorted into batches."""
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} must be hashable, as a tuple is, not {reprlib.repr(value)}"
        ) from None
    return value


def penalty(name: str, value: object) -> Regularizer | None:
    """Check a weight decay that is added to the gradient."""
    value = ours_for(value)
    if value is None or isinstance(value, Regularizer):
        return value
    return L2Decay(non_negative(name, value))


def decoupled(name: str, value: object) -> float:
    """Check a weight decay that the rule applies itself."""
    value = ours_for(value)
    if isinstance(value, Regularizer):
        raise TypeError(
            f"this optimizer's {name} is decoupled from the gradient, so it must be a number, not "
            f"{value!r}; to add a penalty instead, set the parameter's own regularizer"
        )
    return 0.0 if value is None else non_negative(name, value)


def limits_of(value: object) -> Clipping | None:
    """Return the limits of a clip, or None for anything that the kernels cannot apply."""
    if value is None:
        return Clipping()
    value = ours_for(value)
    if type(value).__call__ is not Clip.__call__:
        return None
    if isinstance(value, ClipGradByValue):
        return Clipping(value.min, value.max)
    if isinstance(value, ClipGradByNorm | ClipGradByGlobalNorm):
        return Clipping(norm=value.clip_norm, joint=isinstance(value, ClipGradByGlobalNorm))
    return None


def clip(name: str, value: object) -> Clipping:
    """Check a way of clipping."""
    if (limits := limits_of(value)) is not None:
        return limits
    if isinstance(value, Clip):
        raise TypeError(
            f"{name} is applied by compiled code, which cannot run {type(value).__name__}'s own "
            "__call__; call it yourself, and pass its result to apply_gradients"
        )
    raise TypeError(
        f"{name} must be a ClipGradByValue, ClipGradByNorm or ClipGradByGlobalNorm from "
        f"oarlock.nn, or None, not {_checks.shown(value)}"
    )
