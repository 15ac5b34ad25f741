"""An optimizer's ``state``, as tensors that share memory with the state of its records.

A program may write into those tensors, replace or remove them, or replace the dicts that hold
them. Each step looks for the last two kinds of edit, and has the records follow.
"""

import itertools
import weakref
from collections.abc import Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from oarlock._adapters import dtensors
from oarlock._adapters.torch import plain
from oarlock._dtypes import COMPUTE, Array, bfloat16, float64
from oarlock._engine.declarations import REDUCED_AXES, SINGLE
from oarlock._engine.record import ActiveSlot, Record, shape_per
from oarlock._engine.state import State
from oarlock._engine.storage import EMA, ENGINE_NAMES, MASTER_LOW, SCALES, Floats, names_for
from oarlock._runtime import devices, lazy, signals
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import step_count
from oarlock.tensor._convert import as_array, convert
from oarlock.torch._groups import same_objects

if TYPE_CHECKING:
    from oarlock._runtime.dicts import Snapshot

#: The state of one parameter, and that of all of them.
Entry = dict[str, Any]
Entries = MutableMapping[Any, Entry]

#: torch's keys for the slots of Adam and its kin.
MOMENTS = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq"}

_flatten = itertools.chain.from_iterable


class _Shown(NamedTuple):
    """What one record and its entry held when the two last agreed."""

    #: The entry's values, but for the program's own.
    values: Entry
    #: The tensors that hold the record's counter and its arrays, and where they lie.
    tensors: dict[str, torch.Tensor]
    addresses: list[int]
    #: That counter and those arrays.
    sources: list[Array]
    #: Reports when "step" lets go of the counter, which saves each step a look at its address.
    watcher: "weakref.ref[Array] | None" = None


def _sources(state: State) -> list[Array]:
    return [state.counter, *state.arrays.values()]


def _addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def tensor_over(array: Array) -> torch.Tensor:
    """Return a tensor that shares an array's memory."""
    narrow = array.dtype == bfloat16
    source = array.view(np.int16) if narrow else array
    tensor = (
        torch.from_numpy(source) if isinstance(source, np.ndarray) else torch.from_dlpack(source)
    )
    return tensor.view(torch.bfloat16) if narrow else tensor


def like_parameter(
    local: torch.Tensor, parameter: torch.Tensor, slot: ActiveSlot | None
) -> torch.Tensor:
    """Undo `plain`: return a slot, or another array of state, as complex or distributed."""
    per, laps = (slot.per, slot.history) if slot else ("element", None)
    if per in SINGLE:
        return local
    if (
        parameter.is_complex()
        and per == "element"
        and local.is_floating_point()
        and local.element_size() == parameter.element_size() // 2
    ):
        local = torch.view_as_complex(local)
    if not dtensors.is_distributed(parameter):
        return local
    distributed = torch.distributed.tensor
    reduced = [parameter.ndim + axis for axis in REDUCED_AXES.get(per, ())]
    placements = []
    for placement in parameter.placements:
        if getattr(placement, "dim", None) in reduced:
            placement = distributed.Replicate()
        elif laps and placement.is_shard():
            placement = distributed.Shard(placement.dim + 1)
        placements.append(placement)
    shape = shape_per(per, tuple(parameter.shape))
    if local.dtype == torch.int32:  # the scales of 8-bit codes
        shape = (shape[0], *local.shape[1:])
    return dtensors.around(local, parameter, placements, (laps, *shape) if laps else shape)


def _address_holder(tensor: torch.Tensor) -> torch.Tensor:
    return dtensors.local_part(tensor) if dtensors.is_distributed(tensor) else tensor


