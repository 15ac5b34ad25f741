"""The base classes, and the epochs and state that the built-in samplers share."""

import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any, Protocol, cast

from oarlock import _checks, _ranks, random
from oarlock._kernels.random import streams
from oarlock.io import _trainers
from oarlock.io._iterators import Cursor, IndexIterator
from oarlock.io._source import Source

#: Indices are made this many at a time: enough to hide Python's cost, and few enough to stay in
#: the cache. It has no effect on the order.
BLOCK = 16384


class Dataset:
    """The base class of map-style datasets, which are read by index.

    A subclass defines ``__getitem__`` and ``__len__``. Samplers use only the length, so they also
    take lists, arrays and other libraries' datasets.

    Examples
    --------
    >>> import oarlock as ol
    >>> class Squares(ol.io.Dataset):
    ...     def __getitem__(self, index):
    ...         return index**2
    ...     def __len__(self):
    ...         return 5
    >>> dataset = Squares()
    >>> [[dataset[i] for i in batch] for batch in ol.io.BatchSampler(dataset, batch_size=2)]
    [[0, 1], [4, 9], [16]]
    """

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")


class Sampler:
    """The base class of samplers, which yield the indices of a dataset in some order.

    A subclass defines ``__iter__``, and ``__len__`` if its length is known.

    Parameters
    ----------
    data_source : Dataset, optional
        The dataset, or anything else with a length.

    Examples
    --------
    >>> import oarlock as ol
    >>> class LongestFirst(ol.io.Sampler):
    ...     def __iter__(self):
    ...         texts = self.data_source
    ...         return iter(sorted(range(len(texts)), key=lambda i: -len(texts[i])))
    >>> sampler = LongestFirst(["oar", "rudder", "keel"])
    >>> list(ol.io.BatchSampler(sampler=sampler, batch_size=2))
    [[1, 2], [0]]
    """

    def __init__(self, data_source: Sized | None = None) -> None:
        self.data_source: Any = data_source  # a subclass knows what it holds, and may index it

    def __iter__(self) -> Iterator[int]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class Resumable(Protocol):
    """A sampler, of indices or of batches, whose place can be saved and loaded."""

    def __iter__(self) -> Iterator[object]: ...

    def state_dict(self) -> Mapping[str, object]: ...

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None: ...


def offer_loading(sampler: Resumable, base: type[Resumable]) -> None:
    """Give a sampler the method by which PyTorch's loaders tell that it can resume.

    A subclass with an order of its own and no state for it goes without, so that they replay it.
    """
    cls = type(sampler)
    tracked = cls.__iter__ is base.__iter__ or cls.state_dict is not base.state_dict
    if tracked and not hasattr(cls, "load_state_dict"):
        sampler.load_state_dict = sampler.set_state_dict  # type: ignore[attr-defined]


class EpochPass:
    """One pass over an epoch: where it started, and how far it has come."""

    def __init__(
        self, epoch: int, start: int, size: int, read: streams.Reader, source: Source
    ) -> None:
        self.source = source
        self.epoch = epoch
        self.start = start
        self.size = size
        self.read = read
        self.ended = False
        # Lightning's workers begin its first pass before it calls `set_epoch` for that pass.
        self.is_early = False
        # The position is `stop`, less what `unread` still holds: nothing is counted per index.
        self.stop = start
        self.unread: Iterator[int] = iter(())

    @property
    def position(self) -> int:
        """The number of the epoch's indices that have been given out."""
        return self.stop - operator.length_hint(self.unread)


