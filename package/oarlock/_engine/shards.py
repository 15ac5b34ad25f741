"""Where a parameter's array lies in a larger tensor, whose other parts are on other ranks."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices


class Ranks(Protocol):
    """Some processes, which all make the same calls with arrays of the same shape and type.

    Objects for the same processes are equal. Arguments are contiguous and may be overwritten, and
    a result is in the place of its argument.
    """

    def gather(self, array: Array) -> Array:
        """Return the stack of every rank's array, in the order of the ranks."""

    def reduce(self, array: Array, *, largest: bool) -> Array:
        """Return the sum of every rank's array, or else the largest value of each element."""


class Split(NamedTuple):
    """One axis, cut into a run of indices for each of some ranks."""

    ranks: Ranks
    axis: int
    #: The length of each rank's run, and which of them is this rank's.
    sizes: tuple[int, ...]
    own: int

    @property
    def start(self) -> int:
        """Where this rank's run starts."""
        return sum(self.sizes[: self.own])

    def run(self, start: int, size: int) -> tuple[slice, ...]:
        """Return the index of a run along the axis, in a stack of tensors."""
        return *[slice(None)] * (1 + self.axis), slice(start, start + size)

    def joined(self, stack: Array) -> Array:
        """Return a stack of tensors as they were before the cut, given this rank's parts."""
        shape = list(stack.shape)
        shape[1 + self.axis] = max(self.sizes)
        place = devices.place_of(stack)
        padded = devices.zeros(tuple(shape), stack.dtype, place)
        padded[self.run(0, self.sizes[self.own])] = stack
        parts = self.ranks.gather(padded) if padded.size else [padded] * len(self.sizes)
        runs = [part[self.run(0, size)] for part, size in zip(parts, self.sizes, strict=True)]
        return devices.mark(devices.namespace(stack).concatenate(runs, 1 + self.axis), place)


@dataclasses.dataclass(frozen=True)
class Shard:
    """The shape of a whole tensor, and the cuts that leave this rank's part of it, in order."""

    shape: tuple[int, ...]
    splits: tuple[Split, ...]

    @property
    def first_element(self) -> int:
        """The number of the part's first element, if the parts are laid end to end."""
        shape = list(self.shape)
        first = 0
        for split in self.splits:
            shape[split.axis] = split.start
            first += math.prod(shape)
            shape[split.axis] = split.sizes[split.own]
        return first

    def ranks_along(self, axes: tuple[int, ...]) -> list[Ranks]:
        """Return the ranks among which any of these axes, counted from the end, is cut."""
        return [split.ranks for split in self.splits if split.axis - len(self.shape) in axes]

    def whole(self, stack: Array) -> Array:
        """Return a stack of whole tensors, given the stack of this rank's parts."""
        for split in reversed(self.splits):
            stack = split.joined(stack)
        return stack

    def part(self, stack: Array) -> Array:
        """Return a view of this rank's parts of a stack of whole tensors."""
        for split in self.splits:
            stack = stack[split.run(split.start, split.sizes[split.own])]
        return stack


def true_on_all_ranks(own: bool, shards: Iterable[Shard | None]) -> bool:
    """Say whether something is true here, and on every rank that has a part of the same tensors."""
    flag: Array = np.array([own], np.int64)
    for ranks in dict.fromkeys(split.ranks for shard in shards if shard for split in shard.splits):
        flag = ranks.gather(flag).min(0)
    return bool(flag[0])
