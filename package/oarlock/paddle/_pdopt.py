"""A parameter's state under the names, shapes and dtypes that Paddle gives it in ``.pdopt``."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import paddle

from oarlock._dtypes import Array, DType, bfloat16, float32, float64, int16
from oarlock._engine.record import Arguments, Record
from oarlock._engine.storage import MASTER, MASTER_LOW
from oarlock._runtime import devices
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery import imports
from oarlock.optimizer._machinery.checkpoint import BUILD_THE_SAME
from oarlock.paddle._records import name_of
from oarlock.tensor._convert import as_array, convert

#: The name under which Paddle keeps the state of a parameter that has master weights.
MASTER_SUFFIX = re.compile(r"_fp32_master_\d+$")
#: The core's state of one parameter: ``"step"``, its slots, and perhaps ``"master"``.
CoreState = dict[str, Any]
#: For a 16-bit parameter: float32, the type of the weights that are updated, or its own.
Width = Literal["float32", "master", "parameter"]


def read_state(core: Optimizer, record: Record) -> CoreState:
    """Return a parameter's state, with each moment and the master weights in at least 32 bits."""
    state = dict(core.state_of(record.parameter))
    if record.master_type is not None:
        state[MASTER] = record.exact_weights()
    return state


def write_state(core: Optimizer, record: Record, state: CoreState) -> None:
    """Assign some entries of the kind that `read_state` gives."""
    live = core.state_of(record.parameter)
    for name, value in state.items():
        if name == MASTER:
            (form,) = (each for each in record.forms() if each.name == MASTER_LOW)
            form.assign(record.state.arrays, form.fitted({name: value}, "cpu")[MASTER_LOW])
        else:
            live[name] = value


def is_started(record: Record) -> bool:
    """Say whether Paddle would have made a parameter's accumulators."""
    return bool(record.state.step or record.state.opened)


def host_array(name: str, value: object) -> Array:
    """Return a saved tensor or array in host memory. Paddle saves bfloat16 as uint16."""
    array = devices.move(as_array(name, value, float64), "cpu")
    return array.view(bfloat16) if array.dtype == np.uint16 else array


def new_tensor(array: Array, name: str, place: object = None) -> paddle.Tensor:
    """Return a tensor with a copy of a host array, by default on the CPU."""
    plain = array.view(np.uint16) if array.dtype == bfloat16 else array
    tensor = paddle.to_tensor(np.asarray(plain, order="C"), place=place or paddle.CPUPlace())
    tensor.name = name
    return tensor


class Moment(NamedTuple):
    """An accumulator that is one of the core's slots."""

    name: str
    slot: str
    width: Width = "float32"
    #: Whether Paddle has it even where the core has no need of the slot.
    is_always_kept: bool = False
    #: The argument that gives the length of an added first axis.
    history: str | None = None
    #: The argument that it starts from, for which the core has 0 until a step.
    initial: str | None = None


class Count(NamedTuple):
    """An accumulator that follows from the step count."""

    name: str
    #: The argument, or the number, of which it is the power ``step + lead``.
    base: str | float | None = None
    lead: int = 0
    #: Its value at a step, where it is no power. With neither, it is the step itself.
    formula: Callable[[int, Arguments], float] | None = None
    #: Whether it has the parameter's shape, and not one element.
    is_spread: bool = False
    width: Width = "float32"

    def base_in(self, arguments: Arguments, dtype: DType) -> float:
        """Return the base as Paddle's kernel has it."""
        base: Any = arguments[self.base] if isinstance(self.base, str) else self.base
        return float(base if dtype == float64 else np.float32(base))

    def at(self, step: int, arguments: Arguments, dtype: DType) -> float:
        """Return its value after some steps."""
        if self.base is not None:
            return self.base_in(arguments, dtype) ** (step + self.lead)
        return self.formula(step, arguments) if self.formula else step


#: The powers that Adam, AdamW and Lamb keep.
POWERS = (Count("beta1_pow_acc", "beta1", lead=1), Count("beta2_pow_acc", "beta2", lead=1))


