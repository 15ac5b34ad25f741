"""The method of an optimizer that puts an average of the weights in their place."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.record import Record
from oarlock._engine.storage import EMA
from oarlock._runtime import devices, lazy, signals
from oarlock.optimizer._machinery.open_state import LiveState
from oarlock.optimizer._machinery.parameters import NO_PARAMETERS, Describer
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.tensor._convert import convert

if TYPE_CHECKING:
    from oarlock._kernels.operations.rewriting import Rewritten


def _given(number: float, weight: float, value: float) -> float:
    return value


class NewValues(NamedTuple):
    """New values for a parameter: ``formula(number, weight, *operands)`` of each element."""

    operands: list[Array]
    formula: Callable[..., float] = _given
    #: A setting that the formula needs.
    number: float = 0.0

    def put_in(self, array: Array, *, keep: bool = False) -> "Rewritten":
        """Write them into an array, rounded to its type. ``keep`` asks for a copy of the old."""
        rewriting = lazy.module("_kernels.operations.rewriting")
        done: Rewritten = rewriting.rewrite(
            array, self.formula, self.number, self.operands, keep=keep
        )
        return done

    def lend_to(self, record: Record) -> "Rewritten":
        """Write them into a parameter, and keep its weights where its state is."""
        done = self.put_in(record.array, keep=True)
        assert done.kept is not None
        try:
            return done._replace(kept=devices.move(done.kept, record.state_place))
        except BaseException:  # the host may have no room for them
            NewValues([done.kept]).put_in(record.array)
            raise


class _StateOn(Mapping[str, Array]):
    """A parameter's slots on one device, each fetched only if it is read."""

    def __init__(self, state: LiveState, place: str) -> None:
        self._state = state
        self._place = place

    def __getitem__(self, name: str) -> Array:
        value = self._state[name]
        return value if isinstance(value, int) else devices.move(value, self._place)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


def _restore(stepper: Stepper, lent: Mapping[int, "Rewritten"]) -> list[str]:
    """Give parameters their weights back, and return the keys of those that had been changed."""
    if not lent:
        return []
    changed = []
    chosen = list(lent)
    with stepper.adapter.in_order():
        # A parameter may have been moved or cast, so its record's array will not do.
        for index, array in zip(chosen, stepper.adapter.arrays(chosen), strict=True):
            weights = lent[index].kept
            assert weights is not None
            restored = NewValues([weights]).put_in(array) if array.shape == weights.shape else None
            average = lent[index].checksum(after=True)
            if restored is None or restored.checksum(after=False) != average:
                changed.append(stepper.records[index].key)
    stepper.adapter.written(chosen)
    return changed


class AverageMethods:
    _stepper: Stepper
    _describe: Describer
    #: While a block is open, by their indices.
    _lent: dict[int, "Rewritten"]
    #: (weights, state, settings) -> the weights to evaluate, if a subclass's rule has its own.
    average_of: ClassVar[Callable[..., Array] | None] = None

    def _own_average(self, index: int) -> NewValues:
        """Return what `average_of` gives for a record that is up to date, and has state."""
        record = self._stepper.records[index]
        assert self.average_of is not None
        assert record.update is not None
        place = devices.place_of(record.array)
        state = _StateOn(LiveState(self._stepper, self._describe, index), place)
        with devices.using(place):
            settings = record.arguments | record.update.settings
            average = self.average_of(record.exact_weights(), state, settings)
        if np.shape(average) != record.array.shape or average is None:
            raise ValueError(
                f"average_of must return an array of the shape of parameter {record.key}, "
                f"{list(record.array.shape)}, not {getattr(average, 'shape', type(average))}"
            )
        return NewValues([convert(devices.mark(average, place), record.real)])

    def _average(self, index: int) -> NewValues | None:
        """Return a parameter's average, or None if that is the parameter as it stands."""
        record = self._stepper.records[index]
        if record.options.ema_decay is None:
            return self._own_average(index) if record.state.step and self.average_of else None
        if not (record.state.step or record.state.opened):
            return None
        record.fit_state()
        return NewValues([record.state.arrays[EMA]])

    def _check_has_average(self) -> None:
        records = self._stepper.records
        name = type(self).__name__
        if not records:
            raise ValueError(NO_PARAMETERS)
        if records[0].update is None:
            raise TypeError(f"{name} keeps no average of the weights")
        if self.average_of is None and all(each.options.ema_decay is None for each in records):
            raise RuntimeError(
                f"this {name} keeps no average of the weights; build it with ema_decay, such as "
                "ema_decay=0.999"
            )

    def _lend(self) -> None:
        """Put each average in its parameter. `_lent` says what to undo, also after an error."""
        stepper = self._stepper
        lent = self._lent = {}
        stepper.synchronize()
        stepper.refresh(self._describe)
        self._check_has_average()
        with stepper.adapter.in_order():
            for index, record in enumerate(stepper.records):
                if (average := self._average(index)) is not None:
                    lent[index] = average.lend_to(record)
        if lent:
            stepper.adapter.written(list(lent))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights in the parameters for a ``with`` block, to evaluate or export.

        The average is the exponential moving average (EMA) that ``ema_decay`` keeps, or without
        one the rule's own, as in :class:`ScheduleFreeAdamW`. A parameter that has no average, or
        has not been stepped, is left alone. The others are copied, and get their weights back bit
        for bit however the block ends; a change to them inside it is discarded, with a warning.

        Raises
        ------
        RuntimeError
            If the optimizer keeps no average. Inside the block, also on a step, on saving, loading
            or copying the optimizer, and on :meth:`replace_parameter`.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w], ema_decay=0.5)
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> with opt.averaged():
        ...     print(w.numpy().round(4))
        [[0.9 1.8]]
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        stepper = self._stepper
        changed = []
        is_open = False
        try:
            with stepper.lock, signals.deferred():
                is_open = True
                stepper.averaging += 1
                if stepper.averaging == 1:  # an inner block has nothing to do
                    self._lend()
            yield
        finally:
            with stepper.lock, signals.deferred():
                stepper.averaging -= is_open
                if is_open and not stepper.averaging:
                    changed = _restore(stepper, vars(self).pop("_lent"))
        if changed:
            warnings.warn(
                f"parameter {changed[0]} was changed inside averaged(), and has its earlier "
                "weights back; change it outside the block",
                RuntimeWarning,
                stacklevel=3,
            )
