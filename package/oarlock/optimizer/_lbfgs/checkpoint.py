"""A history as plain arrays under the parameters' names, and back."""

from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, float64
from oarlock._runtime import devices
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Space
from oarlock.optimizer._machinery.checkpoint import BUILD_THE_SAME, check_keys
from oarlock.tensor._convert import as_array


def snapshot(space: Space, history: History, master: Array, *, copy: bool) -> dict[str, object]:
    """Return copies in host memory, or else views of the history."""
    count = len(history.products)
    vectors = {"point": history.point, "gradient": history.gradient, "master": master}
    vectors |= {"moves": history.moves[:count], "changes": history.changes[:count]}
    state: dict[str, Any] = {record.key: {} for record in space.records}
    for name, vector in vectors.items():
        for own, part in zip(state.values(), space.parts(vector), strict=True):
            own[name] = np.array(devices.move(part, "cpu"), order="C") if copy else part
    shared = {"products": history.products.copy(), "projections": history.projections.copy()}
    return {"state": state, "history": shared | {"oldest": history.oldest}}


def _array(label: str, saved: Any, name: str, shape: tuple[int, ...]) -> Array:
    array: Array = devices.move(as_array(f"{name} in {label}", saved[name], float64), "cpu")
    if array.shape != shape:
        raise ValueError(f"{name} in {label} must have shape {[*shape]}, not {[*array.shape]}")
    return array


def restored(space: Space, state: Any, shared: Any, limit: int) -> tuple[History, Array]:
    """Return the history and the master weights of a snapshot, having checked it."""
    label = "state_dict['history']"
    check_keys(label, shared, {"products", "projections", "oldest"}, set(), BUILD_THE_SAME)
    check_keys(
        "state_dict['state']", state, {each.key for each in space.records}, set(), BUILD_THE_SAME
    )
    count = as_array("projections", shared["projections"]).size
    oldest = _checks.integer("oldest", shared["oldest"], at_least=0)
    if count > limit or (oldest and not oldest < count == limit):
        raise ValueError(
            f"a history of {count} pairs does not fit history_size={limit}; {BUILD_THE_SAME}"
        )
    products = _array(label, shared, "products", (count, count)).astype(float64)
    projections = _array(label, shared, "projections", (count,)).astype(float64)
    leads = {"point": (), "gradient": (), "master": (), "moves": (count,), "changes": (count,)}
    vectors = {name: np.empty((*lead, space.size), space.real) for name, lead in leads.items()}
    for record, span in zip(space.records, space.spans, strict=True):
        label = f"the state of parameter {record.key}"
        saved = state[record.key]
        check_keys(label, saved, set(leads), {"step"}, BUILD_THE_SAME)  # TorchOptimizer adds a step
        for name, lead in leads.items():
            array = _array(label, saved, name, (*lead, *record.array.shape))
            vectors[name][..., span] = array.reshape(*lead, record.array.size)
    master = vectors.pop("master")
    return History(**vectors, products=products, projections=projections, oldest=oldest), master
