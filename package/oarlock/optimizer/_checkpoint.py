"""The state of each parameter as plain arrays and numbers, and back."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, float64
from oarlock._engine import Entry, State
from oarlock._runtime import devices
from oarlock.optimizer import _identity, _imports
from oarlock.optimizer._declarations import step_count
from oarlock.optimizer._stepper import Describer, Stepper
from oarlock.optimizer.lr import LRScheduler
from oarlock.tensor._convert import as_array


def snapshot(state: State) -> dict[str, Any]:
    """Return a copy of a parameter's state in host memory."""
    arrays = state.arrays.items() if state.step else ()
    copies = {name: np.array(devices.move(array, "cpu"), order="C") for name, array in arrays}
    return {"step": state.step, **copies}


def check_keys(label: str, given: Any, required: set[str], optional: set[str], cure: str) -> None:
    """Refuse anything but a mapping with these keys."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{label} must be a dict, not {reprlib.repr(given)}")
    missing, unknown = required - given.keys(), given.keys() - required - optional
    faults = [
        f"{fault} {reprlib.repr(sorted(keys, key=str))}"
        for fault, keys in (("lacks", missing), ("has the unexpected", unknown))
        if keys
    ]
    if faults:
        raise ValueError(f"{label} {' and '.join(faults)}; {cure}")


def restored(entry: Entry, saved: Any) -> State:
    """Return a new state for ``entry`` with the values of a snapshot."""
    label, slots = f"the state of parameter {entry.name}", [s for s in entry.slots if s.active]
    shapes = {slot.name: entry.slot_shape(slot) for slot in slots} | {"master": entry.array.shape}
    cure = "build the same optimizer, with the same options, as the one that saved it"
    check_keys(label, saved, {"step"}, set(shapes), cure)
    step = step_count(f"the step in {label}", saved["step"], 0)
    if not step and len(saved) == 1:
        return State()
    needed = {slot.name for slot in slots if slot.fallback not in saved}
    check_keys(label, saved, needed, {"step", *shapes}, cure)
    state = State(step)
    for name in saved.keys() - {"step"}:
        array = as_array(f"{name} in {label}", saved[name], float64)
        if array.dtype not in COMPUTE:
            raise TypeError(f"{name} in {label} must be {FLOAT_NAMES}, not {array.dtype}")
        if array.shape != shapes[name]:
            raise ValueError(
                f"{name} in {label} must have shape {list(shapes[name])}, not {list(array.shape)}"
            )
        state.arrays[name] = devices.move(array, "cpu")
    state.fit(entry, "cpu", copy=True)
    return state


def _migrated(entry: Entry, saved: Any) -> Any:
    """Convert the state of a kernel that Muon gave to AdamW before states recorded their kind."""
    if not (entry.transform and entry.array.ndim > 2 and "moment2" in saved):
        return saved
    warnings.warn(
        f"the saved run updated parameter {entry.name} by AdamW, and Muon now orthogonalizes it "
        "from the same first moment; to go on as before, set orthogonalize=False in its group",
        stacklevel=4,
    )
    return {name.replace("moment1", "moment"): saved[name] for name in saved if name != "moment2"}


def restore(state_dict: Any, cls: type, stepper: Stepper, describe: Describer, rate: Any) -> Any:
    """Load a whole state dict, or none of it, and return the rate or scheduler to go on with."""
    scheduled = isinstance(rate, LRScheduler)
    state_dict = _imports.translated(state_dict, cls, stepper.members, scheduled=scheduled)
    pace = "LR_Scheduler" if scheduled else "learning_rate"
    cure = (
        "it must come from state_dict(), of an optimizer that has a scheduler only if this one "
        "has; to keep this one's rate, delete 'learning_rate' or 'LR_Scheduler' from it"
    )
    if isinstance(state_dict, Mapping):
        _identity.check_kind(state_dict.get("kind"), cls)
    check_keys(
        "state_dict", state_dict, {"state"}, {pace, "skipped_steps", "kind", "settings"}, cure
    )
    skipped = _checks.integer("skipped_steps", state_dict.get("skipped_steps", 0), at_least=0)
    with stepper.lock:
        entries, saved = stepper.entries(describe), state_dict["state"]
        cure = "give the optimizer the same parameters, named in the same way"
        check_keys("state_dict['state']", saved, {entry.name for entry in entries}, set(), cure)
        if "kind" not in state_dict:
            saved = {entry.name: _migrated(entry, saved[entry.name]) for entry in entries}
        states = [restored(entry, saved[entry.name]) for entry in entries]
        # A warning that is an error must come before any change.
        _identity.warn_of_changes(state_dict.get("settings", []), stepper.members)
        stepper.settle()
        if pace in state_dict and scheduled:
            rate.set_state_dict(state_dict[pace])
        elif pace in state_dict:
            rate = _checks.real(pace, state_dict[pace], at_least=0)
        stepper.forget_plan()
        stepper.skipped = skipped
        for member, state in zip(stepper.members, states, strict=True):
            member.state = state
    return rate
