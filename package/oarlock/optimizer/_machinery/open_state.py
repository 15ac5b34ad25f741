"""A parameter's state as users read it, write it, and carry it over to another parameter."""

import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from oarlock._dtypes import Array, float32, float64
from oarlock._engine.declarations import REDUCED_AXES, SINGLE
from oarlock._engine.record import Record
from oarlock._engine.state import State
from oarlock._runtime import devices, signals
from oarlock.optimizer._machinery.checks import step_count
from oarlock.optimizer._machinery.parameters import Change, Describer
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.tensor._convert import as_array, as_indices, convert


class LiveState(MutableMapping[str, Any]):
    """The step count and the slots of one parameter, as they are whenever it is asked."""

    def __init__(self, stepper: Stepper, describe: Describer, index: int) -> None:
        self._stepper = stepper
        self._describe = describe
        self._index = index

    def _record(self) -> Record:
        """Return the record, up to date. The caller holds the lock."""
        self._stepper.synchronize()
        self._stepper.refresh(self._describe, [self._index])
        return self._stepper.records[self._index]

    def _open(self, record: Record) -> None:
        """Make the arrays, which from now on belong in a checkpoint whatever the step count."""
        with self._stepper.adapter.in_order():
            record.fit_state()
        self._stepper.open_state(self._index)

    def _array(self, name: str) -> Array:
        record = self._record()
        slot = next((slot for slot in record.slots if slot.name == name), None)
        if slot is None:
            raise KeyError(f"{name!r} is not among the state's keys, {list(self)}")
        self._open(record)
        return (record.common if slot.per == "optimizer" else record.state).arrays[name]

    def __getitem__(self, name: str) -> int | Array:
        with self._stepper.lock:
            if name == "step":
                return self._record().state.step
            array = self._array(name)
            if array.itemsize > 2:
                return array
            # Only NumPy can refuse a write, which would be lost.
            with self._stepper.adapter.in_order():
                copy = convert(devices.move(array, "cpu"), float32)
            copy.flags.writeable = False
            return copy

    def __setitem__(self, name: str, value: object) -> None:
        with self._stepper.lock:
            if name == "step":
                step, record = step_count("step", value, 0), self._record()
                self._open(record)
                record.state.counter[...] = step
                return
            array = self._array(name)
            values = as_array(name, value, float64)
            if values.shape not in ((), array.shape):
                raise ValueError(
                    f"{name} must be a number or have shape {list(array.shape)}, not "
                    f"{list(values.shape)}; to change the shape, call replace_parameter"
                )
            place = devices.place_of(array)
            with self._stepper.adapter.in_order(), devices.using(place):
                array[...] = devices.move(convert(values, array.dtype, copy=True), place)

    def __delitem__(self, name: str) -> None:
        raise TypeError("the state's keys are fixed; assign to an entry, or call clear()")

    def __iter__(self) -> Iterator[str]:
        with self._stepper.lock:
            return iter(["step", *(slot.name for slot in self._record().slots)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return name in list(iter(self))

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        """Start the parameter afresh, and free its state until that is needed again."""
        with self._stepper.lock, signals.deferred():
            self._stepper.set_states({self._index: State()})


def _checked_rows(rows: object, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
    if not old or not new or old[1:] != new[1:]:
        raise ValueError(
            f"with rows, old and new may differ only in their first axis, but their shapes are "
            f"{list(old)} and {list(new)}"
        )
    given = devices.move(as_array("rows", rows, float64), "cpu")
    if given.dtype == np.bool_ and given.shape == old[:1]:
        given = np.flatnonzero(given)
    indices = as_indices("rows", given)
    if indices.shape != new[:1]:
        raise ValueError(
            f"rows must choose one old row for each of the {new[0]} rows of new, but has shape "
            f"{list(indices.shape)}"
        )
    wrong = indices[(indices < -1) | (indices >= old[0])]
    if wrong.size:
        raise ValueError(f"rows must be from -1 to {old[0] - 1}, but one is {wrong[0]}")
    return indices


def carried_over(record: Record, change: Change, rows: object) -> State:
    """Return the state for the parameter of a change, with that of the record's rows."""
    old = record.state
    old_shape = record.array.shape if old.shape is None else old.shape
    if rows is None and old_shape != change.array.shape:
        raise ValueError(
            f"new has shape {list(change.array.shape)} and old has {list(old_shape)}; pass rows, "
            "to say which old row each new one continues"
        )
    indices = None if rows is None else _checked_rows(rows, old_shape, change.array.shape)
    state = State(old.counter.copy(), opened=old.opened)
    if not old.arrays:
        return state
    new = dataclasses.replace(record, state=state, common=State())
    change.apply_to(new)
    new.fit_state()
    slots = {slot.name: slot for slot in new.slots}
    place = new.state_place
    for name in state.arrays.keys() & old.arrays.keys():
        slot, target = slots.get(name), state.arrays[name]
        source = convert(devices.move(old.arrays[name], place), target.dtype)
        per = slot.per if slot else "element"
        spans_rows = per in SINGLE or -len(old_shape) in REDUCED_AXES.get(per, ())
        with devices.using(place):
            if indices is None or spans_rows:
                target[...] = source
                continue
            kept = np.flatnonzero(indices >= 0)
            laps = (slice(None),) if slot and slot.history else ()
            new_rows, old_rows = devices.move(kept, place), devices.move(indices[kept], place)
            target[(*laps, new_rows)] = source[(*laps, old_rows)]
    return state
