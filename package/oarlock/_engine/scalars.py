"""The entries of a schedule that handle a few numbers for each parameter, on any device.

The functions that combine take ``across(team, by, partial)``, which joins the partial results of
the threads that call them together. On the CPU there is one.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from oarlock._dtypes import float64
from oarlock._engine.declarations import SINGLE
from oarlock._engine.descriptor import ADDRESSES, FIRST_SLOT, FRONT, Descriptor, Job, layout_of
from oarlock._engine.rule import Rule
from oarlock._engine.schedule import COMMIT, COMMON, EVERY_RULE, ScheduleEntry
from oarlock._kernels.passes.access import tuple_reader, write_tuple
from oarlock._kernels.passes.combining import combined, nothing
from oarlock._kernels.passes.description import MAX, MEAN, NORM, SUM, Across, Team
from oarlock._runtime import memory, structs
from oarlock._runtime.compiler import foreign, scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import WORD

descriptor_at: Callable[[int, int], Descriptor] = memory.records(structs.dtype_of(Descriptor))
job_at: Callable[[int, int], Job] = memory.records(structs.dtype_of(Job))
entry_at: Callable[[int, int], ScheduleEntry] = memory.records(structs.dtype_of(ScheduleEntry))


@scalar
def member(job: Job, entry: ScheduleEntry, position: int) -> int:
    """Return the address of one of a job's descriptors, or 0 if an entry is not for it."""
    address = load(job.tasks, position, np.int64)
    applies = entry.rule == EVERY_RULE or descriptor_at(address, 0).rule == entry.rule
    return address if applies else 0


@scalar
def report(address: int) -> None:
    """Tell the host that a result was not finite. Many threads may do so at once."""
    store(descriptor_at(address, 0).report, 0, np.int64(1))


@scalar
def hold(address: int) -> None:
    """Leave a whole parameter and its state out of this step."""
    descriptor_at(address, 0).held = 1
    report(address)


@scalar
def _whole_length(address: int) -> int:
    """Return how many elements of a parameter the step visits, on all ranks together."""
    descriptor = descriptor_at(address, 0)
    return descriptor.length + descriptor.elsewhere


@functools.cache
def folder(across: Across) -> Callable[[int, Job, ScheduleEntry, Team], None]:
    """Return ``fold(descriptor, job, entry, team)``."""

    @scalar
    def fold(address: int, job: Job, entry: ScheduleEntry, team: Team) -> None:
        thread, threads, _ = team
        descriptor = descriptor_at(address, 0)
        for number in range(entry.count):
            result = nothing(entry.by)
            for chunk in range(descriptor.first_chunk + thread, descriptor.end_chunk, threads):
                partial = load(job.partials, chunk * entry.count + number, np.float64)
                result = combined(entry.by, result, partial)
            result = across(team, entry.by, result)
            if not _whole_length(address):
                result = 0.0
            elif entry.by == MEAN:
                result /= _whole_length(address)
            if thread == 0:
                store(address, entry.results + number, np.float64(result))

    return fold


@functools.cache
def totaller(across: Across) -> Callable[[Job, ScheduleEntry, Team], None]:
    """Return ``total(job, entry, team)``."""

    @scalar
    def total(job: Job, entry: ScheduleEntry, team: Team) -> None:
        thread, threads, _ = team
        for word in range(entry.results, entry.results + entry.count):
            result = nothing(entry.by)
            length = 0.0
            for position in range(thread, job.count, threads):
                address = member(job, entry, position)
                if address and _whole_length(address) and not descriptor_at(address, 0).held:
                    result = combined(entry.by, result, load(address, word, np.float64))
                    length += _whole_length(address)
            result = across(team, entry.by, result)
            length = across(team, SUM, length)
            if not length:
                result = 0.0
            elif entry.by == MEAN:
                result /= length
            for position in range(thread, job.count, threads):
                address = member(job, entry, position)
                if address:
                    store(address, word, np.float64(result))

    return total


@functools.cache
def guard_of(across: Across) -> Callable[[Job, Team], None]:
    """Return ``guard(job, team)``."""

    @scalar
    def guard(job: Job, team: Team) -> None:
        thread, threads, _ = team
        joint = largest = 0.0
        for position in range(thread, job.count, threads):
            descriptor = descriptor_at(load(job.tasks, position, np.int64), 0)
            largest = combined(MAX, largest, descriptor.grad_norm)
            if descriptor.joint:
                joint = combined(NORM, joint, descriptor.grad_norm)
        joint = across(team, NORM, joint)
        largest = across(team, MAX, largest)
        if thread == 0:
            job.joint_norm = joint
            if not largest < math.inf:
                job.skipped = 1
                if job.skips:
                    store(job.skips, 0, load(job.skips, 0, np.int64) + 1)

    return guard