@dataclasses.dataclass(frozen=True)
class Format:
    """The accumulators of one of Paddle's classes."""

    moments: tuple[Moment, ...] = ()
    counts: tuple[Count, ...] = ()
    #: The core's slots that Paddle lacks, and that may start again from 0.
    unsaved: tuple[str, ...] = ()
    #: Whether the rule still needs the step count once Paddle's powers have underflowed.
    outlasts_powers: bool = False

    @property
    def names(self) -> list[str]:
        """The name of every accumulator that there can be."""
        return [moment.name for moment in self.moments] + [count.name for count in self.counts]

    def kept_by(self, record: Record) -> list[Moment | Count]:
        """Return the accumulators that Paddle keeps for a parameter."""
        slots = {slot.name for slot in record.slots}
        moments = (each for each in self.moments if each.is_always_kept or each.slot in slots)
        return [*moments, *self.counts]

    def value(self, record: Record, state: CoreState, kept: Moment | Count) -> Array:
        """Return one accumulator as a host array."""
        dtype, shape = _dtype(record, kept), shape_of(record, kept)
        if isinstance(kept, Count):
            return np.full(shape, kept.at(state["step"], record.arguments, record.real), dtype)
        if kept.slot not in state:
            return np.zeros(shape, dtype)
        array = devices.move(state[kept.slot], "cpu")
        if kept.initial:
            array = np.where(array, array, record.arguments[kept.initial])
        return convert(array, dtype)

    def step_in(self, record: Record, arrays: Mapping[str, Array]) -> tuple[int, bool]:
        """Return the step count that some accumulators hold, and whether they agree on it."""
        powers = []
        lead = 0
        for count in self.counts:
            if not arrays[count.name].size or count.formula:
                continue
            value = float(arrays[count.name].flat[0])
            if count.base is None:
                return int(value), True
            powers.append((count.base_in(record.arguments, record.real), value))
            lead = count.lead
        exponent, agree = imports.exponent_of(powers)
        return max(exponent - lead, 0), agree

    def _extras(self, state: CoreState) -> list[str]:
        """Return the entries of a state, such as an EMA, for which Paddle has no name."""
        known = {"step", MASTER, *self.unsaved, *(moment.slot for moment in self.moments)}
        return [name for name in state if name not in known]

    def exported(self, record: Record, state: CoreState) -> Iterator[tuple[str, Array]]:
        """Yield Paddle's accumulators, and whatever else an exact resume needs."""
        counts = {count.name: self.value(record, state, count) for count in self.counts}
        for kept in self.kept_by(record):
            array = counts[kept.name] if kept.name in counts else self.value(record, state, kept)
            yield kept.name, array
            if isinstance(kept, Moment) and array.itemsize == 2 and kept.slot in state:
                yield f"{kept.name}_fp32", devices.move(state[kept.slot], "cpu")
        for name in self._extras(state):
            yield name, devices.move(state[name], "cpu")
        needs_step = self.outlasts_powers or _is_rounded_by_step(record)
        if needs_step and self.step_in(record, counts)[0] != state["step"]:
            yield "step", np.array([state["step"]], np.int64)

    def imported(self, record: Record, saved: Mapping[str, Array]) -> CoreState:
        """Return the core's state from what `exported` or Paddle has saved."""
        arrays = dict(saved)
        kept = self.kept_by(record)
        if missing := [each.name for each in kept if each.name not in arrays]:
            raise ValueError(
                f"the saved state of parameter {name_of(record)} has {list(arrays)} and lacks "
                f"{missing}; {BUILD_THE_SAME}"
            )
        if "step" in arrays:
            step = int(arrays.pop("step").flat[0])
        else:
            step, agree = self.step_in(record, arrays)
            if not agree:
                message = "the optimizer keeps its own beta1 and beta2, which the saved run lacked"
                warnings.warn(message, stacklevel=5)
        slots = {slot.name for slot in record.slots}
        state = {name: np.zeros(record.array.shape) for name in slots.intersection(self.unsaved)}
        for each in kept:
            array, exact = arrays.pop(each.name), arrays.pop(f"{each.name}_fp32", None)
            if isinstance(each, Moment) and each.slot in slots:
                is_unedited = exact is not None and np.array_equal(
                    convert(exact, array.dtype), array
                )
                state[each.slot] = exact if is_unedited else array  # type: ignore[assignment]
        return {"step": step, **state, **arrays}


def shape_of(record: Record, kept: Moment | Count) -> tuple[int, ...]:
    """Return the shape that Paddle gives an accumulator."""
    shape: tuple[int, ...] = record.array.shape
    if isinstance(kept, Count):
        return shape if kept.is_spread else (1,)
    return (record.arguments[kept.history], *shape) if kept.history else shape


def _dtype(record: Record, kept: Moment | Count) -> DType:
    if isinstance(kept, Count) and kept.base is None and kept.formula is None:
        return np.dtype(np.int64)
    own: DType = record.array.dtype
    is_wide = kept.width == "float32" and not record.arguments["_is_low_precision"]
    if own.itemsize > 2 or kept.width == "parameter":
        return own
    return float32 if is_wide or record.master_type is not None else own


def _is_rounded_by_step(record: Record) -> bool:
    """Say whether stochastic rounding, whose noise comes from the step count, is in use."""
    options = record.options
    return options.moment_bits < 32 or (record.array.itemsize == 2 and options.master != int16)


def holder_name(record: Record) -> str:
    """Return the name under which Paddle keeps a parameter's accumulators."""
    return name_of(record) if record.master_type is None else f"{name_of(record)}_fp32_master_0"


def parsed(
    state_dict: Mapping[str, Any], prefix: str, names: list[str]
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Return the accumulators that have these names, by their parameter's, and all other keys."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(.+?)_{re.escape(prefix)}((?:{choices})(?:_fp32)?)_\d+")
    found: dict[str, dict[str, Any]] = {}
    others = {}
    seen: set[int] = set()
    for key, value in state_dict.items():
        match = pattern.fullmatch(str(key))
        owner = MASTER_SUFFIX.sub("", match[1]) if match else ""
        # paddle.Model.load adds each tensor again, under a key that lacks a letter.
        is_repeat = id(value) in seen and owner not in found
        seen.add(id(value))
        if is_repeat and (not match or any(key.startswith(f"{name}_") for name in found)):
            continue
        if match:
            found.setdefault(owner, {})[match[2]] = value
        else:
            others[key] = value
    return found, others
