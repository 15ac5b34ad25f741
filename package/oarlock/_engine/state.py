"""The state of one parameter, and how its arrays are laid out for the kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock._dtypes import DType, bfloat16, float32
from oarlock._engine.description import Entry
from oarlock._runtime import devices, layout


def order_of(entry: Entry) -> tuple[int, ...]:
    """Return the order of axes in which a parameter's elements are numbered."""
    # Rounding noise and sparse rows go by logical position; otherwise memory order is fastest.
    noisy = (entry.array.itemsize == 2 and not entry.has_master) or any(
        entry.slot_type(slot) == bfloat16 for slot in entry.slots if slot.active
    )
    if noisy or entry.lazy:
        return tuple(range(entry.array.ndim))
    return layout.memory_order(entry.array)


def allocate(shape: Sequence[int], dtype: DType, order: Sequence[int], place: str) -> Any:
    """Return zeros that are dense in ``order`` and start on a cache line."""
    stored = [shape[axis] for axis in order]
    if place == "cpu":  # a page of np.zeros costs nothing until it is used
        array = devices.aligned(stored, dtype, functools.partial(np.zeros, dtype=np.uint8))
    else:
        array = devices.zeros(stored, dtype, place)
    return array.transpose(layout.inverse(order))


def _fitted(
    value: Any,
    shape: tuple[int, ...],
    dtype: DType,
    order: Sequence[int],
    place: str,
    copy: bool,
) -> Any:
    """Return ``value``, an array or a number to fill with, in the form that the kernels need."""
    is_array = not isinstance(value, float)
    if is_array:
        same = (value.dtype, devices.place_of(value)) == (dtype, place)
        if same and not copy and layout.is_dense(value, order):
            return value
        value = devices.move(value, place)
    array = allocate(shape, dtype, order, place)
    if is_array or value:
        with devices.using(place):
            array[...] = value
    return array


@dataclasses.dataclass
class State:
    """The step count and arrays of one parameter, which has none until its first gradient."""

    step: int = 0
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)

    def fit(self, entry: Entry, place: str, *, copy: bool = False) -> None:
        """Make the arrays that ``entry`` needs, on ``place``, keeping the values of any there."""
        order, old, new = order_of(entry), self.arrays, {}
        for slot in entry.slots:
            if not slot.active:
                continue
            shape, value = entry.slot_shape(slot), old.get(slot.name, float(slot.initial))
            if slot.name not in old and slot.fallback in old:
                value = devices.copy(old[slot.fallback])
            if getattr(value, "shape", shape) != shape:
                raise ValueError(
                    f"parameter {entry.name} now has shape {list(entry.array.shape)}, which its "
                    f"state of shape {list(value.shape)} does not fit; make a new optimizer"
                )
            axes = order if slot.history is None else (0, *(axis + 1 for axis in order))
            new[slot.name] = _fitted(value, shape, entry.slot_type(slot), axes, place, copy)
        if entry.has_master:
            master = old.get("master")
            if master is None or master.shape != entry.array.shape:
                master = entry.array
            new["master"] = _fitted(master, entry.array.shape, float32, order, place, copy)
        self.arrays = new
