"""Batches shared out among the ranks of a job."""

import warnings
from collections.abc import Iterable, Sized
from typing import Any, cast

import numpy as np

from oarlock import _checks, _ranks
from oarlock._dtypes import Array
from oarlock._kernels.random import streams
from oarlock.io import _trainers
from oarlock.io._base import EpochPass, Sampler, Seekable
from oarlock.io._batch import BatchSampler
from oarlock.io._samplers import SequenceSampler


def _launched_as() -> tuple[int, int]:
    rank, size = _ranks.launched_as()
    if rank is None or size is None:
        known = f"is one of {size} but not which" if size else f"is rank {rank} but not of how many"
        raise ValueError(f"the launcher says that this process {known}; pass num_replicas and rank")
    return rank, size


def _rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    if size is None:
        size = _ranks.launched_as()[1] or _launched_as()[1]
    size = _checks.integer("num_replicas", size, at_least=1)
    if rank is None:
        rank, launched = (0, 1) if size == 1 else _launched_as()
        if launched != size:  # guessing would give some ranks the same batches
            raise ValueError(
                f"num_replicas is {size}, but this process was launched as one of {launched}; "
                "pass rank as well"
            )
    rank = _checks.integer("rank", rank, at_least=0)
    if rank >= size:
        raise ValueError(f"rank counts from 0, so must be below num_replicas ({size}), not {rank}")
    return rank, size


def _check_shareable(sampler: Iterable[object], shuffle: bool, seed: int) -> None:
    if not isinstance(sampler, Seekable) or type(sampler).__iter__ is not Seekable.__iter__:
        raise TypeError(
            "dataset must be read by index, or be one of Oarlock's samplers, whose order all ranks "
            f"can compute; {type(sampler).__name__} is neither. {_trainers.REBUILD_ADVICE}"
        )
    if shuffle:
        raise ValueError("shuffle applies only to a dataset; a sampler has its own order")
    if seed and sampler._stream is None and seed != sampler._seed:
        raise ValueError("seed has no effect on a sampler that has its own; pass only one")


