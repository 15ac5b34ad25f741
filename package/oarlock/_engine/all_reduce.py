"""The entries of a schedule that combine results across ranks, so that each has the whole's.

Each makes one collective for each set of ranks among which its parameters are cut. All ranks must
make the same ones, so whether one is made never depends on what a single rank holds.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array, float64
from oarlock._engine.binding import Binding
from oarlock._engine.declarations import REDUCED_AXES, Reduction
from oarlock._engine.descriptor import Descriptor
from oarlock._engine.schedule import ALL_REDUCE, EVERY_RULE, ScheduleEntry
from oarlock._engine.shards import Ranks
from oarlock._kernels.passes.description import MAX, NORM
from oarlock._runtime import devices
from oarlock._runtime.structs import word_of

_HELD = word_of(Descriptor, "held")


class Member(NamedTuple):
    """A parameter of the step, and the int64 words of its descriptor as they are now."""

    binding: Binding
    words: Array

    def hold(self) -> None:
        """Leave the parameter out of this step, and report that."""
        self.words[_HELD] = 1
        ctypes.c_int64.from_address(self.binding.descriptor.report).value = 1


def _ranks_of(entry: ScheduleEntry, binding: Binding) -> list[Ranks]:
    """Return each set of ranks across which an entry combines a parameter's results."""
    shard = binding.record.shard
    if shard is None or entry.rule not in (EVERY_RULE, binding.descriptor.rule):
        return []
    if entry.operation == ALL_REDUCE:
        return [split.ranks for split in shard.splits]
    stage = binding.joined_stages.get(entry.number)
    return shard.ranks_along(REDUCED_AXES[stage.per]) if stage else []


def positions_by_ranks(entry: ScheduleEntry, bindings: Sequence[Binding]) -> dict[Ranks, list[int]]:
    """Return the positions of the tasks that take part in each collective of an entry."""
    positions: dict[Ranks, list[int]] = {}
    for position, binding in enumerate(bindings):
        for ranks in _ranks_of(entry, binding):
            positions.setdefault(ranks, []).append(position)
    return positions


def execute(
    entry: ScheduleEntry, members: Sequence[Member], positions: dict[Ranks, list[int]]
) -> None:
    """Execute an entry, given its `positions_by_ranks`."""
    with np.errstate(all="ignore"):
        if entry.operation != ALL_REDUCE:
            _combine_along_axes(entry, members, positions)
        elif entry.rule == EVERY_RULE:
            _combine_norms(entry, members, positions)
        else:
            for ranks, cut in positions.items():
                _combine_numbers(entry, [members[position] for position in cut], ranks)


def _combine_norms(
    entry: ScheduleEntry, members: Sequence[Member], positions: dict[Ranks, list[int]]
) -> None:
    """Find the norm of each whole gradient.

    One that several ranks hold counts once. The largest of its copies stands for it, so that the
    ranks agree on clipping and on skipping even if those differ.
    """
    norms = np.array([member.words[entry.results] for member in members]).view(float64)
    cuts_left = np.bincount(np.concatenate(list(positions.values())), minlength=len(members))
    for ranks, cut in positions.items():
        gathered = ranks.gather(norms.copy())
        largest = gathered.max(0)
        # The ranks may hold different parts of one that is cut among others, until it is combined.
        norms = np.where((cuts_left > 0) & np.isfinite(largest), norms, largest)
        norms[cut] = np.hypot.reduce(gathered[:, cut])
        cuts_left[cut] -= 1
    for member, norm in zip(members, norms.view(np.int64), strict=True):
        member.words[entry.results] = norm


def _combine_numbers(entry: ScheduleEntry, members: Sequence[Member], ranks: Ranks) -> None:
    """Combine the results that are one number, and hold a tensor that any rank holds."""
    results = slice(entry.results, entry.results + entry.count)
    own = np.empty((len(members), entry.count + 1))
    own[:, :-1] = [member.words[results].view(float64) for member in members]
    own[:, -1] = [member.words[_HELD] for member in members]
    # Combining here, in the order of the ranks, gives all the same bits, and keeps a NaN.
    gathered = ranks.gather(own)
    combine = np.hypot if entry.by == NORM else np.maximum if entry.by == MAX else np.add
    combined = combine.reduce(gathered[..., :-1]).view(np.int64)
    held_anywhere = gathered[..., -1].max(0)
    for member, numbers, held in zip(members, combined, held_anywhere, strict=True):
        member.words[results] = numbers
        if held:
            member.hold()


def _own_totals(binding: Binding, stage: Reduction) -> Array:
    """Return this rank's float64 total for each result, from the parts that a pass has left."""
    if not binding.descriptor.length:
        return np.full(binding.results[stage.name].size, -math.inf if stage.by == "max" else 0.0)
    parts = devices.move(binding.part_totals(stage), "cpu")
    if stage.by != "max":
        return np.ravel(parts.sum(1))
    largest = parts.max(1).ravel()
    return np.where(np.isnan(largest), math.inf, largest)  # a collective may drop a NaN


def _write_results(member: Member, stage: Reduction, totals: Array) -> None:
    record = member.binding.record
    results = member.binding.results[stage.name]
    if stage.by == "mean":
        totals = totals / math.prod((1, 1, *record.whole_shape)[a] for a in REDUCED_AXES[stage.per])
    elif stage.by == "norm":
        totals = np.sqrt(totals)
    values = totals.astype(record.real).reshape(results.shape)
    if not np.isfinite(values).all():
        member.hold()
    results[...] = devices.move(values, record.state_place)


def _combine_along_axes(
    entry: ScheduleEntry, members: Sequence[Member], positions: dict[Ranks, list[int]]
) -> None:
    """Write the results of a reduction along an axis that is cut."""
    involved = sorted({position for cut in positions.values() for position in cut})
    stage = members[involved[0]].binding.joined_stages[entry.number]
    totals = {position: _own_totals(members[position].binding, stage) for position in involved}
    for ranks, cut in positions.items():
        own = np.concatenate([totals[position] for position in cut])
        combined = ranks.reduce(own, largest=stage.by == "max") if own.size else own
        ends = np.cumsum([totals[position].size for position in cut])
        totals.update(zip(cut, np.split(combined, ends[:-1]), strict=True))
    for position in involved:
        _write_results(members[position], stage, totals[position])


def has_results_alone(binding: Binding) -> bool:
    """Say whether a shard has results along an axis but no elements, so that no pass visits it."""
    return bool(binding.joined_stages) and not binding.descriptor.length


def keep_results(member: Member) -> None:
    """Copy the results of such a shard to its slots, as a pass does for the other ranks."""
    binding = member.binding
    slots = member.binding.record.state.arrays
    for stage in binding.joined_stages.values():
        if stage.name in slots and not member.words[_HELD]:
            slots[str(stage.name)][...] = binding.results[stage.name]
