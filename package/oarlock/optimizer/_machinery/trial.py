"""Calling a rule's functions once in Python, since a kernel would take their results on trust."""

import numbers
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TypeGuard

import numpy as np

from oarlock._engine.declarations import SINGLE, Stage
from oarlock._engine.rule import Rule, SlotForm, fields_at, named_tuple, shared_rule
from oarlock._runtime.fingerprint import names_in


class Fault(Exception):
    """What a class must do otherwise, in words that follow its name."""


def _names_read(function: FunctionType) -> set[str]:
    helpers = vars(function)["helpers"]
    return set(names_in(function.__code__)).union(*map(_names_read, helpers))


def _state(fields: tuple[str, ...], *, named: bool) -> tuple[float, ...]:
    """Return a state in which each field is an object of its own."""
    values = tuple(np.float64(1) for _ in fields)
    return named_tuple("State", fields)(*values) if named and fields else values


def _called(
    label: str,
    function: Callable[..., object],
    state: tuple[float, ...],
    coefficients: tuple[float, ...],
) -> object:
    try:
        return function(np.float64(1), np.float64(1), state, coefficients)
    except AttributeError as error:
        if error.obj is state:
            raise Fault(
                f"reads state.{error.name} in {label}, where state has only "
                f"{list(getattr(state, '_fields', ()))}: the slots and earlier results per "
                "element, row, column or matrix. Those per tensor or optimizer go to coefficients"
            ) from None
        if error.obj is coefficients:
            raise Fault(
                f"reads the coefficient {error.name} in {label}, so coefficients must return a "
                "NamedTuple with that field"
            ) from None
        raise


def _is_number(value: object) -> bool:
    # np.where gives an array with no axes.
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _are_numbers(values: object, *counts: int) -> TypeGuard[tuple[float, ...]]:
    return isinstance(values, tuple) and len(values) in counts and all(map(_is_number, values))


def _check_stage(stage: Stage, result: object) -> None:
    if isinstance(stage.name, str):
        holds, wanted = _is_number(result), "one number"
    else:
        holds, wanted = _are_numbers(result, len(stage.name)), "a tuple of one number for each name"
    if not holds:
        raise Fault(f"must return {wanted} from the function of stage {stage.name!r}")


def _check_update(result: object, state: tuple[float, ...], slots: list[str]) -> None:
    """Allow a value for each of the slots per element, and then the rest unchanged."""
    count = len(slots)
    kept = result[1] if type(result) is tuple and len(result) == 2 else None
    if _are_numbers(kept, count, len(state)):
        further = zip(kept[count:], state[count:], strict=False)
        if all(new is old for new, old in further):
            return
    raise Fault(
        f"must return (param, state) from rule, where state is a tuple of {count}: the new value "
        f"of each slot per element, {slots}. A reduction or a coefficient writes any other"
    )


@np.errstate(all="ignore")
def rule_from(
    update: FunctionType,
    coefficients: FunctionType,
    arguments: tuple[str, ...],
    slots: tuple[SlotForm, ...],
    stages: tuple[Stage, ...],
    settings: Mapping[str, object],
) -> Rule:
    """Return the rule of some frozen functions, having tried them with a parameter's settings."""
    given = [np.float64(settings.get(name, 1)) for name in arguments]  # type: ignore[arg-type]
    values = coefficients(np.float64(1), np.float64(1), *given)
    if not isinstance(values, tuple):
        raise Fault("must return a tuple of numbers from coefficients")
    names: tuple[str, ...] = getattr(values, "_fields", ())
    for slot in slots:
        if slot.per in SINGLE and slot.name not in names:
            raise Fault(
                f"must return a NamedTuple from coefficients, whose field {slot.name} gives that "
                "slot its new value"
            )
    fields = fields_at(slots, stages)
    named = bool(stages or _names_read(update).intersection(fields))
    for position, stage in enumerate(stages):
        state = _state(fields_at(slots, stages[:position]), named=named)
        _check_stage(stage, _called(f"stage {stage.name!r}", stage.function, state, values))
    state = _state(fields, named=named)
    written = [slot.name for slot in slots if slot.is_returned]
    _check_update(_called("rule", update, state, values), state, written)
    return shared_rule(update, coefficients, arguments, len(values), names, slots, stages, named)
