"""A closure and its parameters, seen as a function of one long vector."""

import contextlib
import itertools
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock._dtypes import float32, float64
from oarlock._engine import Entry
from oarlock._runtime import devices
from oarlock.optimizer._holders import cleaned
from oarlock.tensor import SparseRows


def peak(vector: Any) -> float:
    """Return the largest magnitude in a vector, or NaN if it holds one."""
    return max(float(vector.max()), -float(vector.min())) if vector.size else 0.0


class Space:
    """Where each parameter lies in a vector, which is float64 if any of them is."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.place = devices.place_of(entries[0].array)
        self.real = float64 if any(e.array.dtype == float64 for e in entries) else float32
        ends = [0, *itertools.accumulate(entry.array.size for entry in entries)]
        self.size, self.spans = ends[-1], [slice(*span) for span in itertools.pairwise(ends)]
        self.rounds = any(entry.array.dtype != self.real for entry in entries)

    def parts(self, vectors: Any) -> list[Any]:
        """Return a view of each parameter's share of a vector, or of each row of a matrix."""
        pairs = zip(self.spans, self.entries, strict=True)
        return [vectors[..., at].reshape(vectors.shape[:-1] + e.array.shape) for at, e in pairs]

    def joined(self, arrays: list[Any]) -> Any:
        """Return a new vector of these arrays, with zeros for each None."""
        vector = devices.empty((self.size,), self.real, self.place)
        for part, array in zip(self.parts(vector), arrays, strict=True):
            part[...] = 0 if array is None else array
        return vector

    def can_hold(self, vector: Any) -> bool:
        """Say whether every parameter would be finite with its share of a vector."""
        if not self.rounds:
            return math.isfinite(peak(vector))
        pairs = zip(self.spans, self.entries, strict=True)
        with np.errstate(over="ignore"):
            return all(np.isfinite(e.array.dtype.type(peak(vector[at]))) for at, e in pairs)

    def point(self) -> Any:
        """Return the parameters as they are stored."""
        return self.joined([entry.array for entry in self.entries])

    def adopted(self, master: Any) -> Any:
        """Return the point, with ``master`` wherever the stored weight is still its rounding."""
        point = self.point()
        if master is not None and self.rounds:
            xp, master = devices.namespace(point), devices.move(master, self.place)
            for e, part, kept in zip(self.entries, *map(self.parts, (point, master)), strict=True):
                part[...] = xp.where(kept.astype(e.array.dtype) == e.array, kept, part)
        return point


class Sample(NamedTuple):
    """One call of the closure. The loss includes any penalty, and is inf if all is not finite."""

    master: Any
    #: ``master``, as the parameters' types round it.
    point: Any
    loss: float
    gradient: Any
    steepest: float
    #: The spans of the parameters that are frozen or got no gradient.
    idle: list[slice]


class Objective:
    """Moves the parameters and calls the closure, counting the calls."""

    def __init__(self, space: Space, holder: Any, closure: Callable[[], Any]) -> None:
        self.space, self.holder, self.closure = space, holder, closure
        self.calls = 0
        self.first_result: Any = None
        self.around_closure: Callable[[], Any] = contextlib.nullcontext
        self._stored: Any = None
        holder.watch([entry.array for entry in space.entries])

    @np.errstate(over="ignore")
    def _write(self, master: Any) -> None:
        with self.holder.in_order():
            for entry, part in zip(self.space.entries, self.space.parts(master), strict=True):
                entry.array[...] = part

    @contextlib.contextmanager
    def showing(self, master: Any) -> Iterator[None]:
        """Put another vector into the parameters for a while, unseen by a closure under way."""
        try:
            self._write(master)
            yield
        finally:
            self._write(self._stored)

    def store(self, master: Any) -> None:
        """Write a vector into the parameters, unless they hold it already."""
        if master is not self._stored:
            self._stored = None
            self._write(master)
            self.holder.written(self.space.entries)
            self._stored = master

    def start(self, master: Any) -> Sample:
        """Call the closure where the parameters are, refined by the last step's ``master``."""
        with self.holder.in_order():
            self._stored = self.space.adopted(master)
        return self.sample(self._stored)

    def sample(self, master: Any) -> Sample:
        """Call the closure at ``master``."""
        self.store(master)
        self.holder.clear(False)
        with self.around_closure():
            result = self.closure()
        if not self.calls:
            self.first_result = result
        self.calls += 1
        try:
            loss = float(result.item() if hasattr(result, "item") else result)
        except (TypeError, ValueError) as error:
            message = f"closure must return the loss, one number, not {reprlib.repr(result)}"
            raise TypeError(message) from error
        with self.holder.in_order():
            return self._gathered(master, loss)

    @np.errstate(all="ignore")
    def _gathered(self, master: Any, loss: float) -> Sample:
        space, arrays = self.space, []
        for entry, given in zip(space.entries, self.holder.gradients(), strict=True):
            array = None if given is None else cleaned(entry.name, given, entry.array)
            arrays.append(array.to_dense(len(entry.array)) if type(array) is SparseRows else array)
        if all(array is None for array in arrays):
            raise ValueError("closure gave no parameter a gradient; call loss.backward() in it")
        gradient, point = space.joined(arrays), space.point() if space.rounds else master
        for entry, span, array in zip(space.entries, space.spans, arrays, strict=True):
            if array is not None and (entry.l1 or entry.l2):
                weights = point[span]
                sign = devices.namespace(weights).sign(weights) if entry.l1 else 0.0
                loss += float(weights @ (entry.l1 * sign + entry.l2 / 2 * weights))
                gradient[span] += entry.l1 * sign + entry.l2 * weights
        idle = [span for span, array in zip(space.spans, arrays, strict=True) if array is None]
        steepest = peak(gradient)
        finite = math.isfinite(loss + steepest + (peak(point) if space.rounds else 0))
        loss = loss if finite else math.inf
        return Sample(master, point, loss, gradient, steepest, idle)
