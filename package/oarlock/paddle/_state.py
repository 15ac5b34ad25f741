"""The state of a front's parameters: its state dict, its open mappings and its copies."""

import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

import paddle

from oarlock._engine.record import Record
from oarlock._engine.storage import EMA, MASTER
from oarlock._runtime import devices
from oarlock.optimizer._machinery import imports
from oarlock.paddle import _pdopt
from oarlock.paddle._accumulators import Accumulators, Column, LentAccumulators
from oarlock.paddle._front import StateDict
from oarlock.paddle._pdopt import CoreState, Format
from oarlock.paddle._records import name_of
from oarlock.paddle._settings import Following

#: What `Following._attach` and `Stateful._attach` make, and a step leaves behind.
_ATTACHED = ("_records", "_core", "_reading", "_lender", "_followed_groups")


class Stateful(Following):
    """The core holds the state. Paddle's forms of it are made when they are asked for."""

    _format: ClassVar[Format] = Format()

    _accumulators_holder: StateDict

    def __init__(self, arguments: dict[str, Any]) -> None:
        #: The accumulators that a subclass adds.
        self._own_accumulators: dict[str, dict[str, paddle.Tensor]] = {}
        super().__init__(arguments)

    def _attach(self) -> None:
        super()._attach()
        self._lender = LentAccumulators(self._records, self._format)

    def _prefix(self) -> str:
        return "" if self._name is None else f"{self._name}_"

    @property
    def _accumulators(self) -> Accumulators:
        names = {self._prefix() + name: name for name in self._format.names}
        return Accumulators(self._lender, names, self._own_accumulators)

    @_accumulators.setter
    def _accumulators(self, columns: Mapping[str, Mapping[str, paddle.Tensor]]) -> None:
        if self._is_built:
            self._accumulators.replace(columns)

    @property
    def _master_weights(self) -> Column:
        return Column(self._lender, MASTER)

    @_master_weights.setter
    def _master_weights(self, entries: Mapping[str, paddle.Tensor]) -> None:
        if self._is_built:
            self._master_weights.replace(entries)

    def _started(self) -> list[Record]:
        """Return the records that have state, with all edits taken. The caller holds the lock."""
        self._core._stepper.check_not_averaging("saving or copying the optimizer")
        self._follow()
        self._take_edits()
        self._core._stepper.synchronize()
        return list(filter(_pdopt.is_started, self._records.all))

    def _may_add_accumulators(self) -> bool:
        return bool(self._own_accumulators) or self._is_hooked()

    def _take_edits(self) -> None:
        """Have the state take whatever a program has put in Paddle's mappings."""
        if self._accumulators_holder and not self._may_add_accumulators():
            self._load_state(dict(self._accumulators_holder))
        self._lender.take_edits()

    def _own_tensors(self) -> dict[str, paddle.Tensor]:
        columns = self._own_accumulators.values()
        return {tensor.name: tensor for column in columns for tensor in column.values()}

    def state_dict(self) -> StateDict:
        saved: StateDict = {}
        masters = {}
        with self._core._stepper.lock, self._core._stepper.adapter.in_order():
            records = self._started()
            if len({name_of(record) for record in records}) < len(records):
                raise ValueError("two parameters have the same name, so their keys would clash")
            for record in records:
                state = _pdopt.read_state(self._core, record)
                holder = _pdopt.holder_name(record)
                for name, array in self._format.exported(record, state):
                    key = f"{holder}_{self._prefix()}{name}_0"
                    saved[key] = _pdopt.new_tensor(array, key)
                if MASTER in state:
                    master = devices.move(state[MASTER], "cpu")
                    masters[name_of(record)] = _pdopt.new_tensor(master, holder)
        saved |= self._accumulators_holder
        for key, tensor in self._own_tensors().items():
            saved[key] = _pdopt.new_tensor(_pdopt.host_array(key, tensor), key)
        return saved | ({"master_weights": masters} if masters else {}) | self._saved_rate()

    def get_opti_var_name_list(self) -> list[str]:
        return [key for key in self.state_dict() if key not in ("master_weights", "LR_Scheduler")]

    def _load_state(self, state_dict: StateDict) -> None:
        masters = state_dict.pop("master_weights", {})
        names = [*self._format.names, "step", EMA]
        saved, others = _pdopt.parsed(state_dict, self._prefix(), names)
        if others and not self._may_add_accumulators():
            raise ValueError(
                f"state_dict has the unexpected {reprlib.repr(list(others))}; build the same "
                "optimizer, with the same options and name, as the one that saved it"
            )
        for name, master in masters.items():
            saved.setdefault(name, {})[MASTER] = master
        with self._core._stepper.lock:
            self._follow()
            self._core._stepper.refresh(self._core._describe)
            owners = imports.paddle_owners(list(saved), self._records.all)
            states = {}
            for name, values in saved.items():
                arrays = {key: _pdopt.host_array(key, value) for key, value in values.items()}
                states[owners[name].key] = self._format.imported(owners[name], arrays)
            self._restore(states)
        for key, tensor in self._own_tensors().items():
            if key in others:
                tensor.set_value(others.pop(key))
        self._accumulators_holder = others  # from which Paddle fills those that are made later

    def _restore(self, states: dict[str, CoreState], skipped: int | None = None) -> None:
        """Give the records with these keys their states, and the others none."""
        everyones = {record.key: {"step": 0} for record in self._records.all} | states
        skipped = self._core.skipped_steps if skipped is None else skipped
        self._core.set_state_dict({"state": everyones, "skipped_steps": skipped})
        self._records.forget_parked()
        self._lender.forget_edits()

    def __getstate__(self) -> dict[str, Any]:
        with self._core._stepper.lock:
            self._started()
            saved = self._core.state_dict()
        states = [(record.parameter, saved["state"][record.key]) for record in self._records.all]
        kept = {name: value for name, value in vars(self).items() if name not in _ATTACHED}
        return kept | {"helper": None, "_saved": (states, saved["skipped_steps"])}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        states, skipped = self.__dict__.pop("_saved")
        self._attach()
        self._follow()
        stepper = self._core._stepper
        keys = [stepper.records[stepper.find("a parameter", each)].key for each, _ in states]
        self._restore(dict(zip(keys, (state for _, state in states), strict=True)), skipped)
