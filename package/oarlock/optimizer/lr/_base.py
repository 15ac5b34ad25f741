"""What all schedulers share: the epoch counter, the current rate and their state."""

import contextlib
import copy
import itertools
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, DType
from oarlock._runtime import signals
from oarlock.optimizer.lr import _arguments


def _plain(value: object) -> object:
    """Copy ``value``, turning arrays, Tensors and NumPy scalars into lists and Python numbers."""
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return copy.deepcopy(value)


def _array_of(saved: object, dtype: DType) -> Array:
    """Return an array, which has a given type unless that would change a value."""
    with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
        array: Array = np.array(saved, dtype)
        if repr(array.tolist()) == repr(saved):  # which tells 1 from 1.0, and lets NaN be equal
            return array
    return np.array(saved)


def _like(now: object, saved: Any) -> object:
    """Undo `_plain`: copy a saved value into the kind of container that its attribute has now."""
    if isinstance(now, np.ndarray) and isinstance(saved, list | int | float):
        return _array_of(saved, now.dtype)
    if isinstance(now, Mapping) and isinstance(saved, Mapping):
        return {key: _like(now.get(key), item) for key, item in saved.items()}
    if isinstance(now, list | tuple) and isinstance(saved, list):
        items = list(map(_like, itertools.chain(now, itertools.repeat(None)), saved))
        return items if isinstance(now, list) else getattr(now, "_make", tuple)(items)
    return copy.deepcopy(saved)


def _definer(cls: type, method: str) -> type:
    return next(each for each in cls.__mro__ if method in vars(each))


def _checked_arguments(saved: object) -> object:
    """Return the arguments of a state, whose base rate may scale the resumed rate."""
    if not isinstance(saved, Mapping) or "base_lr" not in saved:
        return saved
    base = _arguments.rate("state_dict['arguments']['base_lr']", saved["base_lr"])
    return {**saved, "base_lr": base}


