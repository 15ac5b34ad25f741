"""A stand-in for ranks: threads of this process, of which one runs at a time."""

import concurrent.futures
import itertools
import threading

import numpy as np

from oarlock._engine.shards import Shard, Split
from oarlock._runtime import devices


class Group:
    """The ranks along one dimension of a grid. Their arrays must have one shape and type."""

    def __init__(self, grid, dimension):
        self.grid = grid
        self.dimension = dimension
        self.arrays = [None] * grid.shape[dimension]
        self.barrier = threading.Barrier(len(self.arrays), timeout=240)

    def _stack(self, array):
        assert array.flags.c_contiguous
        self.grid.collectives += 1
        own = self.grid.rank.coordinates[self.dimension]
        self.arrays[own] = np.array(devices.move(array, "cpu"))
        self.grid.turn.release()
        try:
            self.barrier.wait()
            stack = np.stack(self.arrays, casting="no")
            self.barrier.wait()
        finally:
            self.grid.turn.acquire()
        return stack

    def gather(self, array):
        return devices.move(self._stack(array), devices.place_of(array))

    def reduce(self, array, *, largest):
        # Its maximum drops a NaN, as a real collective's may.
        result = (np.fmax if largest else np.add).reduce(self._stack(array))
        return devices.move(result, devices.place_of(array))


class Grid:
    """Ranks in a grid. The simulator cannot run two kernels at once, so they take turns."""

    def __init__(self, *shape):
        self.shape = shape
        self.turn = threading.Lock()
        self.rank = threading.local()
        #: The calls that all the ranks have made.
        self.collectives = 0
        self._groups = {}

    def shard(self, shape, axes):
        """Return this rank's shard, given the axis that each dimension of the grid cuts, if any."""
        left, splits, coordinates = list(shape), [], self.rank.coordinates
        for dimension, axis in enumerate(axes):
            if axis is None:
                continue
            others = coordinates[:dimension] + coordinates[dimension + 1 :]
            group = self._groups.setdefault((dimension, others), Group(self, dimension))
            runs = np.array_split(np.arange(left[axis]), self.shape[dimension])
            # The first rank gets the shortest run, so that it may be the empty one.
            sizes = tuple(len(run) for run in reversed(runs))
            splits.append(Split(group, axis, sizes, coordinates[dimension]))
            left[axis] = sizes[coordinates[dimension]]
        return Shard(shape, tuple(splits)) if splits else None

    def run(self, work):
        """Return what ``work()`` returns on each rank, or raise the first error."""
        errors = []

        def as_rank(coordinates):
            self.rank.coordinates = coordinates
            with self.turn:
                try:
                    return work()
                except BaseException as error:
                    errors.append(error)
                    for group in self._groups.values():
                        group.barrier.abort()

        ranks = list(itertools.product(*map(range, self.shape)))
        with concurrent.futures.ThreadPoolExecutor(len(ranks)) as threads:
            results = list(threads.map(as_rank, ranks))
        if errors:
            raise errors[0]
        return results
