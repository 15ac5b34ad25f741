"""From an optimizer's three declarations and one parameter's options to an engine entry."""

import dataclasses
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock import _engine as engine
from oarlock._engine import Entry, Limits, Rule, Slot, State, table
from oarlock._runtime.freezing import frozen
from oarlock.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from oarlock.regularizer import L1Decay, L2Decay, Regularizer

Check = Callable[[str, Any], Any]
_NORMS = ["param_norm", "direction_norm"]
_HUGE = 1e38  # a slot that starts beyond this, as a running minimum does, may stay there
_LINKED = ("initial", "active", "history")
#: The options that the base class reads, which a setting therefore may not be named.
_RESERVED = frozenset(
    {"grad_clip", "lazy_mode", "multi_precision", "use_lowprecision_moment", "offload"}
    | {"learning_rate", "name", "parameters", "params", "rate_factors", "regularizer"}
)


def non_negative(name: str, value: Any) -> float:
    """Check a rate, a decay or an epsilon."""
    return _checks.real(name, value, at_least=0)


def decay_rate(name: str, value: Any) -> float:
    """Check the weight that a moving average gives to its past."""
    return _checks.real(name, value, at_least=0, below=1)


def share(name: str, value: Any) -> float:
    """Check a momentum."""
    return _checks.real(name, value, at_least=0, at_most=1)


def numbers(name: str, value: Any, count: int) -> tuple[float, ...]:
    """Check a pair or a longer tuple."""
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != count:
        raise TypeError(f"{name} must be a tuple of {count} numbers, not {reprlib.repr(value)}")
    return tuple(_checks.real(f"each of {name}", item) for item in value)


def step_count(name: str, value: Any, least: int) -> int:
    """Check a number of steps, which the kernels must be able to count on from."""
    if type(value) is not int or value < least:
        value = _checks.integer(name, value, at_least=least)
    if value >= 2**62:
        raise ValueError(f"{name} must be below 2**62, not {value}")
    return int(value)


