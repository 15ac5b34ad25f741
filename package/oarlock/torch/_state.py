"""An optimizer's ``state``, as tensors that share memory with the state of its records.

A program may write into those tensors, replace or remove them, or replace the dicts that hold
them. Each step looks for the last two kinds of edit, and has the records follow.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from oarlock._adapters import dtensors
from oarlock._adapters.torch import plain
from oarlock._dtypes import Array, bfloat16, float64
from oarlock._engine.declarations import REDUCED_AXES, SINGLE
from oarlock._engine.record import ActiveSlot, Record, shape_per
from oarlock._engine.state import SlotArray, State
from oarlock._runtime import devices
from oarlock.optimizer import Optimizer
from oarlock.optimizer._machinery.checks import step_count
from oarlock.tensor._convert import as_array
from oarlock.torch._groups import same_objects

#: The state of one parameter, and that of all of them.
Entry = dict[str, Any]
Entries = MutableMapping[Any, Entry]

#: torch's keys for the slots of Adam and its kin.
MOMENTS = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq"}

_flatten = itertools.chain.from_iterable


class _Shown(NamedTuple):
    """What one record's entry held when the two last agreed."""

    entry: Entry
    keys: list[str]
    values: list[object]
    #: The tensors that hold the record's arrays, those arrays, and where they lie.
    tensors: dict[str, torch.Tensor]
    arrays: dict[str, Array]
    addresses: list[int]


def tensor_over(array: Array) -> torch.Tensor:
    """Return a tensor that shares an array's memory."""
    narrow = array.dtype == bfloat16
    source = array.view(np.int16) if narrow else array
    tensor = (
        torch.from_numpy(source) if isinstance(source, np.ndarray) else torch.from_dlpack(source)
    )
    return tensor.view(torch.bfloat16) if narrow else tensor