class DistributedBatchSampler(BatchSampler):
    """Distributed batch sampler: shard each step's batches among data-parallel ranks.

    Ranks stay in step without communicating: the sampler ignores :func:`~oarlock.seed`, and moves
    to a new epoch only when its last batch is out or ``set_epoch`` is called. It warns if a
    shuffled epoch that was cut short begins again.

    Parameters
    ----------
    dataset : Dataset or Sampler
        The dataset, or anything else with a length; or one of Oarlock's samplers, whose indices are
        then shared out. A sampler that has no ``generator`` takes ``seed``.
    batch_size : int
        The batch size of one rank, at least 1.
    num_replicas : int, optional
        The world size: the number of ranks, at least 1. By default it comes from
        ``torch.distributed`` or from the launcher's environment variables, or else is 1.
    rank : int, optional
        This process's rank, from 0 to ``num_replicas - 1``. By default it comes from the same
        place.
    shuffle : bool, default False
        True shuffles ``dataset`` anew in each epoch; False reads it in order.
    drop_last : bool, default False
        True drops the last batch on every rank if any rank's is incomplete; False yields it,
        smaller than the rest.
    seed : int, default 0
        The random seed of the shuffle, which must be the same on every rank.
    pad : bool, default True
        True pads the epoch by repeating a few items, different ones in each epoch, so that all
        ranks get equally many. False suits evaluation: unless ``drop_last`` is set, each item comes
        once, and a rank may get one batch fewer.

    Raises
    ------
    TypeError
        If ``dataset`` has no length, or is a sampler whose order is not Oarlock's.
    ValueError
        If ``rank`` is out of range, or is missing where no launcher gives it; or if ``shuffle`` is
        True and ``dataset`` is a sampler.

    Examples
    --------
    >>> import oarlock as ol
    >>> def shares(**options):
    ...     return [
    ...         list(ol.io.DistributedBatchSampler(range(5), 2, 2, rank, **options))
    ...         for rank in range(2)
    ...     ]
    >>> shares()
    [[[0, 1], [4]], [[2, 3], [0]]]
    >>> shares(pad=False)
    [[[0, 1], [4]], [[2, 3]]]
    """

    _may_be_launched = False
    #: The batches that passes left early have given from the start of the current epoch.
    _abandoned = 0

    def __init__(
        self,
        dataset: Sized | Sampler,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        seed: int = 0,
        pad: bool = True,
    ) -> None:
        if dataset is None:
            raise TypeError("dataset must have a length, and None has none")
        self.local_rank, self.nranks = _rank_and_size(rank, num_replicas)
        # Lightning's first process builds its data before it launches the others.
        self._may_be_launched = rank is None and num_replicas is None and self.nranks == 1
        self.pad = _checks.flag("pad", pad)
        seed = _checks.integer("seed", seed)
        shuffle = _checks.flag("shuffle", shuffle)
        if isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
            _check_shareable(dataset, shuffle, seed)
            super().__init__(None, dataset, False, batch_size, drop_last)
            if self.sampler._stream is not None:
                self.sampler._stream = None
                self.sampler._seed = seed
        else:
            generator = seed if shuffle else None
            sized = cast(Sized, dataset)  # the base class refuses one that is not
            super().__init__(sized, None, shuffle, batch_size, drop_last, generator=generator)
        self.dataset: Any = dataset  # a subclass knows what it holds, and may index it
        self._count_samples()
        # One rank may peek at a batch, and must not get an epoch ahead by it.
        self.sampler._spends_epoch_at_start = False

    def _count_samples(self) -> None:
        """Set what subclasses written for Paddle read, which share out the items themselves."""
        self.num_samples = -(-len(self.dataset) // self.nranks)
        self.total_size = self.num_samples * self.nranks

    def _follow_launcher(self) -> None:
        if self._may_be_launched and self.nranks == 1:
            self.local_rank, self.nranks = _rank_and_size(None, None)
            self._count_samples()

    def _check_sharded_once(self) -> None:
        if self.nranks > 1:
            _trainers.refuse_second_sharding()

    def _is_random(self) -> bool:
        return not isinstance(self.sampler, SequenceSampler)

    def _begin(self) -> EpochPass:
        self._follow_launcher()
        self._check_sharded_once()
        earlier = self.sampler._pass
        run = super()._begin()
        if earlier is None or earlier.is_early or earlier.epoch != run.epoch:
            self._abandoned = 0
        else:
            step = self.batch_size * self.nranks
            self._abandoned += -(-(earlier.position - earlier.start) // step)
        if self._abandoned > 1 and self._is_random():  # one may have been a look at the data
            warnings.warn(
                f"epoch {run.epoch} was cut short and begins again, with the same batches; call "
                "set_epoch on every rank before each pass",
                stacklevel=3,
            )
        return run

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next one.

        Examples
        --------
        >>> import oarlock as ol
        >>> batches = ol.io.DistributedBatchSampler(range(4), 2, num_replicas=2, rank=0)
        >>> batches.epoch, list(batches), batches.epoch
        (0, [[0, 1]], 1)
        """
        epoch, _ = self.sampler._where()
        return int(epoch)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def _share(self, left: int) -> range:
        """Return this rank's places in a last step, which has too few items ``left``."""
        each, extra = divmod(left, self.nranks)
        if self.pad:
            each, extra = each + (extra > 0), 0
        elif self.drop_last:  # though some ranks' batches may be full
            return range(0)
        first = self.local_rank * each + min(self.local_rank, extra)
        return range(first, first + each + (self.local_rank < extra))

    def __len__(self) -> int:
        self._follow_launcher()
        self._check_sharded_once()
        full, left = divmod(len(self.sampler), self.batch_size * self.nranks)
        return full + self._keeps(len(self._share(left)))

    def _smallest_step(self) -> int:
        if not self.drop_last:
            return 1
        padding = self.nranks - 1 if self.pad else 0
        return self.batch_size * self.nranks - padding

    def _own(self, steps: Array) -> Array:
        return steps[:, self.local_rank]

    def _last_batch(self, read: streams.Reader, start: int, size: int, epoch: int) -> Array:
        left = size - start
        share = self._share(left)
        own = read(min(start + share.start, size), min(start + share.stop, size))
        # The padding is the head of a shuffled order, or moves along a fixed one epoch by epoch.
        offset = 0 if self._is_random() else epoch * (-left % self.nranks)
        repeats = [(offset + place - left) % size for place in share[len(own) :]]
        return np.concatenate([own, *(read(position, position + 1) for position in repeats)])
