"""An optimizer's records, joined to the executor that steps them."""

import itertools
import math
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, SupportsInt

from oarlock._adapters.base import Chosen
from oarlock._adapters.gradients import converted_for
from oarlock._dtypes import Array
from oarlock._engine.places import executor_for
from oarlock._engine.record import Arguments, Outdated, Record, picked
from oarlock._engine.state import State
from oarlock.optimizer._machinery.parameters import Describer, ParameterList, check_one_place
from oarlock.tensor import SparseRows

if TYPE_CHECKING:
    from oarlock._engine.executor import Executor

_NAMED = 5  # the most parameters that a warning lists
_NONES = itertools.repeat(None)
_steppers: "weakref.WeakSet[Stepper]" = weakref.WeakSet()


class _Orphaned:
    """Stands in for a lock whose thread a fork left behind, perhaps with half a step written."""

    def __enter__(self) -> None:
        raise RuntimeError(
            "this process was forked while another thread was using the optimizer, so its state "
            "may be half updated; fork between steps"
        )

    def __exit__(self, *error: object) -> None:
        pass


def alive() -> list["Stepper"]:
    """Return the stepper of every optimizer."""
    return list(_steppers)


def _orphan_busy_steppers() -> None:
    for stepper in _steppers:
        if isinstance(stepper.lock, _Orphaned) or not stepper.lock.acquire(blocking=False):
            stepper.lock = _Orphaned()
        else:
            stepper.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_orphan_busy_steppers)


def _convert(record: Record, gradient: object) -> Array | SparseRows:
    return converted_for(record.key, gradient, record.array)


