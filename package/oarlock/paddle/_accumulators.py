"""``_accumulators`` and ``_master_weights``, through which programs read and write the state.

A program that asks for an entry is lent a tensor with a copy of it. Before the state is next used,
it takes whatever has been written, assigned or deleted. After a step, each tensor that the program
still holds is brought up to date. So a program that never looks pays nothing.
"""

import weakref
from collections.abc import Iterator, Mapping, MutableMapping

import numpy as np
import paddle

from oarlock._dtypes import Array, float64
from oarlock._engine.record import Record
from oarlock._engine.storage import MASTER
from oarlock._runtime import devices
from oarlock.paddle import _pdopt
from oarlock.paddle._pdopt import CoreState, Count, Format, Moment
from oarlock.paddle._records import Records, name_of
from oarlock.tensor._convert import convert

_MASTER = Moment(MASTER, MASTER)


class _Loan:
    """An entry that a program has had, or has assigned. With no tensor, it has deleted it."""

    def __init__(self, tensor: "paddle.Tensor | None", lent: Array | None = None) -> None:
        #: Held until the next step, which then leaves only the weak reference.
        self.held = tensor
        self._reference = None if tensor is None else weakref.ref(tensor)
        #: The values that it was lent with, or None if it is the program's own.
        self.lent = lent

    @property
    def is_deletion(self) -> bool:
        return self._reference is None

    @property
    def tensor(self) -> "paddle.Tensor | None":
        return self._reference() if self._reference else None


class LentAccumulators:
    """The entries that programs have had, by the id of the parameter and then by name."""

    def __init__(self, records: Records, form: Format) -> None:
        self.records = records
        self._format = form
        self._loans: dict[int, dict[str, _Loan]] = {}

    def _kept(self, record: Record) -> dict[str, Moment | Count]:
        kept = {each.name: each for each in self._format.kept_by(record)}
        return kept if record.master_type is None else kept | {MASTER: _MASTER}

    def _value(self, record: Record, name: str) -> Array:
        state = _pdopt.read_state(self.records.core, record)
        return np.array(self._format.value(record, state, self._kept(record)[name]))

    def _loan(self, record: Record, name: str) -> _Loan | None:
        return self._loans.get(id(record.parameter), {}).get(name)

    def has(self, record: Record, name: str) -> bool:
        """Say whether a parameter has an entry."""
        if (loan := self._loan(record, name)) is not None:
            return not loan.is_deletion
        return _pdopt.is_started(record) and name in self._kept(record)

    def lend(self, record: Record, name: str, label: str) -> paddle.Tensor:
        """Return the tensor of an entry that the parameter has."""
        loan = self._loan(record, name)
        if loan is None or (tensor := loan.tensor) is None:
            value = self._value(record, name)
            is_on_host = isinstance(self._kept(record)[name], Count) and value.shape == (1,)
            place = None if is_on_host else record.parameter.place  # type: ignore[attr-defined]
            tensor = _pdopt.new_tensor(value, label, place)
            loan = self._loans.setdefault(id(record.parameter), {})[name] = _Loan(tensor, value)
        loan.held = tensor
        return tensor

    def assign(self, record: Record, name: str, value: object) -> None:
        """Give an entry a value, or with None delete it."""
        if not (value is None or isinstance(value, paddle.Tensor)):
            value = _pdopt.new_tensor(_pdopt.host_array(name, value), name)
        self._loans.setdefault(id(record.parameter), {})[name] = _Loan(value)

    def forget_edits(self) -> None:
        """Note that another state has been loaded, which the lent tensors are to show."""
        for loans in self._loans.values():
            for name in [name for name, loan in loans.items() if loan.lent is None]:
                del loans[name]
        self.refresh()

    def _lent_records(self, only: Record | None) -> list[Record]:
        if not self._loans:
            return []
        records = [only] if only else self.records.all
        return [record for record in records if id(record.parameter) in self._loans]

    def take_edits(self, only: Record | None = None) -> None:
        """Have the state take each edit. A parameter's edits that are refused are dropped."""
        for record in self._lent_records(only):
            loans = self._loans.pop(id(record.parameter))
            edits: dict[str, Array | None] = {}
            for name, loan in list(loans.items()):
                if (tensor := loan.tensor) is None:
                    del loans[name]
                    edits |= {name: None} if loan.is_deletion else {}
                    continue
                array = _pdopt.host_array(name, tensor)
                if loan.lent is None or not np.array_equal(array, loan.lent, equal_nan=True):
                    edits[name] = loan.lent = array.copy()
            if edits:
                self._take(record, edits)
            self._loans[id(record.parameter)] = loans

    def refresh(self, only: Record | None = None) -> None:
        """Bring up to date each tensor that the program holds, and forget the others."""
        kept = {}
        for record in self._lent_records(only):
            loans = {}
            for name, loan in self._loans.pop(id(record.parameter)).items():
                loan.held = None
                tensor = loan.tensor
                if tensor is not None and _pdopt.is_started(record) and name in self._kept(record):
                    value = self._value(record, name)
                    new = _pdopt.new_tensor(value, name, tensor.place)
                    paddle.assign(new, tensor)
                    loans[name] = _Loan(tensor, value)
                    loans[name].held = None
            if loans:
                kept[id(record.parameter)] = loans
        self._loans = self._loans | kept if only else kept

    def _take(self, record: Record, edits: dict[str, Array | None]) -> None:
        core = self.records.core
        live = core.state_of(record.parameter)
        step = live["step"]  # which also has the record follow its parameter
        kept = self._kept(record)
        given = {name: array for name, array in edits.items() if array is not None}
        for name, array in given.items():
            label = f"{name} of parameter {name_of(record)}"
            if name not in kept:
                raise ValueError(f"{label} was assigned, but with these options there is none")
            if array.shape != (shape := _pdopt.shape_of(record, kept[name])):
                raise ValueError(f"{label} must have shape {[*shape]}, not {[*array.shape]}")
        deleted = (edits.keys() - given.keys()) & kept.keys()
        if any(isinstance(kept[name], Count) for name in deleted):
            step = 0
        if counts := {n: array for n, array in given.items() if isinstance(kept[n], Count)}:
            step = self._step_for(record, step, counts)
        slots = {slot.name for slot in record.slots} | {MASTER}
        moments = {n: m.slot for n, m in kept.items() if isinstance(m, Moment) and m.slot in slots}
        state: CoreState = {"step": step}
        is_resized = record.state.shape not in (None, record.array.shape)
        if deleted or is_resized:
            if not given and deleted >= kept.keys() - {MASTER}:
                live.clear()
                return
            if not is_resized:
                dropped = {moments.get(name) for name in deleted} | {"step"}
                old = _pdopt.read_state(core, record)
                state |= {name: value for name, value in old.items() if name not in dropped}
            live.clear()
        state |= {moments[name]: array for name, array in given.items() if name in moments}
        if MASTER in given:  # Paddle's next step would copy it to the weights
            weights = convert(given[MASTER], record.array.dtype)
            record.parameter.set_value(_pdopt.new_tensor(weights, MASTER))  # type: ignore[attr-defined]
        _pdopt.write_state(core, record, state)

    def _step_for(self, record: Record, step: int, edited: dict[str, Array]) -> int:
        """Return the step count for which some of Paddle's powers stand."""
        form = self._format
        counts = {count.name: form.value(record, {"step": step}, count) for count in form.counts}
        step, agree = form.step_in(record, counts | edited)
        for count in form.counts:
            if count.name in edited:
                expected = convert(form.value(record, {"step": step}, count), float64)
                found = convert(devices.move(edited[count.name], "cpu"), float64)
                agree &= np.allclose(found, expected, rtol=1e-2, atol=1e-29)
        if not agree:
            raise ValueError(
                f"{list(counts)} of parameter {name_of(record)} all follow from one step count, "
                "so they must be set together, to their values after a whole number of steps"
            )
        return step


