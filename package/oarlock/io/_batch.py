"""Batches of indices."""

import contextlib
import itertools
import operator
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, int64
from oarlock._kernels.random import streams
from oarlock.io import _inputs, _trainers
from oarlock.io._base import BLOCK, EpochPass, Sampler, Seekable, offer_loading
from oarlock.io._iterators import BatchIterator, Cursor
from oarlock.io._samplers import RandomSampler, SequenceSampler, positions
from oarlock.io._source import Source
from oarlock.random import GeneratorLike


class _Listed(Seekable):
    """Indices in the caller's order. Each pass reads them anew, to see a shuffle in place."""

    _kind = "a list of indices"

    def __init__(self, indices: Collection[object]) -> None:
        super().__init__(indices, generator=0)
        self._indices()

    def _indices(self) -> _inputs.Indices:
        return _inputs.as_indices("sampler", self.data_source)

    def _size(self) -> int:
        given = self.data_source
        is_plain_list = type(given) is list and given and type(given[0]) is int
        if is_plain_list or (isinstance(given, np.ndarray) and given.dtype.kind in "iu"):
            return len(given)  # a loop may ask at every batch
        return len(self._indices())  # it may be a mask

    def _source(self) -> Source:
        return Source(values=self._indices())

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        indices = self._indices()
        return lambda start, stop: _inputs.take(indices, positions(start, stop))


