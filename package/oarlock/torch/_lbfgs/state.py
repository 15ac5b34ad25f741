"""The progress of L-BFGS under torch's keys, and back."""

import numpy as np
import torch

from oarlock import _checks
from oarlock._dtypes import Array, float64
from oarlock._runtime import devices
from oarlock.optimizer._lbfgs.history import History
from oarlock.optimizer._lbfgs.objective import Space
from oarlock.tensor._convert import as_array
from oarlock.torch._groups import same_objects
from oarlock.torch._lbfgs.descent import Descent, Progress
from oarlock.torch._state import Entry, tensor_over

COUNTS = ("func_evals", "n_iter")
_LISTS = ("old_stps", "old_dirs", "ro")
_PROGRESS = ("d", "t", *_LISTS, "H_diag", "prev_flat_grad", "prev_loss")
_CURE = "call state.clear() to start afresh"


def _vector(space: Space, key: str, value: object) -> Array:
    """Return an entry's vector in the place and the type of the arithmetic."""
    array = as_array(f"{key} in the state", value, float64)
    if array.shape != (space.size,):
        raise ValueError(
            f"{key} in the state has shape {list(array.shape)}, but the parameters have "
            f"{space.size} elements; {_CURE}"
        )
    vector: Array = devices.move(array, space.place).astype(space.real, copy=False)
    return vector


def _matrix(space: Space, key: str, vectors: list[object]) -> Array:
    matrix = devices.empty((len(vectors), space.size), space.real, space.place)
    for row, vector in enumerate(vectors):
        matrix[row] = _vector(space, key, vector)
    return matrix


def _history(space: Space, entry: Entry, limit: int) -> History:
    """Return a copy of an entry's newest pairs, with their products."""
    lengths = {key: len(entry[key]) for key in _LISTS}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the lists in the state must be equally long, not {lengths}; {_CURE}")
    gradient = devices.copy(_vector(space, "prev_flat_grad", entry["prev_flat_grad"]))
    moves = _matrix(space, "old_stps", entry["old_stps"][-limit:])
    changes = _matrix(space, "old_dirs", entry["old_dirs"][-limit:])
    inverses = [_checks.real("ro", float(each), above=0) for each in entry["ro"][-limit:]]
    return History.of_pairs(space.point(), gradient, moves, changes, 1 / np.array(inverses))


def _history_tensors(entry: Entry) -> list[torch.Tensor]:
    return [entry["prev_flat_grad"], *(tensor for key in _LISTS for tensor in entry[key])]


def _fingerprint(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Return what changes when a tensor is written into, or is given other memory."""
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


class Exchange:
    """Reads and writes an entry, keeping its history for as long as nobody edits that."""

    def __init__(self) -> None:
        self._history: History | None = None
        #: The tensors that show the history, their fingerprint, and what it was made for.
        self._tensors: list[torch.Tensor] = []
        self._fingerprint: list[tuple[int, int]] = []
        self._made_for: tuple[object, ...] = ()

    def master(self, space: Space, entry: Entry) -> Array | None:
        """Return the weights before their rounding, if the entry has them."""
        return _vector(space, "master", entry["master"]) if "master" in entry else None

    def progress(self, space: Space, entry: Entry, limit: int) -> Progress | None:
        """Return what an entry says of the latest iteration, or None if there was none."""
        if not _checks.integer("n_iter", entry.get("n_iter", 0), at_least=0):
            return None
        if missing := [key for key in _PROGRESS if entry.get(key) is None]:
            raise ValueError(f"the state has counted iterations, but lacks {missing}; {_CURE}")
        history = self._history
        if history is None or not self._is_current(space, entry, limit):
            history = _history(space, entry, limit)
        direction = _vector(space, "d", entry["d"])
        scale, size, loss = (float(entry[key]) for key in ("H_diag", "t", "prev_loss"))
        return Progress(history, scale, direction, size, loss)

    def _is_current(self, space: Space, entry: Entry, limit: int) -> bool:
        return (
            self._made_for == (space.place, space.real, space.size, limit)
            and same_objects(_history_tensors(entry), self._tensors)
            and _fingerprint(self._tensors) == self._fingerprint
        )

    def publish(self, space: Space, descent: Descent) -> None:
        """Make the entry of a descent show it, in tensors that share its memory."""
        entry = descent.entry
        progress = descent.progress
        entry.pop("al", None)  # torch's scratch space, which it makes again
        entry.pop("master", None)
        if space.rounds and descent.master is not None:
            entry["master"] = tensor_over(descent.master)
        self._history = progress.history if progress else None
        self._tensors = []
        if progress is None:
            return
        history = progress.history
        rows = history.rows().tolist()
        with torch.inference_mode(False):  # in which tensors would not count their edits
            direction = tensor_over(progress.direction)
            entry.update(
                d=direction,
                t=progress.size,
                old_dirs=[tensor_over(history.changes[row]) for row in rows],
                old_stps=[tensor_over(history.moves[row]) for row in rows],
                ro=[direction.new_tensor(1 / each) for each in history.products.diagonal()],
                H_diag=direction.new_tensor(progress.scale),
                prev_flat_grad=tensor_over(history.gradient),
                prev_loss=progress.loss,
            )
        self._tensors = _history_tensors(entry)
        self._fingerprint = _fingerprint(self._tensors)
        self._made_for = space.place, space.real, space.size, descent.limits.history_size
