"""Samplers that give one index at a time."""

from collections.abc import Iterable, Sized
from typing import SupportsFloat

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array, int64
from oarlock._kernels.random import streams
from oarlock._runtime import lazy
from oarlock.io import _inputs
from oarlock.io._base import Seekable
from oarlock.io._source import Source
from oarlock.random import GeneratorLike


def positions(start: int, stop: int) -> Array:
    """Read an order that is not shuffled."""
    return np.arange(start, stop, dtype=int64)


class SequenceSampler(Seekable):
    """Sequential sampler: yield every index of a dataset, in order.

    Parameters
    ----------
    data_source : Dataset
        The dataset, or anything else with a length.

    Raises
    ------
    TypeError
        If ``data_source`` has no length.

    Examples
    --------
    >>> import oarlock as ol
    >>> list(ol.io.SequenceSampler(["oar", "rudder", "keel"]))
    [0, 1, 2]
    """

    _kind = "SequenceSampler"

    def __init__(self, data_source: Sized) -> None:
        _inputs.check_sized("data_source", data_source)
        super().__init__(data_source, generator=0)

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        return positions


class RandomSampler(Seekable):
    """Random sampler: shuffle the indices of a dataset anew in each epoch.

    The order depends on the seed and the epoch alone. It is computed as it is read, so the first
    index of a billion comes at once.

    Parameters
    ----------
    data_source : Dataset
        The dataset, or anything else with a length.
    replacement : bool, default False
        True samples with replacement, so an index can repeat in an epoch; False samples without, so
        each comes at most once.
    num_samples : int, optional
        The number of samples to draw in an epoch, at least 1. By default, the length of the
        dataset.
    generator : Generator, numpy.random.Generator or int, optional
        The random seed, or a random number generator to draw it from once. By default the sampler
        has a random stream of its own, which :func:`~oarlock.seed` makes reproducible.

    Raises
    ------
    TypeError
        If ``data_source`` has no length.
    ValueError
        If ``num_samples`` is below 1, or there are too few items to draw it from.

    Examples
    --------
    >>> import oarlock as ol
    >>> sampler = ol.io.RandomSampler(range(6), generator=0)
    >>> list(sampler), list(sampler)
    ([3, 0, 5, 1, 2, 4], [3, 2, 1, 0, 4, 5])
    >>> list(ol.io.RandomSampler(range(10**9), num_samples=3, generator=0))
    [213790280, 557394873, 250268925]
    """

    _kind = "RandomSampler"

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: GeneratorLike | None = None,
    ) -> None:
        _inputs.check_sized("data_source", data_source)
        self.replacement = _checks.flag("replacement", replacement)
        if num_samples is not None:
            num_samples = _checks.integer("num_samples", num_samples, at_least=1)
            self._check_enough(len(data_source), num_samples)
        self._num_samples = num_samples
        super().__init__(data_source, generator)

    def _check_enough(self, items: int, num_samples: int) -> None:
        if num_samples and not items:
            raise ValueError(f"num_samples is {num_samples}, but data_source is empty")
        if num_samples > items and not self.replacement:
            raise ValueError(
                f"num_samples is {num_samples}, but data_source has only {items} items; "
                "draw fewer, or pass replacement=True"
            )

    @property
    def num_samples(self) -> int:
        """The number of indices in an epoch.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.io.RandomSampler(range(6)).num_samples
        6
        """
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def _size(self) -> int:
        return self.num_samples

    def _source(self) -> Source:
        return Source(self._size(), len(self.data_source), self.replacement)

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        items = len(self.data_source)  # it may have changed since the last pass
        self._check_enough(items, size)
        if self.replacement:
            return streams.integers(stream, size, items)
        return streams.order(stream, items)


class SubsetRandomSampler(Seekable):
    """Subset random sampler: shuffle the given indices anew in each epoch.

    Use it to split one dataset into training and validation parts without copying the data.

    Parameters
    ----------
    indices : sequence of int or bool
        The indices of the subset: a one-dimensional list, range, array, tensor or pandas column,
        which is copied. Bools are a mask: they stand for the positions that are true.
    generator : Generator, numpy.random.Generator or int, optional
        The random seed, or a random number generator to draw it from once. By default the sampler
        has a random stream of its own, which :func:`~oarlock.seed` makes reproducible.

    Raises
    ------
    TypeError
        If ``indices`` is not a collection of numbers or bools.
    ValueError
        If ``indices`` is not one-dimensional, or holds a number that is not whole.

    Examples
    --------
    >>> import oarlock as ol
    >>> sampler = ol.io.SubsetRandomSampler([2, 3, 5, 7, 11], generator=0)
    >>> list(sampler), list(sampler)
    ([7, 2, 3, 5, 11], [7, 5, 3, 2, 11])
    >>> sorted(ol.io.SubsetRandomSampler([False, False, True, True]))
    [2, 3]
    """

    _kind = "SubsetRandomSampler"
    _values: Source | None = None  # kept, so that its checksum is computed once

    def __init__(
        self, indices: Iterable[SupportsFloat], *, generator: GeneratorLike | None = None
    ) -> None:
        self.indices = indices
        super().__init__(None, generator)

    @property
    def indices(self) -> _inputs.Indices:
        """The indices, read-only. Assign new ones to change the passes that follow.

        Examples
        --------
        >>> import oarlock as ol
        >>> ol.io.SubsetRandomSampler([False, True, True]).indices
        array([1, 2])
        """
        return self._indices

    @indices.setter
    def indices(self, indices: Iterable[SupportsFloat]) -> None:
        self._indices = _inputs.as_indices("indices", indices)
        self._values = None

    def _source(self) -> Source:
        self._values = self._values or Source(values=self._indices)
        return self._values

    def _size(self) -> int:
        return len(self._indices)

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        indices = self._indices
        read = streams.order(stream, len(indices))
        return lambda start, stop: _inputs.take(indices, read(start, stop))