class Mirror:
    """Keeps a mapping of entries and the states of a core's records the same."""

    def __init__(self, core: Optimizer, keys: Mapping[str, str], *, counts: bool) -> None:
        self._core = core
        #: The key in an entry of each array whose name differs.
        self._keys = {
            ours: theirs
            for name, key in keys.items()
            for ours, theirs in zip(names_for(name), names_for(key), strict=True)
        }
        #: Whether an entry has a "step" where that changes no result.
        self._counts = counts
        self._shown: dict[int, _Shown] = {}
        #: All that was in the mapping when it was last found to agree.
        self._snapshot: Snapshot | None = None
        self._holders: list[torch.Tensor] = []
        self._addresses: list[int] = []
        #: The watchers that have reported since then.
        self._reports: list[object] = []

    def __getstate__(self) -> None:
        """Leave everything out, since an optimizer's copy makes its own mirror."""

    def keys_of(self, record: Record) -> set[str]:
        """Return the keys of an entry that a step may use. Any others are the program's own."""
        names = [slot.name for slot in self._core.slots] + [slot.name for slot in record.slots]
        keys = {key for name in names for key in names_for(self._keys.get(name, name))}
        is_averaged = record.options.ema_decay is not None
        return {"step", *keys, *(ENGINE_NAMES if is_averaged else ENGINE_NAMES - {EMA})}

    def values_in(self, record: Record, entry: Entry | None) -> Entry:
        """Return an entry's values, but for the program's own."""
        keys = self.keys_of(record)
        return {key: value for key, value in (entry or {}).items() if key in keys}

    def forget(self) -> None:
        """Note that the core has new records, with no state."""
        self._shown.clear()
        self._snapshot = None

    def is_current(self, entries: Entries) -> bool:
        """Say, quickly, whether nothing has been replaced since `snapshot`."""
        snapshot = self._snapshot
        return (
            snapshot is not None
            and entries is snapshot.outer
            and not self._reports
            and snapshot.is_current()
            and list(map(torch.Tensor.data_ptr, self._holders)) == self._addresses
        )

    def snapshot(self, entries: Entries) -> None:
        """Remember a mapping that agrees with the records, unless it is too unusual to compare."""
        self._snapshot = None
        self._reports.clear()
        if not all(isinstance(each, dict) for each in (entries, *entries.values())):
            return
        tensors = _flatten(shown.tensors.items() for shown in self._shown.values())
        self._holders = [tensor for name, tensor in tensors if name != "step"]
        self._addresses = _addresses(self._holders)
        self._snapshot = lazy.module("_runtime.dicts").Snapshot(entries)

    def _is_unchanged(self, index: int, entry: Entry | None) -> bool:
        values = self.values_in(self._core._stepper.records[index], entry)
        shown = self._shown.get(index)
        if shown is None:
            return not values
        return (
            list(values) == list(shown.values)
            and same_objects(list(values.values()), list(shown.values.values()))
            and _addresses(shown.tensors.values()) == shown.addresses
        )

    def take(self, entries: Entries, indices: Iterable[int]) -> None:
        """Have some records follow their entries, or refuse them all."""
        stepper = self._core._stepper
        records = stepper.records
        found = {index: entries.get(records[index].parameter) for index in indices}
        found = {at: entry for at, entry in found.items() if not self._is_unchanged(at, entry)}
        if not found:
            return
        stepper.synchronize()
        stepper.refresh(self._core._describe, sorted(found))
        with stepper.adapter.in_order():
            states = {
                index: self.state_from(records[index], entry) for index, entry in found.items()
            }
        with signals.deferred():
            stepper.set_states(states)
            for index, entry in found.items():
                self._shown.pop(index, None)
                if self.values_in(records[index], entry):
                    self._shown[index] = self._show(index, entries)
            stepper.touched.difference_update(found)
            self._snapshot = None

    def _arrays(self, record: Record, form: Floats, entry: Entry) -> dict[str, Array]:
        """Return what an entry has of one part of the state, in whatever form."""
        keys = {name: self._keys.get(name, name) for name in form.names}
        labels = {name: f"{keys[name]} in the state of parameter {record.key}" for name in keys}
        arrays = {}
        for name, key in keys.items():
            if (value := entry.get(key)) is None:
                continue
            if isinstance(value, torch.Tensor):
                value = plain(value.to_dense() if value.is_sparse else value)
            array = as_array(labels[name], value, float64)
            if name == form.name and form.name != MASTER_LOW and array.dtype not in COMPUTE:
                array = convert(array, float64)
            if array.size == 1 and not form.shape and not name.endswith(SCALES):
                array = array.reshape(())
            writable = not isinstance(array, np.ndarray) or array.flags.writeable
            arrays[name] = array if writable else array.copy()
        form.check(arrays, labels)
        return arrays

    def state_from(self, record: Record, entry: Entry | None) -> State:
        """Return a state that uses an entry's tensors, or copies of any that the kernels cannot."""
        if not entry:
            return State()
        forms = list(record.forms())
        arrays: dict[str, Array] = {}
        for form in forms:
            arrays |= self._arrays(record, form, entry)
        # Two slots that are given one tensor must not go on sharing it.
        for first, second in itertools.combinations(arrays, 2):
            if devices.address(arrays[first]) == devices.address(arrays[second]):
                arrays[second] = devices.copy(arrays[second])
        if not arrays and "step" not in entry:  # it holds only what its program keeps there
            return State()
        step = entry.get("step", 1)
        step = step_count("step", step.item() if isinstance(step, torch.Tensor) else step, 0)
        state = State(np.array(float(step)), arrays, record.array.shape, opened=True)
        state.fit(forms, record.state_place)
        return state

    def _is_counted(self, record: Record) -> bool:
        is_rounded = record.array.itemsize == 2 or record.options.moment_bits < 32
        return self._counts or is_rounded

    def _is_blank(self, record: Record) -> bool:
        return not (record.state.arrays or (record.state.step and self._is_counted(record)))

    def publish(self, entries: Entries, indices: Iterable[int]) -> None:
        """Show the state of some records where it is new. An edit to any other entry stands."""
        stepper = self._core._stepper
        self._snapshot = None
        for index in indices:
            record = stepper.records[index]
            shown = self._shown.get(index)
            if self._is_blank(record):
                if shown and shown.tensors:
                    del self._shown[index]
                    entries.pop(record.parameter, None)
            elif shown and shown.tensors and same_objects(shown.sources, _sources(record.state)):
                stepper.open_state(index)
            else:
                self._shown[index] = self._show(index, entries)

    def _show(self, index: int, entries: Entries) -> _Shown:
        """Put a record's state, if it has any, in its entry."""
        stepper = self._core._stepper
        record = stepper.records[index]
        entry = entries.setdefault(record.parameter, {})
        if self._is_blank(record):
            return _Shown(self.values_in(record, entry), {}, [], [])
        tensors = {}
        watcher = None
        if self._is_counted(record):
            counter = record.state.counter.view()  # which only the tensor keeps alive
            watcher = weakref.ref(counter, self._reports.append)
            tensors["step"] = entry["step"] = torch.from_numpy(counter)
        tensors |= self._show_arrays(record, entry)
        stepper.open_state(index)
        addresses = _addresses(tensors.values())
        sources = _sources(record.state)
        return _Shown(self.values_in(record, entry), tensors, addresses, sources, watcher)

    def _show_arrays(self, record: Record, entry: Entry) -> dict[str, torch.Tensor]:
        slots = {slot.name: slot for slot in record.slots}
        tensors = {}
        for form in record.forms():  # what has been converted would no longer be read
            for name in set(form.names) - record.state.arrays.keys():
                entry.pop(self._keys.get(name, name), None)
        for name, array in record.state.arrays.items():
            key = self._keys.get(name, name)
            tensor = entry.get(key)
            holds = isinstance(tensor, torch.Tensor) and not tensor.is_sparse
            if not (holds and plain(tensor).data_ptr() == devices.address(array)):
                local = tensor_over(array)
                tensor = entry[key] = like_parameter(local, record.parameter, slots.get(name))
            tensors[name] = _address_holder(tensor)
        return tensors
