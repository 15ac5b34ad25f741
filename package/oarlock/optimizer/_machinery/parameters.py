"""An optimizer's records, kept true to the parameters that they describe."""

import dataclasses
import reprlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock._adapters import Adapter, adapter_for, identity_of
from oarlock._adapters.base import Chosen
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array
from oarlock._engine.record import Options, Record, Update, picked
from oarlock._engine.state import State
from oarlock._runtime import devices, layout, overlap
from oarlock.tensor import Tensor
from oarlock.tensor._tensor import Settings

#: Works out what a record's arguments mean for a parameter, its array and its own settings.
Describer = Callable[[Record, object, Array, Settings], tuple[Options, Update | None]]
NO_PARAMETERS = "the optimizer has no parameters; pass parameters= when making it"
PAIR_TYPES: set[type] = {tuple, list}


@dataclasses.dataclass(slots=True)
class Arranged:
    """Some parameters, and the gradient that was given for each."""

    chosen: Chosen
    gradients: list[object]


class Change(NamedTuple):
    """What a record is to become. Making one changes nothing."""

    record: Record
    parameter: object
    array: Array
    own: Settings
    options: Options
    update: Update | None

    def apply_to(self, record: Record) -> None:
        """Make a record describe the parameter."""
        record.parameter = self.parameter
        record.array = self.array
        record.signature = layout.signature_of(self.array)
        record.options = self.options
        record.update = self.update


def check_writable(label: str, array: Array) -> None:
    """Refuse an array that cannot be updated in place."""
    if array.dtype not in COMPUTE:
        raise TypeError(f"{label} must be {FLOAT_NAMES}, not {array.dtype}")
    if overlap.with_itself(array):
        raise ValueError(f"the elements of {label} share memory; pass a copy")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{label} is read-only; pass a copy")


def check_one_place(members: Iterable[Record | Change]) -> None:
    """Refuse parameters that one pass cannot update together."""
    places = {devices.place_of(each.array): each for each in members}
    if len(places) > 1:
        keys = [(each.record if isinstance(each, Change) else each).key for each in places.values()]
        found = " and ".join(
            f"{key} is on {place}" for key, place in zip(keys, places, strict=True)
        )
        raise ValueError(f"parameters must be on one device, but {found}; move them")


def _change(
    describe: Describer, record: Record, parameter: object, array: Array, own: Settings
) -> Change:
    check_writable(f"parameter {record.key}", array)
    return Change(record, parameter, array, own, *describe(record, parameter, array, own))