class WeightedRandomSampler(Seekable):
    """Weighted random sampler: draw indices with probability proportional to their weights.

    Use it to oversample the rare classes of an imbalanced dataset. An item of weight zero is never
    drawn. With replacement, each draw takes constant time. Without, each is in proportion to the
    weights of the items that are left.

    Parameters
    ----------
    weights : sequence of float
        The sampling weight of each item, finite and at least 0: a one-dimensional list, array or
        tensor, which is copied as float64. The weights need not sum to 1.
    num_samples : int
        The number of samples to draw in an epoch, at least 1.
    replacement : bool, default True
        True samples with replacement, so an index can repeat in an epoch; False samples without, so
        each comes at most once.
    generator : Generator, numpy.random.Generator or int, optional
        The random seed, or a random number generator to draw it from once. By default the sampler
        has a random stream of its own, which :func:`~oarlock.seed` makes reproducible.

    Raises
    ------
    ValueError
        If a weight is negative or not finite, or too few are positive to draw ``num_samples`` from.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> sampler = ol.io.WeightedRandomSampler([1, 0, 3], 1000, generator=0)
    >>> np.bincount(list(sampler)).tolist()
    [249, 0, 751]
    >>> list(ol.io.WeightedRandomSampler([1, 0, 3], 2, replacement=False, generator=0))
    [0, 2]

    References
    ----------
    Vose, "A linear algorithm for generating random numbers with a given distribution", 1991.

    Efraimidis and Spirakis, "Weighted random sampling with a reservoir", 2006.
    """

    _kind = "WeightedRandomSampler"
    _values: Source | None = None  # kept, so that its checksum is computed once

    def __init__(
        self,
        weights: Iterable[SupportsFloat],
        num_samples: int,
        replacement: bool = True,
        *,
        generator: GeneratorLike | None = None,
    ) -> None:
        self.num_samples = _checks.integer("num_samples", num_samples, at_least=1)
        self.replacement = _checks.flag("replacement", replacement)
        self.weights = weights
        super().__init__(None, generator)

    def _check_enough(self, positive: int) -> None:
        if self.num_samples > positive:
            raise ValueError(
                f"num_samples is {self.num_samples}, but only {positive} of the weights are "
                "positive; draw fewer, or pass replacement=True"
            )

    @property
    def weights(self) -> Array:
        """The weights, read-only. Assign new ones to change the passes that follow.

        Examples
        --------
        >>> import oarlock as ol
        >>> sampler = ol.io.WeightedRandomSampler([1, 0], 3)
        >>> sampler.weights = [0, 1]
        >>> list(sampler)
        [1, 1, 1]
        """
        return self._weights

    @weights.setter
    def weights(self, weights: Iterable[SupportsFloat]) -> None:
        weights = _inputs.as_weights(weights)
        if not self.replacement:
            self._check_enough(int(np.count_nonzero(weights)))
        self._weights = weights
        self._values = None
        # What the draws need, made by the first pass that needs it.
        self._table: Array | None = None
        self._positive: tuple[Array, Array] | None = None

    def _size(self) -> int:
        return self.num_samples

    def _source(self) -> Source:
        self._values = self._values or Source(values=self._weights)
        return Source(self._size(), self.replacement, self._values)

    def _reader(self, stream: bytes, size: int) -> streams.Reader:
        if self.replacement:
            weighted = lazy.module("_kernels.random.weighted")
            if self._table is None:
                self._table = weighted.alias_table(self._weights)
            draws: streams.Reader = weighted.draws(stream, size, self._table)
            return draws
        if self._positive is None:
            items = np.flatnonzero(self._weights)
            self._positive = items, np.log(self._weights[items])
        items, log_weights = self._positive
        self._check_enough(len(items))
        return streams.slices(items[streams.weighted_order(stream, size, log_weights)])
