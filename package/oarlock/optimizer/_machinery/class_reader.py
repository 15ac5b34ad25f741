"""Reading and checking what an optimizer's class declares, and describing a parameter by it."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from oarlock import _checks
from oarlock._dtypes import int8, int16
from oarlock._engine.declarations import (
    BROADCAST,
    SINGLE,
    Reduction,
    Slot,
    Stage,
    Transform,
    is_single,
    names_of,
)
from oarlock._engine.record import ActiveSlot, Arguments, Clipping, Options, Update
from oarlock._engine.rule import HUGE, Rule, SlotForm
from oarlock._engine.storage import EMA, MASTER, MASTER_LOW, names_for
from oarlock._kernels.passes.description import COMBINATIONS
from oarlock._runtime.freezing import frozen
from oarlock.optimizer._machinery import checks, trial
from oarlock.optimizer._machinery.checks import Check
from oarlock.regularizer import L1Decay
from oarlock.tensor._tensor import Settings

#: What is stored of a master weight of so many bits.
_LOW_BITS = {32: int16, 24: int8}
_LINKED = ("initial", "active", "low_precision", "history")
_KINDS = ("element", *BROADCAST, *SINGLE)
#: The arguments that the engine or the base class reads, which a setting may not be named.
RESERVED = frozenset(
    {"grad_clip", "lazy_mode", "multi_precision", "use_lowprecision_moment", "offload"}
    | {"master_bits", "moment_bits", "ema_decay"}
    | {"learning_rate", "name", "parameters", "params", "rate_factors", "regularizer"}
)


def _is_tuple_of(value: object, kind: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, kind) for each in value)


def _choices(words: tuple[str, ...]) -> str:
    return " or ".join(map(repr, words))


class Declarations:
    """The slots, stages, coefficients and rule of a class."""

    def __init__(self, owner: Any) -> None:
        self.owner: type = owner
        self._require(
            _is_tuple_of(owner.slots, Slot),
            'must have a tuple of Slot as its slots, such as (Slot("mean"),)',
        )
        self._require(
            _is_tuple_of(owner.stages, Stage),
            "must have a tuple of Reduction and Transform as its stages",
        )
        self.slots: tuple[Slot, ...] = tuple(owner.slots)
        self.stages: tuple[Stage, ...] = tuple(owner.stages)
        self._check_slots()
        self._check_stages()

        coefficients = self._function("coefficients", owner.coefficients)
        arguments = list(inspect.signature(coefficients).parameters.values())[2:]
        self._arguments = tuple(argument.name for argument in arguments)
        supplied = [name for stage in self.stages if is_single(stage) for name in names_of(stage)]
        for name in supplied:
            self._require(
                name in self._arguments, f"must take {name} as an argument of coefficients"
            )
        supplied += [slot.name for slot in self.slots if slot.per in SINGLE]
        arguments = [argument for argument in arguments if argument.name not in supplied]
        #: The settings of the coefficients, which are numbers.
        self.numbers = [argument.name for argument in arguments]
        #: Those of the transforms, which may be anything.
        self._objects: list[str] = []
        for stage in self.stages:
            if isinstance(stage, Transform):
                further = list(inspect.signature(stage.apply).parameters.values())[1:]
                arguments += further
                self._objects += [argument.name for argument in further]
                self._objects += [stage.dtype] if stage.dtype else []
        self._defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        self._rule: Rule | None = None
        for name in sorted(RESERVED.intersection(self._setting_names())):
            self._require(False, f"may not name a setting {name!r}, which Optimizer uses")

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return Declarations, (self.owner,)

    def _require(self, holds: bool, demand: str) -> None:
        if not holds:
            raise TypeError(f"{self.owner.__name__} {demand}")

    def _check_slots(self) -> None:
        names = [name for slot in self.slots for name in names_for(slot.name)]
        names += ["step", MASTER, MASTER_LOW]
        self._require(
            len(set(names)) == len(names),
            "must give its slots distinct names but step, master and master_low, of which none "
            "is another's with _codes or _scales",
        )
        constant = [slot.constant for slot in self.slots if slot.per == "element"]
        self._require(
            constant == sorted(constant) and sum(constant) == sum(s.constant for s in self.slots),
            "may make only its last slots per element constant",
        )
        reductions = {(s.name, s.per) for s in self.stages if isinstance(s, Reduction)}
        for position, slot in enumerate(self.slots):
            self._require(slot.per in _KINDS, f"must give each slot per={_choices(_KINDS)}")
            self._require(
                slot.history is None or (position == 0 and slot.per == "element"),
                "may give a history to its first slot only, if that is per element",
            )
            self._require(
                not slot.from_weights or slot.per == "element",
                f"cannot start slot {slot.name!r} from the weights, as it is not per element",
            )
            self._require(
                slot.per not in BROADCAST or (slot.name, slot.per) in reductions,
                f"must have Reduction({slot.name!r}, ..., per={slot.per!r}) among its stages, to "
                "give that slot its new value",
            )

    def _check_stages(self) -> None:
        taken = {slot.name: slot.per for slot in self.slots}
        for stage in self.stages:
            per = stage.per if isinstance(stage, Reduction) else None
            if isinstance(stage, Reduction):
                self._require(per in _KINDS[1:], f"must reduce per={_choices(_KINDS[1:])}")
                self._require(stage.by in COMBINATIONS, f"must reduce by={_choices(COMBINATIONS)}")
            self._require(
                isinstance(stage.name, str) or (is_single(stage) and bool(stage.name)),
                "may give several names only to a reduction per tensor or per optimizer",
            )
            for name in names_of(stage):
                self._require(
                    name not in taken or (per in BROADCAST and taken[name] == per),
                    f"has a stage named {name!r}, like a slot or another stage; only a reduction "
                    "per row, column or matrix may share the name of a slot of that kind",
                )
                taken[name] = "stage"

    def _function(self, name: str, given: Any) -> Callable[..., object]:
        function = given.__func__ if isinstance(given, staticmethod) else given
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

    def _setting_names(self) -> list[str]:
        linked = [getattr(slot, field) for slot in self.slots for field in _LINKED]
        return self.numbers + self._objects + [name for name in linked if isinstance(name, str)]

    def checks(self) -> dict[str, Check]:
        """Return the check of each argument that a parameter group may set."""
        own: dict[str, Check] = {
            name: checks.hashable if name in self._objects else checks.number
            for name in self._setting_names()
            if not name.startswith("_")  # those are worked out by `settings_for`
        }
        return own | {
            "weight_decay": checks.decoupled if "weight_decay" in self.numbers else checks.penalty,
            "grad_clip": checks.clip,
            "lazy_mode": _checks.flag,
            "multi_precision": _checks.flag,
            "master_bits": functools.partial(checks.bits, choices=tuple(_LOW_BITS)),
            "moment_bits": functools.partial(checks.bits, choices=(32, 16, 8)),
            "ema_decay": checks.optional_decay_rate,
        }

    def defaults(self) -> Arguments:
        """Return the default of each of those arguments that has one."""
        return {name: value for name, value in self._defaults.items() if not name.startswith("_")}

    def options(self, arguments: Arguments, own: Settings) -> Options:
        """Return the engine's options, with a parameter's own settings laid over its arguments."""
        need_clip, penalty, rate_factor = own
        if "weight_decay" not in self.numbers:
            penalty = penalty or checks.penalty("weight_decay", arguments["weight_decay"])
        strength = penalty._coeff if penalty else 0.0
        if arguments["master_bits"] != 32 and not arguments["multi_precision"]:
            raise ValueError("master_bits needs the master weights of multi_precision=True")
        if arguments["ema_decay"] is not None:
            if arguments["lazy_mode"]:
                raise ValueError(
                    "ema_decay averages every row in every step, so lazy_mode cannot apply; turn "
                    "one of them off in that parameter's group"
                )
            has_name = any(slot.name == EMA for slot in self.slots)
            self._require(not has_name, "cannot take ema_decay, as it has a slot named ema")
        return Options(
            rate_factor=math.prod(arguments["rate_factors"]) * rate_factor,
            l1=strength if isinstance(penalty, L1Decay) else 0.0,
            l2=0.0 if isinstance(penalty, L1Decay) else strength,
            limits=arguments["grad_clip"] if need_clip else Clipping(),
            master=_LOW_BITS[arguments["master_bits"]] if arguments["multi_precision"] else None,
            moment_bits=arguments["moment_bits"],
            ema_decay=arguments["ema_decay"],
            lazy=arguments["lazy_mode"],
            offload=arguments["offload"],
        )

    def update(self, settings: Mapping[str, object], own: Settings) -> Update:
        """Return the rule, with what some settings make of it for one parameter."""
        given: Arguments = self._defaults | dict(settings)
        _, penalty, _ = own
        if penalty:  # it replaces a decay that the rule applies
            given["weight_decay"] = 0.0
        try:
            values = {name: given[name] for name in self._objects}
            values |= {name: float(given[name]) for name in self.numbers}
            slots = [_active(slot, given) for slot in self.slots]
        except KeyError as error:
            message = (
                f"{self.owner.__name__} needs the setting {error}; return it from settings_for"
            )
            raise TypeError(message) from None
        self._rule = self._rule or self._checked_rule(values)
        return Update(self._rule, values, tuple(filter(None, slots)))

    def _checked_rule(self, settings: Mapping[str, object]) -> Rule:
        self._require(hasattr(self.owner, "rule"), "must define rule, or be one of its subclasses")
        update = frozen(self._function("rule", self.owner.rule))  # type: ignore[attr-defined]
        coefficients = frozen(self._function("coefficients", self.owner.coefficients))  # type: ignore[attr-defined]
        stages = tuple(
            dataclasses.replace(
                stage,
                name=stage.name if isinstance(stage.name, str) else tuple(stage.name),  # type: ignore[arg-type]
                function=frozen(self._function("the function of a stage", stage.function)),
            )
            for stage in self.stages
        )
        slots = tuple(
            SlotForm(
                slot.name,
                slot.per,
                finite=isinstance(slot.initial, str) or abs(slot.initial) < HUGE,
                constant=slot.constant,
            )
            for slot in sorted(self.slots, key=lambda slot: _KINDS.index(slot.per))
        )
        try:
            return trial.rule_from(update, coefficients, self._arguments, slots, stages, settings)
        except trial.Fault as fault:
            raise TypeError(f"{self.owner.__name__} {fault}") from None


def _active(slot: Slot, settings: Mapping[str, Any]) -> ActiveSlot | None:
    """Return a slot with the values of the settings that it names, or None if it is not stored."""
    links = (getattr(slot, field) for field in _LINKED)
    values = (settings[link] if isinstance(link, str) else link for link in links)
    initial, active, low_precision, history = values
    if history is not None:
        history = _checks.integer(str(slot.history), history, at_least=1)
    if not active:
        return None
    return ActiveSlot(
        name=slot.name,
        per=slot.per,
        initial=float(initial),
        from_weights=slot.from_weights,
        fallback=slot.fallback,
        low_precision=bool(low_precision) and not slot.constant,
        history=history,
    )
