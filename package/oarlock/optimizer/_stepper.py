"""An optimizer's parameters, joined to the engine's plan for them."""

import functools
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from oarlock import _engine as engine
from oarlock._runtime import devices
from oarlock.optimizer import _holders
from oarlock.optimizer._groups import Member
from oarlock.optimizer._sharing import Claim
from oarlock.tensor import Tensor

Describer = Callable[[Member, Any, dict[str, Any]], engine.Entry]
_NAMED = 5  # the most parameters that a warning lists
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


class Stepper:
    """Keeps a plan that matches the parameters, making a new one whenever they change."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.holder = _holders.hold([member.given for member in members])
        self.lock: threading.RLock | _Orphaned = threading.RLock()
        _steppers.add(self)
        self.skipped = 0
        self._positions = {id(member.given): index for index, member in enumerate(members)}
        self._plan: engine.Plan | None = None
        self._settings: list[Any] = []
        self.claim = Claim()
        #: What the claim had as shared when the plan was made.
        self._shared = self.claim.shared

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        return Stepper, (self.members,), {"skipped": self.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.claim.update(self.holder.arrays())

    @functools.cached_property
    def _by_identity(self) -> dict[Hashable, int]:
        return {_holders.identity_of(m.given): index for index, m in enumerate(self.members)}

    def position(self, parameter: Any) -> int | None:
        """Return the index of a parameter, which may be given as another view of its memory."""
        index = self._positions.get(id(parameter))
        if index is None and devices.is_array(parameter):
            return self._by_identity.get(_holders.identity_of(parameter))
        return index

    def arranged(self, pairs: Iterable[Any]) -> list[Any]:
        """Return a gradient or None for each parameter, from (parameter, gradient) pairs."""
        gradients: list[Any] = [None] * len(self.members)
        positions = self._positions
        for pair in pairs:
            if type(pair) not in (tuple, list) or len(pair) != 2:
                raise TypeError(
                    "params_grads must be a list of (parameter, gradient) pairs, but holds a "
                    f"{type(pair).__name__}"
                )
            parameter, gradient = pair
            index = positions.get(id(parameter))
            if index is None and (index := self.position(parameter)) is None:
                raise ValueError(
                    f"a {type(parameter).__name__} in params_grads is not among the optimizer's "
                    "parameters; pass the very objects that it was given, not copies"
                )
            if type(gradient) is Tensor:
                gradient = gradient._data
            if gradients[index] is not None and gradients[index] is not gradient:
                raise ValueError(
                    f"parameter {self.members[index].key} has two gradients; pass their sum"
                )
            gradients[index] = gradient
        return self.holder.unfrozen(gradients)

    def entries(self, describe: Describer) -> list[engine.Entry]:
        """Describe each parameter as it is now, with its own settings laid over its group's."""
        entries = []
        rows = zip(self.members, self.holder.arrays(), self.holder.settings(), strict=True)
        for member, array, (need_clip, regularizer, rate) in rows:
            options = member.options | {"regularizer": regularizer}
            options["rate_factors"] += (rate,)
            if not need_clip:
                options["grad_clip"] = engine.Limits()
            entries.append(describe(member, array, options))
        return entries

    def settle(self) -> None:
        """Bring the members' states up to date."""
        with self.lock:
            if self._plan is not None:
                self._plan.settle()
                self._count_skips(*self._plan.take_skips(), depth=4)
                self._warn_of_spoiled(self._plan, depth=4)

    def forget_plan(self) -> None:
        """Let the next step see changed options or states."""
        with self.lock:
            self.settle()
            self._plan = None

    def retune(self, rows: list[int], settings: dict[int, float]) -> None:
        """Let the next step see these members' new rate factors, and new settings by position."""
        with self.lock:
            if self._plan is not None:
                members, own = self.members, self._settings
                factors = [math.prod(members[i].options["rate_factors"]) * own[i][2] for i in rows]
                self._plan.retune(rows, factors, settings)

    def _clean(self, index: int, gradient: Any) -> Any:
        assert self._plan is not None
        return _holders.cleaned(self.members[index].key, gradient, self._plan.entries[index].array)

    def step(
        self, describe: Describer, gradients: list[Any], rate: float, unscale: float | None
    ) -> Any:
        """Update the parameters, and return what `Plan.step` does."""
        holder = self.holder
        with self.lock:
            arrays, settings = holder.arrays(), holder.settings()
            plan = self._plan
            if plan is None or settings != self._settings or self.claim.shared != self._shared:
                plan = self._replan(describe, arrays, settings)
            try:
                skipped = holder.run(plan, arrays, gradients, self._clean, rate, unscale)
            except engine.Outdated:
                self.forget_plan()
                return self.step(describe, gradients, rate, unscale)
            if type(skipped) is int and skipped:  # a GPU's skips are counted by `settle`
                self._count_skips(unscale is None, unscale is not None, depth=5)
            else:
                holder.written(gradients)
            if plan.spoiled:
                self._warn_of_spoiled(plan, depth=5)
        return skipped

    def _replan(self, describe: Describer, arrays: list[Any], settings: list[Any]) -> engine.Plan:
        self.forget_plan()
        entries = self.entries(describe)
        self.claim.update(arrays)
        self._shared = self.claim.shared
        for index in self._shared:
            entries[index].shared = True
        self._plan = plan = engine.make_plan(entries)
        self._settings = settings
        self.holder.watch(arrays)
        return plan

    def _warn_of_spoiled(self, plan: engine.Plan, depth: int) -> None:
        names = [self.members[row].name or self.members[row].key for row in sorted(plan.spoiled)]
        plan.spoiled.clear()
        if names:
            others = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            warnings.warn(
                f"the update of parameter {', '.join(names[:_NAMED])}{others} was not finite, so "
                "the affected weights and their state were left as they were",
                RuntimeWarning,
                stacklevel=depth,
            )

    def _count_skips(self, unexpected: int, expected: int, depth: int) -> None:
        self.skipped += unexpected + expected
        if unexpected:
            steps = "a step" if unexpected == 1 else f"{unexpected} steps"
            message = f"a gradient was not finite, so the optimizer skipped {steps}"
            warnings.warn(message, RuntimeWarning, stacklevel=depth)