class BatchSampler(Sampler):
    """Batch sampler: group the indices of a dataset or a sampler into mini-batches.

    Iteration gives lists of ints, as data loaders expect. ``arrays()`` gives the same batches as
    arrays, which is faster for ``data[batch]``.

    Parameters
    ----------
    dataset : Dataset, optional
        The dataset, or anything else with a length. Give this or ``sampler``.
    sampler : Sampler or iterable of int, optional
        The sampler whose indices are batched, or any other iterable of indices. Give this or
        ``dataset``.
    shuffle : bool, default False
        True shuffles ``dataset`` anew in each epoch; False reads it in order.
    batch_size : int, default 1
        The batch size: the number of indices in a batch, at least 1.
    drop_last : bool, default False
        True drops the last batch if it is incomplete; False yields it, smaller than the rest.
    generator : Generator, numpy.random.Generator or int, optional
        The random seed, or a random number generator to draw it from once. By default the sampler
        has a random stream of its own, which :func:`~oarlock.seed` makes reproducible.

    Raises
    ------
    ValueError
        Unless exactly one of ``dataset`` and ``sampler`` is given, or if ``shuffle`` or
        ``generator`` would have no effect.

    Examples
    --------
    >>> import oarlock as ol
    >>> list(ol.io.BatchSampler(range(5), batch_size=2))
    [[0, 1], [2, 3], [4]]
    >>> subset = ol.io.SubsetRandomSampler([2, 3, 5, 7, 11], generator=0)
    >>> list(ol.io.BatchSampler(sampler=subset, batch_size=2, drop_last=True))
    [[7, 2], [3, 5]]
    """

    #: The number of ranks that take a batch at each step.
    nranks = 1

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Iterable[object] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
        *,
        generator: GeneratorLike | None = None,
    ) -> None:
        self.shuffle = _checks.flag("shuffle", shuffle)
        self.batch_size = _checks.integer("batch_size", batch_size, at_least=1)
        self.drop_last = _checks.flag("drop_last", drop_last)
        if isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"dataset must be read by index, and {type(dataset).__name__} cannot be; "
                f"if it is a sampler, pass it as sampler=... {_trainers.REBUILD_ADVICE}"
            )
        if (dataset is None) == (sampler is None):
            raise ValueError("give exactly one of dataset and sampler")
        if sampler is not None and (self.shuffle or generator is not None):
            raise ValueError(
                "shuffle and generator apply only to a dataset; a sampler has its own order"
            )
        if generator is not None and not self.shuffle:
            raise ValueError("generator has no effect without shuffle=True")
        self.sampler: Any
        if dataset is not None:
            _inputs.check_sized("dataset", dataset)
            if self.shuffle:
                self.sampler = RandomSampler(dataset, generator=generator)
            else:
                self.sampler = SequenceSampler(dataset)
        elif isinstance(sampler, Sequence | Set | Mapping) or hasattr(sampler, "__array__"):
            self.sampler = _Listed(sampler)  # type: ignore[arg-type]
        elif isinstance(sampler, Iterable):
            self.sampler = sampler
        else:
            raise TypeError(f"sampler must be iterable, not {reprlib.repr(sampler)}")
        super().__init__(dataset)
        loads = hasattr(self.sampler, "load_state_dict") or (
            hasattr(self.sampler, "set_state_dict") and not isinstance(self.sampler, Seekable)
        )
        if loads or type(self).state_dict is not BatchSampler.state_dict:
            offer_loading(self, BatchSampler)

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self.batch_size)
        return full + self._keeps(rest)

    def _keeps(self, size: int) -> bool:
        """Say whether a batch of this size is given out."""
        return size == self.batch_size or (size > 0 and not self.drop_last)

    def _can_seek(self) -> bool:
        # A subclass with an `__iter__` of its own has an order of its own.
        return type(self.sampler).__iter__ is Seekable.__iter__

    def _smallest_step(self) -> int:
        """Return the fewest indices from which a last step is made."""
        return self.batch_size if self.drop_last else 1

    def _read_batches(self, cursor: Cursor) -> Iterator[Array]:
        """Read a seekable sampler a block at a time."""
        if cursor.is_exhausted:
            return
        cursor.run = run = self._begin()
        batch_size, step = self.batch_size, self.batch_size * self.nranks
        end = run.size - (run.size - run.start) % step  # of the full steps
        last = None
        if run.start <= end < run.size:
            last = self._last_batch(run.read, end, run.size, run.epoch)
            last = last if self._keeps(len(last)) else None
        # A caller who counts the batches never asks for one past the last. But an only batch may
        # be a mere look at the data.
        spent_at = end if last is None and run.size > step else -1
        block = max(BLOCK // step, 1) * step
        for start in range(run.start, end, block):
            indices = run.read(start, min(start + block, end))
            for batch in self._own(indices.reshape(-1, self.nranks, batch_size)):
                run.stop += step
                if run.stop == spent_at:
                    self.sampler._spend(run)
                yield batch
        if last is not None:
            run.stop = run.size
            if run.size > step:
                self.sampler._spend(run)
            yield last
        self.sampler._end(run)

    def _begin(self) -> EpochPass:
        run: EpochPass = self.sampler._begin()
        return run

    def _own(self, steps: Array) -> Array:
        """Return this rank's batches, of those for all ranks."""
        return steps[:, 0]

    def _last_batch(self, read: streams.Reader, start: int, size: int, epoch: int) -> Array:
        """Return this rank's part of a last step that is not full."""
        return read(start, size)

    def _collect_batches(self) -> Iterator[list[int]]:
        """Read any other sampler an index at a time."""
        indices = iter(self.sampler)
        batch = list(itertools.islice(indices, self.batch_size))
        if not batch and indices is self.sampler:
            raise ValueError(
                "sampler is an iterator that has been used up; for more than one pass, "
                "give a list or a Sampler"
            )
        while self._keeps(len(batch)):
            with contextlib.suppress(TypeError):  # a user's sampler may give keys of any kind
                batch = list(map(operator.index, batch))
            yield batch
            batch = list(itertools.islice(indices, self.batch_size))

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        if not self._can_seek():
            return self._collect_batches()
        cursor = Cursor(self.sampler, self._smallest_step())
        arrays = self._read_batches(cursor)
        if type(self).__iter__ is not BatchSampler.__iter__:  # a subclass may have more to save
            return map(np.ndarray.tolist, arrays)
        batches = BatchIterator(np.ndarray.tolist, arrays)
        batches.cursor = cursor
        return batches

    def arrays(self) -> Iterator[Array]:
        """Iterate over one epoch, yielding each batch as an int64 array.

        Returns
        -------
        iterator of numpy.ndarray
            The batches that iteration would give.

        Examples
        --------
        >>> import numpy as np
        >>> import oarlock as ol
        >>> data = np.array([10, 11, 12, 13, 14])
        >>> [data[batch] for batch in ol.io.BatchSampler(data, batch_size=2).arrays()]
        [array([10, 11]), array([12, 13]), array([14])]
        """
        if type(self).__iter__ is BatchSampler.__iter__ and self._can_seek():
            return self._read_batches(Cursor(self.sampler))
        return (np.fromiter(map(operator.index, batch), int64) for batch in self)

    def _forward(self, method: str) -> Any:
        if not hasattr(self.sampler, method):
            raise TypeError(
                f"the order comes from {type(self.sampler).__name__}, which has no {method}(); "
                "define it there"
            )
        return getattr(self.sampler, method)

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
        >>> batches = ol.io.BatchSampler(range(4), shuffle=True, batch_size=2, generator=0)
        >>> list(batches), list(batches)
        ([[3, 0], [1, 2]], [[3, 2], [1, 0]])
        >>> batches.set_epoch(1)
        >>> list(batches)
        [[3, 2], [1, 0]]
        """
        if hasattr(self.sampler, "set_epoch") or not _trainers.is_setting_epoch():
            self._forward("set_epoch")(epoch)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """Return the state dict for a checkpoint: the seed, the epoch and the position in it.

        The position counts indices, over all ranks, so a run can resume with another batch size
        or number of ranks.

        Parameters
        ----------
        consumed : int, optional
            How many batches of the latest iteration you have used, if a data loader prefetches. By
            default, all that the sampler has yielded.

        Returns
        -------
        dict
            Plain Python values, which :func:`~oarlock.save` can write.

        Raises
        ------
        TypeError
            If the indices come from a sampler of your own that has no ``state_dict``.
        ValueError
            If ``consumed`` is negative, or more than the latest iteration has yielded.

        Examples
        --------
        >>> import oarlock as ol
        >>> batches = ol.io.BatchSampler(range(8), shuffle=True, batch_size=2, generator=0)
        >>> ahead = iter(batches)
        >>> next(ahead), next(ahead), next(ahead)
        ([7, 3], [0, 5], [1, 2])
        >>> batches.state_dict(consumed=1)["position"]
        2
        """
        if consumed is None:
            state = self._forward("state_dict")()
        elif self._can_seek():
            state = self.sampler._state(consumed, self.batch_size * self.nranks)
        else:
            raise TypeError(
                f"consumed needs a built-in sampler's order, not {type(self.sampler).__name__}'s"
            )
        return dict(state)

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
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
        >>> batches = ol.io.BatchSampler(range(8), shuffle=True, batch_size=2)
        >>> batches.set_state_dict({"seed": 0, "epoch": 0, "position": 2})
        >>> list(batches)
        [[0, 5], [1, 2], [6, 4]]
        >>> batches.load_state_dict({"seed": 0, "epoch": 0, "position": 6})
        >>> list(batches)
        [[6, 4]]
        """
        torch_style = hasattr(self.sampler, "load_state_dict")
        own = hasattr(self.sampler, "set_state_dict") or not torch_style
        self._forward("set_state_dict" if own else "load_state_dict")(state_dict)