class Column(MutableMapping[str, paddle.Tensor]):
    """One accumulator, or the master weights, of all parameters, by Paddle's name for each."""

    def __init__(self, lender: LentAccumulators, name: str, shown_name: str = "") -> None:
        self._lender = lender
        self._name = name
        self._shown_name = shown_name

    def _record(self, key: str) -> Record | None:
        return self._lender.records.named(_pdopt.MASTER_SUFFIX.sub("", key))

    def __contains__(self, key: object) -> bool:
        record = self._record(key) if isinstance(key, str) else None
        return record is not None and self._lender.has(record, self._name)

    def __getitem__(self, key: str) -> paddle.Tensor:
        if key not in self or (record := self._record(key)) is None:
            raise KeyError(key)
        holder = _pdopt.holder_name(record)
        label = holder if self._name == MASTER else f"{holder}_{self._shown_name}_0"
        return self._lender.lend(record, self._name, label)

    def __setitem__(self, key: str, value: "paddle.Tensor | None") -> None:
        if (record := self._record(key)) is None:
            raise KeyError(f"the optimizer has no parameter named {key!r}")
        self._lender.assign(record, self._name, value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = None

    def __iter__(self) -> Iterator[str]:
        key_of = name_of if self._name == MASTER else _pdopt.holder_name
        records = self._lender.records.all
        return iter([key_of(record) for record in records if self._lender.has(record, self._name)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __bool__(self) -> bool:
        return any(self._lender.has(record, self._name) for record in self._lender.records.all)

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        for key in self:
            del self[key]

    def replace(self, entries: Mapping[str, paddle.Tensor]) -> None:
        """Have these entries and no others."""
        entries = dict(entries)
        if unknown := [key for key in entries if self._record(key) is None]:
            raise KeyError(f"the optimizer has no parameter named {unknown[0]!r}")
        self.clear()
        self.update(entries)


class Accumulators(MutableMapping[str, MutableMapping[str, paddle.Tensor]]):
    """Each accumulator by its name. As in Paddle, any other name gives a dict for a subclass."""

    def __init__(
        self,
        lender: LentAccumulators,
        names: Mapping[str, str],
        own: dict[str, dict[str, paddle.Tensor]],
    ) -> None:
        self._columns = {shown: Column(lender, name, shown) for shown, name in names.items()}
        self._own = own

    def __contains__(self, name: object) -> bool:
        return name in self._own or bool(self._columns.get(name))  # type: ignore[call-overload]

    def __getitem__(self, name: str) -> MutableMapping[str, paddle.Tensor]:
        return self._columns[name] if name in self._columns else self._own.setdefault(name, {})

    def __setitem__(self, name: str, entries: MutableMapping[str, paddle.Tensor]) -> None:
        if name in self._columns:
            self._columns[name].replace(entries)
        else:
            self._own[name] = dict(entries)

    def __delitem__(self, name: str) -> None:
        if name in self._columns:
            self._columns[name].clear()
        else:
            del self._own[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in (*self._columns, *self._own) if name in self])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        for name in self:
            del self[name]

    def replace(self, columns: Mapping[str, Mapping[str, paddle.Tensor]]) -> None:
        """Have these accumulators and no others."""
        copies = {name: dict(entries) for name, entries in columns.items()}
        self.clear()
        self.update(copies)