class ParameterList:
    """Whatever is done to some of the parameters costs only their share."""

    def __init__(self, records: list[Record]) -> None:
        self.records: list[Record] = []
        self.adapter: Adapter = adapter_for([record.parameter for record in records])
        #: The slots per optimizer.
        self.common = records[0].common if records else State()
        #: Of each parameter by its index, and of each array of state that a user has had.
        self.extents = overlap.Extents()
        #: The own settings of each parameter when its record was described; None until it is.
        self.described_with: list[Settings | None] = []
        self.keys: dict[str, int] = {}
        #: The arrays of each state that are among the extents.
        self._opened: dict[int, dict[str, Array]] = {}
        self._indices: list[int] = []
        #: The index of each parameter, by the ``id`` of the object that was given.
        self.by_id: dict[int, int] = {}
        self._by_identity: dict[Hashable, int] = {}
        for record in records:
            self._append(record)

    def _append(self, record: Record) -> None:
        index = len(self.records)
        self.records.append(record)
        self.described_with.append(None)
        self._indices.append(index)
        self.keys[record.key] = index
        self.by_id[id(record.parameter)] = index
        self._by_identity[identity_of(record.parameter)] = index

    def _changed(self, indices: Iterable[int]) -> None:
        """React to records that have just been added or changed."""

    def index_of(self, parameter: object) -> int | None:
        """Return the index of a parameter, which may be given as another view of its memory."""
        index = self.by_id.get(id(parameter))
        if index is None and devices.is_array(parameter):
            return self._by_identity.get(identity_of(parameter))
        return index

    def find(self, argument: str, parameter: object) -> int:
        """Return the index of a parameter that is given as an object or by name."""
        if not isinstance(parameter, str):
            index = self.index_of(parameter)
        elif (index := self.keys.get(parameter)) is None:
            named = [at for at, record in enumerate(self.records) if record.name == parameter]
            if len(named) > 1:
                raise ValueError(f"several parameters are named {parameter!r}; pass the object")
            index = named[0] if named else None
        if index is None:
            raise ValueError(
                f"{argument} {reprlib.repr(parameter)} is not among the optimizer's parameters; "
                "pass the very object that it was given, or its name"
            )
        return index

    def paired(self, arranged: Arranged) -> list[tuple[Any, Any]]:
        """Return each chosen parameter with its gradient."""
        parameters = [record.parameter for record in picked(self.records, arranged.chosen)]
        return list(zip(parameters, arranged.gradients, strict=True))

    def arranged(self, pairs: list[tuple[Any, Any]] | Arranged) -> tuple[Chosen, list[object]]:
        """Return the indices of some parameters in order, and their gradients for a step."""
        if isinstance(pairs, Arranged):
            return pairs.chosen, self.adapter.unfrozen(pairs.chosen, pairs.gradients)
        by_id = self.by_id
        indices = []
        gradients = []
        for pair in pairs:
            try:
                parameter, gradient = pair if type(pair) in PAIR_TYPES else []
            except ValueError:
                raise TypeError(
                    "params_grads must be a list of (parameter, gradient) pairs, but holds a "
                    f"{type(pair).__name__}"
                ) from None
            indices.append(by_id.get(id(parameter), -1))
            gradients.append(gradient)
        chosen: Chosen = indices
        if indices == self._indices:
            chosen = None
        elif len(indices) != 1 or indices[0] < 0:
            chosen, gradients = self._sorted(pairs, indices)
        return chosen, self.adapter.unfrozen(chosen, gradients)

    def _sorted(
        self, pairs: Sequence[Sequence[object]], indices: list[int]
    ) -> tuple[list[int], list[object]]:
        """Put pairs in the order of the parameters, which that of a sum must not depend on."""
        found: dict[int, object] = {}
        for (parameter, gradient), known in zip(pairs, indices, strict=True):
            index = known if known >= 0 else self.index_of(parameter)
            if index is None:
                raise ValueError(
                    f"a {type(parameter).__name__} in params_grads is not among the optimizer's "
                    "parameters; pass the very objects that it was given, not copies"
                )
            if type(gradient) is Tensor:
                gradient = gradient._data
            if found.get(index) is not None and found[index] is not gradient:
                raise ValueError(
                    f"parameter {self.records[index].key} has two gradients; pass their sum"
                )
            found[index] = gradient
        chosen = sorted(found)
        return chosen, [found[index] for index in chosen]

    def add(self, describe: Describer, records: list[Record]) -> None:
        """Add records at the end, or refuse them all."""
        parameters = [record.parameter for record in records]
        for record in records:
            if self.index_of(record.parameter) is not None:
                raise ValueError(
                    f"parameter {record.name or reprlib.repr(record.parameter)} is in another "
                    "group already"
                )
        if self.records:
            self.refresh(describe, [0])
        # Asking for the first parameter's kind of adapter refuses a mixture.
        first = [record.parameter for record in self.records[:1]]
        trial = adapter_for(first + parameters)
        new = list(range(len(first), len(first) + len(records)))
        members = zip(records, parameters, trial.arrays(new), trial.settings(new), strict=True)
        numbered = enumerate(members, len(self.records))
        changes = {index: _change(describe, *member) for index, member in numbered}
        check_one_place([*self.records[:1], *changes.values()])
        self._check_apart(describe, changes)
        if first:
            self.adapter.extend(parameters)
        else:
            self.adapter = trial
        for record in records:
            self._append(record)
        self._commit(changes)

    def replacement(self, describe: Describer, index: int, parameter: object) -> Change:
        """Check a parameter that is to take the place of another, for `replace`."""
        record = self.records[index]
        if self.index_of(parameter) not in (None, index):
            raise ValueError("new is among the optimizer's parameters already")
        trial = adapter_for([record.parameter, parameter])
        change = _change(describe, record, parameter, trial.arrays([1])[0], trial.settings([1])[0])
        self._check_apart(describe, {index: change})
        return change

    def replace(self, index: int, change: Change, state: State) -> None:
        """Give a record another parameter, and the state for it."""
        record = self.records[index]
        self.adapter.replace(index, change.parameter)
        del self.by_id[id(record.parameter)]
        self._by_identity.pop(identity_of(record.parameter), None)
        self.by_id[id(change.parameter)] = index
        self._by_identity[identity_of(change.parameter)] = index
        self.close_state(index)
        record.state = state
        self._commit({index: change})

    def refresh(self, describe: Describer, chosen: Chosen = None) -> None:
        """Describe anew each chosen parameter whose array or own settings have changed."""
        changes = self._found_changes(describe, chosen)
        if changes:
            self._check_apart(describe, changes)
            self._commit(changes)

    def invalidate(self, index: int) -> None:
        """Have a record described anew before it is next used, as its arguments have changed."""
        self.described_with[index] = None

    def _found_changes(self, describe: Describer, chosen: Chosen) -> dict[int, Change]:
        indices = picked(self._indices, chosen)
        members = zip(
            indices, self.adapter.arrays(chosen), self.adapter.settings(chosen), strict=True
        )
        changes = {}
        for index, array, own in members:
            record = self.records[index]
            if own != self.described_with[index] or layout.signature_of(array) != record.signature:
                changes[index] = _change(describe, record, record.parameter, array, own)
        return changes

    def _clash(self, changes: dict[int, Change]) -> str | None:
        """Return the key of a parameter that would share memory with another."""
        new = overlap.Extents()
        for index, change in changes.items():
            new.set(index, change.array)
        near = [at for at in self.extents.meeting(new) if isinstance(at, int) and at not in changes]
        records = [self.records[at] for at in near] + [each.record for each in changes.values()]
        arrays = [self.records[at].array for at in near] + [each.array for each in changes.values()]
        clash = overlap.among(arrays)
        return None if clash is None else records[clash].key

    def _check_apart(self, describe: Describer, changes: dict[int, Change]) -> None:
        """Refuse changes after which parameters overlap. Add any others that explain a clash."""
        if self._clash(changes) is None:
            return
        others = [index for index in self._indices if index not in changes]
        changes |= self._found_changes(describe, others)  # two may have swapped their memory
        if (key := self._clash(changes)) is not None:
            raise ValueError(
                f"parameter {key} overlaps another in memory; give each its own memory, or pass "
                "the same object for both to tie them"
            )

    def _commit(self, changes: dict[int, Change]) -> None:
        for index, change in changes.items():
            change.apply_to(change.record)
            change.record.shard = self.adapter.shard_of(index)
            self.described_with[index] = change.own
            self.extents.set(index, change.array)
            self.adapter.watch(index, change.array)
        self._changed(sorted(changes))

    def open_state(self, index: int) -> None:
        """Note that a user has a record's arrays of state, so that a gradient may lie in one."""
        state = self.records[index].state
        state.opened = True
        if self._opened.get(index) is not state.arrays:
            self._opened[index] = state.arrays
            for name, array in state.arrays.items():
                self.extents.set((index, name), array)

    def close_state(self, index: int) -> None:
        """Note that a record's arrays of state are about to be dropped."""
        for name in self._opened.pop(index, ()):
            self.extents.set((index, name), None)
