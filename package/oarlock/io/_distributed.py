"""Batches shared out among the ranks of a job."""

import os
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._backend import streams
from oarlock._dtypes import Array
from oarlock.io._batch import BatchSampler

# A launcher that runs inside another's job comes before it. SLURM_NTASKS is left out because a
# batch script has it too, though it is a single process.
_LAUNCHERS = [
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def _launched_as() -> tuple[int, int]:
    """Return the rank and the number of ranks that a launcher gave this process."""
    for names in _LAUNCHERS:
        if all(name in os.environ for name in names):
            found = {name: os.environ[name] for name in names}
            try:
                rank, size = map(int, found.values())
            except ValueError:
                raise ValueError(f"the launcher's variables must be integers: {found}") from None
            return rank, size
    return 0, 1


def _rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    size = _launched_as()[1] if size is None else _checks.integer("num_replicas", size, at_least=1)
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


class DistributedBatchSampler(BatchSampler):
    """Give each rank of a job its own share of every step's batches.

    Ranks stay in step without communicating: the sampler ignores :func:`~oarlock.seed`, and moves
    to a new epoch only when a pass ends or ``set_epoch`` is called.

    Parameters
    ----------
    dataset : Dataset
        The dataset, or anything else with a length.
    batch_size : int
        The number of indices in one rank's batch.
    num_replicas : int, optional
        The number of ranks. By default it comes from the variables that Paddle's launcher,
        ``torchrun``, ``mpirun`` or ``srun`` sets, or else is 1.
    rank : int, optional
        This process's rank, counted from 0. By default it comes from the same variables.
    shuffle : bool, default False
        Whether to read ``dataset`` in a new random order in each epoch.
    drop_last : bool, default False
        Whether to leave out a last batch that is not full.
    seed : int, default 0
        The seed of the shuffle, which must be the same on every rank.
    pad : bool, default True
        Whether to repeat a few items, different ones in each epoch, so that all ranks get equally
        many. Pass False for evaluation: each item comes once, and a rank may get one batch fewer.

    Raises
    ------
    ValueError
        If ``rank`` is out of range, or is missing where no launcher gives it.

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

    def __init__(
        self,
        dataset: Any,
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
        self.pad = _checks.flag("pad", pad)
        seed = _checks.integer("seed", seed)
        generator = seed if _checks.flag("shuffle", shuffle) else None
        super().__init__(dataset, None, shuffle, batch_size, drop_last, generator=generator)
        # For subclasses written for Paddle, which share out the items themselves.
        self.dataset, self.num_samples = dataset, -(-len(dataset) // self.nranks)
        self.total_size = self.num_samples * self.nranks
        # One rank may peek at a batch, and must not get an epoch ahead by it.
        self.sampler._spends_epoch_at_start = False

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
        return int(self.sampler.state_dict()["epoch"])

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
        full, left = divmod(len(self.sampler), self.batch_size * self.nranks)
        return full + self._keeps(len(self._share(left)))

    def _own(self, steps: Array) -> Array:
        return steps[:, self.local_rank]

    def _last_batch(self, read: streams.Reader, start: int, size: int, epoch: int) -> Array:
        left = size - start
        share = self._share(left)
        own = read(min(start + share.start, size), min(start + share.stop, size))
        # The padding is the head of a shuffled order, or moves along a fixed one epoch by epoch.
        offset = 0 if self.shuffle else epoch * (-left % self.nranks)
        repeats = [(offset + place - left) % size for place in share[len(own) :]]
        return np.concatenate([own, *(read(position, position + 1) for position in repeats)])