def callback(name: str, value: Any) -> Any:
    """Check an optional function."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, not {reprlib.repr(value)}")
    return value


def _number(name: str, value: Any) -> float:
    return value if isinstance(value, bool) else _checks.real(name, value)


def _penalty(name: str, value: Any) -> Regularizer | None:
    if value is None or isinstance(value, Regularizer):
        return value
    return L2Decay(non_negative(name, value))


def _decoupled(name: str, value: Any) -> float:
    if isinstance(value, Regularizer):
        raise TypeError(
            f"this optimizer's {name} is decoupled from the gradient, so it must be a number, not "
            f"{value!r}; to add a penalty instead, set the parameter's own regularizer"
        )
    return 0.0 if value is None else non_negative(name, value)


def _clip(name: str, value: Any) -> Limits:
    if value is None:
        return Limits()
    if isinstance(value, ClipGradByValue):
        return Limits(value.min, value.max)
    if isinstance(value, ClipGradByNorm | ClipGradByGlobalNorm):
        return Limits(norm=value.clip_norm, joint=isinstance(value, ClipGradByGlobalNorm))
    raise TypeError(
        f"{name} must be a ClipGradByValue, ClipGradByNorm or ClipGradByGlobalNorm from "
        f"oarlock.nn, or None, not {reprlib.repr(value)}"
    )


def _unnamed(rule: Any, coefficients: Any, kind: Any) -> tuple[Any, Any]:
    """Let two functions use named tuples, where the engine takes and gives plain ones."""

    def plain_coefficients(*given: Any) -> Any:
        return coefficients(*given)[:]

    def plain_rule(param: Any, grad: Any, state: Any, values: Any) -> Any:
        new, kept = rule(param, grad, state, values)
        return new, kept[:]

    def named_rule(param: Any, grad: Any, state: Any, values: Any) -> Any:
        return plain_rule(param, grad, state, kind(*values))

    return (plain_rule, coefficients) if kind is tuple else (named_rule, plain_coefficients)


class Declarations:
    """The slots, coefficients and rule of a class, checked, with its optional whole-tensor hook."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._require(
            isinstance(owner.slots, tuple | list) and all(isinstance(s, Slot) for s in owner.slots),
            'must have a tuple of Slot as its slots, such as (Slot("mean"),)',
        )
        self.slots: tuple[Slot, ...] = tuple(owner.slots)
        arguments = list(inspect.signature(self._function("coefficients")).parameters.values())[2:]
        self.reduces = [argument.name for argument in arguments[-2:]] == _NORMS
        arguments = arguments[:-2] if self.reduces else arguments
        self.settings = [argument.name for argument in arguments]
        self.defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        self._rule: Rule | None = None
        names = {slot.name for slot in self.slots} - {"step", "master"}
        self._require(
            len(names) == len(self.slots) <= engine.MAX_SLOTS,
            f"may have up to {engine.MAX_SLOTS} slots, with distinct names but step and master",
        )
        self._require(
            all(slot.history is None for slot in self.slots[1:]),
            "may give a history to its first slot only",
        )
        self._require(
            len(self.settings) <= table.MAX_SETTINGS, f"may have {table.MAX_SETTINGS} settings"
        )
        for name in sorted(_RESERVED.intersection(self._option_names())):
            self._require(False, f"may not name a setting {name!r}, which Optimizer uses")
        self._require(
            self.reduces == hasattr(owner, "direction") or hasattr(owner, "_transform"),
            "may define direction only if coefficients ends with the arguments param_norm and "
            "direction_norm, and must then; rename it if it is a helper",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Declarations, (self.owner,)

    def _require(self, holds: bool, demand: str) -> None:
        if not holds:
            raise TypeError(f"{self.owner.__name__} {demand}")

    def _function(self, name: str) -> Any:
        function = getattr(self.owner, name)
        function = getattr(function, "py_func", function)  # it may be compiled with numba.njit
        self._require(
            inspect.isfunction(function) and function.__code__.co_varnames[:1] != ("self",),
            f"must define {name} as a staticmethod, without self or cls",
        )
        self._require(
            not function.__code__.co_kwonlyargcount,
            f"must define {name} without keyword-only arguments",
        )
        return function

    def _option_names(self) -> list[str]:
        linked = [getattr(slot, field) for slot in self.slots for field in _LINKED]
        return self.settings + [name for name in linked if isinstance(name, str)]

    def checks(self) -> dict[str, Check]:
        """Return the check of each option that a parameter group may set."""
        names = [name for name in self._option_names() if name[0] != "_"]  # others are worked out
        return dict.fromkeys(names, _number) | {
            "weight_decay": _decoupled if "weight_decay" in self.settings else _penalty,
            "grad_clip": _clip,
            "lazy_mode": _checks.flag,
            "multi_precision": _checks.flag,
            "use_lowprecision_moment": _checks.flag,
        }

    def _checked_rule(self, settings: tuple[float, ...]) -> Rule:
        """Call the functions once in Python, since a kernel would take a short tuple on trust."""
        owner, one, direction = self.owner, np.float64(1), getattr(self.owner, "direction", None)
        self._require(hasattr(owner, "rule"), "must define rule, or be one of its subclasses")
        functions = update, settle = self._function("rule"), self._function("coefficients")
        state = (one,) * len(self.slots)
        with np.errstate(all="ignore"):
            norms = (one, one) if self.reduces else ()
            coefficients = settle(one, one, *map(np.float64, settings), *norms)
            self._require(
                isinstance(coefficients, tuple) and len(coefficients) <= table.MAX_COEFFICIENTS,
                f"must return a tuple of up to {table.MAX_COEFFICIENTS} numbers from coefficients",
            )
            mapped = (one,) if direction and not self.reduces else ()
            result = update(one, one, state + mapped, coefficients)
        self._require(
            type(result) is tuple
            and len(result) == 2
            and isinstance(result[1], tuple)
            and np.shape(result[1]) == np.shape(state),
            f"must return (param, state) from rule, where state is a tuple of {len(state)}",
        )
        if not (type(coefficients) is type(result[1]) is tuple):
            functions = _unnamed(*functions, type(coefficients))
        update, settle = map(frozen, functions)
        counts = len(settings), len(coefficients)
        finite = tuple(
            isinstance(s.initial, str) or abs(float(s.initial)) < _HUGE for s in self.slots
        )
        return Rule(update, settle, *counts, finite, direction and frozen(direction), self.reduces)

    def entry(self, name: str, array: Any, state: State, options: Mapping[str, Any]) -> Entry:
        """Describe a parameter to the engine, given its checked options."""
        penalty = options.get("regularizer")
        if "weight_decay" not in self.settings:
            penalty = penalty or options["weight_decay"]
        elif penalty:
            options = {**options, "weight_decay": 0.0}
        settings = tuple(float(options[setting]) for setting in self.settings)
        self._rule = self._rule or self._checked_rule(settings)
        strength = penalty._coeff if penalty else 0.0
        return Entry(
            name,
            array,
            state,
            self._rule,
            tuple(_resolved(slot, options) for slot in self.slots),
            settings,
            rate_factor=math.prod(options["rate_factors"]),
            l1=strength if isinstance(penalty, L1Decay) else 0.0,
            l2=0.0 if isinstance(penalty, L1Decay) else strength,
            limits=options["grad_clip"],
            multi_precision=options["multi_precision"],
            low_precision=options["use_lowprecision_moment"],
            lazy=options["lazy_mode"],
            offload=options["offload"],
        )


def _resolved(slot: Slot, options: Mapping[str, Any]) -> Slot:
    links = {field: getattr(slot, field) for field in _LINKED}
    values = {field: options[link] for field, link in links.items() if isinstance(link, str)}
    if "history" in values:
        values["history"] = _checks.integer(slot.history, values["history"], at_least=1)
    return dataclasses.replace(slot, **values) if values else slot
