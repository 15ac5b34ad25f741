"""The state of each parameter as plain arrays and numbers, and back."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, float64
from oarlock._engine.declarations import Transform
from oarlock._engine.record import Record
from oarlock._engine.state import State
from oarlock._engine.storage import ENGINE_NAMES, Floats, has_slot
from oarlock._runtime import devices
from oarlock.optimizer._machinery import identity, imports
from oarlock.optimizer._machinery.checks import step_count
from oarlock.optimizer._machinery.parameters import Describer
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.optimizer.lr import LRScheduler
from oarlock.tensor._convert import as_array

BUILD_THE_SAME = "build the same optimizer, with the same options, as the one that saved it"


def _copied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.array(devices.move(each, "cpu"), order="C") for name, each in arrays.items()}


def snapshot(stepper: Stepper, *, copy: bool) -> dict[str, object]:
    """Return the state of each parameter and of the optimizer: live, or copied to host memory."""
    stepper.synchronize()
    states = {}
    for index, record in enumerate(stepper.records):
        state = record.state
        step = state.step
        # A step that was refused or skipped may have made arrays, which hold nothing yet.
        arrays = state.arrays if step or state.opened else {}
        if copy:
            arrays = _copied(arrays)
        elif arrays:
            stepper.open_state(index)
        states[record.key] = {"step": step, **arrays}
    common = stepper.common.arrays
    if not common:
        return {"state": states}
    return {"state": states, "common": _copied(common) if copy else dict(common)}


def check_keys(
    label: str, given: object, required: set[str], optional: set[str], cure: str
) -> None:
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


def _loaded(label: str, saved: Mapping[str, object], forms: list[Floats]) -> dict[str, Array]:
    """Return new arrays on the host, in these forms, for all that was saved in any form."""
    labels = {name: f"{name} in {label}" for form in forms for name in form.names}
    given = {name: as_array(labels[name], saved[name], float64) for name in labels if name in saved}
    for form in forms:
        form.check(given, labels)
    arrays: dict[str, Array] = {}
    for form in forms:
        if form.is_in(given) or form.fallback:
            arrays |= form.copied(given, "cpu")
    return arrays


def _restored(record: Record, saved: Any) -> State:
    """Return a new state for a record, with the values of a snapshot."""
    label = f"the state of parameter {record.key}"
    forms = list(record.forms())
    known = {"step", *ENGINE_NAMES, *(name for form in forms for name in form.names)}
    check_keys(label, saved, {"step"}, known, BUILD_THE_SAME)
    step = step_count(f"the step in {label}", saved["step"], 0)
    if not step and len(saved) == 1:
        return State()
    slots = [slot for slot in record.slots if slot.per != "optimizer"]
    needed = {slot.name for slot in slots if not has_slot(slot.name, slot.fallback, saved)}
    check_keys(label, saved, needed, known, BUILD_THE_SAME)
    arrays = _loaded(label, saved, forms)
    return State(np.array(float(step)), arrays, record.array.shape, opened=not step)


def _restored_common(records: list[Record], states: list[State], saved: Any) -> dict[str, Array]:
    forms = {form.name: form for record in records for form in record.forms(common=True)}
    label = "state_dict['common']"
    stepped = (record for record, state in zip(records, states, strict=True) if state.step)
    needed = {form.name for record in stepped for form in record.forms(common=True)}
    check_keys(label, saved, needed, set(forms), BUILD_THE_SAME)
    return _loaded(label, saved, list(forms.values()))


def _migrated(record: Record, saved: Any) -> object:
    """Convert the state of a kernel that Muon gave to AdamW before states recorded their kind."""
    stages = record.update.rule.stages if record.update else ()
    transformed = any(isinstance(stage, Transform) for stage in stages)
    if not (transformed and record.array.ndim > 2 and "moment2" in saved):
        return saved
    warnings.warn(
        f"the saved run updated parameter {record.key} by AdamW, and Muon now orthogonalizes it "
        "from the same first moment; to go on as before, set orthogonalize=False in its group",
        stacklevel=4,
    )
    return {name.replace("moment1", "moment"): saved[name] for name in saved if name != "moment2"}


def restore(
    state_dict: Any, cls: type, stepper: Stepper, describe: Describer, rate: float | LRScheduler
) -> float | LRScheduler:
    """Load a whole state dict, or none of it, and return the rate or scheduler to go on with."""
    scheduled = isinstance(rate, LRScheduler)
    records = stepper.records
    state_dict = imports.translated(state_dict, cls, records, scheduled=scheduled)
    pace = "LR_Scheduler" if scheduled else "learning_rate"
    cure = (
        "it must come from state_dict(), of an optimizer that has a scheduler only if this one "
        "has; to keep this one's rate, delete 'learning_rate' or 'LR_Scheduler' from it"
    )
    if isinstance(state_dict, Mapping):
        identity.check_kind(state_dict.get("kind"), cls)
    optional = {pace, "skipped_steps", "kind", "settings", "common"}
    check_keys("state_dict", state_dict, {"state"}, optional, cure)
    skipped = _checks.integer("skipped_steps", state_dict.get("skipped_steps", 0), at_least=0)
    with stepper.lock:
        stepper.refresh(describe)
        saved = state_dict["state"]
        cure = "give the optimizer the same parameters, named in the same way"
        check_keys("state_dict['state']", saved, set(stepper.keys), set(), cure)
        if "kind" not in state_dict:
            saved = {record.key: _migrated(record, saved[record.key]) for record in records}
        states = [_restored(record, saved[record.key]) for record in records]
        common = _restored_common(records, states, state_dict.get("common", {}))
        # A warning that is an error must come before any change.
        identity.warn_of_changes(state_dict.get("settings", []), records)
        stepper.synchronize()
        if pace in state_dict and isinstance(rate, LRScheduler):
            rate.set_state_dict(state_dict[pace])
        elif pace in state_dict:
            rate = _checks.real(pace, state_dict[pace], at_least=0)
        stepper.set_states(dict(enumerate(states)))
        stepper.common.arrays = common
        stepper.skipped = skipped
    return rate
