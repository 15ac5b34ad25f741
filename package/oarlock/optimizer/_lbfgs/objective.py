"""A closure and its parameters, seen as a function of one long vector."""

import contextlib
import itertools
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock._adapters import Adapter
from oarlock._adapters.gradients import converted_for
from oarlock._dtypes import Array, float32, float64
from oarlock._engine.record import Record
from oarlock._runtime import devices, lazy, signals
from oarlock._runtime.signals import Surrounding
from oarlock.tensor import SparseRows

#: How many roundings of the loss its error may come to, over all the sums that make it.
_ROUNDINGS = 100


def peak(vector: Array) -> float:
    """Return the largest magnitude in a vector, or NaN if it holds one."""
    if not vector.size:
        return 0.0
    if type(vector) is np.ndarray:
        return float(lazy.module("_kernels.quasi_newton").peak(vector))
    return float(abs(vector).max())


def check_closure(closure: object) -> None:
    """Refuse a closure that cannot be called."""
    if not callable(closure):
        raise TypeError(f"closure must be a function, not {reprlib.repr(closure)}")


class Space:
    """Where each parameter lies in a vector, which is float64 if any of them is."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.place = devices.place_of(records[0].array)
        self.real = float64 if any(each.array.dtype == float64 for each in records) else float32
        ends = [0, *itertools.accumulate(record.array.size for record in records)]
        self.size = ends[-1]
        self.spans = [slice(*span) for span in itertools.pairwise(ends)]
        self.rounds = any(record.array.dtype != self.real for record in records)

    def parts(self, vectors: Array) -> list[Array]:
        """Return a view of each parameter's share of a vector, or of each row of a matrix."""
        pairs = zip(self.spans, self.records, strict=True)
        return [
            vectors[..., at].reshape(vectors.shape[:-1] + each.array.shape) for at, each in pairs
        ]

    def joined(self, arrays: list[Array | None]) -> Array:
        """Return a new vector of these arrays, with zeros for each None."""
        vector = devices.empty((self.size,), self.real, self.place)
        for part, array in zip(self.parts(vector), arrays, strict=True):
            part[...] = 0 if array is None else array
        return vector

    def can_hold(self, vector: Array) -> bool:
        """Say whether every parameter would be finite with its share of a vector."""
        if not self.rounds:
            return math.isfinite(peak(vector))
        pairs = zip(self.spans, self.records, strict=True)
        with np.errstate(over="ignore"):
            return all(np.isfinite(each.array.dtype.type(peak(vector[at]))) for at, each in pairs)

    @np.errstate(all="ignore")
    def noise_at(self, sample: "Sample") -> float:
        """Return the largest change of the loss that rounding may cause or hide."""
        dtypes = {record.array.dtype for record in self.records}
        if float(np.float32(sample.loss)) == sample.loss:  # JAX narrows float64 weights
            dtypes.add(float32)
        epsilon = max(float(np.spacing(dtype.type(1))) for dtype in dtypes)
        from_weights = float(abs(sample.gradient) @ abs(sample.point))
        return epsilon * (_ROUNDINGS * abs(sample.loss) + from_weights)

    def point(self) -> Array:
        """Return the parameters as they are stored."""
        return self.joined([record.array for record in self.records])

    def adopted(self, master: Array | None) -> Array:
        """Return the point, with ``master`` wherever the stored weight is still its rounding."""
        point = self.point()
        if master is not None and self.rounds:
            xp = devices.namespace(point)
            master = devices.move(master, self.place)
            for each, part, kept in zip(
                self.records, *map(self.parts, (point, master)), strict=True
            ):
                part[...] = xp.where(kept.astype(each.array.dtype) == each.array, kept, part)
        return point


class Sample(NamedTuple):
    """One call of the closure. The loss includes any penalty, and is inf if all is not finite."""

    master: Array
    #: ``master``, as the parameters' types round it.
    point: Array
    loss: float
    gradient: Array
    steepest: float
    #: The spans of the parameters that are frozen or got no gradient.
    idle: list[slice]


