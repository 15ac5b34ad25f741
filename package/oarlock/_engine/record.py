"""The one record of a parameter: its array, its options, its settings and its state."""

import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from oarlock._dtypes import COMPUTE, Array, DType, bfloat16, float32, float64, int8, int16
from oarlock._engine import storage
from oarlock._engine.declarations import BROADCAST, REDUCED_AXES, SINGLE, Reduction, Transform
from oarlock._engine.rule import HUGE, Rule
from oarlock._engine.shards import Shard
from oarlock._engine.state import State
from oarlock._engine.storage import EMA, MASTER_LOW, Codes, Floats, LowBits
from oarlock._runtime import devices, layout

Item = TypeVar("Item")
#: Keyword arguments of an optimizer by name, each of the type that its check returns.
Arguments = dict[str, Any]


class Outdated(Exception):
    """Some parameters' arrays are not the ones in their records. Nothing was written."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices


class Clipping(NamedTuple):
    """How a gradient is clipped. If ``joint``, its norm is that of all such gradients together."""

    low: float = -math.inf
    high: float = math.inf
    norm: float = math.inf
    joint: bool = False


@dataclasses.dataclass
class Options:
    """What the engine does around any rule."""

    rate_factor: float = 1.0
    #: A factor on the gradient, after clipping and before the penalties.
    gain: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    limits: Clipping = dataclasses.field(default_factory=Clipping)
    #: What is stored beside a 16-bit weight: its low bits, a caller's float32 copy, or nothing.
    master: DType | None = int16
    moment_bits: int = 32
    ema_decay: float | None = None
    lazy: bool = False
    offload: bool = False

    @property
    def is_penalized(self) -> bool:
        """Whether the gradient is clipped by value, or gets an L1 or L2 penalty."""
        return bool(self.l1 or self.l2 or self.limits.high < math.inf)

    @property
    def needs_every_element(self) -> bool:
        """Whether an element whose gradient is zero may change, whatever the rule."""
        return self.is_penalized or self.ema_decay is not None or self.moment_bits == 8


class ActiveSlot(NamedTuple):
    """A slot that a parameter stores, with the values of any settings that it names."""

    name: str
    per: str
    initial: float
    from_weights: bool
    fallback: str | None
    low_precision: bool
    history: int | None


@dataclasses.dataclass
class Update:
    """A rule, and what one parameter gives it."""

    rule: Rule
    #: The arguments of its coefficients and of its transforms.
    settings: dict[str, Hashable]
    slots: tuple[ActiveSlot, ...]


@dataclasses.dataclass(eq=False)
class Record:
    """All that an optimizer knows of one parameter."""

    #: The object that the user gave.
    parameter: object
    #: What callbacks are told.
    name: str | None
    #: What state dicts and errors call it.
    key: str
    #: The checked keyword arguments of its group: one object for the whole group.
    group: Arguments
    #: The same, after the optimizer's callbacks. `options` and `update` are worked out from them.
    arguments: Arguments
    #: The slots per optimizer: one object for all its parameters.
    common: State
    state: State = dataclasses.field(default_factory=State)
    array: Array = dataclasses.field(init=False)
    #: That of the array when the rest was worked out.
    signature: layout.Signature = dataclasses.field(init=False)
    options: Options = dataclasses.field(default_factory=Options)
    #: None for an optimizer that takes its steps without the engine.
    update: Update | None = None
    #: None unless other ranks hold the rest of the parameter.
    shard: Shard | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # The rest is worked out again, from the copy of the parameter.
        given = self.parameter, self.name, self.key, self.group, self.arguments
        return Record, (*given, self.common, self.state)

    @property
    def real(self) -> DType:
        """The type of the arithmetic."""
        return COMPUTE[self.array.dtype]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the parameter, with any parts that other ranks hold."""
        return self.shard.shape if self.shard else self.array.shape

    @property
    def master_type(self) -> DType | None:
        """The type of what is stored beside its weights, if anything is."""
        if self.update is None or self.array.itemsize > 2:
            return None
        return self.options.master

    def exact_weights(self) -> Array:
        """Return a copy of the weights, with any low bits, in the type of the arithmetic."""
        low = self.state.arrays.get(MASTER_LOW)
        place = devices.place_of(self.array)
        if low is None or self.master_type is None or low.shape != self.array.shape:
            with devices.using(place):
                return self.array.astype(self.real)
        return devices.move(storage.masters_of(self.array, low), place)

    @property
    def slots(self) -> tuple[ActiveSlot, ...]:
        """The slots that are stored."""
        return self.update.slots if self.update else ()

    @property
    def copies_weights(self) -> bool:
        """Whether some of its state starts as a copy of the weights."""
        return self.options.ema_decay is not None or any(slot.from_weights for slot in self.slots)

    @property
    def state_place(self) -> str:
        """Where the state is kept."""
        return "cpu" if self.options.offload else devices.place_of(self.array)

    @property
    def order(self) -> layout.Order:
        """The order in which the elements are numbered, and the state is stored."""
        # Memory order is fastest, but noise, axes and sparse rows go by logical position.
        rounded = self.array.itemsize == 2 and self.master_type in (None, int8)
        noisy = rounded or any(self.slot_type(slot).itemsize < 4 for slot in self.slots)
        stages = self.update.rule.stages if self.update else ()
        along_axes = any(isinstance(s, Reduction) and s.per in BROADCAST for s in stages)
        gathered = self.shard is not None and any(isinstance(s, Transform) for s in stages)
        if noisy or along_axes or gathered or self.options.lazy:
            return layout.logical_order(self.array)
        return layout.memory_order(self.array)

    @property
    def _has_blocks_by_slice(self) -> bool:
        """A lazy step and a new sharding both handle whole slices, so no block may span two."""
        return self.options.lazy or self.shard is not None

    def slot_type(self, slot: ActiveSlot) -> DType:
        """Return the type in which a slot is stored, where int8 stands for codes."""
        if slot.per in SINGLE:
            return float64
        bits = self.options.moment_bits if slot.low_precision and slot.per == "element" else 32
        # With a scale for every four elements, codes would take as much as bfloat16.
        is_wide = not self._has_blocks_by_slice or math.prod(self.whole_shape[1:]) > 4
        if bits == 8 and is_wide and slot.history is None and abs(slot.initial) < HUGE:
            return int8
        return bfloat16 if bits < 32 and self.real == float32 else self.real

    def result_type(self, stage: Transform) -> DType:
        """Return the type in which the result of a transform is held."""
        assert self.update is not None
        chosen = self.update.settings.get(stage.dtype or "")
        narrower = isinstance(chosen, np.dtype) and chosen.itemsize < self.real.itemsize
        return chosen if narrower else self.real  # type: ignore[return-value]

    def forms(self, *, common: bool = False) -> Iterator[Floats]:
        """Describe how each part of its `state` is stored, or else each of the `common` one."""
        shape, order = self.array.shape, self.order
        for slot in self.slots:
            if (slot.per == "optimizer") == common:
                yield self._form_of(slot, order)
        if common:
            return
        if self.master_type is not None:
            yield LowBits(MASTER_LOW, shape, self.master_type, order, weight_type=self.array.dtype)
        if self.options.ema_decay is not None:
            yield Floats(EMA, shape, self.real, order, self.array)

    def _form_of(self, slot: ActiveSlot, element_order: layout.Order) -> Floats:
        shape, dtype = shape_per(slot.per, self.array.shape), self.slot_type(slot)
        order = element_order if slot.per == "element" else tuple(range(len(shape)))
        if slot.history is not None:
            shape = (slot.history, *shape)
            order = (0, *(axis + 1 for axis in order))
        initial = self.array if slot.from_weights else slot.initial
        if dtype != int8:
            return Floats(slot.name, shape, dtype, order, initial, slot.fallback)
        if self.shard and any(split.axis for split in self.shard.splits):
            raise ValueError(
                f"parameter {self.key} is sharded along an axis other than its first, which would "
                "cut the blocks of 8-bit state; set moment_bits=16 or 32 in its group"
            )
        by_slice = self._has_blocks_by_slice
        return Codes(slot.name, shape, dtype, order, initial, slot.fallback, by_slice)

    def fit_state(self) -> None:
        """Make the arrays of state that are missing, and bring all to where a step needs them."""
        if self.state.shape not in (None, self.array.shape) and self.slots:
            raise ValueError(
                f"parameter {self.key} now has shape {list(self.array.shape)}, which its state "
                f"of shape {list(self.state.shape or ())} does not fit; call replace_parameter, "
                "or make a new optimizer"
            )
        self.state.fit(self.forms(), self.state_place)
        self.state.shape = self.array.shape
        if any(slot.per == "optimizer" for slot in self.slots):
            self.common.fit(self.forms(common=True), self.state_place, keep_others=True)


def shape_per(per: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of an array with one value for each element, row and so on."""
    if per in SINGLE:
        return ()
    reduced = REDUCED_AXES.get(per, ())
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape, -len(shape)))


def picked(items: list[Item], chosen: list[int] | None) -> list[Item]:
    """Return the items of the chosen parameters, where None chooses all."""
    return items if chosen is None else [items[index] for index in chosen]