class Seekable(Sampler):
    """A sampler whose every index is a function of the seed, the epoch and the position."""

    #: Whether a pass that is left early still uses up its epoch.
    _spends_epoch_at_start = True
    #: What its state calls a sampler of this class, or of a subclass.
    _kind: str
    #: The checksum that the data must have, while the next pass starts within an epoch.
    _awaited: int | None = None
    #: Whether it counts its epochs from a loaded state.
    _is_resumed = False

    def __init__(self, data_source: Sized | None, generator: random.GeneratorLike | None) -> None:
        super().__init__(data_source)
        self._stream = random.SamplerStream() if generator is None else None
        self._seed = self._stream.first_seed() if self._stream else random.draw_seed(generator)
        self._next = (0, 0)  # the epoch and position at which the next pass starts
        self._pass: EpochPass | None = None  # the latest
        offer_loading(self, Seekable)

    def __len__(self) -> int:
        return self._size()

    def _size(self) -> int:
        """Return the length of an epoch, whatever a subclass that filters it makes of `len`."""
        return len(self.data_source)

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        """Return the reader of the epoch that has this stream."""
        raise NotImplementedError

    def _source(self) -> Source:
        """Return what the order now depends on, beside the seed and the epoch."""
        return Source(self._size())

    def _check_source(self, checksum: int | None, source: Source) -> None:
        if checksum not in (None, source.checksum):
            raise ValueError(
                "the saved position lies within an epoch over other data, or in another order, so "
                "some items would repeat and others never come; give the sampler what it had "
                "then, or start an epoch with set_epoch"
            )

    def _follow_global_seed(self) -> None:
        if self._stream is not None and (seed := self._stream.restart()) is not None:
            self._seed = seed
            self._next = (0, 0)
            self._pass = None
            self._is_resumed = False

    def _begin(self) -> EpochPass:
        self._follow_global_seed()
        trainer_epoch = _trainers.starting_epoch()
        if trainer_epoch is not None:
            _trainers.refuse_replay()
            self._next = max(self._next, (trainer_epoch, 0))
        epoch, start = self._next
        size = self._size()
        source = self._source()
        if start:
            self._check_source(self._awaited, source)
        if self._stream and self._stream.is_unseeded and self._pass is None:
            self._check_ranks_agree()
        read = self._reader(streams.name(self._seed, epoch), size)
        self._pass = run = EpochPass(epoch, start, size, read, source)
        run.is_early = trainer_epoch is not None
        self._next = (epoch + self._spends_epoch_at_start, 0)
        return run

    def _check_ranks_agree(self) -> None:
        _, world_size = _ranks.launched_as()
        if world_size == 1:
            return
        message = (
            f"this {type(self).__name__} has no seed, so each rank has another order, and "
            "ranks that share it out will repeat some items and lose others; pass generator=, "
            "or call oarlock.seed with one value on all ranks"
        )
        # Draws with replacement are independent, so they are as good on ranks that differ.
        if _trainers.is_sharding() and not getattr(self, "replacement", False):
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)

    def _spend(self, run: EpochPass) -> None:
        """Let the next pass be a new epoch."""
        if run is self._pass:
            self._next = (run.epoch + 1, 0)

    def _end(self, run: EpochPass) -> None:
        run.ended = True
        self._spend(run)

    def _blocks(self, cursor: Cursor) -> Iterator[Iterator[int]]:
        if cursor.is_exhausted:
            return
        cursor.run = run = self._begin()
        for start in range(run.start, run.size, BLOCK):
            stop = min(start + BLOCK, run.size)
            run.unread, run.stop = iter(run.read(start, stop).tolist()), stop
            yield run.unread
        self._end(run)

    def __iter__(self) -> Iterator[int]:
        # The pass begins with its first index, since loaders make iterators that they never use.
        cursor = Cursor(self)
        blocks = self._blocks(cursor)
        if type(self).__iter__ is not Seekable.__iter__:  # a subclass may have more to save
            return itertools.chain.from_iterable(blocks)
        indices = cast(IndexIterator, IndexIterator.from_iterable(blocks))
        indices.cursor = cursor
        return indices

    def _where(self) -> tuple[int, int]:
        if self._pass is not None and not self._pass.ended:
            return self._pass.epoch, self._pass.position
        self._follow_global_seed()
        return self._next

    def _state(self, consumed: int | None, step: int) -> dict[str, object]:
        """Return the state; ``consumed`` counts steps of ``step`` indices."""
        epoch, position = self._where()
        run = self._pass if self._pass and not self._pass.ended else None
        if consumed is not None:
            consumed = _checks.integer("consumed", consumed, at_least=0)
            run = self._pass
            given = 0 if run is None else -(-(run.position - run.start) // step)
            if consumed > given:
                raise ValueError(
                    f"consumed must be at most {given}, which is all that the latest pass has "
                    f"given, not {consumed}; count from the start of that pass"
                )
            if run is not None:
                epoch, position = run.epoch, min(run.start + consumed * step, run.position)
        return self._describe(epoch, position, run)

    def _describe(self, epoch: int, position: int, run: EpochPass | None) -> dict[str, object]:
        """Return the state at a place in this pass, or in the next if there is none."""
        size, source = (run.size, run.source) if run else (self._size(), self._source())
        origin = {"kind": self._kind, "size": size, "checksum": source.checksum}
        return {"seed": self._seed, "epoch": epoch, "position": position} | origin

    def __getstate__(self) -> dict[str, object]:
        # A copy continues where this sampler stands, as it would from `state_dict`.
        epoch, position = self._where()
        awaited = self._pass.source.checksum if self._pass and position else self._awaited
        return vars(self) | {"_next": (epoch, position), "_pass": None, "_awaited": awaited}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        offer_loading(self, Seekable)  # the copy's own

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration, which selects its random order.

        A position just loaded by ``set_state_dict`` is kept if it lies in that epoch.

        Parameters
        ----------
        epoch : int
            The epoch, counted from 0.

        Examples
        --------
        >>> import oarlock as ol
        >>> sampler = ol.io.RandomSampler(range(6), generator=0)
        >>> list(sampler), list(sampler)
        ([3, 0, 5, 1, 2, 4], [3, 2, 1, 0, 4, 5])
        >>> sampler.set_epoch(1)
        >>> list(sampler)
        [3, 2, 1, 0, 4, 5]
        """
        epoch = _checks.integer("epoch", epoch, at_least=0)
        self._follow_global_seed()
        if self._is_resumed and _trainers.is_counting_passes():
            # That count knows nothing of the loaded state, so it says only that a pass begins.
            if self._pass is not None:
                self._spend(self._pass)
            epoch, _ = self._next
        next_epoch, _ = self._next
        if epoch != next_epoch:
            self._next = (epoch, 0)
        run = self._pass
        goes_on = run and run.is_early and run.epoch == epoch and _trainers.is_setting_epoch()
        if not goes_on:
            self._pass = None

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """Return the state dict for a checkpoint: the seed, the epoch and the position in it.

        Parameters
        ----------
        consumed : int, optional
            How many indices of the latest iteration you have used, if a data loader prefetches. By
            default, all that the sampler has yielded.

        Returns
        -------
        dict
            Plain Python values, which :func:`~oarlock.save` can write.

        Raises
        ------
        ValueError
            If ``consumed`` is negative, or more than the latest iteration has yielded.

        Examples
        --------
        >>> import oarlock as ol
        >>> sampler = ol.io.RandomSampler(range(6), generator=0)
        >>> indices = iter(sampler)
        >>> next(indices), next(indices)
        (3, 0)
        >>> state = sampler.state_dict()
        >>> state["kind"], state["epoch"], state["position"]
        ('RandomSampler', 0, 2)
        """
        return self._state(consumed, 1)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict, so that the next iteration resumes where it was saved, even mid-epoch.

        ``load_state_dict`` is another name for this method, which PyTorch's loaders look for.

        Parameters
        ----------
        state_dict : dict
            What ``state_dict()`` returned.

        Raises
        ------
        ValueError
            If another kind of sampler saved it, or its position lies within an epoch over other
            data.

        Examples
        --------
        >>> import oarlock as ol
        >>> list(ol.io.RandomSampler(range(6), generator=0))
        [3, 0, 5, 1, 2, 4]
        >>> sampler = ol.io.RandomSampler(range(6))
        >>> sampler.set_state_dict({"seed": 0, "epoch": 0, "position": 2})
        >>> list(sampler)
        [5, 1, 2, 4]
        >>> sampler.load_state_dict(ol.io.RandomSampler(range(6), generator=0).state_dict())
        >>> list(sampler)
        [3, 0, 5, 1, 2, 4]
        """
        self._load(state_dict)

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        recorded = isinstance(state_dict, Mapping) and "size" in state_dict
        keys = ("seed", "epoch", "position", *(("kind", "size", "checksum") if recorded else ()))
        _checks.state(state_dict, keys, "a sampler's state_dict()")
        if recorded and state_dict["kind"] != self._kind:
            raise ValueError(
                f"state_dict was saved by {state_dict['kind']}, not {self._kind}; build the same "
                "sampler, with the same shuffle"
            )
        seed = _checks.integer("state_dict['seed']", state_dict["seed"])
        epoch = _checks.integer("state_dict['epoch']", state_dict["epoch"], at_least=0)
        position = _checks.integer("state_dict['position']", state_dict["position"], at_least=0)
        size = 0
        if recorded:
            size = _checks.integer("state_dict['size']", state_dict["size"], at_least=0)
        awaited = None
        if 0 < position < size:
            self._check_source(awaited := state_dict["checksum"], self._source())
        elif position and position == size:  # nothing is left of it
            position = self._size()
        if position > self._size():
            raise ValueError(
                f"state_dict['position'] is {position}, but an epoch has {self._size()} indices; "
                "the state is of a sampler over other data"
            )
        self._follow_global_seed()  # so that an earlier call of `seed` does not undo this
        vars(self).update(_seed=seed, _next=(epoch, position), _pass=None, _awaited=awaited)
        self._is_resumed = True
        if self._stream:
            self._stream.is_unseeded = False