def _like_parameter(
    local: torch.Tensor, parameter: torch.Tensor, slot: ActiveSlot | None
) -> torch.Tensor:
    """Undo `plain`: return a slot, or the master weights, as complex or distributed."""
    per, laps = (slot.per, slot.history) if slot else ("element", None)
    if per in SINGLE:
        return local
    if (
        parameter.is_complex()
        and per == "element"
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
    return dtensors.around(local, parameter, placements, (laps, *shape) if laps else shape)


def _address_holder(tensor: torch.Tensor) -> torch.Tensor:
    return dtensors.local_part(tensor) if dtensors.is_distributed(tensor) else tensor


class Mirror:
    """Keeps a mapping of entries and the states of a core's records the same."""

    def __init__(self, core: Optimizer, keys: Mapping[str, str], *, counts: bool) -> None:
        self._core = core
        #: The key in an entry of each slot whose name differs.
        self._keys = keys
        #: Whether an entry has a "step" where that changes no result.
        self._counts = counts
        self._shown: dict[int, _Shown] = {}
        #: All that was in the mapping when it was last found to agree, in flat lists.
        self._entries: Entries | None = None
        self._outer: list[object] = []
        self._inner: list[object] = []
        self._holders: list[torch.Tensor] = []
        self._addresses: list[int] = []

    def forget(self) -> None:
        """Note that the core has new records, with no state."""
        self._shown.clear()
        self._entries = None

    def is_current(self, entries: Entries) -> bool:
        """Say, quickly, whether nothing has been replaced since `snapshot`."""
        return (
            entries is self._entries
            and same_objects([*entries, *entries.values()], self._outer)
            and same_objects(list(_flatten(map(dict.values, entries.values()))), self._inner)
            and list(map(torch.Tensor.data_ptr, self._holders)) == self._addresses
        )

    def snapshot(self, entries: Entries) -> None:
        """Remember a mapping that agrees with the records, unless it is too unusual to compare."""
        self._entries = None
        if all(isinstance(entry, dict) for entry in entries.values()):
            self._entries = entries
            self._outer = [*entries, *entries.values()]
            self._inner = list(_flatten(map(dict.values, entries.values())))
            self._holders = list(_flatten(each.tensors.values() for each in self._shown.values()))
            self._addresses = list(_flatten(each.addresses for each in self._shown.values()))

    def _is_unchanged(self, index: int, entry: Entry | None) -> bool:
        shown = self._shown.get(index)
        if shown is None:
            return not entry
        return (
            entry is shown.entry
            and list(entry) == shown.keys
            and same_objects(list(entry.values()), shown.values)
            and [tensor.data_ptr() for tensor in shown.tensors.values()] == shown.addresses
        )

    def take(self, entries: Entries, indices: Iterable[int]) -> None:
        """Have some records follow their entries, or refuse them all."""
        stepper, records = self._core._stepper, self._core._stepper.records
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
        stepper.set_states(states)
        for index in found:
            self._shown.pop(index, None)
        self.publish(entries, sorted(index for index, entry in found.items() if entry))
        stepper.touched.difference_update(found)

    def _array(self, record: Record, slot: SlotArray, value: object) -> Array:
        key = self._keys.get(slot.name, slot.name)
        label = f"{key} in the state of parameter {record.key}"
        if isinstance(value, torch.Tensor):
            value = plain(value.to_dense() if value.is_sparse else value)
        array = as_array(label, value, float64)
        if array.size == 1 and not slot.shape:
            array = array.reshape(())
        if array.shape != slot.shape:
            raise ValueError(f"{label} has shape {list(array.shape)}, not {list(slot.shape)}")
        writable = not isinstance(array, np.ndarray) or array.flags.writeable
        return array if writable else array.copy()

    def state_from(self, record: Record, entry: Entry | None) -> State:
        """Return a state that uses an entry's tensors, or copies of any that the kernels cannot."""
        if not entry:
            return State()
        slots, arrays = list(record.slot_arrays()), {}
        for slot in slots:
            value = entry.get(self._keys.get(slot.name, slot.name))
            if value is not None:
                arrays[slot.name] = self._array(record, slot, value)
        # Two slots that are given one tensor must not go on sharing it.
        for first, second in itertools.combinations(arrays, 2):
            if devices.address(arrays[first]) == devices.address(arrays[second]):
                arrays[second] = devices.copy(arrays[second])
        if not arrays and "step" not in entry:  # it holds only what its program keeps there
            return State()
        step = entry.get("step", 1)
        step = step_count("step", step.item() if isinstance(step, torch.Tensor) else step, 0)
        state = State(np.array(float(step)), arrays, record.array.shape, opened=True)
        state.fit(slots, record.state_place)
        return state

    def publish(self, entries: Entries, indices: Iterable[int]) -> None:
        """Make the entries of some records show their state."""
        stepper = self._core._stepper
        for index in indices:
            record = stepper.records[index]
            state, parameter = record.state, record.parameter
            counts = self._counts or record.array.itemsize == 2
            if not (state.arrays or (counts and state.step)):
                if self._shown.pop(index, None):
                    entries.pop(parameter, None)
                elif entry := entries.get(parameter):
                    self._shown[index] = _Shown(
                        entry, list(entry), list(entry.values()), {}, {}, []
                    )
                continue
            entry = entries.get(parameter)
            if entry is None:
                entry = entries[parameter] = {}
            if counts:
                entry["step"] = torch.from_numpy(state.counter)
            self._shown[index] = self._show_arrays(record, entry)
            stepper.open_state(index)
        self._entries = None

    def _show_arrays(self, record: Record, entry: Entry) -> _Shown:
        slots, tensors = {slot.name: slot for slot in record.slots}, {}
        for name, array in record.state.arrays.items():
            key = self._keys.get(name, name)
            tensor = entry.get(key)
            holds = isinstance(tensor, torch.Tensor) and not tensor.is_sparse
            if not (holds and plain(tensor).data_ptr() == devices.address(array)):
                local = tensor_over(array)
                tensor = entry[key] = _like_parameter(local, record.parameter, slots.get(name))
            tensors[name] = _address_holder(tensor)
        addresses = list(map(operator.methodcaller("data_ptr"), tensors.values()))
        return _Shown(
            entry, list(entry), list(entry.values()), tensors, record.state.arrays, addresses
        )
