"""The step count and the named arrays of one parameter."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._runtime import devices, layout


class SlotArray(NamedTuple):
    """The form in which the kernels need one array of state."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    order: layout.Order
    #: A number or an array to start from.
    initial: float | Array
    #: The array to start from instead, if the state has it.
    fallback: str | None

    def fits(self, array: Array, place: str) -> bool:
        """Say whether the kernels can use an array as it is."""
        same = (array.shape, array.dtype, devices.place_of(array)) == (
            self.shape,
            self.dtype,
            place,
        )
        return same and layout.is_dense(array, self.order)

    def filled(self, value: float | Array, place: str) -> Array:
        """Return a new array that holds a number, or the values of another."""
        array = layout.zeros(self.shape, self.dtype, self.order, place)
        with devices.using(place):
            if not isinstance(value, float):
                array[...] = devices.move(value, place)
            elif value:
                array[...] = value
        return array


@dataclasses.dataclass(eq=False)
class State:
    """There are no arrays until a step or a user needs them."""

    #: The one home of the step count: a float64 in host memory, which the kernels advance.
    counter: Array = dataclasses.field(default_factory=lambda: np.zeros(()))
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: The shape of the parameter that the arrays are for.
    shape: tuple[int, ...] | None = None
    #: Whether a user has had the arrays, which may then hold something before the first step.
    opened: bool = False

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return int(self.counter)

    def fit(self, wanted: Iterable[SlotArray], place: str, *, keep_others: bool = False) -> None:
        """Hold these arrays on ``place``, with the values of any that are there already."""
        old = self.arrays
        new = dict(old) if keep_others else {}
        for slot in wanted:
            own = old.get(slot.name)
            if own is not None and slot.fits(own, place):
                new[slot.name] = own
                continue
            value = old.get(slot.fallback or "") if own is None else own
            if value is None or value.shape != slot.shape:
                new[slot.name] = slot.filled(slot.initial, place)
            else:
                new[slot.name] = slot.filled(value, place)
        if new.keys() != old.keys() or any(new[name] is not old[name] for name in new):
            self.arrays = new