class Objective:
    """Moves the parameters and calls the closure, counting the calls.

    If it ``clears`` the gradients before a call, the call has to make at least one. If it can
    ``read`` gradients, as one for each parameter, the call may return them with the loss.
    """

    def __init__(
        self,
        space: Space,
        adapter: Adapter,
        closure: Callable[[], object],
        *,
        clears: bool = True,
        read: Callable[[object], list[object]] | None = None,
    ) -> None:
        self.space = space
        self.adapter = adapter
        self.closure = closure
        self.clears = clears
        self._read = read
        self.calls = 0
        self.first_result: object = None
        #: Whether all was finite at the latest call.
        self.was_finite = True
        self.around_closure: Surrounding = contextlib.nullcontext
        self._stored: Array | None = None

    @np.errstate(over="ignore")
    def _write(self, master: Array) -> None:
        with self.adapter.in_order():
            for record, part in zip(self.space.records, self.space.parts(master), strict=True):
                record.array[...] = part

    @contextlib.contextmanager
    def showing(self, master: Array) -> Iterator[None]:
        """Put another vector into the parameters for a while, unseen by a closure under way."""
        try:
            self._write(master)
            yield
        finally:
            if self._stored is not None:
                self._write(self._stored)

    def store(self, master: Array) -> None:
        """Write a vector into the parameters, unless they hold it already."""
        if master is not self._stored:
            self._stored = None
            self._write(master)
            self.adapter.written()
            self._stored = master

    @contextlib.contextmanager
    def returning_to(self, accepted: Callable[[], Array]) -> Iterator[None]:
        """Leave the parameters at the latest accepted point, and show it to signal handlers."""
        with signals.deferred() as deferral:
            # A handler may end a closure that is stuck. It may also save.
            self.around_closure = lambda: deferral.lifted(lambda: self.showing(accepted()))
            try:
                yield
            finally:  # the parameters may be at a trial that was rejected or that raised
                self.store(accepted())
                self.around_closure = contextlib.nullcontext

    def read(self, master: Array | None) -> Array:
        """Return where the parameters are, refined by an earlier ``master``."""
        with self.adapter.in_order():
            self._stored = self.space.adopted(master)
        return self._stored

    def start(self, master: Array | None) -> Sample:
        """Call the closure where the parameters are, refined by the last step's ``master``."""
        return self.sample(self.read(master))

    def sample(self, master: Array) -> Sample:
        """Call the closure at ``master``."""
        self.store(master)
        if self.clears:
            self.adapter.clear(False)
        with self.around_closure():
            result: Any = self.closure()
        gradients = None
        if self._read and isinstance(result, tuple | list) and len(result) == 2:
            result, returned = result
            gradients = self._read(returned)
        elif not self.adapter.holds_gradients:
            raise TypeError(
                "bare arrays hold no gradient, so closure must return (loss, gradients), not "
                f"{reprlib.repr(result)}"
            )
        if not self.calls:
            self.first_result = result
        self.calls += 1
        try:
            loss = float(result.item() if hasattr(result, "item") else result)
        except (TypeError, ValueError) as error:
            message = f"closure must return the loss, one real number, not {reprlib.repr(result)}"
            raise TypeError(message) from error
        with self.adapter.in_order():
            return self._gathered(master, loss, gradients or self.adapter.gradients())

    @np.errstate(all="ignore")
    def _gathered(self, master: Array, loss: float, gradients: list[object]) -> Sample:
        space = self.space
        arrays = []
        for record, given in zip(space.records, gradients, strict=True):
            array = None if given is None else converted_for(record.key, given, record.array)
            arrays.append(array.to_dense(len(record.array)) if type(array) is SparseRows else array)
        if self.clears and all(array is None for array in arrays):
            raise ValueError(
                "closure gave no parameter a gradient; call loss.backward() in it, or return "
                "(loss, gradients)"
            )
        gradient = space.joined(arrays)
        point = space.point() if space.rounds else master
        for record, span, array in zip(space.records, space.spans, arrays, strict=True):
            l1, l2 = record.options.l1, record.options.l2
            if array is not None and (l1 or l2):
                weights = point[span]
                sign = devices.namespace(weights).sign(weights) if l1 else 0.0
                loss += float(weights @ (l1 * sign + l2 / 2 * weights))
                gradient[span] += l1 * sign + l2 * weights
        idle = [span for span, array in zip(space.spans, arrays, strict=True) if array is None]
        steepest = peak(gradient)
        self.was_finite = math.isfinite(loss + steepest + (peak(point) if space.rounds else 0))
        loss = loss if self.was_finite else math.inf
        return Sample(master, point, loss, gradient, steepest, idle)
