"""A parameter's state as users read it, write it, and carry it over to another parameter."""

import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array, float32, float64
from oarlock._engine import storage
from oarlock._engine.declarations import REDUCED_AXES, SINGLE
from oarlock._engine.record import Record
from oarlock._engine.state import State
from oarlock._engine.storage import Codes, Floats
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

    def _opened(self, name: str) -> tuple[Floats, dict[str, Array]]:
        """Return the form of a slot or of the average, and the arrays among which it is."""
        record = self._record()
        if name not in self:
            raise KeyError(f"{name!r} is not among the state's keys, {list(self)}")
        self._open(record)
        forms = {form.name: form for form in (*record.forms(), *record.forms(common=True))}
        return forms[name], record.common.arrays | record.state.arrays

    def __getitem__(self, name: str) -> int | Array:
        with self._stepper.lock:
            if name == "step":
                return self._record().state.step
            form, arrays = self._opened(name)
            if form.dtype.itemsize > 2:
                return arrays[name]
            with self._stepper.adapter.in_order():
                values = storage.values_of(name, arrays)
                assert values is not None
                # Only NumPy can refuse a write, which would be lost.
                copy = convert(devices.move(values, "cpu"), float32)
            copy.flags.writeable = False
            return copy

    def __setitem__(self, name: str, value: object) -> None:
        with self._stepper.lock:
            if name == "step":
                step = step_count("step", value, 0)
                record = self._record()
                self._open(record)
                record.state.counter[...] = step
                return
            form, arrays = self._opened(name)
            values = as_array(name, value, float64)
            if values.shape not in ((), form.shape):
                raise ValueError(
                    f"{name} must be a number or have shape {list(form.shape)}, not "
                    f"{list(values.shape)}; to change the shape, call replace_parameter"
                )
            with self._stepper.adapter.in_order(), signals.deferred():
                form.assign(arrays, convert(values, COMPUTE.get(form.dtype, float32), copy=True))

    def __delitem__(self, name: str) -> None:
        raise TypeError("the state's keys are fixed; assign to an entry, or call clear()")

    def __iter__(self) -> Iterator[str]:
        with self._stepper.lock:
            record = self._record()
            average = [] if record.options.ema_decay is None else [storage.EMA]
            return iter(["step", *(slot.name for slot in record.slots), *average])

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
    slots = {slot.name: slot for slot in new.slots}
    place = new.state_place
    for form in new.forms():
        slot = slots.get(form.name)
        per = slot.per if slot else "element"
        spans_rows = per in SINGLE or -len(old_shape) in REDUCED_AXES.get(per, ())
        if indices is None or spans_rows:
            state.arrays |= form.copied(old.arrays, place)
        else:
            has_laps = bool(slot and slot.history)
            arrays = _with_rows(form, old.arrays, indices, place, has_laps=has_laps)
            state.arrays |= form.fitted(arrays, place)
    state.shape = new.array.shape
    return state


def _with_rows(
    form: Floats, old: dict[str, Array], indices: Array, place: str, *, has_laps: bool
) -> dict[str, Array]:
    """Return a part of the state that starts afresh, but for the old rows that it continues."""
    source = storage.values_of(form.name, old)
    if source is None:
        return {}
    if isinstance(form, Codes) or form.name == storage.MASTER_LOW:  # `fitted` will convert it
        form = Floats(form.name, form.shape, source.dtype, form.order, form.initial)
    arrays = form.fitted({}, place)
    kept = np.flatnonzero(indices >= 0)
    laps = (slice(None),) if has_laps else ()
    with devices.using(place):
        source = convert(devices.move(source, place), form.dtype)
        new_rows, old_rows = devices.move(kept, place), devices.move(indices[kept], place)
        arrays[form.name][(*laps, new_rows)] = source[(*laps, old_rows)]
    return arrays