class Stepper(ParameterList):
    """Callers hold `lock` around anything but a step, which takes it itself."""

    def __init__(self, records: list[Record], skipped: int = 0) -> None:
        super().__init__(records)
        self.lock: threading.RLock | _Orphaned = threading.RLock()
        self.skipped = skipped
        #: The indices of the records whose parameter or arrays of state may be other objects,
        #: until whoever shows those objects clears it.
        self.touched: set[int] = set()
        #: How many `averaged` blocks are open.
        self.averaging = 0
        #: By the first index of a group, each dict that holds a copy of its settings.
        self._copies: dict[int, list[Arguments]] = {}
        self._executor: Executor | None = None
        _steppers.add(self)

    def __reduce__(self) -> tuple[type, tuple[list[Record], int]]:
        self.check_not_averaging("copying the optimizer")
        self.synchronize()
        return Stepper, (self.records, self.skipped)

    def check_not_averaging(self, action: str) -> None:
        """Refuse an action that would take the averages for the weights of the training."""
        if self.averaging:
            raise RuntimeError(
                f"{action} is refused inside averaged(), where the parameters hold their averages "
                "in place of the weights being trained; leave the block first"
            )

    def _changed(self, indices: Iterable[int]) -> None:
        self._copies.clear()
        for index in indices:
            self.touched.add(index)
            if self._executor and self._executor.place != self.records[index].signature.place:
                self.synchronize()
                self._executor = None
            if self._executor:
                self._executor.forget(index)

    def invalidate(self, index: int) -> None:
        super().invalidate(index)
        self._copies.clear()

    def set_states(self, states: Mapping[int, State]) -> None:
        """Give some records other states."""
        self.synchronize()
        for index, state in states.items():
            self.close_state(index)
            self.records[index].state = state
        self._changed(states)

    def change_multiplier(self, indices: list[int]) -> None:
        """Let the next step see the new rate multiplier of these records' group."""
        for index in indices:
            record = self.records[index]
            own = self.described_with[index]
            factors = record.group["rate_factors"]
            if record.arguments is not record.group:
                factors += record.arguments["rate_factors"][1:]  # those of a callback
                record.arguments["rate_factors"] = factors
            if own is not None:
                _, _, own_factor = own
                record.options.rate_factor = math.prod(factors) * own_factor
        if self._executor:
            self._executor.change_rates(indices)

    def change_numbers(self, indices: list[int], settings: Mapping[str, float]) -> None:
        """Let the next step see a group's new values of settings that only `coefficients` reads."""
        if (copies := self._copies.get(indices[0])) is None:
            records = picked(self.records, indices)
            copies = [each.arguments for each in records if each.arguments is not each.group]
            copies += [each.update.settings for each in records if each.update]
            self._copies[indices[0]] = copies
        for copy in copies:
            copy.update(settings)
        if self._executor:
            self._executor.change_numbers(indices, settings)

    def count_skip(self) -> None:
        """Count a step that the caller has skipped for a gradient that was not finite."""
        self.skipped += 1

    def synchronize(self) -> None:
        """Wait until the records' states may be read, and report what a GPU has found."""
        with self.lock:
            if self._executor:
                self._count_skips(*self._executor.synchronize(), stacklevel=4)
                self._warn_of_rejected(self._executor, stacklevel=4)

    def step(
        self,
        describe: Describer,
        chosen: Chosen,
        gradients: list[object],
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        """Update each chosen parameter whose gradient is not None. See `Executor.step`."""
        if not all(map(operator.is_not, gradients, _NONES)):
            present = [at for at, gradient in enumerate(gradients) if gradient is not None]
            gradients = picked(gradients, present)
            chosen = present if chosen is None else picked(chosen, present)
        adapter = self.adapter
        with self.lock:
            if self.averaging:
                self.check_not_averaging("a step")
            if not gradients:
                return 0
            while True:
                executor = self._executor
                current = adapter.settings(chosen) == picked(self.described_with, chosen)
                if not (executor and current):
                    executor = self._prepared(describe, chosen)
                try:
                    arrays = adapter.arrays(chosen)
                    skipped = adapter.step(executor, chosen, arrays, gradients, rate, unscale)
                    break
                except Outdated as outdated:
                    self.refresh(describe, outdated.indices)
                except BaseException:
                    self._drop_unused_states(chosen)
                    raise
            if executor.has_copied_weights:
                executor.has_copied_weights = False
                self._drop_unused_states(chosen)
            if type(skipped) is int and skipped:  # `synchronize` counts a GPU's skips
                self._count_skips(unscale is None, unscale is not None, stacklevel=5)
            else:
                adapter.written(chosen)
            if executor.rejected:
                self._warn_of_rejected(executor, stacklevel=5)
        return skipped

    def _drop_unused_states(self, chosen: Chosen) -> None:
        """Forget the arrays that a step made in vain, since the weights they copy may change."""
        indices = picked(self._indices, chosen)
        states = {index: self.records[index].state for index in indices}
        unused = [
            at for at, state in states.items() if state.shape is not None and not state.opened
        ]
        if any(not states[index].step for index in unused):
            self.synchronize()  # a GPU may not have counted an earlier step yet
            self.set_states({index: State() for index in unused if not states[index].step})
        if not any(record.state.step or record.state.opened for record in self.records):
            self.common.arrays = {}

    def _prepared(self, describe: Describer, chosen: Chosen) -> "Executor":
        """Return an executor that knows of all that has changed but the arrays."""
        indices = picked(self._indices, chosen)
        settings = zip(indices, self.adapter.settings(chosen), strict=True)
        self.refresh(describe, [at for at, own in settings if own != self.described_with[at]])
        if self._executor is None:
            self.refresh(describe)
            check_one_place(self.records)
            self._executor = executor_for(self.records, self.extents, _convert)
            self._executor.touched = self.touched
        return self._executor

    def _warn_of_rejected(self, executor: "Executor", stacklevel: int) -> None:
        records = picked(self.records, sorted(executor.rejected))
        executor.rejected.clear()
        if names := [record.name or record.key for record in records]:
            others = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            warnings.warn(
                f"the update of parameter {', '.join(names[:_NAMED])}{others} was not finite, so "
                "the affected weights and their state were left as they were",
                RuntimeWarning,
                stacklevel=stacklevel,
            )

    def _count_skips(self, without_scaler: int, with_scaler: int, stacklevel: int) -> None:
        self.skipped += without_scaler + with_scaler
        if without_scaler:
            steps = "a step" if without_scaler == 1 else f"{without_scaler} steps"
            message = f"a gradient was not finite, so the optimizer skipped {steps}"
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