class LRScheduler:
    r"""The base class of learning rate schedulers, which give a learning rate for each epoch.

    Pass a scheduler to an optimizer as its ``learning_rate`` and call :meth:`step` after each
    epoch, or after each batch to count in batches. The optimizer never advances it. Calling the
    scheduler returns the current rate.

    To write your own, override :meth:`get_lr` and set your attributes before you call this
    constructor, which computes the first rate.

    Parameters
    ----------
    learning_rate : float, default 0.1
        The base learning rate :math:`\eta`, at least 0.
    last_epoch : int, default -1
        The index of the last finished epoch, for resuming. The schedule starts at the next one, so
        -1 starts it at epoch 0.
    verbose : bool, default False
        True prints the learning rate at each ``step()``; False prints nothing.

    Raises
    ------
    ValueError
        If an argument is out of range.

    Examples
    --------
    >>> import oarlock as ol
    >>> class Harmonic(ol.optimizer.lr.LRScheduler):
    ...     def get_lr(self):
    ...         return self.base_lr / (self.last_epoch + 1)
    >>> scheduler = Harmonic(0.6)
    >>> for epoch in range(3):
    ...     print(epoch, round(scheduler(), 4))
    ...     scheduler.step()
    0 0.6
    1 0.3
    2 0.2
    """

    base_lr: float
    last_lr: float
    last_epoch: float
    #: Whether the rate follows from the epoch and the arguments alone, if `get_lr` is Oarlock's.
    _is_curve = True

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.base_lr = self.last_lr = _arguments.rate("learning_rate", learning_rate)
        self.last_epoch = _checks.integer("last_epoch", last_epoch, at_least=-1)
        self.verbose = _checks.flag("verbose", verbose)
        self._enter_first_epoch()

    def _enter_first_epoch(self) -> None:
        self.step()

    def __call__(self) -> float:
        return self.last_lr

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at epoch {self.last_epoch}, rate {self.last_lr:g}>"

    def step(self, epoch: float | None = None) -> None:
        """Advance the schedule to the next epoch, or to a given one, and compute its learning rate.

        Parameters
        ----------
        epoch : float, optional
            The epoch to move to, at least 0, which may be a fraction. By default, the next one.

        Raises
        ------
        ValueError
            If the epoch or its rate is negative or not finite. The scheduler stays where it was.

        Examples
        --------
        >>> import oarlock as ol
        >>> scheduler = ol.optimizer.lr.ExponentialDecay(1.0, gamma=0.5)
        >>> scheduler.step()
        >>> scheduler()
        0.5
        >>> scheduler.step(3)
        >>> scheduler.last_epoch, scheduler()
        (3, 0.125)
        """
        previous = self.last_epoch
        self.last_epoch = previous + 1 if epoch is None else _arguments.epoch("epoch", epoch)
        try:
            rate = self.get_lr()
            if type(rate) is not float or not 0.0 <= rate < math.inf:
                name = f"the rate of {type(self).__name__} at epoch {self.last_epoch}"
                rate = _arguments.rate(name, rate)
        except BaseException:
            self.last_epoch = previous
            raise
        self.last_lr = rate
        if self.verbose:
            self._report()

    def _report(self) -> None:
        print(f"Epoch {self.last_epoch}: {type(self).__name__} gives the rate {self.last_lr:g}")

    def get_lr(self) -> float:
        """Compute the learning rate of the current epoch.

        An override reads the epoch from ``last_epoch``, the base rate from ``base_lr`` and the
        rate so far from ``last_lr``.

        Returns
        -------
        float
            The learning rate.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.optimizer.lr.ExponentialDecay(1.0, gamma=0.5, last_epoch=1).get_lr()
        0.25
        """
        raise NotImplementedError(f"{type(self).__name__} must override get_lr()")

    def state_keys(self) -> None:
        """Set ``keys`` to the names of the attributes that :meth:`state_dict` saves.

        Override it if your scheduler has state beyond the epoch and the rate.

        Examples
        --------
        >>> import oarlock as ol
        >>> class Budgeted(ol.optimizer.lr.LRScheduler):
        ...     spent = 0.0
        ...     def get_lr(self):
        ...         self.spent += self.base_lr
        ...         return self.base_lr if self.spent <= 1 else 0.0
        ...     def state_keys(self):
        ...         super().state_keys()
        ...         self.keys.append("spent")
        >>> Budgeted(0.5).state_dict()["spent"]
        0.5
        """
        self.keys = ["last_epoch", "last_lr"]

    def state_dict(self) -> dict[str, Any]:
        """Return the state dict for a checkpoint: the scheduler's kind and its progress.

        Returns
        -------
        dict
            Plain Python values, which later steps do not change.

        Examples
        --------
        >>> import oarlock as ol
        >>> scheduler = ol.optimizer.lr.ExponentialDecay(1.0, gamma=0.5)
        >>> scheduler.step()
        >>> scheduler.state_dict()
        {'kind': 'ExponentialDecay', 'last_epoch': 1, 'last_lr': 0.5}
        """
        self.state_keys()
        return self._origin() | {key: _plain(getattr(self, key)) for key in self.keys}

    def _inherits(self, *methods: str) -> bool:
        """Say whether these methods are all Oarlock's own."""
        return all(_definer(type(self), name).__module__.startswith("oarlock.") for name in methods)

    def _origin(self) -> dict[str, object]:
        """Return the kind, and the arguments too where the rate cannot simply be computed anew."""
        origin: dict[str, object] = {"kind": _definer(type(self), "get_lr").__name__}
        if not (self._is_curve and self._inherits("get_lr", "step")):
            origin["arguments"] = {
                name: value
                for name, value in vars(self).items()
                if type(value) in (int, float, str) and name not in self.keys
            }
        return {key: value for key, value in origin.items() if key not in self.keys}

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Load a state dict to resume, on the curve of this scheduler's own arguments.

        Parameters
        ----------
        state_dict : dict
            What :meth:`state_dict` returned.

        Raises
        ------
        ValueError
            If another kind of scheduler saved it, a key is missing or unknown, or a value is out of
            range. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> scheduler = ol.optimizer.lr.ExponentialDecay(1.0, gamma=0.5)
        >>> scheduler.set_state_dict({"last_epoch": 2, "last_lr": 0.25})
        >>> scheduler.step()
        >>> scheduler()
        0.125
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {reprlib.repr(state_dict)}")
        # A subclass may add keys by overriding state_dict(), and restore them after this call.
        now = self.state_dict()
        origin = {key: value for key, value in self._origin().items() if now.get(key) == value}
        if "kind" in origin and state_dict.get("kind", origin["kind"]) != origin["kind"]:
            raise ValueError(
                f"state_dict was saved by {state_dict['kind']}, not {origin['kind']}; to go on "
                "with another schedule, give it last_epoch in place of a state"
            )
        expected = [key for key in now if key not in origin]
        if state_dict.keys() - {"kind", "arguments"} != set(expected) - {"kind", "arguments"}:
            raise ValueError(
                f"state_dict has the keys {reprlib.repr(list(state_dict))}, but this "
                f"{type(self).__name__} needs {expected}: build the scheduler as it was "
                "when the state was saved"
            )
        saved = _checked_arguments(state_dict.get("arguments"))
        with signals.deferred():
            attributes = dict(vars(self))
            self._restore(state_dict)
            try:
                remembers = bool(set(expected) - {"last_epoch", "last_lr"})
                rate = self._resumed_rate(saved, origin, remembers)
                self.last_lr = _arguments.rate(f"the rate at epoch {self.last_epoch}", rate)
            except BaseException:
                self._restore(now)
                vars(self).update(attributes)
                raise

    def _resumed_rate(self, saved: object, origin: dict[str, object], remembers: bool) -> float:
        """Return the rate of the restored epoch, given the arguments that it was saved with."""
        if not self._inherits("set_state_dict"):  # it has yet to restore its own state
            return self.last_lr
        if self._is_curve and self._inherits("get_lr", "step"):
            return self.get_lr()
        if not isinstance(saved, Mapping) or saved == origin.get("arguments", saved):
            return self.last_lr
        if not remembers:
            # If copies with other last rates agree, the rate does not depend on the past.
            rates = set()
            for last in self.last_lr, 2 * self.last_lr + 1:
                twin = copy.copy(self)
                twin.last_lr = last
                rates.add(float(twin.get_lr()))
            if len(rates) == 1:
                return rates.pop()
        base = saved.get("base_lr")
        return self.last_lr * (self.base_lr / base) if base else self.last_lr

    def _restore(self, state_dict: Mapping[str, object]) -> None:
        for key, value in self._checked_state(state_dict).items():
            setattr(self, key, value)

    def _checked_state(self, state_dict: Mapping[str, object]) -> dict[str, object]:
        """Return the attributes to set, having changed nothing."""
        self.state_keys()
        state = {key: _like(getattr(self, key, None), state_dict[key]) for key in self.keys}
        for key, check in ("last_epoch", _arguments.epoch), ("last_lr", _arguments.rate):
            if key in state:
                state[key] = check(f"state_dict[{key!r}]", state[key])
        return state