@scalar
def _begin(address: int, job: Job) -> None:
    """Find the number of the step, its array of a history, and the factor on the gradient."""
    descriptor = descriptor_at(address, 0)
    taken = np.int64(load(descriptor.counter, 0, np.float64))
    if descriptor.laps:
        lap = descriptor.ring + taken % descriptor.laps * descriptor.lap_bytes
        store(address, ADDRESSES + FIRST_SLOT, np.int64(lap))
    descriptor.step = taken + 1  # type: ignore[assignment]
    descriptor.held = 0
    norm = job.joint_norm if descriptor.joint else descriptor.grad_norm
    clipped = norm * job.unscale > descriptor.clip_norm
    descriptor.scale = descriptor.gain * (descriptor.clip_norm / norm if clipped else job.unscale)


@scalar
def _has_same_inputs(address: int, other: int, first_word: int, end_word: int) -> bool:
    """Say whether two descriptors of one rule, whose arguments are in these words, agree."""
    descriptor, model = descriptor_at(address, 0), descriptor_at(other, 0)
    same = descriptor.step == model.step and descriptor.rate_factor == model.rate_factor
    for word in range(first_word, end_word):
        same &= load(address, word, np.int64) == load(other, word, np.int64)
    return same


@scalar
def _leads(address: int, job: Job, entry: ScheduleEntry) -> bool:
    """Say whether a descriptor that is not held is the first such that an entry is for."""
    position = 0
    found = member(job, entry, 0)
    while not found or descriptor_at(found, 0).held:
        position += 1
        found = member(job, entry, position)
    return found == address


def _single_slots(rule: Rule) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the functions that fetch the slots that are one number, and that store new values."""
    layout = layout_of(rule)
    slots = rule.slots_per(*SINGLE)
    count = len(slots)
    first_address = ADDRESSES + layout.slots[slots[0].name]
    first_word = layout.single_slots[slots[0].name]
    new_words = tuple(layout.wide + FRONT + rule.coefficient_names.index(s.name) for s in slots)
    finite = tuple(int(slot.finite) for slot in slots)
    writers = tuple(COMMON if slot.per == "optimizer" else COMMIT for slot in slots)

    @scalar
    def fetch(address: int) -> None:
        for number in range(count):
            slot = load(address, first_address + number, np.int64)
            value = load(slot, 0, np.float64) if slot else 0.0
            store(address, first_word + number, np.float64(value))

    @scalar
    def keep(address: int, job: Job, entry: ScheduleEntry) -> None:
        for number in range(count if entry.operation == COMMIT else 0):
            if finite[number] and not abs(load(address, new_words[number], np.float64)) < math.inf:
                hold(address)
        if descriptor_at(address, 0).held:
            return
        if entry.operation == COMMON and not _leads(address, job, entry):
            return
        for number in range(count):
            slot = load(address, first_address + number, np.int64)
            if slot and writers[number] == entry.operation:
                store(slot, 0, load(address, new_words[number], np.float64))

    return fetch, keep


@functools.cache
def coefficients_of(rule: Rule) -> Callable[[int, Job, ScheduleEntry, int], None]:
    """Return the function that executes an entry of `USES_COEFFICIENTS` for one descriptor.

    Its last argument is one that it has just done, whose coefficients may serve again, or 0.
    """
    layout = layout_of(rule)
    coefficients = foreign(rule.coefficients)
    words = layout.settings | layout.single_results | layout.single_slots
    read_arguments = tuple_reader(float64, tuple(words[name] for name in rule.arguments))
    first_result = min(layout.single_results.values(), default=0)
    end_result = first_result + len(layout.single_results)
    wide, narrow = layout.wide * WORD, layout.narrow * WORD
    own_wide = wide + FRONT * WORD
    read_own = tuple_reader(float64, tuple(range(rule.coefficient_count)))
    first_number = ADDRESSES + layout.address_count
    wide_word = layout.wide
    fetch_slots, keep_slots = _single_slots(rule) if layout.single_slots else (None, None)

    @scalar
    def write_constants(address: int, job: Job, entry: ScheduleEntry, previous: int) -> None:
        if keep_slots is not None and entry.operation == COMMON:
            keep_slots(address, job, entry)
            return
        descriptor = descriptor_at(address, 0)
        if entry.begins:
            _begin(address, job)
            if fetch_slots is not None:
                fetch_slots(address)
        for word in range(first_result, end_result):
            if entry.begins:
                store(address, word, np.float64(0))
            elif not abs(load(address, word, np.float64)) < math.inf:
                hold(address)
        if previous and _has_same_inputs(address, previous, first_number, wide_word):
            write_tuple(address + own_wide, read_own(previous + own_wide), np.float64)
        else:
            given = job.rate * descriptor.rate_factor, np.float64(descriptor.step)
            own = coefficients(*(given + read_arguments(address)))[:]
            write_tuple(address + own_wide, own, np.float64)
        low, high = descriptor.low * descriptor.gain, descriptor.high * descriptor.gain
        penalties = min(low, high), max(low, high), descriptor.l1, descriptor.l2
        front = (descriptor.scale,) + penalties + (descriptor.ema_share, 1.0)  # noqa: RUF005
        write_tuple(address + wide, front, np.float64)
        write_tuple(address + narrow, front + read_own(address + own_wide), np.float32)
        if entry.operation == COMMIT:
            if keep_slots is not None:
                keep_slots(address, job, entry)
            if not descriptor.held:
                store(descriptor.counter, 0, np.float64(descriptor.step))

    return write_constants
